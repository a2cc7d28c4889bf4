"""Checkpoints, without a trainer."""

import copy
import functools
import io
import itertools
import json
import math
import os
import pickle
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    batch_ids,
    decodes,
    global_batches,
    ids,
    mixture,
    rank_loaders,
    shuffled_mixture,
    write_numbered,
)
from torch.utils.data import ChainDataset, DataLoader

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import CheckpointError, UsageError


def unchanged(sample):
    return sample


KINDS = {
    "native": (StreamingDataLoader, None, {}),
    "python": (StreamingDataLoader, unchanged, {}),
    "python-workers": (StreamingDataLoader, unchanged, {"num_workers": 2}),
    "stock": (DataLoader, None, {}),
    "stock-persistent": (DataLoader, None, {"num_workers": 2, "persistent_workers": True}),
    "drop-last": (StreamingDataLoader, None, {"drop_last": True}),
    "stock-drop-last": (DataLoader, None, {"num_workers": 1, "drop_last": True}),
}


@pytest.fixture(params=KINDS)
def make(request, plain):
    """Builds a loader of 6 steps or fewer, and gives it with the object that has its state."""
    kind, transform, options = KINDS[request.param]

    def make(state=None):
        dataset = StreamingDataset(plain, shuffle=True, transform=transform, batch_size=20)
        loader = kind(dataset, 20, **options)
        holder = dataset if kind is DataLoader else loader
        if state is not None:
            holder.load_state_dict(json.loads(json.dumps(state)))
        return loader, holder

    return make


def epochs(loader, count):
    return [batch for _ in range(count) for batch in batch_ids(loader)]


def test_restarting_after_every_step_gives_the_same_stream(make):
    expected, seen, state = epochs(make()[0], 2), [], None
    while len(seen) < len(expected):
        loader, holder = make(state)
        seen += batch_ids(itertools.islice(loader, 1))
        state = holder.state_dict()
    assert seen == expected


@pytest.mark.parametrize("when", ["before the first", "on the last", "after the end"])
def test_two_and_two_epochs_are_four(make, when):
    expected = epochs(make()[0], 4)
    loader, holder = make()
    seen = epochs(loader, 1)
    opened = iter(loader)
    seen += batch_ids(itertools.islice(opened, len(loader)))
    if when != "on the last":
        assert list(opened) == []
    if when == "before the first":
        loader.dataset.set_epoch(2)
    state = holder.state_dict()
    loader, holder = make(state)
    assert loader.dataset.next_epoch == 2
    assert seen + epochs(loader, 2) == expected


def test_a_state_round_trips_and_loads_into_a_used_loader(make):
    loader, holder = make()
    assert make(holder.state_dict())[1].state_dict() == holder.state_dict()
    opened, states, seen = iter(loader), [], []
    for batch in opened:
        seen += batch_ids([batch])
        states.append(holder.state_dict())
    assert [state["sample_in_epoch"] for state in states[:5]] == [
        20,
        40,
        60,
        80,
        100 + 3 * loader.drop_last,
    ]
    holder.load_state_dict(states[2])
    assert holder.state_dict() == states[2]
    assert batch_ids(loader) == seen[3:]


def test_a_state_is_small_plain_data(sources):
    loader = StreamingDataLoader(shuffled_mixture(sources * 8, shuffle_seed=2**64 - 1), 8)
    next(iter(loader))
    state, file = loader.state_dict(), io.BytesIO()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    assert json.loads(json.dumps(state)) == state
    assert len(json.dumps(state)) < 11_000
    assert str(sources[0].parent) not in json.dumps(state)


