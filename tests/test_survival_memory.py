"""Too little room, and how much is used. `make soak` runs these on more data."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from launches import IS_SOAK, as_rank, pause
from memory_limit import enter, memory_limit
from support import after_mounting, decodes, ids, leftovers, regions, write_numbered
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset

pytest_plugins = ["launches"]

MIB = 1 << 20
# Samples of 64 KiB, in shards of 2 MiB.
WIDTH, PER_SHARD = 1 << 14, 32
SHARDS = 512 if IS_SOAK else 128
SAMPLES = SHARDS * PER_SHARD
DATA_BYTES = SAMPLES * WIDTH * 4


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    yield write_numbered(directory, SAMPLES, PER_SHARD, WIDTH, compression="zstd:1")
    shutil.rmtree(directory)


def mount_privately(*mounts):
    """Mounts a tmpfs with each of the options and paths, for this process and its children."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    new_user, new_mounts = 0x1000_0000, 0x2_0000
    assert ctypes.CDLL(None).unshare(new_user | new_mounts) == 0
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    for options, path in mounts:
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)


def fill(path):
    with open(path, "wb", buffering=0) as file, contextlib.suppress(OSError):
        while file.write(bytes(MIB)):
            pass
    assert os.statvfs(path).f_bavail == 0


def read_with_shared_memory(path, mounts, step_to_fill, options):
    """Returns the job's regions, and what it leaves in /dev/shm."""
    mount_privately(*mounts)
    filler = Path("/dev/shm/filler")
    if step_to_fill == -1:
        fill(filler)
    dataset = StreamingDataset(path, shuffle=True, **options)
    seen = []
    for step, batch in enumerate(StreamingDataLoader(dataset, 16)):
        seen += ids([batch])
        if step == step_to_fill:
            fill(filler)
    assert sorted(seen) == list(range(dataset.size))
    own = regions()
    del dataset
    return own, [path for path in leftovers(filler.parent) if path != filler]


@pytest.fixture
def read_with(launch, cache_dir):
    """Reads an epoch with a /dev/shm of its own, and returns the regions that it used."""
    after_mounting("-t tmpfs tmpfs /dev/shm")

    def read_with(path, shm, disk=None, step_to_fill=None, **options):
        cache_dir.mkdir(exist_ok=True)
        mounts = [(shm, "/dev/shm")] + ([(disk, cache_dir)] if disk else [])
        arguments = (path, mounts, step_to_fill, options)
        own, left = launch(
            read_with_shared_memory, *arguments, SHMSTREAM_SHM_DIR="/dev/shm"
        ).result()
        assert left + leftovers(cache_dir) == []
        return own

    return read_with


def check_decoded_once(memory, disk):
    """What memory has evicted may be decoded again for the start of the next epoch."""
    assert disk["decodes"] <= SHARDS <= memory["decodes"] + disk["decodes"]
    assert memory["decodes"] < SHARDS


@pytest.mark.parametrize("options", [{}, {"shm_limit": "8gb"}], ids=["default", "explicit"])
def test_a_small_shared_memory_is_never_filled(read_with, large, options):
    memory, disk = read_with(large, "size=64m", **options)
    assert 16 * MIB < memory["bytes"] < 0.9 * 64 * MIB
    check_decoded_once(memory, disk)


def test_shared_memory_that_fills_up_in_mid_epoch(read_with, large):
    options = {"num_canonical_nodes": 1, "shuffle_block_size": PER_SHARD}
    memory, disk = read_with(large, "size=64m", step_to_fill=0, **options)
    assert memory["decodes"] > 0
    check_decoded_once(memory, disk)


@pytest.mark.parametrize(
    ("shm", "step_to_fill"),
    [("size=64m", -1), ("ro", None), *[(f"nr_inodes={count}", None) for count in (1, 2, 3, 4)]],
)
def test_a_full_or_read_only_shared_memory(read_with, packed, shm, step_to_fill):
    *memory, disk = read_with(packed, shm, step_to_fill=step_to_fill)
    assert disk["decodes"] == 40
    assert all(region["live"] for region in memory)


def test_nothing_writable(read_with, packed):
    assert read_with(packed, "ro", disk="ro") == []


