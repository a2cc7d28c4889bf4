"""Packing and token budgets."""

import itertools
import json
import sysconfig
from collections import Counter
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import PIL.Image
import pytest
import torch
from servers import backdate
from support import assert_same, bytes_read, rank_loaders, write
from torch.utils.data import DataLoader

import shmstream
from shmstream import (
    CombinedStreamingDataset,
    Pack,
    Pad,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
    errors,
    merge_index,
    train_test_split,
)
from shmstream._reader import _lengths

# A token tells its document and its place there. Padding is 0.
STRIDE = 1000


def document(number, length):
    return np.arange(length, dtype=np.int32) + 1 + STRIDE * number


def write_documents(directory, sizes, first=0, **options):
    samples = ({"id": n, "tokens": document(n, size)} for n, size in enumerate(sizes, first))
    columns = {"id": "int", "tokens": "ndarray:int32"}
    return write(directory, columns, samples, **({"size_limit": 4000} | options))


def all_tokens(sizes, first=0):
    return [token for n, size in enumerate(sizes, first) for token in document(n, size).tolist()]


def spread(count):
    return [(n * n * 7 + n) % 150 + 1 for n in range(count)]


def unchanged(sample):
    return sample


def tokens_of(batches):
    """Without the padding and the repeats."""
    kept = [batch["tokens"][~batch["_is_padding"]].flatten() for batch in batches]
    return [token for tokens in kept for token in tokens.tolist() if token]


def rows_by_step(loaders, steps=None):
    ranks = [[b["tokens"].tolist() for b in itertools.islice(each, steps)] for each in loaders]
    return [sorted(itertools.chain(*step)) for step in zip(*ranks, strict=True)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("corpus"), spread(2000))


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    sizes=st.lists(st.sampled_from([0, 1, 3, 16, 17, 999]), min_size=1, max_size=40).filter(any),
    options=st.sampled_from([{"pack": 1}, {"pack": 16}, {"max_tokens": 1}, {"max_tokens": 40}]),
    world_size=st.integers(1, 4),
    shuffle=st.booleans(),
)
def test_equal_steps_an_exact_length_and_every_token(
    tmp_path_factory, sizes, options, world_size, shuffle
):
    path = write_documents(tmp_path_factory.mktemp("d"), sizes)

    def make(**ranks):
        return StreamingDataset(path, shuffle=shuffle, sample_info=True, **options, **ranks)

    loaders = rank_loaders(make, world_size, 37 if "pack" in options else None)
    for _ in range(2):
        ranks = [list(loader) for loader in loaders]
        assert {len(batches) for batches in ranks} == set(map(len, loaders)) == {len(ranks[0])}
        assert sorted(tokens_of(itertools.chain(*ranks))) == all_tokens(sizes)
    if "max_tokens" in options:
        batches = [batch for batch in itertools.chain(*ranks) if not batch["_is_padding"].any()]
        assert sorted(n for batch in batches for n in batch["id"]) == list(range(len(sizes)))
        assert all(
            b["tokens"].numel() <= options["max_tokens"] or len(b["id"]) == 1 for b in batches
        )


def test_rows_positions_and_boundaries(tmp_path):
    path = write_documents(tmp_path, [3, 0, 6, 2])
    dataset = StreamingDataset(path, pack=4, ragged=Pad(-1), dtypes={"tokens": "int64"})
    expected = {
        "tokens": torch.tensor([[1, 2, 3, 2001], [2002, 2003, 2004, 2005], [2006, 3001, 3002, -1]]),
        "position_ids": torch.tensor([[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 1, 0]]),
        "tokens_lengths": torch.tensor([4, 4, 3]),
        "tokens_offsets": torch.tensor([0, 3, 4, 8, 9, 11, 12]).int(),
        "tokens_max_length": 4,
    }
    assert_same(list(StreamingDataLoader(dataset, 3)), [expected])
    assert (len(dataset), dataset.size, dataset[2]["tokens"].tolist()[-1]) == (3, 4, 2006)


