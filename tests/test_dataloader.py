"""The dataset inside PyTorch's own DataLoader."""

import copy
import itertools
import types

import pytest
from support import batch_ids, ids
from torch.utils.data import ChainDataset, DataLoader, Dataset, IterableDataset, Subset

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError, UsageError

START_METHODS = ["fork", "spawn", "forkserver"]


def second_of_three(path, **options):
    return StreamingDataset(path, shuffle=True, rank=1, world_size=3, **options)


@pytest.mark.parametrize("workers", [1, 2, 3, 11])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("told", [None, 4])
@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_batches_and_length_do_not_depend_on_workers(plain, workers, drop_last, told, tail):
    expected = batch_ids(DataLoader(second_of_three(plain, tail=tail), 4, drop_last=drop_last))
    dataset = second_of_three(plain, batch_size=told, tail=tail)
    loader = DataLoader(dataset, 4, num_workers=workers, drop_last=drop_last)
    assert len(loader) == len(expected) == (8 if drop_last or tail == "drop" else 9)
    assert batch_ids(loader) == expected


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_under_every_start_method(packed, method, persistent):
    def epochs(**options):
        dataset = second_of_three(packed)
        loader = DataLoader(dataset, 100, **options)
        orders = [batch_ids(loader), batch_ids(loader)]
        dataset.set_epoch(7)
        return [*orders, batch_ids(loader)]

    expected = epochs()
    assert expected[0] != expected[1] != expected[2]
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    assert epochs(num_workers=2, **options) == expected


def test_single_samples_keep_their_order_with_workers(plain):
    def read(workers):
        loader = DataLoader(second_of_three(plain, batch_size=4), None, num_workers=workers)
        return [sample["id"] for sample in loader]

    assert read(3) == read(0) == ids(DataLoader(second_of_three(plain), 4))


@pytest.mark.parametrize("workers", [0, 2])
def test_two_batch_sizes_are_refused(plain, workers):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(StreamingDataset(plain, batch_size=8), 4, **options)
    for use in (len, list, list):
        with pytest.raises(ConfigError, match=r"batch_size=8.*batch_size=4"):
            use(loader)


