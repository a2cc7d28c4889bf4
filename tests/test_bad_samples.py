"""Which samples take the place of bad ones."""

import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import batch_ids, global_batches, ids, rank_loaders, shuffled_mixture
from torch.utils.data import DataLoader

from shmstream import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset


def failing_on(bad):
    def transform(sample):
        if sample["id"] in bad:
            raise ValueError("a bad sample")
        return sample

    return transform


@settings(max_examples=15)
@given(
    bad=st.sets(st.integers(0, 102), max_size=60) | st.just(set(range(70))),
    batch_size=st.integers(1, 12),
    shuffle=st.booleans(),
)
def test_replacements_are_good_no_twins_and_the_same_on_any_workers(
    plain, bad, batch_size, shuffle
):
    def read(kind, workers=0):
        options = {"transform": failing_on(bad), "max_bad_samples": len(bad), "shuffle": shuffle}
        dataset = StreamingDataset(plain, **options)
        batches = batch_ids(kind(dataset, batch_size, num_workers=workers))
        assert set(dataset.bad_samples) == bad
        return batches

    batches = read(StreamingDataLoader)
    assert batches == read(StreamingDataLoader, 3) == read(DataLoader, 2)
    clean = batch_ids(DataLoader(StreamingDataset(plain, shuffle=shuffle), batch_size))
    for batch, expected in zip(batches, clean, strict=True):
        assert len(set(batch) - bad) == len(expected)
        assert all(a == b or b in bad for a, b in zip(batch, expected, strict=True))


def test_replacements_are_the_same_after_a_resume(plain):
    options = {"transform": failing_on(range(0, 103, 7)), "max_bad_samples": 15, "shuffle": True}
    make = functools.partial(StreamingDataset, plain, **options)
    saving = rank_loaders(make, 2, 4)
    seen = global_batches(saving, 5)
    seen += global_batches(rank_loaders(make, 2, 4, saving[0].state_dict()))
    assert seen == global_batches(rank_loaders(make, 2, 4))


def test_a_replacement_is_from_the_same_subset_and_if_possible_the_same_stream(sources):
    options = {"transform": failing_on({3, 2000, 2001, 3000}), "max_bad_samples": 4}
    subset = shuffled_mixture(sources, **options).subset([2, 3, 550, 551, 640, 641])
    seen = sorted(ids(StreamingDataLoader(subset, 6)))
    assert seen == [2, 2, 3001, 3001, 3001, 3001]


def test_the_bad_samples_of_other_ranks_and_splits_do_not_count(plain):
    options = {"transform": failing_on({0, *range(2, 103, 4), *range(3, 103, 4)})}
    dataset = StreamingDataset(plain, max_bad_samples=1, rank=0, world_size=2, **options)
    assert len(ids(itertools.islice(StreamingDataLoader(dataset, 2), 20))) == 40
    assert dataset.bad_samples == [0]
    assert StreamingDataLoader(dataset, 2).stats()["bad_samples"] == 1
    assert ids(StreamingDataLoader(other := dataset.subset([2, 1, 4, 5]), 2)) == [4, 1]
    assert (dataset.bad_samples, other.bad_samples) == ([0], [2])


def test_nothing_good_is_an_error(plain):
    dataset = StreamingDataset(plain, transform=failing_on(range(103)), max_bad_samples=500)
    with pytest.raises(ValueError, match="No good sample"):
        list(dataset)


@pytest.mark.parametrize("order", [1, -1])
def test_each_part_of_a_mixture_has_its_own_limit(sources, order):
    def read(bad):
        parts = [
            StreamingDataset(path, transform=failing_on(bad), max_bad_samples=limit)
            for path, limit in zip(sources[1:], [0, 1, 2], strict=True)
        ]
        return ids(StreamingDataLoader(CombinedStreamingDataset(parts[::order]), 8))

    assert len(set(read({2000, 3000, 3001}))) == 298
    for bad in ({1000}, {2000, 2001}, {3000, 3001, 3002}):
        with pytest.raises(ValueError, match="a bad sample"):
            read(bad)
