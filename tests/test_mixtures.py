"""Weighted streams. A sample's source is its id's thousands."""

import functools
import itertools
import math
from collections import Counter

import pytest
import torch
from support import (
    SOURCE_SIZES,
    batch_ids,
    by_source,
    check_no_early_repeats,
    edit_index,
    global_batches,
    ids,
    mixture,
    rank_loaders,
    shuffled_mixture,
    write_huge,
    write_numbered,
)
from torch.utils.data import DataLoader

from shmstream import CombinedStreamingDataset, Stream, StreamingDataLoader, StreamingDataset
from shmstream.errors import CheckpointError, ConfigError

WEIGHTS = [0.8, 0.07, 0.07, 0.07]


@pytest.mark.parametrize(
    ("key", "weights", "epoch_size", "expected"),
    [
        (None, None, None, SOURCE_SIZES),
        (None, None, "1.402k", [800, 300, 180, 122]),
        ("proportion", [2, 1, 1, 0], 200, [100, 50, 50, 0]),
        ("proportion", WEIGHTS, None, [555, 49, 49, 48]),
        ("repeat", [0.29, 2, 1.5, 0], None, [116, 300, 135, 0]),
        ("choose", [1, 150, 1000, 7], None, [1, 150, 1000, 7]),
    ],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_epoch_has_the_weights_and_goes_on_from_the_last(
    sources, key, weights, epoch_size, expected, shuffle
):
    dataset = mixture(sources, key, weights, epoch_size=epoch_size, shuffle=shuffle)
    assert len(dataset) == dataset.epoch_size == sum(expected)
    assert dataset.num_samples == sum(SOURCE_SIZES)
    epochs = [ids(StreamingDataLoader(dataset, 32)) for _ in range(5)]
    assert all(by_source(epoch) == expected for epoch in epochs)
    check_no_early_repeats(list(itertools.chain(*epochs)))
    dataset.set_epoch(3)
    assert ids(DataLoader(dataset, 32, num_workers=2)) == epochs[3]


def test_fixed_sampling_keeps_its_samples(sources):
    dataset = shuffled_mixture(sources, "repeat", [0.1, 1.5, 1, 0.5], sampling_method="fixed")
    first, second = (ids(StreamingDataLoader(dataset, 32)) for _ in "ab")
    assert first != second
    assert Counter(first) == Counter(second)
    assert by_source(set(first)) == [40, 150, 90, 30]
    assert len({number // 10 for number in first if number < 1000}) == 40


@pytest.mark.parametrize("global_batch", [8, 32, 100])
@pytest.mark.parametrize("weights", [WEIGHTS, [1, 1, 1, 1], [5, 3, 1.5, 0.5]])
def test_every_global_batch_has_the_weights(sources, weights, global_batch):
    make = functools.partial(
        shuffled_mixture, sources, "proportion", weights, epoch_size=40 * global_batch
    )
    for batch in global_batches(rank_loaders(make, 4, global_batch // 4)):
        for count, weight in zip(by_source(batch), weights, strict=True):
            assert abs(count - global_batch * weight / sum(weights)) < 2


def test_every_rank_sees_the_weights(sources):
    make = functools.partial(shuffled_mixture, sources, "proportion", [1, 1, 1, 1], epoch_size=4000)
    for loader in rank_loaders(make, 4, 16):
        assert all(180 < count < 320 for count in by_source(ids(loader)))


@pytest.mark.parametrize("method", ["random", "stratified", "per_stream", "device_per_stream"])
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 16), (8, 4), (8, 16), (64, 16)])
@pytest.mark.parametrize("weights", [[8, 1, 1], [1, 1], [1] * 8 + [2] * 4])
def test_no_rank_is_starved_of_a_stream(tmp_path, weights, world_size, batch_size, method):
    path, steps = write_huge(tmp_path, 400, 1000), 1600
    for rank in {0, world_size // 2, world_size - 1}:
        dataset = shuffled_mixture(
            [path] * len(weights),
            "proportion",
            weights,
            epoch_size=steps * batch_size * world_size,
            batching_method=method,
            sample_info=True,
            rank=rank,
            world_size=world_size,
        )
        streams = torch.cat([each["_stream"] for each in StreamingDataLoader(dataset, batch_size)])
        found = torch.bincount(streams, minlength=len(weights)) / len(streams)
        assert found.tolist() == pytest.approx([w / sum(weights) for w in weights], rel=0.3)


@pytest.mark.parametrize("workers", [0, 2])
def test_unshuffled_streams_without_weights_come_one_after_another(sources, workers):
    dataset = mixture(sources)
    stored = [sample["id"] for sample in dataset[:]]
    assert ids(DataLoader(dataset, 7, num_workers=workers)) == stored == ids(DataLoader(dataset, 9))
    assert ids(DataLoader(dataset.subset(range(390, 600, 3)), 7)) == stored[390:600:3]
    make = functools.partial(mixture, sources, tail="exact")
    saving = rank_loaders(make, 3, 4)
    seen = global_batches(saving, 35)
    seen += global_batches(rank_loaders(make, 1, 9, saving[1].state_dict()))
    assert list(itertools.chain(*seen)) == stored


@pytest.mark.parametrize(
    "make",
    [
        lambda paths: mixture(paths, order_version=1),
        lambda paths: mixture(paths, epoch_size=701),
        lambda paths: mixture(paths, "repeat", [1] * 4),
        lambda paths: mixture(paths, batching_method="per_stream"),
        lambda paths: CombinedStreamingDataset([StreamingDataset(path) for path in paths]),
    ],
)
def test_other_unshuffled_streams_are_interleaved(sources, make):
    assert all(by_source(ids(itertools.islice(StreamingDataLoader(make(sources), 5), 20))))


def test_every_tenth_of_an_epoch_follows_the_sizes(tmp_path):
    directories = [
        write_numbered(tmp_path / "a", 1000, 100),
        write_numbered(tmp_path / "b", 3000, 100, first=1000),
    ]
    for tenth in batch_ids(StreamingDataLoader(shuffled_mixture(directories), 400)):
        assert by_source(tenth)[0] == 100


@pytest.mark.parametrize("method", ["stratified", "per_stream", "device_per_stream"])
def test_batching_methods(sources, method):
    make = functools.partial(
        shuffled_mixture,
        sources,
        "proportion",
        [4, 2, 1, 1],
        epoch_size=650,
        batching_method=method,
    )

    def read(loaders, steps=None):
        ranks = [batch_ids(itertools.islice(loader, steps)) for loader in loaders]
        assert steps or len(ranks[0]) <= len(loaders[0])
        for step in zip(*ranks, strict=True):
            whole = list(itertools.chain(*step))
            assert len(whole) == len(loaders) * loaders[0].batch_size
            if method == "stratified":
                assert by_source(whole) == [len(whole) * share // 8 for share in (4, 2, 1, 1)]
            else:
                assert all(
                    max(by_source(b)) == len(b)
                    for b in ([whole] if method == "per_stream" else step)
                )
            yield from whole

    loaders = rank_loaders(make, 4, 4)
    seen = list(read(loaders))
    assert len(seen) == 16 * len(loaders[0]) > 600
    assert by_source(seen) == pytest.approx([325, 162, 81, 81], abs=16)
    loaders = rank_loaders(make, 4, 4)
    head = list(read(loaders, 11))
    assert head + list(read(rank_loaders(make, 4, 4, loaders[0].state_dict()))) == seen
    resized = head + list(read(rank_loaders(make, 3, 8, loaders[0].state_dict())))
    assert by_source(resized) == pytest.approx(by_source(seen), abs=24)
    assert by_source(set(resized))[0] == by_source(resized)[0]


@pytest.mark.parametrize("epoch_size", [math.inf, 1000, 90])
def test_weights_change_at_a_checkpoint(sources, epoch_size):
    def read(weights, state):
        make = functools.partial(
            shuffled_mixture,
            sources,
            "proportion",
            weights,
            epoch_size=epoch_size,
            num_canonical_nodes=2,
        )
        (loader,) = rank_loaders(make, 1, 6, state)
        seen = ids(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 100))
        assert by_source(seen) == pytest.approx([600 * w / sum(weights) for w in weights], abs=7)
        return seen, loader.state_dict()

    everything, state = [], None
    for weights in ([1, 1, 0, 0], [2, 1, 0, 0], [1, 9, 5, 0], [9, 1, 1, 4]):
        seen, state = read(weights, state)
        everything += seen
    check_no_early_repeats(everything)


def test_fixed_sampling_changes_weights_only_between_epochs(sources):
    make = functools.partial(shuffled_mixture, sources, "choose", sampling_method="fixed")
    saving, resumed = StreamingDataLoader(make([9] * 4), 4), StreamingDataLoader(make([5] * 4), 4)
    ids(itertools.islice(saving, 2))
    resumed.load_state_dict(saving.state_dict())
    with pytest.raises(CheckpointError, match="only between epochs"):
        ids(resumed)
    ids(saving)
    resumed.load_state_dict(saving.state_dict())
    assert by_source(ids(resumed)) == [5] * 4


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_an_endless_dataset_goes_on_where_it_stopped(sources, workers):
    make = functools.partial(shuffled_mixture, sources, "proportion", WEIGHTS, epoch_size=math.inf)
    expected = batch_ids(itertools.islice(StreamingDataLoader(make(), 50), 30))
    check_no_early_repeats(list(itertools.chain(*expected)))
    loader = (
        StreamingDataLoader(make(), 50)
        if workers is None
        else DataLoader(make(), 50, num_workers=workers)
    )
    with pytest.raises(TypeError, match="endless"):
        len(loader)
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        assert batch_ids(itertools.islice(loader, 10)) == expected[10 * epoch :][:10]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, None]
)
def test_unshuffled_passes_that_are_cut_short_repeat(sources, options):
    dataset = mixture(sources, "proportion", WEIGHTS, epoch_size=300)
    loader = (
        StreamingDataLoader(dataset, 20) if options is None else DataLoader(dataset, 20, **options)
    )
    first, second = (ids(itertools.islice(loader, 5)) for _ in "ab")
    assert first == second == ids(loader)[:100]
    assert ids(loader)[:100] != first


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([{"proportion": -1}, {"proportion": 2}], {}, "proportion must be.*not -1"),
        ([{"repeat": math.nan}, {}], {}, "repeat must be.*not nan"),
        ([{"choose": 1.5}, {}], {}, "choose must be"),
        ([{"proportion": "1"}, {}], {}, "proportion must be"),
        ([{"proportion": 0}, {"proportion": 0}], {}, "all zero"),
        ([{"choose": 0}, {"repeat": 0}], {}, "all zero"),
        ([{"proportion": 1}, {}], {}, "stream 1 .* has none"),
        ([{"proportion": 1, "repeat": 1}, {}], {}, "only one of"),
        ([{"repeat": 2}, {}], {"epoch_size": 5}, "omit epoch_size"),
        ([{"repeat": 1e-9}, {}], {}, "leaves nothing"),
        ([{"repeat": 1e30}, {}], {}, "too long"),
        ([{"proportion": 1}, {"proportion": 1e-6}], {}, "stream 1 .* would get none"),
        ([{}, {}], {"epoch_size": "3x"}, "epoch_size must be"),
        ([{}, {}], {"epoch_size": math.inf, "sampling_method": "fixed"}, "endless"),
        ([{}, {}], {"batching_method": "stratified"}, "needs batch_size"),
        (
            [{}, {"choose": 3}],
            {"batching_method": "stratified", "batch_size": 8},
            "stream 1 .* never be read",
        ),
        (
            [{}, {"choose": 3}],
            {"batching_method": "per_stream", "batch_size": 8},
            "stream 1 .* never be read",
        ),
        (
            [{}, {}],
            {"replication": 2, "rank": 0, "world_size": 3},
            "replication=2 does not divide.* 3",
        ),
        ([{}, {}], {"replication": 2}, "replication=2 does not divide.* 1"),
        ([{}, {}], {"process_group": "dp"}, "process_group must be"),
    ],
)
def test_impossible_settings(sources, weights, options, message):
    def read():
        streams = [
            Stream(local=path, **weight) for path, weight in zip(sources, weights, strict=False)
        ]
        iter(StreamingDataset(streams=streams, **options))

    with pytest.raises(ConfigError, match=message):
        read()