def test_the_same_global_batches_on_1_to_128_ranks(packed):
    make = functools.partial(StreamingDataset, packed, shuffle=True)
    expected = global_batches(rank_loaders(make, 1, 384))
    seen, state = [], None
    for world_size in (2, 128, 3, 1, 16, 48):
        loaders = rank_loaders(make, world_size, 384 // world_size, state)
        seen += global_batches(loaders, 2)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert seen[:-1] == expected[:-1]
    assert set(seen[-1]) == set(expected[-1])


@pytest.mark.parametrize(("world_size", "workers"), [(1, 3), (4, 1)])
def test_other_ranks_and_workers(plain, world_size, workers):
    make = functools.partial(StreamingDataset, plain, shuffle=True, transform=unchanged)
    expected = global_batches(rank_loaders(make, 1, 8))
    saving = rank_loaders(make, 2, 4, num_workers=2)
    seen = global_batches(saving, 5)
    seen += global_batches(
        rank_loaders(make, world_size, 8 // world_size, saving[1].state_dict(), num_workers=workers)
    )
    assert list(map(set, seen)) == list(map(set, expected))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 30), st.integers(0, 5)), max_size=4),
    st.booleans(),
)
def test_any_batch_sizes_deliver_the_epoch_once(sources, stages, shuffle):
    make = functools.partial(mixture, sources, tail="exact", shuffle=shuffle)
    seen, state = [], None
    for world_size, batch_size, steps in [*stages, (3, 7, None)]:
        loaders = rank_loaders(make, world_size, batch_size, state)
        for loader in loaders:
            seen += ids(itertools.islice(loader, steps))
        state = loaders[0].state_dict()
        if state["is_epoch_over"]:
            break
    assert len(seen) == len(set(seen)) == 701


@pytest.mark.parametrize("method", ["random", "stratified", "per_stream"])
def test_halved_ranks_with_doubled_accumulation(sources, method):
    make = functools.partial(shuffled_mixture, sources, batching_method=method)
    expected = global_batches(rank_loaders(make, 4, 4), 20)
    loaders = rank_loaders(make, 4, 4)
    global_batches(loaders, 7)
    halves = global_batches(rank_loaders(make, 2, 4, loaders[0].state_dict()), 26)
    assert [sorted(a + b) for a, b in zip(halves[::2], halves[1::2], strict=True)] == expected[7:]


def test_the_checkpoint_keeps_its_seed_and_lanes(packed):
    loader = StreamingDataLoader(StreamingDataset(packed, shuffle=True, num_canonical_nodes=3), 500)
    state, expected = loader.state_dict(), epochs(loader, 2)
    other = StreamingDataLoader(StreamingDataset(packed, shuffle=True, shuffle_seed=1), 500)
    other.load_state_dict(state)
    assert epochs(other, 2) == expected


def test_another_block_size_repeats_nothing(packed):
    options = {"shuffle": True, "num_canonical_nodes": 2}
    loader = StreamingDataLoader(StreamingDataset(packed, **options), 100)
    seen = ids(itertools.islice(loader, 13))
    other = StreamingDataLoader(StreamingDataset(packed, shuffle_block_size=50, **options), 100)
    other.load_state_dict(loader.state_dict())
    assert sorted(seen + ids(other)) == sorted(ids(other)) == list(range(4000))


def test_set_epoch_after_loading(plain):
    def loader(state=None):
        return rank_loaders(functools.partial(StreamingDataset, plain, shuffle=True), 1, 20, state)[
            0
        ]

    saving = loader()
    expected = [batch_ids(saving) for _ in range(3)]
    saving.set_epoch(1)
    ids(itertools.islice(saving, 2))
    resumed = loader(saving.state_dict())
    with pytest.raises(UsageError, match=r"set_epoch\(0\) would go back.*next_epoch"):
        resumed.set_epoch(0)
    for epoch, rest in [(1, expected[1][2:]), (2, expected[2]), (1, expected[1])]:
        resumed.sampler.set_epoch(epoch)
        assert batch_ids(resumed) == rest
    finished = loader(resumed.state_dict())
    finished.set_epoch(1)
    assert (batch_ids(finished), batch_ids(finished)) == ([], expected[2])


