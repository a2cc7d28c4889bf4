"""Every argument and attribute of a dataset, a subset, a mixture and a loader counts, or raises."""

import copy
import inspect
import itertools
import math
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from servers import backdate
from support import batch_ids, ids, picture, write
from torch.utils.data import DataLoader

from shmstream import (
    CombinedStreamingDataset,
    LocalDataset,
    Resize,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    train_test_split,
)
from shmstream.errors import CheckpointError, ConfigError, UsageError, WorkerError


def negated(sample):
    return sample | {"id": -sample["id"]}


def plus_thousand(sample):
    return sample | {"id": sample["id"] + 1000}


def numbers(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


class Overriding(StreamingDataset):
    def __getitem__(self, at):
        return super().__getitem__(at) | {"seen": True}


# Each gives the 103 samples of `plain`, in their order.
KINDS = {
    "dataset": StreamingDataset,
    "subclass": Overriding,
    "subset": lambda path, **options: StreamingDataset(path, **options).subset(range(103)),
    "mixture": lambda path, **options: CombinedStreamingDataset(
        [StreamingDataset(path, **options)], seed=9176
    ),
}


@pytest.fixture(params=KINDS)
def make(request, plain):
    return lambda **options: KINDS[request.param](plain, **options)


@pytest.mark.parametrize("loader", [StreamingDataLoader, DataLoader])
def test_an_assigned_transform_counts(make, loader):
    dataset = make()
    batches = loader(dataset, 10)
    for transform, first, step in [
        (negated, 0, -1),
        ([negated, plus_thousand], 1000, -1),
        (None, 0, 1),
    ]:
        dataset.transform = transform
        assert numbers(batches) == list(range(first, first + 103 * step, step))
        assert dataset[3]["id"] == first + 3 * step
    dataset.transform = 3
    with pytest.raises(ConfigError, match="transform must be callable"):
        list(batches)


def test_splits_and_copies_have_their_own_settings(plain):
    dataset = StreamingDataset(plain, shuffle=True, transform=negated)
    train, val = train_test_split(dataset, [0.5, 0.5], shuffle=False)
    assert val.transform is negated
    val.transform, val.shuffle = plus_thousand, False
    for source in (dataset, train):
        same = copy.copy(source)
        same.transform, same.shuffle = None, False
        assert numbers(DataLoader(same, 10))[:52] == list(range(52))
        seen = numbers(DataLoader(source, 10))
        assert seen != sorted(seen, reverse=True) == [-n for n in range(len(seen))]
    assert numbers(StreamingDataLoader(val, 10)) == list(range(1052, 1103))


def test_a_transform_of_a_part_or_of_the_mixture_can_be_assigned_later(sources):
    parts = [StreamingDataset(path) for path in sources[2:]]
    mixed = CombinedStreamingDataset(parts)
    parts[1].transform, mixed.transform = negated, plus_thousand
    expected = [*range(-2060, -1999), *range(3000, 3090)]
    assert sorted(numbers(StreamingDataLoader(mixed, 10))) == expected


def test_a_subclass_that_applies_its_own_transform_does_so_once(plain):
    class Vision(StreamingDataset):
        def __init__(self, path):
            super().__init__(path)
            self.transform, self.images, self.split = negated, ["its", "own"], "train"

        def get_item(self, sample_id):
            return self.transform(super().get_item(sample_id))

    dataset = Vision(plain)
    subset = dataset.subset(range(5))
    subset.transform = plus_thousand
    assert (dataset[3]["id"], subset[3]["id"]) == (-3, 1003)


def test_a_transform_that_a_subclass_keeps_and_never_applies_raises(plain):
    class Forgetful(Overriding):
        def __init__(self, path):
            super().__init__(path)
            self.transform = negated

    class WithMethod(Overriding):
        def transform(self, sample):
            return negated(sample)

    assert WithMethod(plain)[3]["id"] == -3
    with pytest.raises(ConfigError, match="none of its methods applies"):
        Forgetful(plain)[3]


ORDER = {
    "shuffle_seed": 5,
    "shuffle_algo": "naive",
    "shuffle_block_size": 3,
    "num_canonical_nodes": 2,
    "tail": "drop",
    "batching_method": "stratified",
    "shuffle": False,
}


@pytest.mark.parametrize("name", ORDER)
def test_an_assigned_setting_of_the_order_is_as_good_as_the_argument(make, plain, name):
    options = {"shuffle": True, "num_canonical_nodes": 1, "shuffle_block_size": 20}
    dataset = make(**options)
    opened = iter(DataLoader(dataset, 10))
    setattr(dataset, name, ORDER[name])
    assert getattr(dataset, name) == ORDER[name]
    before = ids(opened)
    assert before == ids(DataLoader(StreamingDataset(plain, **options), 10))
    dataset.set_epoch(0)
    given = StreamingDataset(plain, **options | {name: ORDER[name]})
    assert before != ids(StreamingDataLoader(dataset, 10)) == ids(DataLoader(given, 10))
    with pytest.raises(ConfigError, match=name):
        setattr(dataset, name, "nonsense")


def test_every_other_argument_is_refused_when_it_is_assigned(make):
    assignable = {*ORDER, "batch_size", "sampling_method", "order_version", "transform", "images"}
    without_effect = {"keep_zip", "predownload", "sampling_granularity", "partition_algo"}
    without_effect |= {
        "max_pre_download",
        "batch_decode",
        "item_shuffle_window",
        "window_direct_io",
    }
    dataset = make()
    for name in inspect.signature(StreamingDataset).parameters.keys() - assignable - without_effect:
        with pytest.raises((ConfigError, AttributeError), match=name):
            setattr(dataset, name, 1)


def test_a_mixture_refuses_what_it_would_bypass(plain):
    class Indexing(CombinedStreamingDataset):
        def __getitem__(self, at):
            return negated(super().__getitem__(at))

    with pytest.raises(ConfigError, match="overrides __getitem__"):
        Indexing([StreamingDataset(plain)])
    with pytest.raises(ConfigError, match="only the mixture's counts"):
        CombinedStreamingDataset([StreamingDataset(plain, batching_method="per_stream")])
    with pytest.raises(ConfigError, match="weights is fixed"):
        CombinedStreamingDataset([StreamingDataset(plain)]).weights = [1]


def test_images_can_be_assigned_to_a_split_and_to_a_part(tmp_path):
    path = write(tmp_path / "d", {"image": "jpeg"}, [{"image": picture(0)}] * 4)
    dataset = StreamingDataset(path, images={"image": Resize(8)})
    mixed, (train, val) = CombinedStreamingDataset([dataset]), train_test_split(dataset, [0.5, 0.5])
    val.images, dataset.images = {"image": Resize(4)}, {"image": Resize(6)}
    for each, side in [(train, 8), (val, 4), (dataset, 6), (mixed, 6)]:
        assert next(iter(StreamingDataLoader(each, 2)))["image"].shape == (2, 3, side, side)
    with pytest.raises(ConfigError, match="those of its datasets"):
        mixed.images = None


def test_a_seed_cannot_change_in_the_middle_of_a_resumed_epoch(plain):
    saving = StreamingDataLoader(StreamingDataset(plain, shuffle=True), 10)
    ids(itertools.islice(saving, 3))
    dataset = StreamingDataset(plain, shuffle=True)
    dataset.load_state_dict(saving.state_dict())
    with pytest.raises(UsageError, match="shuffle_seed=9176"):
        dataset.shuffle_seed = 1
    dataset.shuffle = False
    with pytest.raises(CheckpointError, match="shuffle=True"):
        iter(dataset)
    dataset.shuffle = True
    assert len(list(dataset)) == 73
    dataset.shuffle_seed, other = 1, StreamingDataset(plain, shuffle=True, shuffle_seed=1)
    other.set_epoch(1)
    assert ids(DataLoader(dataset, 10)) == ids(DataLoader(other, 10))
    with pytest.raises(ConfigError, match="endless"):
        StreamingDataset(plain, epoch_size=math.inf).sampling_method = "fixed"


def test_persistent_workers_follow_what_is_assigned_or_raise(plain):
    options = {"num_workers": 2, "persistent_workers": True}
    dataset = StreamingDataset(plain, transform=dict)
    ours, stock = StreamingDataLoader(dataset, 10, **options), DataLoader(dataset, 10, **options)
    assert numbers(ours) == numbers(stock) == list(range(103))
    dataset.shuffle, dataset.tail = True, "drop"
    twin = StreamingDataset(plain, shuffle=True, tail="drop")
    twin.set_epoch(2)
    assert [ids(ours), ids(stock)] == [ids(DataLoader(twin, 10)) for _ in range(2)]
    dataset.transform = negated
    assert max(numbers(ours)) <= 0
    ours.batch_transform = plus_thousand
    assert min(numbers(ours)) > 890
    with pytest.raises(UsageError, match="build a new DataLoader"):
        iter(stock)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "batch_transform": dict}])
