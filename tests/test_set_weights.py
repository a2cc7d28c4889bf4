"""`set_weights`. A sample's source is its id's thousands."""

import copy
import itertools
import json
import math

import numpy as np
import pytest
from support import by_source, check_no_early_repeats, ids, mixture
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstream import CombinedStreamingDataset, Stream, StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError

pytest_plugins = ["launches"]
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")

STAGES = [[1, 1, 0, 0], [1, 2, 3, 0], [0, 0, 1, 5], [3, 1, 1, 1]]


def build(sources, weights=(1, 1, 1, 1), epoch_size=120, shuffle=True, **options):
    pairs = zip("abcd", sources, weights, strict=False)
    streams = [Stream(path, name=name, proportion=weight) for name, path, weight in pairs]
    return StreamingDataset(streams=streams, epoch_size=epoch_size, shuffle=shuffle, **options)


def loader_of(sources, *arguments, state=None, **options):
    loader = StreamingDataLoader(build(sources, *arguments, **options), 6)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def take(loader, steps=20):
    return ids(itertools.islice(loader, steps))


def shares(weights, total=120):
    return pytest.approx([total * weight / sum(weights) for weight in weights], abs=1.5)


def unchanged(sample):
    return sample


def curriculum(loader, calls_set_epoch=False):
    stages = []
    for epoch, weights in enumerate([None, None, *STAGES, None, None, STAGES[0]]):
        if calls_set_epoch:
            loader.dataset.set_epoch(epoch)
        if epoch != 4:
            loader.dataset.set_weights(weights)
        stages.append(take(loader))
    return stages


@pytest.mark.parametrize("epoch_size", [120, math.inf])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_each_pass_has_its_weights_and_streams_go_on(sources, epoch_size, shuffle, calls_set_epoch):
    stages = curriculum(loader_of(sources, epoch_size=epoch_size, shuffle=shuffle), calls_set_epoch)
    even = [1] * 4
    expected = [even, even, STAGES[0], STAGES[1], STAGES[1], STAGES[3], even, even, STAGES[0]]
    assert list(map(by_source, stages)) == list(map(shares, expected))
    check_no_early_repeats(list(itertools.chain(*stages)))


@pytest.mark.parametrize("epoch_size", [120, math.inf])
@pytest.mark.parametrize("kind", [StreamingDataLoader, DataLoader])
def test_persistent_workers_follow(sources, epoch_size, kind):
    dataset = build(sources, epoch_size=epoch_size, transform=unchanged)
    loader = kind(dataset, 6, num_workers=2, persistent_workers=True)
    assert curriculum(loader) == curriculum(loader_of(sources, epoch_size=epoch_size))


def resume_and_read(sources, state):
    loader = loader_of(sources, state=state, epoch_size=math.inf)
    return take(loader), loader.state_dict()


def test_a_fresh_process_keeps_the_weights(sources, launch):
    loader = loader_of(sources, epoch_size=math.inf)
    take(loader)
    loader.dataset.set_weights({"d": 0, "c": 3, "b": 2, "a": 1})
    state = loader.state_dict()
    for _ in range(2):
        seen, state = launch(resume_and_read, sources, state).result()
        assert by_source(seen) == shares([1, 2, 3, 0])
        assert seen == take(loader)


@pytest.mark.parametrize("method", ["balanced", "fixed"])
@pytest.mark.parametrize("later", [STAGES[2], None])
def test_weights_set_during_an_epoch_wait_for_the_next_also_after_a_resume(sources, method, later):
    loader = loader_of(sources, sampling_method=method)
    loader.dataset.set_weights(STAGES[1])
    batches = iter(loader)
    seen = take(batches, 5)
    loader.dataset.set_weights(later)
    resumed = loader_of(sources, state=loader.state_dict(), sampling_method=method)
    head = take(resumed, 3)
    resumed = loader_of(sources, state=resumed.state_dict(), sampling_method=method)
    rest, following = ids(batches), ids(loader)
    assert [by_source(seen + rest), by_source(following)] == [
        shares(STAGES[1]),
        shares(later or [1] * 4),
    ]
    assert [head + ids(resumed), ids(resumed)] == [rest, following]


@pytest.fixture
def state(sources):
    """After an epoch with weights that were set."""
    loader = loader_of(sources[:3])
    loader.dataset.set_weights([1, 2, 3])
    ids(loader)
    return loader.state_dict()