def test_a_peek_does_not_disturb_the_state(plain):
    loader = StreamingDataLoader(StreamingDataset(plain, shuffle=True), 10)
    opened = iter(loader)
    ids(itertools.islice(opened, 3))
    state = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == state
    loader.load_state_dict(state)
    with pytest.raises(UsageError, match="a state was loaded while this pass"):
        next(opened)


def test_a_copy_keeps_the_loaded_place(plain):
    dataset = StreamingDataset(plain, shuffle=True)
    expected = [sample["id"] for sample in itertools.islice(dataset, 30)]
    dataset.load_state_dict(dataset.state_dict(10, True))
    for other in (copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert [sample["id"] for sample in itertools.islice(other, 20)] == expected[10:]


def test_a_state_in_the_middle_of_a_batch(plain):
    def dataset(world_size=2):
        return StreamingDataset(plain, shuffle=True, batch_size=8, rank=1, world_size=world_size)

    expected, saving = [sample["id"] for sample in dataset()], dataset()
    list(itertools.islice(saving, 19))
    same, other = dataset(), dataset(4)
    for each in (same, other):
        each.load_state_dict(saving.state_dict())
    assert [sample["id"] for sample in same] == expected[19:]
    with pytest.raises(CheckpointError, match=r"middle of a batch.*world size 2"):
        iter(other)


def test_mosaics_form(plain):
    def loader(state=None):
        dataset = StreamingDataset(plain, shuffle=True, rank=1, world_size=2)
        dataset.load_state_dict(state or dataset.state_dict(0, True))
        return DataLoader(ChainDataset([dataset]), 5, num_workers=1), dataset

    first, dataset = loader()
    expected = [batch_ids(first), batch_ids(first)]
    second, dataset = loader(dataset.state_dict(30, True))
    assert batch_ids(itertools.islice(second, 2)) == expected[1][3:5]
    assert dataset.state_dict(20, False) == dataset.state_dict(num_samples=50, from_beginning=True)
    assert batch_ids(loader(dataset.state_dict(20, False))[0]) == expected[1][5:]
    with pytest.raises(CheckpointError, match="num_samples=200 is outside"):
        dataset.state_dict(200, True)

    third, dataset = loader()
    ids(third)
    assert batch_ids(loader(dataset.state_dict(0, True))[0]) == expected[1]
    # Its trainers end the epoch themselves.
    at_the_end = loader(dataset.state_dict(104, True))[0]
    assert [batch_ids(at_the_end), batch_ids(at_the_end)] == [[], expected[1]]


@pytest.mark.parametrize(
    ("wrap", "options", "fix"),
    [
        (lambda d: ChainDataset([d]), {}, "StatefulDataLoader"),
        (unchanged, {"in_order": False}, "in_order"),
    ],
)
def test_progress_that_cannot_be_known_is_not_guessed(plain, wrap, options, fix):
    dataset = StreamingDataset(plain, shuffle=True)
    next(iter(DataLoader(wrap(dataset), 4, num_workers=2, **options)))
    with pytest.raises(UsageError, match=fix):
        dataset.state_dict()


@pytest.mark.parametrize("steps", [0, 3, 7, 8, 23])
def test_skip(plain, steps):
    def loader():
        return StreamingDataLoader(StreamingDataset(plain, shuffle=True, rank=1, world_size=2), 8)

    expected = epochs(loader(), 5)
    assert epochs(loader().skip(steps), 2)[:8] == expected[steps : steps + 8]
    midway = loader()
    ids(itertools.islice(midway, 2))
    assert epochs(midway.skip(steps).skip(1), 2)[:7] == expected[steps + 3 : steps + 10]
    samples = [
        sample["id"]
        for dataset in [StreamingDataset(plain, shuffle=True)] * 3
        for sample in dataset
    ]
    assert (
        next(iter(StreamingDataset(plain, shuffle=True).skip(9 * steps)))["id"]
        == samples[9 * steps]
    )


def test_skipping_reads_nothing(packed):
    dataset = StreamingDataset(packed, epoch_size=math.inf)
    loader = StreamingDataLoader(dataset.skip(4000 * 10**9 + 3950), 1, prefetch_factor=1)
    assert next(iter(loader))["id"] == 3950
    # Its shard, and one ahead for each thread.
    assert decodes() <= 2 + min(len(os.sched_getaffinity(0)), 16)


def test_the_same_data_elsewhere_is_accepted_and_other_data_is_named(tmp_path):
    original = write_numbered(tmp_path / "a", 50, 10, hashes=[])
    state = StreamingDataset(original).skip(7).state_dict()
    moved = StreamingDataset(shutil.copytree(original, tmp_path / "moved"))
    moved.load_state_dict(state)
    assert next(iter(moved))["id"] == 7
    others = {
        "50 samples where stream 0 .* has 60": StreamingDataset(
            write_numbered(tmp_path / "b", 60, 10)
        ),
        "sizes, hashes or columns": StreamingDataset(write_numbered(tmp_path / "c", 50, 25)),
        "content": StreamingDataset(write_numbered(tmp_path / "d", 50, 10, first=1, hashes=[])),
        "another subset": moved.subset(list(reversed(range(50)))),
        "shuffle=False": StreamingDataset(original, shuffle=True),
    }
    for difference, dataset in others.items():
        with pytest.raises(CheckpointError, match=difference):
            dataset.load_state_dict(state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            {"epoch": 3, "sample_in_epoch": 9, "num_canonical_nodes": 1, "shuffle_seed": 1},
            r"MosaicML.*set_epoch\(3\)",
        ),
        (
            {"dataset": {}, "current_epoch": 3, "num_samples_yielded": 9, "latest_worker_idx": 0},
            r"LitData.*set_epoch\(2\)",
        ),
        ({"model": 1}, "keys are \\['model'\\]"),
        ({"shmstream": 3}, "version 3"),
        (None, "not NoneType"),
    ],
)
def test_foreign_states_are_refused(plain, state, message):
    with pytest.raises(CheckpointError, match=message):
        StreamingDataset(plain).load_state_dict(state)


