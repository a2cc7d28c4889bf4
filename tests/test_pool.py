"""Decoded shards: once per node, within the budget, and never at the mercy of another process."""

import json
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
from hashing import hashed_bytes, settled, stored_bytes
from support import (
    after_mounting,
    bytes_read,
    decodes,
    ids,
    leftovers,
    regions,
    wait_until,
    write,
    write_numbered,
)
from torch.utils.data import DataLoader

from shmstream import Stream, StreamingDataLoader, StreamingDataset

SHARDS = 40
EVERY_ID = list(range(4000))

MEMBERS_BYTES = 32_768


def bytes_in(root):
    return sum(region["bytes"] for region in regions() if Path(region["path"]).is_relative_to(root))


def test_workers_epochs_and_datasets_share_one_decode(packed):
    train, other = StreamingDataset(packed, shuffle=True), StreamingDataset(packed)
    for _ in range(2):
        assert sorted(ids(DataLoader(train, 16, num_workers=4))) == EVERY_ID
    assert ids(StreamingDataLoader(other, 16)) == EVERY_ID
    assert decodes() == SHARDS


def test_uncompressed_shards_are_not_copied(plain, cache_dir):
    dataset = StreamingDataset(plain)
    assert len(list(dataset)) == 103
    assert (decodes(), leftovers(cache_dir)) == (0, [])


def test_a_dataset_far_larger_than_the_budget_needs_no_disk(tmp_path, shm_dir):
    directory = write_numbered(tmp_path / "d", 8000, 20, width=256, compression="zstd")
    limit = 70 * 24 * 1024
    options = {"num_canonical_nodes": 2, "shm_limit": limit, "cache_limit": 0}
    dataset = StreamingDataset(directory, shuffle=True, shuffle_block_size=160, **options)
    seen = []
    for batch in StreamingDataLoader(dataset, 10, prefetch_factor=4):
        seen += ids([batch])
        assert len(seen) % 200 or bytes_in(shm_dir) <= limit + MEMBERS_BYTES
    assert sorted(seen) == list(range(8000))
    # The rest are the next epoch's first.
    assert 400 <= decodes() <= 400 + 60


def test_decoding_runs_a_little_ahead_of_every_stream(tmp_path):
    coarse = write_numbered(tmp_path / "a", 4000, 4000, compression="zstd")
    fine = write_numbered(tmp_path / "b", 4000, 20, compression="zstd")
    streams = [Stream(local=path, proportion=1) for path in (coarse, fine)]
    dataset = StreamingDataset(streams=streams, num_canonical_nodes=2)
    batches = iter(StreamingDataLoader(dataset, 2, prefetch_factor=1))
    for _ in range(10):
        next(batches)
    # The batches so far have read three shards.
    wait_until(lambda: decodes() > 3)
    time.sleep(0.3)
    assert decodes() < 25


@pytest.mark.parametrize("shm_limit", [0, 300_000])
def test_a_working_set_beyond_the_budget_spills(packed, shm_dir, cache_dir, shm_limit):
    dataset = StreamingDataset(packed, shuffle=True, shm_limit=shm_limit)
    assert sorted(ids(StreamingDataLoader(dataset, 16))) == EVERY_ID
    assert bytes_in(shm_dir) <= shm_limit + MEMBERS_BYTES < bytes_in(cache_dir)
    assert decodes() == SHARDS


class Overriding(StreamingDataset):
    def get_item(self, sample_id):
        return super().get_item(sample_id)


@pytest.mark.parametrize("kind", [StreamingDataset, Overriding])
@pytest.mark.parametrize("shm_limit", [0, 1_000_000])
def test_with_no_room_anywhere_there_is_no_cliff(packed, kind, shm_limit):
    expected = ids(StreamingDataLoader(StreamingDataset(packed, shuffle=True, job_id="other"), 16))
    dataset = kind(packed, shuffle=True, shm_limit=shm_limit, cache_limit=0)
    stored = sum(path.stat().st_size for path in packed.glob("*/*.zstd"))
    before = bytes_read()
    assert ids(StreamingDataLoader(dataset, 16)) == expected
    assert bytes_read() - before < 2 * stored