def test_with_the_next_token_every_token_is_a_label_once(corpus):
    dataset = StreamingDataset(corpus, pack=Pack(5000, next_token=True))
    (batch,) = StreamingDataLoader(dataset, len(dataset))
    assert (batch["tokens"].shape[1], batch["position_ids"].shape[1]) == (5001, 5000)
    assert torch.equal(batch["tokens"][1:, 0], batch["tokens"][:-1, -1])
    labels = batch["tokens"][:, 1:].flatten()
    assert labels[labels > 0].tolist() == all_tokens(spread(2000))[1:]
    assert batch["tokens_offsets"][-1] == batch["position_ids"].numel()


def test_a_document_that_is_longer_than_several_rows(tmp_path):
    (batch,) = StreamingDataLoader(
        StreamingDataset(write_documents(tmp_path, [15_000]), pack=5000), 3
    )
    assert torch.equal(batch["tokens"].flatten(), torch.arange(1, 15_001).int())
    assert torch.equal(batch["position_ids"], torch.arange(5000).expand(3, -1))


def test_columns_are_packed_together(tmp_path):
    columns = {"tokens": "ndarray:uint16", "labels": "ndarray:int32"}
    samples = [{"tokens": [1, 2], "labels": [3, 4]}, {"tokens": [5], "labels": [6]}]
    options = {"pack": 4, "length_column": "tokens", "ragged": {"labels": Pad(-100)}}
    (row,) = StreamingDataset(write(tmp_path / "a", columns, samples), **options)
    assert (row["tokens"].tolist(), row["labels"].tolist()) == ([1, 2, 5, 0], [3, 4, 6, -100])
    samples[1]["labels"] = [6, 7]
    with pytest.raises(errors.CorruptDataError, match=r"sample 1 .*'?labels.* length 2, not 1"):
        list(StreamingDataset(write(tmp_path / "b", columns, samples), **options))


@pytest.mark.parametrize("options", [{"pack": Pack(64, next_token=True)}, {"max_tokens": 2000}])
def test_every_path_gives_the_same_batches(corpus, options):
    def make(**more):
        return StreamingDataset(corpus, shuffle=True, sample_info=True, **options, **more)

    size = 40 if "pack" in options else None
    native = list(StreamingDataLoader(make(), size))
    for workers in (0, 2):
        loader = StreamingDataLoader(make(transform=unchanged), size, num_workers=workers)
        assert_same(list(loader), native)
    dataset = make()
    collate_fn = dataset.collate if size else None
    assert_same(list(DataLoader(dataset, size, num_workers=2, collate_fn=collate_fn)), native)


def test_a_budget_makes_its_own_batches(corpus):
    dataset = StreamingDataset(corpus, max_tokens=500, ragged=Pad(multiple=64))
    assert {batch["tokens"].shape for batch in dataset} >= {(2, 192), (3, 128), (7, 64)}
    assert sum(StreamingDataLoader(dataset, collate_fn=len)) == 2000
    for use in (lambda: StreamingDataLoader(dataset, 4), lambda: list(DataLoader(dataset))):
        with pytest.raises(errors.ConfigError, match="batch_size=None"):
            use()


@pytest.mark.parametrize("options", [{"pack": 512}, {"max_tokens": 512}])
def test_groups_mix_shards_and_differ_in_each_epoch(corpus, options):
    dataset = StreamingDataset(corpus, shuffle=True, **options)
    first, second = (
        {frozenset((item["tokens"][item["tokens"] > 0] // STRIDE).tolist()) for item in dataset}
        for _ in range(2)
    )
    assert len(first & second) < len(first) / 10
    # A shard holds about twelve documents.
    assert np.median([max(group) - min(group) for group in first]) > 200


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"pack": 128}, {"max_tokens": 4000}])
def test_resuming_in_mid_epoch(corpus, options, workers):
    def make():
        dataset = StreamingDataset(corpus, shuffle=True, transform=unchanged, **options)
        return StreamingDataLoader(dataset, 30 if "pack" in options else None, num_workers=workers)

    straight, stopped, resumed = make(), make(), make()
    expected = rows_by_step([straight]) + rows_by_step([straight])
    seen = rows_by_step([stopped], 13)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert seen + rows_by_step([resumed]) + rows_by_step([resumed]) == expected
    with pytest.raises(errors.CheckpointError, match="another pack or max_tokens"):
        StreamingDataset(corpus, shuffle=True, pack=127).load_state_dict(stopped.state_dict())