def test_an_empty_stream_may_have_no_weight(plain, tmp_path):
    empty = write_numbered(tmp_path / "empty", 1, 1)
    edit_index(empty, list.clear)
    for dataset in (
        shuffled_mixture([empty, plain]),
        shuffled_mixture([plain, empty], "proportion", [1, 0]),
    ):
        dataset.load_state_dict(dataset.state_dict())
        assert sorted(ids(StreamingDataLoader(dataset, 9))) == list(range(103))
    with pytest.raises(
        ConfigError, match=r"stream 1 \(.*empty\) lists no samples, but it has a weight"
    ):
        shuffled_mixture([plain, empty], "proportion", [1, 1])


def test_combining_is_the_same_as_streams(sources):
    datasets = [StreamingDataset(path, shuffle=True) for path in sources]
    everything = CombinedStreamingDataset(datasets, seed=5)
    assert ids(DataLoader(everything, 9)) == ids(
        DataLoader(shuffled_mixture(sources, shuffle_seed=5), 9)
    )
    weighted = CombinedStreamingDataset(datasets, weights=WEIGHTS, iterate_over_all=False)
    assert StreamingDataLoader(weighted, 9).stats()["native"]
    seen = ids(StreamingDataLoader(weighted, 9))
    assert by_source(set(seen)) == by_source(seen) == [400, 35, 35, 35]
    assert weighted[400]["id"] == 1000
    by_batch = CombinedStreamingDataset(datasets, batching_method="per_stream")
    assert all(max(by_source(batch)) == 9 for batch in batch_ids(StreamingDataLoader(by_batch, 9)))


