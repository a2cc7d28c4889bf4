"""Which epoch a pass is."""

import copy
import itertools
import math
import random
import time

import pytest
from support import batch_ids, ids
from torch.utils.data import ChainDataset, DataLoader

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import UsageError


def unchanged(sample):
    return sample


def lag_behind(worker):
    time.sleep(0.2 * worker)


WORKERS = {"num_workers": 2, "worker_init_fn": lag_behind}
PERSISTENT = WORKERS | {"persistent_workers": True}
STOCK = {"alone": {}, "workers": WORKERS, "persistent": PERSISTENT}
OURS = {
    "native": (None, {}),
    "python": (unchanged, {}),
    "python-persistent": (unchanged, PERSISTENT),
}


@pytest.fixture
def epoch(plain):
    def epoch(number, batch_size=10):
        dataset = StreamingDataset(plain, shuffle=True)
        dataset.set_epoch(number)
        return batch_ids(DataLoader(dataset, batch_size))

    return epoch


@pytest.fixture(params=STOCK)
def stock(request, plain):
    return DataLoader(StreamingDataset(plain, shuffle=True), 10, **STOCK[request.param])


@pytest.fixture(params=OURS)
def ours(request, plain):
    transform, options = OURS[request.param]
    dataset = StreamingDataset(plain, shuffle=True, transform=transform)
    return StreamingDataLoader(dataset, 10, **options)


def test_abandoned_passes_never_split_an_epoch(stock, epoch):
    lengths = [0, 0, 1, None, 0, 3, None, *random.Random(0).choices([0, 0, 1, 2], k=5), None]
    for number, length in enumerate(lengths):
        assert batch_ids(itertools.islice(iter(stock), length)) == epoch(number)[:length]


def test_a_new_loader_continues_the_count(plain, epoch):
    dataset = StreamingDataset(plain, shuffle=True)
    loaders = [DataLoader(dataset, 10, num_workers=2), StreamingDataLoader(dataset, 10)]
    for number, loader in enumerate([*loaders, DataLoader(dataset, 10)]):
        assert batch_ids(loader) == epoch(number)


def test_two_open_passes_keep_their_own_epochs(plain, epoch):
    dataset = StreamingDataset(plain, shuffle=True)
    first, second = (iter(DataLoader(dataset, 10, **WORKERS)) for _ in "ab")
    assert (batch_ids(second), batch_ids(first)) == (epoch(1), epoch(0))


def check_changing_an_open_pass(loader, epoch):
    opened = iter(loader)
    next(opened)
    loader.dataset.set_epoch(5)
    with pytest.raises(UsageError, match=r"set_epoch\(5\).*epoch 0"):
        next(opened)
    opened = iter(loader)
    assert batch_ids(itertools.islice(opened, len(loader))) == epoch(5)
    # After the last batch there is nothing left to change.
    loader.dataset.set_epoch(9)
    assert list(opened) == []
    assert (batch_ids(loader), batch_ids(loader)) == (epoch(9), epoch(10))


def test_changing_an_open_pass_of_a_stock_loader_raises(stock, epoch):
    check_changing_an_open_pass(stock, epoch)


def test_changing_an_open_pass_of_our_loader_raises(ours, epoch):
    check_changing_an_open_pass(ours, epoch)


def test_our_loader_does_not_count_a_bare_iter_or_a_peek(ours, epoch):
    iter(ours)
    assert batch_ids([next(iter(ours))]) == epoch(0)[:1]
    assert batch_ids(itertools.islice(ours, 2)) == epoch(0)[:2]
    assert batch_ids(ours) == epoch(1)


def test_our_loader_reads_the_epoch_at_the_first_batch(ours, epoch):
    opened = iter(ours)
    ours.set_epoch(3)
    assert batch_ids(opened) == epoch(3)


def test_a_peek_never_restarts_an_open_pass(ours, epoch):
    opened = iter(ours)
    first = [next(opened), next(opened)]
    next(iter(ours))
    if ours.num_workers:
        with pytest.raises(UsageError, match="persistent workers"):
            next(opened)
    else:
        assert batch_ids([*first, *opened]) == epoch(0)