def test_a_loaders_shuffle_is_its_own(make, plain, options):
    dataset = make()
    shuffled = StreamingDataLoader(dataset, 10, shuffle=True, **options)
    expected = batch_ids(DataLoader(StreamingDataset(plain, shuffle=True), 10))
    assert batch_ids(itertools.islice(shuffled, 4)) == expected[:4]
    state = shuffled.state_dict()
    assert state == dataset.state_dict()
    for loader in (StreamingDataLoader(dataset, 10, shuffle=False), DataLoader(dataset, 10)):
        assert ids(loader) == list(range(103))
    resumed = StreamingDataLoader(make(), 10, **options)
    resumed.shuffle = True
    resumed.load_state_dict(state)
    assert batch_ids(resumed) == expected[4:]
    with pytest.raises(ConfigError, match="shuffle=False but its dataset has shuffle=True"):
        StreamingDataLoader(make(shuffle=True), shuffle=False)


def test_the_loaders_attributes_count_or_raise(plain, tmp_path):
    loader = StreamingDataLoader(StreamingDataset(plain, transform=dict), 10)
    loader.num_workers, loader.worker_init_fn = 2, lambda n: (tmp_path / f"worker{n}").touch()
    loader.device = "meta"
    assert all(batch["x"].is_meta for batch in loader)
    assert len(list(tmp_path.glob("worker*"))) == 2
    names = ["shuffle", "num_workers", "prefetch_factor", "device", "batch_transform"]
    for name in [*names, "device_transform", "sampler", "batch_sampler", "drop_last", "dataset"]:
        with pytest.raises(ValueError, match=name):
            setattr(loader, name, "nonsense")