class Negated(StreamingDataset):
    def get_item(self, sample_id):
        sample = super().get_item(sample_id)
        return sample | {"id": -sample["id"]}


@pytest.mark.parametrize("workers", [0, 2])
def test_combined_datasets_keep_their_own_ways(sources, workers):
    options = {"shuffle": True, "sample_info": True}
    datasets = [
        StreamingDataset(sources[3], columns=["id"], **options),
        Negated(sources[1], **options).subset(range(10, 20)),
        StreamingDataset(sources[2], transform=lambda s: s | {"id": s["id"] + 0.5}, **options),
    ]
    combined = CombinedStreamingDataset(datasets)
    samples = list(DataLoader(combined, None, num_workers=workers))
    expected = [*range(3000, 3061), *range(-1010, -1020, -1), *(n + 0.5 for n in range(2000, 2090))]
    assert [s["id"] for s in sorted(samples, key=lambda s: s["_id"])] == expected
    assert Counter((s["_stream"], "x" in s) for s in samples) == {
        (0, False): 61,
        (1, True): 10,
        (2, True): 90,
    }
    assert [sample["id"] for sample in combined[:]] == expected


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"shuffle": True}, {}, "same shuffle, but dataset 0 has False"),
        ({}, {"weights": [1]}, "1 weights for 2"),
        ({}, {"weights": [0, 0]}, "all zero"),
        ({}, {"weights": [1, -1]}, "not -1"),
        ({}, {"weights": [1, 1], "iterate_over_all": True}, "omit iterate_over_all"),
    ],
)
def test_impossible_combinations(plain, second, options, message):
    with pytest.raises(ConfigError, match=message):
        CombinedStreamingDataset(
            [StreamingDataset(plain), StreamingDataset(plain, **second)], **options
        )
