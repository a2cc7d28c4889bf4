"""`StreamingDataLoader`'s own worker processes."""

import itertools
import multiprocessing
import os
import random
import signal
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, batch_ids, ids, rank_loaders, write_numbered
from torch.utils.data import DataLoader, default_collate, get_worker_info

from shmstream import StreamingDataLoader, StreamingDataset, errors

Pair = namedtuple("Pair", ["a", "b"])


def unchanged(sample):
    return sample


def varied(sample):
    x = torch.from_numpy(sample["x"])
    parts = {"half": x.bfloat16(), "flag": x > 9, "text": str(sample["id"]), "real": 0.5}
    return sample | {"nested": [parts, Pair(x[0], (np.float32(1), b"\0"))], "empty": x[:0]}


def augmented(sample):
    return sample | {"noise": torch.tensor([random.random(), np.random.rand(), torch.rand(())])}


def loader_of(path, transform=unchanged, batch_size=8, **options):
    dataset = StreamingDataset(path, shuffle=True, transform=transform)
    return StreamingDataLoader(dataset, batch_size, **({"num_workers": 2} | options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True, "num_workers": 3, "persistent_workers": True},
        {"batch_size": None},
        {"multiprocessing_context": "spawn", "persistent_workers": True, "num_workers": 1},
    ],
    ids=str,
)
def test_the_batches_are_those_of_a_stock_loader(plain, options):
    loader = loader_of(plain, varied, **options)
    dataset = StreamingDataset(plain, shuffle=True, transform=varied)
    stock = DataLoader(dataset, loader.batch_size, drop_last=loader.drop_last)
    for _ in range(2):
        assert_same(list(loader), list(stock))
    del loader
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("transform", [None, unchanged])
def test_a_subclasss_own_collate_runs_only_when_it_is_passed(plain, transform):
    class Counting(StreamingDataset):
        def collate(self, samples):
            return len(samples)

    dataset = Counting(plain, transform=transform)
    assert sum(StreamingDataLoader(dataset, 8, collate_fn=dataset.collate)) == 103
    assert ids(StreamingDataLoader(dataset, 8)) == list(range(103))


def test_a_deep_prefetch_loses_no_message(plain):
    loader = loader_of(plain, batch_size=1, prefetch_factor=4096, persistent_workers=True)
    assert [len(ids(loader)) for _ in range(2)] == [103, 103]


def test_a_worker_init_fn_runs_until_it_has_worked(plain, tmp_path):
    def init(_):
        (tmp_path / "ready").rename(tmp_path / "done")

    loader = loader_of(plain, worker_init_fn=init, num_workers=1, persistent_workers=True)
    with pytest.raises(FileNotFoundError):
        list(loader)
    (tmp_path / "ready").touch()
    assert len(ids(loader)) == len(ids(loader)) == 103
    assert (tmp_path / "done").exists()


def test_tensors_keep_their_layout(plain):
    def reshape(batch):
        x = batch["x"].float().reshape(-1, 2, 2, 1).repeat(1, 1, 1, 3)
        last = x.to(memory_format=torch.channels_last)
        return [
            last,
            x[:, :, 1],
            x.to_sparse(),
            x.cfloat().conj(),
            x.sum().half(),
            x.requires_grad_(),
        ]

    own, inline = (
        list(loader_of(plain, None, batch_transform=reshape, num_workers=n)) for n in (2, 0)
    )
    for found, expected in zip(own, inline, strict=True):
        assert found[0].is_contiguous(memory_format=torch.channels_last)
        assert all(
            torch.equal(a.to_dense(), b.to_dense()) for a, b in zip(found, expected, strict=True)
        )


def test_a_batch_transform_runs_in_the_workers_on_native_batches(plain):
    def describe(batch):
        return batch | {
            "worker": get_worker_info().id,
            "is_lease": not batch["x"].untyped_storage().resizable(),
        }

    batches = list(loader_of(plain, None, batch_transform=describe))
    assert [batch["worker"] for batch in batches] == [step % 2 for step in range(13)]
    assert all(batch["is_lease"] for batch in batches)
    assert batch_ids(batches) == batch_ids(loader_of(plain, None))


@pytest.mark.parametrize("width", [4, 40_000], ids=["copied", "leased"])
def test_buffers_are_reused_but_never_under_a_kept_batch(tmp_path, width):
    def collate(samples):
        batch = default_collate(samples)
        assert get_worker_info().num_workers == 2
        return batch | {"is_shared": batch["x"].is_shared()}

    def buffers():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "shmstream-batch" in line}

    loader = loader_of(write_numbered(tmp_path, 400, 100, width), collate_fn=collate)
    earlier, used, labels = buffers(), set(), []
    for batch in loader:
        assert len(ids([batch])) == 8
        assert not batch["is_shared"]
        labels.append(batch["id"])
        used |= buffers() - earlier
    assert 2 <= len(used) <= 10
    assert sorted(torch.cat(labels).tolist()) == sorted(ids(list(loader))) == list(range(400))


def test_augmentation_differs_by_rank_and_epoch_and_can_be_repeated(plain):
    def noises(workers, state=None, steps=None, **options):
        def make(**ranks):
            return StreamingDataset(plain, shuffle=True, transform=augmented, **ranks, **options)

        loaders = rank_loaders(
            make, 2, 8, state, num_workers=workers, persistent_workers=workers == 2
        )
        epochs = [itertools.chain(loader, loader) for loader in loaders]
        found = [[b["noise"].tolist() for b in itertools.islice(e, steps)] for e in epochs]
        return found, loaders[0].state_dict()

    first, _ = noises(2)
    draws = np.concatenate([np.concatenate(rank) for rank in first])
    assert all(len(set(column)) == 4 * 52 for column in draws.T)
    assert noises(3)[0] == first
    assert noises(1, noises(2, steps=3)[1])[0] == [rank[3:] for rank in first]
    replicas, _ = noises(1, steps=2, replication=2)
    assert replicas[0] == replicas[1]


