"""The dataset by itself: arguments, indexing, hooks and order."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import batch_ids, ids, write, write_numbered
from torch.utils.data import DataLoader

from shmstream import ShmStreamError, Stream, StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError, UsageError


def sample_ids(dataset):
    return [sample["id"] for sample in dataset]


def test_indexing(plain):
    dataset = StreamingDataset(plain, shuffle=True, rank=1, world_size=2)
    assert (len(dataset), dataset.size, dataset.num_samples) == (52, 103, 103)
    for at in (7, np.int32(7), torch.tensor(7), np.array(7), 7 - 103):
        assert dataset[at]["id"] == 7
    assert sample_ids(dataset[100::-40]) == [100, 60, 20]
    assert sample_ids(dataset[np.array([3, 99])]) == [3, 99]
    assert [sample_ids(part) for part in dataset[[[1], [2, -1]]]] == [[1], [2, 102]]
    for at in (103, -104, 2**70):
        with pytest.raises(IndexError, match=f"no sample {at}"):
            dataset[at]
    for at in (1.0, "id"):
        with pytest.raises(TypeError):
            dataset[at]


def test_samples_are_writable_copies(plain):
    dataset = StreamingDataset(plain)
    first, second, *_ = dataset
    first["x"][:] = -1
    assert first["x"].base is None
    assert (second["x"].tolist(), dataset[0]["x"].tolist()) == ([1, 2, 3, 4], [0, 1, 2, 3])


def test_columns_are_chosen_and_ordered(plain):
    assert list(StreamingDataset(plain, columns=["x", "id"])[0]) == ["x", "id"]
    with pytest.raises(ConfigError, match=r'no column "y".*"id", "x"'):
        StreamingDataset(plain, columns=["y"])


def test_mosaics_names_for_the_source(plain, tmp_path):
    for source in (
        {"local": plain},
        {"remote": str(plain), "local": tmp_path / "unused"},
        {"local": plain.parent, "split": plain.name},
        {"streams": [Stream(local=plain.parent)], "split": plain.name},
    ):
        assert sample_ids(StreamingDataset(**source)) == list(range(103))


def test_a_relative_path_survives_chdir_and_pickling(plain, monkeypatch):
    monkeypatch.chdir(plain.parent)
    dataset = StreamingDataset(plain.name, shuffle=True)
    dataset.set_epoch(4)
    os.chdir("/")
    copies = [pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)]
    assert [sample_ids(each) for each in copies] == [sample_ids(dataset)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"shuffle_seed": -1},
        {"shuffle_algo": "quick"},
        {"shuffle_block_size": 0},
        {"num_canonical_nodes": 10**9},
        {"tail": "wrap"},
        {"columns": "id"},
        {"columns": []},
        {"transform": 3},
        {"rank": 1},
        {"rank": 2, "world_size": 2},
        {"shm_limit": "lots"},
        {"shm_limit": -1},
        {"streams": []},
        {"remote": "elsewhere"},
    ],
    ids=str,
)
def test_an_impossible_argument_is_named(plain, options):
    with pytest.raises(ValueError, match=next(iter(options))) as raised:
        StreamingDataset(plain, **options)
    assert isinstance(raised.value, ShmStreamError)


class Doubled(StreamingDataset):
    def get_item(self, sample_id):
        return {"id": 2 * super().get_item(sample_id)["id"]}


class Shifted(Doubled):
    def __getitem__(self, at):
        return {"id": super().__getitem__(at)["id"] + 1}


class Negated(StreamingDataset):
    def __iter__(self):
        for sample in super().__iter__():
            yield {"id": -sample["id"]}


def add_thousand(sample):
    return {"id": sample["id"] + 1000}


@pytest.mark.parametrize(
    ("kind", "transform", "expected"),
    [
        (StreamingDataset, add_thousand, lambda n: n + 1000),
        (Doubled, None, lambda n: 2 * n),
        (Shifted, add_thousand, lambda n: 2 * n + 1000 + 1),
        (Negated, None, lambda n: -n),
    ],
)
@pytest.mark.parametrize("loader", [DataLoader, StreamingDataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_hooks_are_honoured_on_every_path(packed, kind, transform, expected, loader, workers):
    order = ids(DataLoader(StreamingDataset(packed, shuffle=True), 500))
    dataset = kind(packed, shuffle=True, transform=transform)
    read = torch.cat([batch["id"] for batch in loader(dataset, 500, num_workers=workers)])
    assert read.tolist() == [expected(number) for number in order]
    assert dataset[5]["id"] == (5 if kind is Negated else expected(5))


def test_a_subclass_may_keep_its_own_transform(plain):
    class Vision(StreamingDataset):
        def __getitem__(self, at):
            return self.transform(super().__getitem__(at))

    dataset = Vision(plain)
    dataset.transform = add_thousand
    assert sample_ids(dataset) == list(range(1000, 1103))


def test_stop_iteration_in_a_transform_cannot_shorten_the_epoch(plain):
    with pytest.raises(UsageError, match="StopIteration"):
        list(StreamingDataset(plain, transform=lambda sample: next(iter(()))))


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=20),
    world_size=st.integers(1, 9),
    batch_size=st.integers(1, 7),
    tail=st.sampled_from(["pad", "drop", "exact"]),
    drop_last=st.booleans(),
    order=st.fixed_dictionaries(
        {"shuffle": st.booleans()},
        optional={
            "shuffle_algo": st.just("naive"),
            "shuffle_block_size": st.integers(1, 20),
            "num_canonical_nodes": st.integers(1, 5),
        },
    ),
)
def test_ranks_share_out_an_epoch(
    tmp_path_factory, sizes, world_size, batch_size, tail, drop_last, order
):
    count = sum(sizes)
    directory = write_numbered(tmp_path_factory.mktemp("sizes"), count, sizes)
    ranks = []
    for rank in range(world_size):
        dataset = StreamingDataset(directory, rank=rank, world_size=world_size, tail=tail, **order)
        stock = DataLoader(dataset, batch_size, drop_last=drop_last)
        native = StreamingDataLoader(dataset, batch_size, drop_last=drop_last)
        ranks.append(batch_ids(stock))
        dataset.set_epoch(0)
        assert batch_ids(native) == ranks[-1]
        assert len(stock) == len(native) == len(ranks[-1])
    if tail != "exact":
        assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    seen = [number for batches in ranks for batch in batches for number in batch]
    if tail == "drop":
        assert len(seen) == len(set(seen)) == count - count % (world_size * batch_size)
    elif not drop_last:
        assert set(seen) == set(range(count))
        assert len(seen) == count + (-count % world_size if tail == "pad" else 0)


def test_the_seed_and_the_epoch_decide_the_order(plain):
    def order(seed, epoch):
        dataset = StreamingDataset(plain, shuffle=True, shuffle_seed=seed)
        dataset.set_epoch(epoch)
        return tuple(sample_ids(dataset))

    assert order(1, 2) == order(1, 2)
    assert len({order(1, 2), order(2, 1), order(1, 1), tuple(range(103))}) == 4


@pytest.mark.parametrize("shards", [1, 16, 64, 400])
def test_batches_of_sorted_data_are_well_mixed(tmp_path, shards):
    count = 32_000
    labels = ({"label": number * 100 // count} for number in range(count))
    write(tmp_path / "d", {"label": "int"}, labels, size_limit=220 + 12 * count // shards)
    loader = StreamingDataLoader(StreamingDataset(tmp_path / "d", shuffle=True), 64)
    classes = [len(batch["label"].unique()) for batch in loader]
    uniform = 100 * (1 - 0.99**64)
    for stretch in (classes[:25], classes[240:265], classes[-25:]):
        assert np.mean(stretch) > 0.8 * uniform


def test_streams_are_mixed_by_size_throughout(tmp_path):
    small = write_numbered(tmp_path / "small", 100, 10)
    large = write_numbered(tmp_path / "large", 300, 40, first=100, compression="gz")
    dataset = StreamingDataset(streams=[Stream(local=small), Stream(local=large)], shuffle=True)
    batches = batch_ids(StreamingDataLoader(dataset, 8))
    assert sorted(number for batch in batches for number in batch) == list(range(400))
    assert {sum(number < 100 for number in batch) for batch in batches} == {2}
    assert dataset[250]["id"] == 250


@pytest.mark.parametrize("width", [1024, 100_000])
def test_large_arrays_stay_as_they_are_and_apart(tmp_path, width):
    dataset = StreamingDataset(write_numbered(tmp_path / "d", 24, 12, width=width))
    listed = sum(StreamingDataLoader(dataset, 4, collate_fn=list), [])
    for samples in (listed, list(dataset), dataset[:]):
        for sample in samples:
            sample["x"] -= sample["id"]
        assert all((sample["x"] == np.arange(width)).all() for sample in samples)