def test_a_peek_counts_alike_on_ranks_of_different_lengths(plain):
    seen = []
    for rank in range(2):
        dataset = StreamingDataset(plain, shuffle=True, tail="exact", rank=rank, world_size=2)
        loader = StreamingDataLoader(dataset, 51)
        next(iter(loader))
        seen += ids(loader)
    assert sorted(seen) == list(range(103))


def test_an_epoch_of_one_batch_counts(plain, epoch):
    loader = StreamingDataLoader(StreamingDataset(plain, shuffle=True), 200)
    assert [batch_ids([next(iter(loader))]) for _ in "ab"] == [epoch(0, 200), epoch(1, 200)]


def test_looks_in_a_row_move_on_and_one_is_free_again_after_a_pass(ours, epoch):
    looks = batch_ids(next(iter(ours)) for _ in range(4))
    assert looks == [epoch(number)[0] for number in (0, 0, 1, 2)]
    assert batch_ids(ours) == epoch(3)
    next(iter(ours))
    assert batch_ids(ours) == epoch(4)


@pytest.mark.parametrize("transform", [None, unchanged])
def test_two_open_passes_of_our_loader_are_two_epochs(plain, epoch, transform):
    loader = StreamingDataLoader(StreamingDataset(plain, shuffle=True, transform=transform), 10)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [batch_ids(first), batch_ids(second), batch_ids(loader)] == list(map(epoch, range(3)))


def test_a_look_that_stays_open_costs_neither_a_chosen_epoch_nor_a_resumed_one(plain, epoch):
    loader = StreamingDataLoader(StreamingDataset(plain, shuffle=True), 10)
    next(kept := iter(loader))
    loader.set_epoch(0)
    assert batch_ids(itertools.islice(loader, 3)) == epoch(0)[:3]
    loader.load_state_dict(loader.state_dict())
    next(kept := iter(loader))
    assert batch_ids(loader) == epoch(0)[3:]
    with pytest.raises(UsageError, match="resumed this epoch from the same place"):
        next(kept)


def endless(path, shuffle, **options):
    dataset = StreamingDataset(path, shuffle=shuffle, epoch_size=math.inf, **options)
    return dataset, batch_ids(itertools.islice(DataLoader(copy.copy(dataset), 10), 40))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", [StreamingDataLoader, DataLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_an_endless_pass_goes_on(plain, shuffle, kind, options):
    dataset, expected = endless(plain, shuffle, transform=unchanged if options else None)
    loader = kind(dataset, 10, **options)
    seen = [batch for length in (3, 12, 2, 1, 1, 1) for batch in itertools.islice(loader, length)]
    # Our loader's first look is free.
    assert batch_ids(seen) == (
        expected[:20] if kind is DataLoader else expected[:18] + expected[17:19]
    )


@pytest.mark.parametrize("kind", [StreamingDataLoader, DataLoader])
def test_two_open_endless_passes_never_give_the_same_samples_for_long(plain, kind):
    dataset, expected = endless(plain, shuffle=False)
    first = iter(loader := kind(dataset, 10))
    seen = [next(first), next(first)]
    next(iter(loader))
    seen += [next(first), next(first), *itertools.islice(loader, 2)]
    assert batch_ids(seen) == expected[:6]
    with pytest.raises(UsageError, match="has gone on from here"):
        next(first)


def test_an_endless_pass_whose_end_is_unknown_is_never_replayed(plain):
    def two_passes(shuffle):
        loader = DataLoader(ChainDataset([endless(plain, shuffle)[0]]), 10, num_workers=1)
        return [ids(itertools.islice(loader, 3)) for _ in "ab"]

    assert len(set(map(str, two_passes(shuffle=True)))) == 2
    with pytest.raises(UsageError, match="cannot go on where its last pass stopped"):
        two_passes(shuffle=False)


@pytest.mark.parametrize("failing", ["_handover.MemoryFile", "_core.Core.enter_process"])
def test_a_failure_in_a_fork_hook_is_raised_in_the_loop(plain, monkeypatch, failing):
    def fail(*_):
        raise OSError("too many open files")

    loader = DataLoader(StreamingDataset(plain, shuffle=True), 10, num_workers=2)
    monkeypatch.setattr(f"shmstream._epochs.{failing}", fail)
    with pytest.raises(UsageError, match=r"(?s)could not hand its pass.*too many open files"):
        list(loader)