def test_a_budget_resumes_on_other_ranks(corpus):
    def make(**ranks):
        return StreamingDataset(corpus, shuffle=True, max_tokens=900, sample_info=True, **ranks)

    before = rank_loaders(make, 4, None)
    seen = [batch for loader in before for batch in itertools.islice(loader, 9)]
    seen += [b for loader in rank_loaders(make, 3, None, before[0].state_dict()) for b in loader]
    assert sorted(tokens_of(seen)) == all_tokens(spread(2000))


def test_a_remote_mixture_by_tokens_is_packed_and_resumed_on_other_ranks(store, bucket):
    """The streams' documents differ tenfold in length."""
    write_documents(bucket / "long", [400] * 100, compression="zstd", size_limit=20_000)
    write_documents(bucket / "short", [40] * 900, first=1000, size_limit=20_000)
    backdate(bucket)
    shares = {"long": 0.75, "short": 0.25}

    def make(**ranks):
        streams = [Stream(remote=f"s3://bucket/{n}", proportion=p) for n, p in shares.items()]
        return StreamingDataset(streams=streams, shuffle=True, pack=32, **ranks)

    expected = rows_by_step(rank_loaders(make, 1, 24), 60)
    before = rank_loaders(make, 2, 12)
    seen = rows_by_step(before, 25)
    assert seen + rows_by_step(rank_loaders(make, 3, 8, before[1].state_dict()), 35) == expected
    for step in expected:
        tokens = Counter(token < 1000 * STRIDE for row in step for token in row if token)
        assert abs(tokens[True] / tokens.total() - 0.75) < 0.05


