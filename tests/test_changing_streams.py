"""Resumes that add, remove or reorder streams. A sample's source is its id's thousands."""

import itertools
import json
import logging
import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import batch_ids, by_source, check_no_early_repeats, ids, write_numbered
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstream import (
    CombinedStreamingDataset,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
    train_test_split,
)
from shmstream.errors import CheckpointError, ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


@pytest.fixture
def make(sources):
    """A loader over the sources with these numbers."""

    def make(numbers, state=None, weight=None, kind=StreamingDataLoader, workers=0, **options):
        streams = [Stream(sources[n], **weight or {}) for n in numbers]
        dataset = StreamingDataset(streams=streams, **{"shuffle": True} | options)
        return resumed(kind(dataset, 5, num_workers=workers), state)

    return make


def resumed(loader, state):
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def loader_of(streams, state=None, **options):
    dataset = StreamingDataset(streams=streams, shuffle=True, **options)
    return resumed(StreamingDataLoader(dataset, 5), state)


def take(loader, steps):
    return ids(itertools.islice(loader, steps))


def of_source(seen, source):
    return [number for number in seen if number // 1000 == source]


ENDLESS = {"weight": {"proportion": 1}, "epoch_size": math.inf}


@pytest.mark.parametrize("version", [1, 2])
def test_each_stream_goes_on_in_its_own_shuffle(make, version):
    # One lane and one window, so that a stream's shuffle does not depend on its weight.
    options = ENDLESS | {"shuffle_algo": "naive", "order_version": version}
    expected = take(make([0, 1, 2], **options), 400)
    seen, state = [], None
    for numbers in ([0, 1], [2, 1, 0], [1, 2], [2], [1, 0, 2]):
        loader = make(numbers, state, **options)
        stage = take(loader, 24)
        share = [120 / len(numbers) * (source in numbers) for source in range(4)]
        assert by_source(stage) == pytest.approx(share, abs=2)
        seen, state = seen + stage, loader.state_dict()
    for source in range(3):
        drawn = of_source(seen, source)
        assert drawn == of_source(expected, source)[: len(drawn)]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 3), min_size=1, unique=True), st.integers(0, 70)),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([{}, ENDLESS, {"epoch_size": 200}, {"weight": {"repeat": 0.7}}]),
    st.sampled_from(["random", "stratified", "per_stream"]),
    st.booleans(),
)
def test_no_changes_make_a_stream_repeat_early(sources, stages, how, method, shuffle):
    seen, state, options = [], None, dict(how)
    weight = options.pop("weight", {})
    for numbers, steps in stages:
        streams = [Stream(sources[n], name=f"s{n}", **weight) for n in numbers]
        dataset = StreamingDataset(
            streams=streams, shuffle=shuffle, batching_method=method, **options
        )
        loader = resumed(StreamingDataLoader(dataset, 20), state)
        epochs = itertools.chain.from_iterable(itertools.repeat(loader))
        seen += take(epochs, steps)
        state = loader.state_dict()
    check_no_early_repeats(seen)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"sampling_method": "fixed"}])
def test_without_weights_an_epoch_still_has_every_sample_once(make, options):
    first = make([0, 1, 2], **options)
    ids(first)
    seen = take(first, 90)
    second = make([3, 2, 0], make([0, 2], first.state_dict(), **options).state_dict(), **options)
    seen += take(second, 9)
    third = make([0, 1, 2, 3], second.state_dict(), **options)
    everything = sorted(ids(make([0, 1, 2, 3])))
    assert sorted(seen + ids(third)) == sorted(ids(third)) == everything


def test_with_proportions_the_rest_of_the_epoch_has_the_new_ones(make):
    options = {"weight": {"proportion": 1}, "epoch_size": 120}
    saving = make([0, 1], **options)
    take(saving, 6)
    loader = make([0, 1, 2], saving.state_dict(), **options)
    assert [by_source(ids(loader)) for _ in "ab"] == [[30, 30, 30, 0], [40, 40, 40, 0]]


def test_an_epoch_is_over_if_its_rest_was_in_a_removed_stream(make):
    saving = make([1, 0], shuffle=False)
    take(saving, 40)
    loader = make([1], saving.state_dict(), shuffle=False)
    assert loader.dataset.next_epoch == 1
    assert ids(loader) == list(range(1000, 1150))