def test_a_local_dataset(plain):
    dataset = LocalDataset(plain)
    dataset.transform = negated
    assert dataset[3]["id"] == -3
    for name, value in {"shuffle": True, "pack": 8, "max_bad_samples": 1, "seed": 3}.items():
        with pytest.raises(ConfigError, match=f"{name} has no effect"):
            LocalDataset(plain, **{name: value})
        with pytest.raises(ConfigError, match=f"{name} has no effect"):
            setattr(dataset, name, value)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_mask_is_not_taken_for_ids(make, plain, kind):
    for dataset in (make(), LocalDataset(plain)):
        with pytest.raises(TypeError, match="flatnonzero"):
            dataset[kind([False, True])]


def test_a_stream_changes_only_until_a_dataset_is_built_on_it(sources):
    streams = [Stream(local=sources[0], proportion=1), Stream(local=sources[0], proportion=1)]
    streams[1].local, streams[1].proportion = sources[1], 3
    dataset = StreamingDataset(streams=streams, epoch_size=40)
    assert sum(sample["id"] >= 1000 for sample in dataset) == 30
    for stream, name in itertools.product(
        [streams[0], dataset.streams[1]], ["proportion", "split"]
    ):
        with pytest.raises(ConfigError, match=f"would not notice another {name}"):
            setattr(stream, name, 2)
    (other := copy.copy(streams[1])).proportion = None
    assert StreamingDataset(streams=[other]).epoch_size == 150


def test_cache_dir_counts_however_the_source_is_named(upload, tmp_path, cache_dir):
    url = upload()
    pq.write_table(pa.table({"id": [1]}), tmp_path / "a.parquet")
    backdate(tmp_path)
    sources = [{"path": url}, {"remote": url}, {"streams": [Stream(remote=url)]}]
    for number, source in enumerate([*sources, {"path": tmp_path / "a.parquet"}]):
        assert list(StreamingDataset(**source, cache_dir=tmp_path / f"own{number}"))
        assert any((tmp_path / f"own{number}").glob("shmstream-cache-*"))
    assert not list(cache_dir.glob("shmstream-cache-*"))


def test_a_type_for_tokens_is_refused_where_the_files_state_theirs(plain):
    with pytest.raises(ConfigError, match="is for token files only"):
        StreamingDataset(plain, item_loader=TokensLoader(2, dtype="uint16"))


def test_a_timeout_counts_without_workers_too(store, upload):
    loader = StreamingDataLoader(StreamingDataset(upload()), 8, num_workers=2, timeout=0.2)
    store.meddle = lambda request, _: time.sleep(3 * request.is_shard_read)
    with pytest.raises(WorkerError, match="no batch in 200ms"):
        list(loader)


def test_a_subclasss_private_names_are_its_own(plain):
    class Private(StreamingDataset):
        def __init__(self, path):
            super().__init__(path)
            self._transform = self._request = self._contents = self._consumer = negated

        def __getitem__(self, at):
            return self._transform(super().__getitem__(at))

    assert numbers(StreamingDataLoader(Private(plain).subset([1, 2]), 2)) == [-1, -2]