@pytest.fixture
def cgroup():
    """A memory cgroup below this process's own, and its limit: a fraction of the data."""
    limit = (128 if IS_SOAK else 96) * MIB
    with memory_limit(limit) as group:
        yield group, limit


def read_in_cgroup(group, path, options):
    enter(group)
    dataset = StreamingDataset(path, shuffle=True, **options)
    assert sorted(ids(StreamingDataLoader(dataset, 16))) == list(range(SAMPLES))
    return regions()


@pytest.mark.parametrize("options", [{}, {"cache_limit": 0}], ids=["spill", "extracts"])
def test_a_cgroup_limit_far_below_the_data(cgroup, launch, large, options):
    group, limit = cgroup
    memory, _ = launch(read_in_cgroup, group, large, options).result()
    assert 0 < memory["bytes"] < limit / 3
    print(f"{DATA_BYTES // MIB} MiB of data under a limit of {limit // MIB} MiB")


def hold_everything(path):
    """Pauses near the end of a global shuffle, which keeps every shard mapped."""
    dataset = StreamingDataset(path, shuffle=True, shuffle_algo="naive", shm_limit=2 * DATA_BYTES)
    loader = DataLoader(dataset, 8, num_workers=2, prefetch_factor=1)
    seen = []
    for step, batch in enumerate(loader):
        seen += ids([batch])
        # Late, but before a worker has made its last batch and let go.
        if step == len(loader) - 5:
            pause()
    pause()
    return seen


def proportional_bytes(pid, worker_count=2):
    """The PSS of a process and its workers, without files: those are the interpreter's code."""
    workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    assert len(workers) == worker_count
    rollups = [Path(f"/proc/{each}/smaps_rollup").read_text() for each in (pid, *workers)]
    fields = [line.split() for rollup in rollups for line in rollup.splitlines()]
    return 1024 * sum(int(f[1]) for f in fields if f[0] in ("Pss_Anon:", "Pss_Shmem:"))


def test_ranks_and_workers_hold_one_copy(launch, large, tmp_path):
    def measure(path, shards, world_size):
        ranks = [launch(hold_everything, path, **as_rank(r, world_size)) for r in range(world_size)]
        for rank in ranks:
            rank.receive()
        total = sum(proportional_bytes(rank.pid) for rank in ranks)
        for rank in ranks:
            rank.release()
            rank.receive()
        assert decodes() == shards
        for rank in ranks:
            rank.release()
        seen = [number for rank in ranks for number in rank.result()]
        assert sorted(seen) == list(range(shards * PER_SHARD))
        return total

    # The same processes on little data show what the interpreters and their batches take.
    little = write_numbered(tmp_path / "d", 16 * PER_SHARD, PER_SHARD, WIDTH, compression="zstd:1")
    one, four = [measure(large, SHARDS, size) - measure(little, 16, size) for size in (1, 4)]
    print(f"{DATA_BYTES // MIB} MiB of data: PSS {one // MIB} MiB in 1 rank, {four // MIB} in 4")
    assert 0.8 * DATA_BYTES < one < 1.2 * DATA_BYTES
    assert four <= 1.2 * one


def hold_generated(count):
    """Tensors of about 1 MiB, with different row counts."""
    tensors = (torch.full((1000 + n % 49, 256), float(n)) for n in range(count))
    dataset = StreamingDataset.from_generator(lambda: tensors, name="rows", ragged="concat")
    rows = sum(len(values) for values, _, _ in StreamingDataLoader(dataset, 1))
    rows += sum(len(dataset[n]) for n in range(count))
    pause()
    return rows


def test_four_ranks_hold_one_copy_of_generated_data(launch):
    def measure(count):
        ranks = [launch(hold_generated, count, **as_rank(rank, 4)) for rank in range(4)]
        for rank in ranks:
            rank.receive()
        total = sum(proportional_bytes(rank.pid, 0) for rank in ranks)
        for rank in ranks:
            rank.release()
        assert sum(rank.result() for rank in ranks) == 5 * sum(1000 + n % 49 for n in range(count))
        return total

    count = 2048 if IS_SOAK else 1024
    used = (measure(count + 8) - measure(8)) / (count * MIB)
    print(f"{count} MiB of generated data: {used:.3f} times that in 4 ranks")
    assert 0.9 < used <= 1.1
