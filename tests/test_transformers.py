"""The Transformers Trainer and TRL's SFTTrainer on two gloo ranks. `finetuning.py` runs them."""

import collections
import itertools

import numpy as np
import pytest
from support import reports, write
from test_trainers import TORCHRUN

PAD, IGNORED = 255, -100
TRAIN, VAL = 41, 13


def document(number):
    """Its tokens say which document it is, counting from 1."""
    return [number + 1] * (2 + number * 7 % 11)


def tokens(count):
    return collections.Counter(token for number in range(count) for token in document(number))


def test_two_ranks(run, tmp_path):
    def store(name, count, **columns):
        arrays = (np.array(document(number), np.uint16) for number in range(count))
        samples = ({"input_ids": each, "labels": each, "label": len(each) % 2} for each in arrays)
        columns |= {"input_ids": "ndarray:uint16"}
        write(tmp_path / name, columns, ({n: each[n] for n in columns} for each in samples))

    store("train", TRAIN)
    store("val", VAL)
    store("labelled", 8, label="int")
    store("masked", 8, labels="ndarray:uint16")
    program = "import runpy; runpy.run_module('finetuning', run_name='__main__')"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    run(program, tmp_path, launcher=TORCHRUN, **offline)
    ranks = reports(tmp_path)
    for kind, batching in itertools.product(("Mixed", "Tuning"), ("pad", "max_tokens", "pack")):
        found = [results[f"{kind} {batching}"] for results in ranks]
        check_epochs([each["runs"]["0"]["seen"] for each in found])
        for each in found:
            check_resumed(each["runs"])
            check_predicted(each, batching)
            assert each["stats"]["native"]
            assert each["leak"] < 1e-5
            for batch in each["runs"]["0"]["seen"]:
                check_packed(batch) if batching == "pack" else check_padded(batch)
                assert batching != "max_tokens" or np.size(batch["input_ids"]) <= 24
    for results in ranks:
        for name, runs in results["resumed"].items():
            check_resumed(runs, name)
        for found, expected in results["classified"]["losses"].values():
            assert found == pytest.approx(expected, rel=1e-5)
        for words, message in results["refused"].items():
            assert words in message
        assert results["classified"]["steps"] == [[6, False], [1, True]]
    for name in ("own collator", "undispatched"):
        check_epochs([results["resumed"][name]["0"]["seen"] for results in ranks])
    for name in ("transformers", "trl"):
        rows = [row for seen in reports(tmp_path / name) for batch in seen for row in batch]
        assert set(sum(rows, [])) >= tokens(TRAIN).keys()


def check_epochs(ranks):
    """In both epochs the ranks have all tokens, and share at most one sample for the tail."""
    first, second = ranks
    assert len(first) == len(second)
    half = len(first) // 2
    assert first[:half] != first[half:]
    for steps in (slice(half), slice(half, None)):
        rows = [row for batch in first[steps] + second[steps] for row in batch["input_ids"]]
        seen = collections.Counter(token for token in sum(rows, []) if token not in (0, PAD))
        assert not tokens(TRAIN) - seen
        assert (seen - tokens(TRAIN)).total() <= 24


def check_resumed(runs, name=None):
    whole = runs["0"]
    # Two batches make a step, but the seventh of an epoch is alone.
    batches = {"0": 0, "2": 4, "4": 7, "6": 11} if name == "accumulating" else {}
    for step, run in runs.items():
        rest = whole["seen"][batches.get(step, int(step)) :]
        assert len(run["seen"]) == len(rest) > 0, (name, step)
        # Accelerate pads a dispatched epoch's last step from the first that it has read.
        pairs = zip(run["seen"], rest, strict=True)
        assert sum(a != b for a, b in pairs) <= (name == "dispatched"), (name, step)
        assert name == "dispatched" or run["weights"] == whole["weights"], (name, step)


def check_predicted(found, batching):
    rows = [[n for n in row if n != IGNORED] for row in found["predicted"]["labels"]]
    expected = [document(number) for number in range(VAL)]
    assert (
        found["evaluated"]["eval_rows"] == found["predicted"]["metrics"]["test_rows"] == len(rows)
    )
    if batching == "pack":
        # The first token of each document and of each row has no label.
        stream = sum(expected, [])
        labelled = [n for at, n in enumerate(stream) if at % 8 and stream[at - 1] == n]
        assert sum(rows, []) == labelled
    else:
        assert (rows if batching == "pad" else sorted(rows)) == expected


def check_padded(batch):
    assert batch.keys() == {"input_ids", "labels", "attention_mask"}
    for row, labels, mask in zip(
        batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True
    ):
        own = document(row[0] - 1)
        padding = len(row) - len(own)
        assert row == own + [PAD] * padding
        assert labels == own + [IGNORED] * padding
        assert mask == [1] * len(own) + [0] * padding
    assert any(PAD not in row for row in batch["input_ids"])


def check_packed(batch):
    assert "attention_mask" not in batch
    ([row], [labels], [positions]) = batch["input_ids"], batch["labels"], batch["position_ids"]
    ends = batch["cu_seq_lens_q"]
    assert ends == batch["cu_seq_lens_k"]
    assert (ends[0], ends[-1]) == (0, len(row))
    assert batch["max_length_q"] == batch["max_length_k"] == max(np.diff(ends))
    for start, end in itertools.pairwise(ends):
        (token,) = set(row[start:end])
        assert positions[start:end] == list(range(end - start))
        rest = [IGNORED if token == PAD else token] * (end - start - 1)
        assert labels[start:end] == [IGNORED, *rest]
