"""An operation whose results vary in size: text becomes an array of its code points."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, write

from shmstream import Concat, Pad, StreamingDataLoader, StreamingDataset, errors
from shmstream._columns._column_options import ColumnOptions
from shmstream._columns._operations import Operation
from shmstream._loader import _delivery

TEXTS = ["", "a", "naïve", "日本語 🙂", "long " * 900, "xy", "z"] * 5


@dataclasses.dataclass(frozen=True)
class CodePoints(Operation):
    name = "code_points"


@pytest.fixture(autouse=True)
def _text_as_code_points(monkeypatch):
    chosen = ColumnOptions.operations
    monkeypatch.setattr(ColumnOptions, "operations", lambda o: chosen(o) | {"text": CodePoints()})


def code_points(text):
    return np.array(list(map(ord, text)), np.int32)


def write_texts(directory, texts, encoding="str"):
    samples = ({"id": number, "text": text} for number, text in enumerate(texts))
    return write(directory, {"id": "int", "text": encoding}, samples, size_limit=6000)


def write_lines(path, texts):
    path.write_text("\n".join(json.dumps({"id": n, "text": t}) for n, t in enumerate(texts)))
    return path


@pytest.fixture(params=["mds", "jsonl"])
def source(request, tmp_path):
    if request.param == "mds":
        return write_texts(tmp_path / "texts", TEXTS)
    return write_lines(tmp_path / "texts.jsonl", TEXTS)


def test_samples_and_lists_hold_the_results(source):
    expected = [{"id": number, "text": code_points(text)} for number, text in enumerate(TEXTS)]
    dataset = StreamingDataset(source)
    assert_same(list(dataset), expected)
    assert_same(dataset[:], expected)
    assert_same(list(pickle.loads(pickle.dumps(dataset))), expected)
    lists = list(StreamingDataLoader(dataset, 5, collate_fn=list))
    assert_same(lists, [expected[start : start + 5] for start in range(0, len(TEXTS), 5)])


@pytest.mark.parametrize("choice", [Pad(-1, 8), Concat()])
@pytest.mark.parametrize("is_named", [True, False])
def test_results_are_padded_and_concatenated(source, choice, is_named):
    options = {"shuffle": True, "ragged": {"text": choice} if is_named else choice}
    batches = list(StreamingDataLoader(StreamingDataset(source, **options), 4))
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == [*range(len(TEXTS))]
    for batch in batches:
        own = [torch.from_numpy(code_points(TEXTS[number])) for number in batch["id"]]
        lengths = torch.tensor(list(map(len, own)))
        if choice == Concat():
            assert_same(batch["text"], torch.cat(own))
            assert batch["text_offsets"].tolist() == [0, *lengths.cumsum(0).tolist()]
        else:
            padded = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-1)
            padded = torch.nn.functional.pad(padded, (0, -padded.shape[1] % 8), value=-1)
            assert_same([batch["text"], batch["text_lengths"]], [padded, lengths])
    transformed = StreamingDataset(source, transform=dict, **options)
    assert_same(list(StreamingDataLoader(transformed, 4)), batches)


def test_results_go_into_the_tensors_that_the_loader_allocates(source, monkeypatch):
    allocated = []

    class Gpu(_delivery.Gpu):
        def __init__(self, _device):
            pass

        is_available = staticmethod(lambda: True)
        pin = staticmethod(lambda value: value)

        def empty(self, shape, dtype):
            allocated.append(torch.full(shape, 77, dtype=getattr(torch, dtype)))
            return allocated[-1]

    monkeypatch.setattr(_delivery, "Gpu", Gpu)
    dataset = StreamingDataset(source, ragged="pad")
    pinned = list(StreamingDataLoader(dataset, 7, pin_memory=True))
    assert_same(pinned, list(StreamingDataLoader(dataset, 7)))
    assert all(any(batch["text"] is tensor for tensor in allocated) for batch in pinned)


def test_results_of_one_length_stack_without_a_choice(tmp_path):
    dataset = StreamingDataset(write_texts(tmp_path, ["ab", "éü", "abc"]))
    assert next(iter(StreamingDataLoader(dataset, 2)))["text"].tolist() == [[97, 98], [233, 252]]
    with pytest.raises(errors.CollateError, match=r"ragged=\{'text': 'pad'\}"):
        next(iter(StreamingDataLoader(StreamingDataset(tmp_path), 3)))


def test_a_null_stays_a_null_between_results(tmp_path):
    path = write_lines(tmp_path / "texts.jsonl", ["abc", None, "d"])
    texts = [sample["text"] for sample in StreamingDataset(path)]
    assert_same(texts, [code_points("abc"), None, code_points("d")])
    with pytest.raises(errors.CollateError, match="sample 1 has a null"):
        list(StreamingDataLoader(StreamingDataset(path, ragged="pad"), 3))


def test_errors_name_the_column_and_the_sample(tmp_path):
    with pytest.raises(errors.ConfigError, match='"text" is bytes, not text'):
        StreamingDataset(write_texts(tmp_path / "bytes", [b"a"], "bytes"))
    dataset = StreamingDataset(write_texts(tmp_path / "damaged", ["a", b"\xff"]), ragged="pad")
    with pytest.raises(errors.CorruptDataError, match=r'sample 1 .* "text" is not text'):
        list(StreamingDataLoader(dataset, 2))