@pytest.mark.parametrize(
    ("weights", "epoch_size", "expected"),
    [
        ([2, 2, 2], 120, [1, 2, 3, 0]),
        ([1, 1, 1], 250, [1, 2, 3, 0]),
        ([1, 1, 1, 0], 120, [1, 2, 3, 0]),
        ([1, 1], 120, [1, 2, 0, 0]),
        ([4, 1, 1], 120, [4, 1, 1, 0]),
        ([1, 1, 1, 1], 120, [1, 1, 1, 1]),
    ],
)
def test_other_weights_in_the_constructor_win(sources, state, weights, epoch_size, expected):
    loader = loader_of(sources, weights, epoch_size, state=state)
    assert by_source(ids(loader)) == shares(expected, epoch_size)


def test_weights_that_no_pass_has_used_outlast_a_load(sources, state):
    loader = loader_of(sources[:3])
    fresh = loader.state_dict()
    loader.dataset.set_weights([0, 1, 1])
    loader.load_state_dict(state)
    assert by_source(ids(loader)) == [0, 60, 60, 0]
    for rolled_back, expected in [(state, [20, 40, 60, 0]), (fresh, [40, 40, 40, 0])]:
        loader.load_state_dict(rolled_back)
        assert by_source(ids(loader)) == expected


@pytest.mark.parametrize("epoch_size", [120, math.inf])
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata(sources, epoch_size, workers):
    state, expected = {}, loader_of(sources, epoch_size=epoch_size)
    for weights in (STAGES[1], None, STAGES[2]):
        loader = StatefulDataLoader(build(sources, epoch_size=epoch_size), 6, num_workers=workers)
        loader.load_state_dict(state)
        for each in (loader, expected) if weights else ():
            each.dataset.set_weights(weights)
        assert take(loader, 5) == take(expected, 5)
        state = loader.state_dict()
        expected = loader_of(sources, epoch_size=epoch_size, state=expected.state_dict())


def test_an_epoch_keeps_its_size_and_copies_keep_their_weights(sources):
    dataset = mixture(sources, "choose", [10, 20, 30, 40])
    subset, same = dataset.subset(range(0, 701, 2)), copy.copy(dataset)
    dataset.set_weights(np.array([0.5, 0.5, 0, 0]))
    subset.set_weights([0, 0, 1, 0])
    found = [by_source(sample["id"] for sample in each) for each in (dataset, same, subset)]
    assert found == [[50, 50, 0, 0], [10, 20, 30, 40], [0, 0, len(subset), 0]]
    assert len(dataset) == 100


def test_a_combined_dataset_takes_one_for_each_dataset_or_names(sources):
    last = StreamingDataset(streams=[Stream(sources[2], name="z", choose=30)], shuffle=True)
    combined = CombinedStreamingDataset([build(sources, [3, 1], 90), last])
    combined.set_weights([2, 1])
    assert by_source(ids(DataLoader(combined, 6))) == shares([3, 1, 2, 0])
    combined.set_weights({"a": 0, "b": 1, "z": 1})
    assert by_source(ids(DataLoader(combined, 6))) == [0, 60, 60, 0]
    with pytest.raises(ConfigError, match="3 weights for 2 datasets"):
        combined.set_weights([1, 1, 1])


def test_a_seed_that_is_assigned_with_them_counts(sources):
    loader = loader_of(sources)
    ids(loader)
    loader.dataset.set_weights(STAGES[0])
    loader.dataset.shuffle_seed = 5
    assert ids(loader)
    assert loader.state_dict()["shuffle_seed"] == 5


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "2 weights for 4 streams"),
        ([1, 1, 1, -1], "not -1"),
        ([0, 0, 0, 0], "all zero"),
        ([1, 1, 1, 1e-6], "stream 'd' .* would get none of an epoch's 120"),
        ("abcd", "must be a list"),
        (0.5, "must be a list"),
        ({"a": 1, "b": 1, "c": 1}, "'d' has no weight"),
        ({"e": 1}, "no stream is named 'e'"),
    ],
)
def test_bad_weights_change_nothing(sources, weights, message):
    loader = loader_of(sources)
    with pytest.raises(ConfigError, match=message):
        loader.dataset.set_weights(weights)
    assert by_source(ids(loader)) == [30] * 4


def test_streams_need_names_for_a_mapping_and_samples_for_a_weight(sources):
    with pytest.raises(ConfigError, match=r"need a different Stream\(name=\)"):
        mixture(sources).set_weights({"a": 1})
    with pytest.raises(ConfigError, match=r"stream 1 .* lists no samples"):
        mixture(sources).subset(range(9)).set_weights([1, 1, 0, 0])