class Wrapper(IterableDataset):
    """Reads its dataset lazily, several times over."""

    def __init__(self, dataset, times):
        self.parts = {"inner": [dataset]}
        self.times = times

    def __iter__(self):
        for _ in range(self.times):
            yield from self.parts["inner"][0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_wrapped_datasets_count_their_epochs(packed, plain, method):
    def epochs(**options):
        chain = ChainDataset([Wrapper(StreamingDataset(packed, shuffle=True), 1) for _ in "ab"])
        loader = DataLoader(chain, 100, **options)
        return [batch_ids(loader), batch_ids(loader)]

    bystander = StreamingDataset(plain, shuffle=True)
    expected = epochs()
    assert expected[0] != expected[1]
    options = {"multiprocessing_context": method, "persistent_workers": True}
    assert epochs(num_workers=2, **options) == expected
    assert ids(DataLoader(bystander, 9)) == ids(
        DataLoader(StreamingDataset(plain, shuffle=True), 9)
    )


@pytest.mark.parametrize("batch_size", [800, 2000])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_wrapper_that_cycles_gets_a_new_epoch_each_time(packed, batch_size, persistent):
    def read(**options):
        wrapper = Wrapper(StreamingDataset(packed, shuffle=True), 3)
        loader = DataLoader(wrapper, batch_size, **options)
        # The workers are well into the next round when these stop.
        lengths = [None, 4000 // batch_size, 4000 // batch_size + 1, None]
        return [batch_ids(itertools.islice(loader, length)) for length in lengths]

    assert read(num_workers=3, persistent_workers=persistent) == read()


class Twice(StreamingDataset):
    def __iter__(self):
        yield from super().__iter__()
        yield from super().__iter__()


def test_an_override_that_cycles_in_our_workers_repeats_no_epoch(packed):
    def read(workers):
        loader = StreamingDataLoader(Twice(packed, shuffle=True), 1000, num_workers=workers)
        return [batch_ids(itertools.islice(loader, length)) for length in (None, 4, 5, None)]

    assert read(2) == read(0)


def test_a_dataset_that_a_wrapper_only_refers_to_is_not_counted(plain):
    train, twin = (StreamingDataset(plain, shuffle=True) for _ in "ab")
    validation = Wrapper(StreamingDataset(plain), 1)
    validation.data_module = types.SimpleNamespace(train=train)
    assert ids(DataLoader(validation, 8, num_workers=1)) == list(range(103))
    assert ids(DataLoader(train, 8)) == ids(DataLoader(twin, 8))


class Copying(Wrapper):
    def __iter__(self):
        return iter(copy.deepcopy(self.parts["inner"][0]))


def test_a_copy_made_in_a_worker_stays_on_the_ranks_epoch(plain):
    wrapper = Copying(StreamingDataset(plain, shuffle=True), 1)
    loader = DataLoader(wrapper, 8, num_workers=2, persistent_workers=True)
    direct = DataLoader(StreamingDataset(plain, shuffle=True), 8)
    assert [ids(loader), ids(loader)] == [ids(direct), ids(direct)]


class Zipped(StreamingDataset):
    def __iter__(self):
        return (b for _, b in zip(super().__iter__(), self.other, strict=True))


def test_a_subclass_may_hold_another_dataset(plain):
    dataset = Zipped(plain)
    dataset.other = StreamingDataset(plain, shuffle=True)
    assert sorted(ids(DataLoader(dataset, 8, num_workers=2))) == list(range(103))


class Steps(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return next(iter(self.dataset))


def test_iterating_inside_a_map_style_dataset_asks_for_set_epoch(plain):
    with pytest.raises(UsageError, match="set_epoch"):
        list(DataLoader(Steps(StreamingDataset(plain, shuffle=True)), num_workers=1))


class FromFunction(IterableDataset):
    def __init__(self, get_dataset):
        self.get_dataset = get_dataset

    def __iter__(self):
        return iter(self.get_dataset())


def test_a_hidden_dataset_asks_for_set_epoch(plain):
    dataset = StreamingDataset(plain, shuffle=True)
    loader = DataLoader(FromFunction(lambda: dataset), 4, num_workers=2)
    with pytest.raises(UsageError, match="set_epoch"):
        list(loader)
    dataset.set_epoch(3)
    assert batch_ids(loader) == batch_ids(DataLoader(copy.copy(dataset), 4))
    with pytest.raises(UsageError, match="set_epoch"):
        list(loader)
    dataset.set_epoch(4)
    # Another loader's workers do not use that up.
    list(DataLoader(range(3), num_workers=1))
    assert batch_ids(loader) == batch_ids(DataLoader(dataset, 4))


def test_a_dataset_built_in_a_worker_never_repeats_its_first_epoch(plain):
    def build(epoch):
        dataset = StreamingDataset(plain, shuffle=True, batch_size=4)
        dataset.set_epoch(epoch) if epoch else None
        return dataset

    with pytest.raises(UsageError, match="built inside a worker cannot know the epoch"):
        list(DataLoader(FromFunction(lambda: build(None)), 4, num_workers=2))
    loader = DataLoader(FromFunction(lambda: build(3)), 4, num_workers=2)
    assert batch_ids(loader) == batch_ids(DataLoader(build(3), 4))


def test_a_dataset_built_in_a_worker_needs_the_batch_size(plain):
    def loader(**options):
        return DataLoader(
            FromFunction(lambda: StreamingDataset(plain, **options)), 4, num_workers=2
        )

    assert ids(loader(batch_size=4)) == list(range(103))
    with pytest.raises(ConfigError, match="batch_size"):
        list(loader())


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_map_style_use(packed, method):
    subset = Subset(StreamingDataset(packed), [3999, 5, 1234, 6])
    loader = DataLoader(subset, 2, num_workers=2, multiprocessing_context=method)
    assert batch_ids(loader) == [[3999, 5], [1234, 6]]