def test_the_seeds_of_a_worker_init_fn_stand(plain):
    loader = loader_of(plain, augmented, worker_init_fn=random.seed, num_workers=1)
    rng, draws = random.Random(0), torch.cat([batch["noise"][:, 0] for batch in loader])
    assert draws.tolist() == pytest.approx([rng.random() for _ in range(103)])


class FussyError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Overriding(StreamingDataset):
    def get_item(self, sample_id):
        return fail_on_seventeen(super().get_item(sample_id))


def fail_on_seventeen(sample):
    return sample | {"share": 1 / (sample["id"] - 17)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", ["transform", "override"])
def test_an_exception_comes_with_its_traceback_and_sample(plain, workers, way):
    dataset = (
        Overriding(plain)
        if way == "override"
        else StreamingDataset(plain, transform=fail_on_seventeen)
    )
    batches = iter(StreamingDataLoader(dataset, 8, num_workers=workers))
    assert ids(itertools.islice(batches, 2)) == list(range(16))
    with pytest.raises(ZeroDivisionError, match="sample's id is 17") as raised:
        next(batches)
    if workers:
        assert "in fail_on_seventeen" in str(raised.value.__cause__)
        assert not multiprocessing.active_children()
        with pytest.raises(errors.UsageError, match="has failed"):
            next(batches)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (FussyError(1, 2), errors.WorkerError, "FussyError: 1 2"),
        (StopIteration(), errors.UsageError, "StopIteration"),
    ],
)
@pytest.mark.parametrize("hook", ["transform", "collate_fn", "batch_transform"])
def test_awkward_exceptions_never_end_an_epoch_quietly(plain, hook, error, kind, message):
    def fail(_):
        raise error

    with pytest.raises(kind, match=message):
        list(loader_of(plain, **{hook: fail}))


def test_a_killed_worker_raises_while_another_is_awaited(plain):
    def stall_or_die(sample):
        time.sleep(600) if get_worker_info().id == 0 else os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(errors.WorkerError, match=r"worker 1 .* killed.* memory"):
        list(loader_of(plain, stall_or_die))
    with pytest.raises(errors.WorkerError, match=r"no batch in 0\.2 s"):
        list(loader_of(plain, lambda _: time.sleep(600), timeout=0.2))
    assert not multiprocessing.active_children()


def test_persistent_workers_outlast_abandoned_and_failed_passes(plain, tmp_path):
    def fail_while_told(sample):
        assert not (tmp_path / "fail").exists()
        return sample

    loader, expected = (
        loader_of(plain, fail_while_told, persistent_workers=True),
        loader_of(plain, None),
    )
    assert ids(itertools.islice(loader, 3)) == ids(itertools.islice(expected, 3))
    workers = multiprocessing.active_children()
    (tmp_path / "fail").touch()
    with pytest.raises(AssertionError):
        list(loader)
    (tmp_path / "fail").unlink()
    for each in (loader, expected):
        each.set_epoch(5)
    assert ids(loader) == ids(expected)
    assert multiprocessing.active_children() == workers


def picky(sample):
    assert sample["id"] % 10, "a round number"
    return sample


@pytest.mark.parametrize(
    ("loader", "workers"), [(StreamingDataLoader, 0), (StreamingDataLoader, 2), (DataLoader, 2)]
)
def test_bad_samples_are_replaced_counted_and_keep_steps_equal(plain, loader, workers):
    options = {"transform": picky, "max_bad_samples": 11, "sample_info": True, "world_size": 2}
    datasets = [StreamingDataset(plain, rank=rank, **options) for rank in range(2)]
    ranks = [list(loader(dataset, 8, num_workers=workers)) for dataset in datasets]
    assert [[len(batch["id"]) for batch in rank] for rank in ranks] == [[8] * 6 + [4]] * 2
    kept = torch.cat([batch["id"][~batch["_is_padding"]] for rank in ranks for batch in rank])
    assert sorted(kept.tolist()) == [number for number in range(103) if number % 10]
    assert set(datasets[0].bad_samples + datasets[1].bad_samples) == set(range(0, 103, 10))
    with pytest.raises(AssertionError, match="more than max_bad_samples=3"):
        list(
            loader(
                StreamingDataset(plain, transform=picky, max_bad_samples=3), 8, num_workers=workers
            )
        )


def test_a_damaged_shard_can_be_skipped_but_a_missing_one_cannot(store, upload, bucket):
    url = upload()
    store.meddle = lambda r, answer: answer.flip() if r.is_shard_read and "/5/" in r.path else None
    dataset = StreamingDataset(url, shuffle=True, max_bad_samples=20)
    for _ in range(2):
        seen = ids(StreamingDataLoader(dataset, 8))
        assert (len(seen), len(set(seen))) == (400, 380)
    assert sorted(dataset.bad_samples) == list(range(100, 120))
    (bucket / "d/5/shard.00000.mds").unlink()
    with pytest.raises(errors.NotFoundError):
        list(StreamingDataset(url, max_bad_samples=20))