def test_splits_and_combinations_divide_documents(corpus):
    dataset = StreamingDataset(corpus, shuffle=True, pack=100, sample_info=True)
    parts = train_test_split(dataset, [0.8, 0.2])
    for _ in range(2):
        seen = [tokens_of(StreamingDataLoader(part, 9)) for part in parts]
        assert [len({token // STRIDE for token in tokens}) for tokens in seen] == [1600, 400]
    combined = StreamingDataLoader(CombinedStreamingDataset(parts), 9)
    assert sorted(tokens_of(combined)) == all_tokens(spread(2000))


def test_padding_waste_on_real_text(tmp_path):
    """The paragraphs of Python's standard library, with bytes as tokens."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [text for file in files for text in file.read_bytes().split(b"\n\n\n")]
    samples = ({"tokens": np.frombuffer(text, np.uint8)} for text in texts)
    path = write(tmp_path, {"tokens": "ndarray:uint8"}, samples, size_limit="256kb")
    for options, size, most in [({"max_tokens": 16_384}, None, 0.05), ({"pack": 2048}, 8, 0.01)]:
        batches = list(StreamingDataLoader(StreamingDataset(path, shuffle=True, **options), size))
        assert sum(int(batch["tokens_lengths"].sum()) for batch in batches) == sum(map(len, texts))
        waste = 1 - sum(map(len, texts)) / sum(batch["tokens"].numel() for batch in batches)
        print(options, f"{waste:.2%}")
        assert waste < most


def test_a_stored_column_is_never_hidden(tmp_path):
    columns = dict.fromkeys(("x", "position_ids", "x_lengths"), "ndarray:int32")
    path = write(tmp_path, columns, [{name: [1] for name in columns}])
    for other in ("position_ids", "x_lengths"):
        with pytest.raises(errors.ConfigError, match=f"would hide the column '{other}'"):
            StreamingDataset(path, pack=4, length_column="x", columns=["x", other])


def test_the_length_of_anything_that_numpy_takes(tmp_path):
    path = write(tmp_path, {"x": "ndarray:uint8"}, [{"x": PIL.Image.new("L", (3, 5))}])
    assert lengths_found(path, "x") == [5]


def lengths_found(path, column="tokens"):
    (found,) = StreamingDataset(path, max_tokens=9, length_column=column)._core.selected.lengths
    return found.tolist()


@pytest.fixture
def no_scan(monkeypatch):
    """As for a corpus that is too large to read at start-up."""
    monkeypatch.setattr(_lengths, "_MAX_SCANNED_BYTES", 0)


def test_lengths_are_recorded_and_merged(tmp_path, no_scan):
    for part, sizes in enumerate([[5, 0, 70_000], [], [9]]):
        write_documents(tmp_path / str(part), sizes, compression="zstd")
    merge_index(tmp_path)
    before = bytes_read()
    assert lengths_found(tmp_path) == [5, 0, 70_000, 9]
    assert bytes_read() - before < 50_000


@pytest.mark.parametrize("rest", [(), (3,), (300,)])
def test_lengths_come_from_the_shards_tables(tmp_path, no_scan, rest):
    sizes = [256, 0, 1, 255, 257, 254] + [65_535, 65_536] * (rest != (300,))
    samples = ({"id": 1, "x": np.zeros((size, *rest), np.uint8)} for size in sizes)
    path = write(tmp_path, {"id": "int", "x": "ndarray:uint8"}, samples, size_limit=1000)
    (path / "lengths.npz").unlink()
    assert lengths_found(path, "x") == sizes


@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 broken", "other"])
def test_lengths_that_cannot_be_had_cheaply(tmp_path, monkeypatch, content):
    path = write_documents(tmp_path / "d", [3, 4], compression="zstd")
    if content == "other":
        content = (write_documents(tmp_path / "other", [4, 4]) / "lengths.npz").read_bytes()
    (path / "lengths.npz").unlink() if content is None else (path / "lengths.npz").write_bytes(
        content
    )
    assert lengths_found(path) == [3, 4]
    monkeypatch.setattr(_lengths, "_MAX_SCANNED_BYTES", 0)
    with pytest.raises(errors.ConfigError, match=r"call shmstream\.record_lengths\("):
        lengths_found(path)
    shmstream.record_lengths(path, "tokens")
    assert lengths_found(path) == [3, 4]


def test_lengths_of_other_data_with_the_same_sizes_are_found_out(tmp_path):
    other = write_documents(tmp_path / "other", [4, 3])
    (other / "lengths.npz").replace(write_documents(tmp_path / "d", [3, 4]) / "lengths.npz")
    with pytest.raises(errors.CorruptDataError, match=r"lengths\.npz must be of this data"):
        list(StreamingDataset(tmp_path / "d", pack=5))


def recorded_groups(directory, version):
    # Without checksums, so that the shards do not depend on the writer's defaults.
    corpus = write_documents(directory, spread(2000), hashes=["xxh3_64"])

    def first_tokens(shuffle, epoch, **options):
        dataset = StreamingDataset(corpus, shuffle=shuffle, order_version=version, **options)
        dataset.set_epoch(epoch)
        items = itertools.islice(dataset, 0, None, 97)
        return [len(dataset), *(int(item["tokens"].sum()) for item in items)]

    cases = itertools.product(
        [{"pack": 50}, {"max_tokens": 200}], [(False, 0), (True, 0), (True, 3)]
    )
    return {str(case): first_tokens(*case[1], **case[0]) for case in cases}


@pytest.mark.parametrize("version", [1, 2])
def test_the_groups_never_change(tmp_path, version):
    """Checkpoints depend on them, so the files are never recorded again."""
    recorded = Path(__file__).with_name(f"recorded-groups-v{version}.json")
    assert recorded_groups(tmp_path, version) == json.loads(recorded.read_text())