def test_fixed_proportions_take_another_stream_only_between_epochs(make):
    options = {"weight": {"proportion": 1}, "epoch_size": 60, "sampling_method": "fixed"}
    saving = make([0, 1], **options)
    take(saving, 2)
    with pytest.raises(CheckpointError, match="only between epochs"):
        ids(make([0, 1, 2], saving.state_dict(), **options))
    ids(saving)
    loader = make([2, 1, 0], saving.state_dict(), **options)
    first = ids(loader)
    assert by_source(first) == [20, 20, 20, 0]
    assert sorted(first) == sorted(ids(loader))


def test_one_directory_may_be_several_streams(sources):
    def streams(*names):
        return [Stream(sources[0], name=name, proportion=1) for name in names]

    def read(loader, steps):
        batches = list(itertools.islice(loader, steps))
        pairs = [pair for b in batches for pair in zip(b["_stream"], b["id"].tolist(), strict=True)]
        return [[number for stream, number in pairs if stream == n] for n in range(3)]

    options = {"epoch_size": math.inf, "sample_info": True, "shuffle_algo": "naive"}
    a, b, c = read(loader_of(streams("a", "b", "c"), **options), 30)
    saving = loader_of(streams("a", "b"), **options)
    take(saving, 4)
    swapped = loader_of(streams("c", "b", "a"), saving.state_dict(), **options)
    assert read(swapped, 6) == [c[:10], b[10:20], a[10:20]]
    # Without names they match in their order, and any more are new.
    unnamed = loader_of(streams(None, None, None), saving.state_dict(), **options)
    assert read(unnamed, 6) == [a[10:20], b[10:20], c[:10]]


@pytest.mark.parametrize("before", [None, "old"])
@pytest.mark.parametrize("after", [None, "new"])
def test_a_stream_that_is_moved_or_renamed_goes_on(sources, tmp_path, before, after):
    saving = loader_of([Stream(sources[3], name=before), Stream(sources[2])])
    batches = iter(saving)
    take(batches, 7)
    moved = shutil.copytree(sources[3], tmp_path / "moved")
    loader = loader_of([Stream(moved, name=after), Stream(sources[2])], saving.state_dict())
    assert ids(loader) == ids(batches)


@pytest.mark.parametrize("old_name", [None, "old"])
def test_changed_data_is_never_taken_for_a_new_stream(sources, tmp_path, old_name):
    saving = loader_of([Stream(sources[2]), Stream(sources[3], name=old_name)])
    seen, state = take(saving, 7), saving.state_dict()
    grown = write_numbered(tmp_path / "grown", 62, 62, first=3000)
    with pytest.raises(
        CheckpointError, match=r"61 samples where stream 1 .* has 62.*give it a name"
    ):
        loader_of([Stream(sources[2]), Stream(grown)], state)
    rest = ids(loader_of([Stream(sources[2]), Stream(grown, name="new")], state))
    assert sorted(of_source(seen + rest, 2)) == list(range(2000, 2090))
    assert sorted(of_source(rest, 3)) == list(range(3000, 3062))


def test_a_name_stands_for_the_same_data_even_after_an_absence(sources):
    named = loader_of([Stream(sources[0], name="web"), Stream(sources[1], name="code")])
    without = loader_of([Stream(sources[0], name="web")], named.state_dict())
    for state in (named.state_dict(), without.state_dict()):
        with pytest.raises(CheckpointError, match=r"'code' is of other data.*another name"):
            loader_of([Stream(sources[0], name="web"), Stream(sources[2], name="code")], state)
    # That the stream was removed is settled, so a new one is not mistaken for it.
    added = loader_of([Stream(sources[0]), Stream(sources[2])], without.state_dict())
    assert by_source(ids(added)) == [400, 0, 90, 0]


def test_replacing_all_streams_works_and_is_logged(sources, caplog):
    saving = loader_of([Stream(sources[0])], epoch_size=math.inf)
    take(saving, 3)
    with caplog.at_level(logging.WARNING, "shmstream"):
        loader = loader_of([Stream(sources[2], name="x")], saving.state_dict(), epoch_size=math.inf)
    assert "none of this dataset's streams" in caplog.text
    assert sorted(take(loader, 18)) == list(range(2000, 2090))