@pytest.mark.parametrize("method", ["random", "stratified", "device_per_stream"])
def test_a_damaged_state_raises_or_reads_whole_samples(sources, plain, method):
    def loader():
        return StreamingDataLoader(
            shuffled_mixture(sources, batching_method=method, rank=1, world_size=2), 8
        )

    earlier = StreamingDataLoader(shuffled_mixture([*sources, plain], batching_method=method), 16)
    saving = loader()
    saving.load_state_dict(earlier.skip(3).state_dict())
    saving.dataset.set_weights([4, 3, 2, 2])
    good, texts = saving.state_dict(), ["streams", "removed_streams", "weights", "within"]
    good |= {key: json.loads(good[key]) for key in texts}
    parts = [[], ["schedule"], ["streams", 1], ["streams", 1, "shape"], ["removed_streams", 0]]
    parts += [["weights"], ["weights", "set"]]
    outcomes = Counter()
    for path, value in itertools.product(parts, [None, -1, 0, 1, 7, 2**51, 2**70, "x", [], ...]):
        part = functools.reduce(lambda part, key: part[key], path, good)
        for key in part if isinstance(part, dict) else range(len(part)):
            state = copy.deepcopy(good)
            damaged = functools.reduce(lambda part, key: part[key], path, state)
            damaged[key] = value
            if value is ...:
                del damaged[key]
            state |= {key: json.dumps(state[key]) for key in texts if key in state}
            resumed = loader()
            try:
                resumed.load_state_dict(state)
                outcomes["read"] += bool(ids(itertools.islice(resumed, 2)))
            except CheckpointError:
                outcomes["refused"] += 1
    assert outcomes["refused"] > outcomes["read"] > 0
