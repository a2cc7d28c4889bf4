"""Collisions and hangs that users of other loaders have reported."""

import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launches import IS_SOAK, as_rank, pause
from support import decodes, ids, leftovers, regions, write_numbered
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset, clean_stale_shared_memory

pytest_plugins = ["launches"]

EVERY_ID = list(range(4000))


def read_everything(path):
    return sorted(ids(StreamingDataLoader(StreamingDataset(path, shuffle=True), 500)))


def read_in_a_pool(path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        return pool.map(read_everything, [path] * 20, 1)


def test_twenty_datasets_from_a_process_pool(launch, packed, shm_dir, cache_dir):
    assert launch(read_in_a_pool, packed).result() == [EVERY_ID] * 20
    assert leftovers(shm_dir, cache_dir) == []


def read_with_a_pause(path, seed):
    batches = iter(StreamingDataLoader(StreamingDataset(path, shuffle=True, shuffle_seed=seed), 50))
    first = ids([next(batches)])
    pause()
    return first + ids(batches)


def test_two_jobs_with_different_seeds(launch, packed, shm_dir, cache_dir):
    def start_job(seed):
        return [launch(read_with_a_pause, packed, seed, **as_rank(r, 2, seed)) for r in range(2)]

    def finish(job):
        for rank in job:
            rank.release()
        return [number for rank in job for number in rank.result()]

    first, second, doomed = jobs = [start_job(seed) for seed in (1001, 1002, 1003)]
    for job in jobs:
        for rank in job:
            rank.receive()
    assert len({region["job"] for region in regions()}) == 3
    assert [rank.kill() for rank in doomed] == [-signal.SIGKILL] * 2
    clean_stale_shared_memory()
    orders = [finish(first), finish(second)]
    assert orders[0] != orders[1]
    assert [sorted(order) for order in orders] == [EVERY_ID] * 2
    assert leftovers(shm_dir, cache_dir) == []


def train(datasets, batch_size, rank, world_size, rendezvous):
    """Returns the ids of each dataset in turn for two epochs, with an all-reduce on every step."""
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=world_size)
    loaders = [DataLoader(d, batch_size, num_workers=2, persistent_workers=True) for d in datasets]
    passes = []
    for loader in loaders * 2:
        batches = []
        for batch in loader:
            batches.append(batch)
            dist.all_reduce(torch.ones(1))
        assert len(batches) == len(loader)
        passes.append(ids(batches))
    dist.destroy_process_group()
    return passes


def build_clean_and_fork(train_path, val_path, rendezvous):
    train_data = StreamingDataset(train_path, shuffle=True)
    assert train_data[0]["id"] == 0
    clean_stale_shared_memory()
    datasets = [train_data, StreamingDataset(val_path)]
    queue = multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(
        lambda rank: queue.put(train(datasets, 200, rank, 2, rendezvous)),
        nprocs=2,
        start_method="fork",
    )
    return [queue.get(), queue.get()]


def test_cleaning_between_train_and_val_and_then_forking(
    launch, packed, plain, tmp_path, shm_dir, cache_dir
):
    ranks = launch(build_clean_and_fork, packed, plain, tmp_path / "rendezvous").result()
    passes = [sorted({*first, *second}) for first, second in zip(*ranks, strict=True)]
    assert passes == [EVERY_ID, list(range(103))] * 2
    assert leftovers(shm_dir, cache_dir) == []


def train_on(path, *arguments):
    return train([StreamingDataset(path, shuffle=True)], *arguments)


def test_one_small_shard_for_many_readers(launch, tmp_path, shm_dir, cache_dir):
    path = write_numbered(tmp_path / "d", 37, 37, compression="zstd")
    ranks = [launch(train_on, path, 3, rank, 4, tmp_path / "rendezvous") for rank in range(4)]
    epochs = list(zip(*[rank.result() for rank in ranks], strict=True))
    assert [[len(seen) for seen in epoch] for epoch in epochs] == [[10] * 4] * 2
    assert [set().union(*epoch) for epoch in epochs] == [set(range(37))] * 2
    assert leftovers(shm_dir, cache_dir) == []


def read_with_own_global_seeds(path, workers):
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(100 + int(os.environ["RANK"]))
    kind = DataLoader if workers else StreamingDataLoader
    loader = kind(StreamingDataset(path, shuffle=True), 200, num_workers=workers)
    pause(ids(loader))


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_with_different_global_seeds_and_one_late(launch, packed, workers):
    early = launch(read_with_own_global_seeds, packed, workers, **as_rank(0, 2))
    # It finishes its epoch alone, so a rank that never arrives holds up no one.
    seen = early.receive()
    time.sleep(10 if IS_SOAK else 0)
    late = launch(read_with_own_global_seeds, packed, workers, **as_rank(1, 2))
    assert sorted(seen + late.receive()) == EVERY_ID
    assert (len({region["job"] for region in regions()}), decodes()) == (1, 40)