def test_lines_that_have_changed_places_are_other_data(tmp_path):
    def dataset(order):
        (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {100_000 + n}}}\n' for n in order))
        return StreamingDataset(tmp_path / "a.jsonl")

    state = dataset(range(20_000)).skip(5000).state_dict()
    with pytest.raises(CheckpointError, match="content"):
        dataset([*range(3000), 3001, 3000, *range(3002, 20_000)]).load_state_dict(state)
    same = dataset(range(20_000))
    same.load_state_dict(state)
    assert next(iter(same))["id"] == 105_000


def test_splits_and_combined_datasets(sources):
    def loader(numbers, state=None, part=0):
        datasets = [StreamingDataset(sources[n], shuffle=True) for n in numbers]
        split = train_test_split(CombinedStreamingDataset(datasets), [0.8, 0.2])[part]
        return resumed(StreamingDataLoader(split, 5), state)

    saving = loader([0, 1])
    seen = take(saving, 30)
    seen += ids(loader([2, 1, 0], saving.state_dict()))
    assert sorted(seen) == sorted(ids(loader([0, 1, 2])))
    with pytest.raises(CheckpointError, match="other data"):
        loader([0, 1], saving.state_dict(), part=1)


def test_workers_follow_a_changed_list(make):
    saving = make([0, 1], **ENDLESS)
    take(saving, 7)
    state = make([0], saving.state_dict(), **ENDLESS).state_dict()
    expected, dataset = make([2, 0], state, **ENDLESS), make([2, 0], state, **ENDLESS).dataset
    assert take(DataLoader(dataset, 5, num_workers=2), 9) == take(expected, 9)
    assert dataset.state_dict() == expected.state_dict()


@pytest.mark.parametrize("options", [ENDLESS, {}])
def test_the_workers_of_torchdata_begin_anew_together(make, options):
    """Their turns go on from the worker that was asked last, again and again."""
    state = expected_state = None
    for numbers, steps in [([0, 1], 7), ([1, 2, 0], 4), ([1, 2, 0], 3), ([2, 0], 5)]:
        expected = make(numbers, expected_state, **options)
        loader = make(numbers, state, kind=StatefulDataLoader, workers=3, **options)
        assert take(loader, steps) == take(expected, steps)
        state, expected_state = loader.state_dict(), expected.state_dict()
    if not options:
        loader = make([0], state, kind=StatefulDataLoader, workers=3)
        expected = make([0], expected_state)
        assert [batch_ids(loader) for _ in "ab"] == [batch_ids(expected) for _ in "ab"]


def test_a_place_in_the_middle_of_a_batch_keeps_its_streams(make):
    saving, other = (make(n, batch_size=5, rank=0, world_size=2).dataset for n in ([0, 1], [1, 0]))
    list(itertools.islice(ChainDataset([saving]), 7))
    with pytest.raises(CheckpointError, match=r"middle of a batch.*the streams"):
        other.load_state_dict(saving.state_dict())


def test_names(sources):
    assert repr(Stream("/data", name="web")) == "Stream(name='web', remote='/data')"
    with pytest.raises(ConfigError, match="several streams are named 'a'"):
        StreamingDataset(streams=[Stream(path, name="a") for path in sources])
    for name in ("", 1):
        with pytest.raises(ConfigError, match="name must be text"):
            Stream(sources[0], name=name)
    with pytest.raises(ConfigError, match="a path or remote=, not both"):
        Stream(sources[0], remote=sources[1])
    dataset = StreamingDataset(streams=[Stream(sources[0], name="a")])
    with pytest.raises(ConfigError, match="would not notice another name"):
        dataset.streams[0].name = "b"


def test_a_subclass_keeps_its_own_name_attribute(sources):
    class Tagged(Stream):
        def __init__(self, path):
            self.name = "text"
            super().__init__(local=path)

    dataset = StreamingDataset(streams=[Tagged(path) for path in sources])
    assert [stream.name for stream in dataset.streams] == ["text"] * 4
