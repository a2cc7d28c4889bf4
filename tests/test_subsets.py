"""Subsets, splits, and what samples say about themselves."""

import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import decodes, ids, rank_loaders, shuffled_mixture, write
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset, train_test_split
from shmstream.errors import ConfigError


def read(dataset):
    return ids(StreamingDataLoader(dataset, 7))


ANY_SLICE = st.slices(103)
ANY_LIST = st.lists(st.integers(0, 102), min_size=1)


@settings(max_examples=60)
@given(ANY_SLICE | ANY_LIST, st.slices(30), st.booleans())
def test_a_subset_of_a_subset(plain, outer, inner, shuffle):
    expected = np.arange(103)[outer][inner].tolist()
    dataset = StreamingDataset(plain, shuffle=shuffle)
    if not expected:
        with pytest.raises(ConfigError, match="at least one"):
            dataset.subset(outer).subset(inner)
        return
    subset = pickle.loads(pickle.dumps(dataset.subset(outer).subset(inner)))
    assert len(subset) == subset.num_samples == len(expected)
    assert [sample["id"] for sample in subset[:]] == expected
    assert sorted(read(subset)) == sorted(expected) if shuffle else read(subset) == expected
    with pytest.raises(IndexError):
        subset[len(expected)]


@pytest.mark.parametrize(
    "chosen", [range(390, 600, 7), np.arange(390, 600, 7), torch.arange(390, 600, 7)]
)
def test_a_subset_across_streams(sources, chosen):
    dataset = shuffled_mixture(sources)
    assert sorted(read(dataset.subset(chosen))) == [sample["id"] for sample in dataset[chosen]]


@pytest.mark.parametrize(
    ("chosen", "error"),
    [
        ([103], IndexError),
        ([-1], IndexError),
        (range(200), IndexError),
        ([], ConfigError),
        ([0.5], ConfigError),
        ([True], ConfigError),
        (3, ConfigError),
    ],
)
def test_impossible_subsets(plain, chosen, error):
    with pytest.raises(error):
        StreamingDataset(plain).subset(chosen)


def test_a_range_reads_only_its_shards(packed):
    subset = StreamingDataset(packed, shuffle=True).subset(range(250, 450))
    assert sorted(read(subset)) == list(range(250, 450))
    assert decodes() == 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_splits_are_disjoint_on_any_ranks(sources, shuffle):
    def part(number, seed=42, **options):
        dataset = shuffled_mixture(sources, tail="exact", **options)
        return train_test_split(dataset, [0.7, 0.2, 0.1], seed, shuffle)[number]

    parts = [sorted(read(part(number))) for number in range(3)]
    assert list(map(len, parts)) == [491, 140, 70]
    assert sorted(itertools.chain(*parts)) == sorted(read(shuffled_mixture(sources)))
    loaders = rank_loaders(functools.partial(part, 1, shuffle_seed=1), 3, 4)
    assert sorted(itertools.chain(*map(ids, loaders))) == parts[1]
    assert (sorted(read(part(1, seed=7))) != parts[1]) == shuffle
    assert len({number // 10 for number in parts[2] if number < 1000}) == (40 if shuffle else 4)


def test_a_split_keeps_the_weights_and_resumes(sources):
    def train():
        return train_test_split(
            shuffled_mixture(sources[:2], "proportion", [1, 1], epoch_size=200), [0.5, 0.1]
        )[0]

    expected, saving = read(train()), StreamingDataLoader(train(), 7)
    assert sum(number < 1000 for number in expected) == len(expected) // 2 == 50
    seen, resumed = ids(itertools.islice(saving, 3)), train()
    resumed.load_state_dict(saving.state_dict())
    assert seen + read(resumed) == expected


@pytest.mark.parametrize("splits", [[0.8, 0.3], [-0.1, 0.5], [], [0.999, 0.001]])
def test_impossible_splits(plain, splits):
    with pytest.raises(ConfigError, match=r"split|empty"):
        train_test_split(StreamingDataset(plain), splits)


class Labelled(StreamingDataset):
    def __init__(self, path):
        self.shuffle = False
        super().__init__(path, shuffle=True)
        self.labels = [-number for number in range(103)]

    def __getitem__(self, at):
        return super().__getitem__(at) | {"label": self.labels[at]}

    def __iter__(self):
        return (sample | {"passed": True} for sample in super().__iter__())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subset_keeps_overrides(plain, workers):
    subset = Labelled(plain).subset(range(50, 70))
    loader = StreamingDataLoader(subset, 8, num_workers=workers)
    first, second = list(loader), list(loader)
    assert ids(first) != ids(second)
    assert sorted(ids(first)) == list(range(50, 70))
    assert all((batch["label"] == -batch["id"]).all() and batch["passed"].all() for batch in first)
    assert subset[0]["label"] == -50


class Overriding(StreamingDataset):
    def get_item(self, sample_id):
        return super().get_item(sample_id)


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        (StreamingDataset, StreamingDataLoader),
        (StreamingDataset, DataLoader),
        (Overriding, DataLoader),
    ],
)
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 8), (3, 8), (4, 25), (7, 2), (200, 1)])
def test_only_repeats_are_flagged_as_padding(plain, kind, loader, world_size, batch_size):
    real, total = [], 0
    for rank in range(world_size):
        dataset = kind(plain, shuffle=True, sample_info=True, rank=rank, world_size=world_size)
        for batch in loader(dataset, batch_size):
            assert batch["_id"].equal(batch["id"])
            real += batch["_id"][~batch["_is_padding"]].tolist()
            total += len(batch["_id"])
    assert sorted(real) == list(range(103))
    assert total == -(-103 // world_size) * world_size


def test_samples_name_their_stream(sources):
    dataset = shuffled_mixture(sources, sample_info=True)
    for batch in StreamingDataLoader(dataset, 50):
        assert batch["_stream"].equal(batch["id"] // 1000)
        assert [sample["id"] for sample in dataset[batch["_id"]]] == batch["id"].tolist()


def test_sample_info_hides_no_column(tmp_path):
    directory = write(tmp_path / "d", {"_id": "int"}, [{"_id": 5}])
    with pytest.raises(ConfigError, match="_id"):
        StreamingDataset(directory, sample_info=True)