def test_roots_that_cannot_be_used(packed, monkeypatch):
    for name in ("SHMSTREAM_SHM_DIR", "SHMSTREAM_CACHE_DIR"):
        monkeypatch.setenv(name, "/proc/nowhere")
    assert (
        sorted(ids(DataLoader(StreamingDataset(packed, shuffle=True), 64, num_workers=2)))
        == EVERY_ID
    )


def test_a_write_that_fails_despite_room_is_not_tried_for_every_shard(packed):
    # Like a quota, this limit does not show in the free space.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    dataset = StreamingDataset(packed)
    stored = sum(path.stat().st_size for path in packed.glob("*/*.zstd"))
    before = bytes_read()
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        seen = [dataset[number]["id"] for number in range(0, 4000, 100)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    # Trying memory and disk first would read each shard three times.
    assert bytes_read() - before < 2 * stored
    assert (seen, decodes()) == (EVERY_ID[::100], 0)
    assert [region["bytes"] <= MEMBERS_BYTES for region in regions()] == [True, True]


def test_an_uncompressed_shard_is_hashed_once(tmp_path):
    # More shards than stay mapped between passes, so each pass loads them again.
    count, shard_bytes = 2100, 4096
    samples = ({"x": bytes(shard_bytes)} for _ in range(count))
    write(tmp_path / "d", {"x": "bytes"}, samples, size_limit=shard_bytes + 1000)
    dataset = StreamingDataset(settled(tmp_path / "d"))
    for _ in range(2):
        assert sum(1 for _ in dataset) == count
        assert hashed_bytes(dataset) == stored_bytes(tmp_path / "d")


READ_EPOCH = """
    import json, sys
    from shmstream import StreamingDataLoader, StreamingDataset
    from support import ids, regions

    dataset = StreamingDataset(sys.argv[1], shuffle=True, **json.loads(sys.argv[2]))
    assert sorted(ids(StreamingDataLoader(dataset, 64))) == list(range(dataset.size))
    print(json.dumps(regions()))
"""


def test_pins_hold_on_overlayfs(packed, run, tmp_path, cache_dir):
    lower, upper, work = layers = [tmp_path / name for name in ("lower", "upper", "work")]
    for directory in (*layers, cache_dir):
        directory.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    prefix = after_mounting(f"-t overlay -o {options} overlay {cache_dir}")
    limits = json.dumps({"shm_limit": 0, "cache_limit": "1mb", "shuffle_algo": "naive"})
    _, disk = json.loads(run(READ_EPOCH, packed, limits, prefix=prefix))
    # Nothing is ever done with, so no shard may have made way for another.
    assert disk["decodes"] == 9


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """One shard that takes a while to decode."""
    chance = random.Random(0)
    samples = ({"x": chance.randbytes(20_000).hex(), "id": number} for number in range(200))
    columns = {"id": "int", "x": "str"}
    return write(tmp_path_factory.mktemp("slow"), columns, samples, compression="bz2:1")


def start_decoding(start, slow, shm_dir):
    """A process that is stopped while it holds the claim on the shard."""
    program = """
        import sys
        from shmstream import StreamingDataset

        print(StreamingDataset(sys.argv[1], job_id="shared")[7]["id"])
    """
    process = start(program, slow)
    wait_until(lambda: list(shm_dir.glob("*/shared-*/*-*-*")))
    process.send_signal(signal.SIGSTOP)
    return process


@pytest.mark.parametrize("read", [lambda dataset: dataset[0], list], ids=["index", "iterate"])
def test_waiting_answers_a_signal(start, slow, shm_dir, read):
    def interrupt(*_):
        raise KeyboardInterrupt

    start_decoding(start, slow, shm_dir)
    dataset = StreamingDataset(slow, job_id="shared")
    previous = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        read(dataset)
    signal.signal(signal.SIGUSR1, previous)
    # It gave up while the other process still had the claim.
    assert decodes() == 0
