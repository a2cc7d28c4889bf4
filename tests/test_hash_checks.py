"""A shard that is read in place is checked against its hash, once on a node."""

import gzip
import itertools
import json
import math
import os
import shutil
import signal

import numpy as np
import pytest
from hashing import hashed_bytes, settled, stored_bytes
from support import command, ids, leftovers, wait_until, write, write_numbered
from torch.utils.data import DataLoader

from shmstream import LocalDataset, StreamingDataLoader, StreamingDataset
from shmstream.cli import main
from shmstream.errors import CorruptDataError, UsageError

MISMATCH = r"shard\.00000\.mds: its xxh3_64 hash is"


class Overriding(StreamingDataset):
    def get_item(self, sample_id):
        return super().get_item(sample_id)


def flip(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def damaged(directory, shard, count=2000, per_shard=200, **options):
    flip(write_numbered(directory, count, per_shard, **options) / f"{shard}/shard.00000.mds")
    return settled(directory)


LOADERS = {
    "native": lambda d, **options: StreamingDataLoader(StreamingDataset(d, **options), 30),
    "transform": lambda d, **options: StreamingDataLoader(
        StreamingDataset(d, transform=dict, **options), 30
    ),
    "override": lambda d, **options: StreamingDataLoader(Overriding(d, **options), 30),
    "skipping": lambda d, **options: StreamingDataLoader(
        StreamingDataset(d, max_bad_samples=10_000, **options), 30
    ),
    "workers": lambda d, **options: StreamingDataLoader(
        StreamingDataset(d, transform=dict, **options), 30, num_workers=2
    ),
    "stock": lambda d, **options: DataLoader(StreamingDataset(d, **options), 30, drop_last=True),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("shard", "shuffle"), [(0, False), (9, False), (4, True)])
def test_a_loop_that_counts_its_steps_meets_the_damage(tmp_path, kind, shard, shuffle):
    loader = LOADERS[kind](damaged(tmp_path / "d", shard), shuffle=shuffle)
    for _epoch in range(2):
        with pytest.raises(CorruptDataError, match=rf"{shard}/{MISMATCH}"):
            list(itertools.islice(loader, len(loader)))


def test_a_last_batch_that_is_dropped_does_not_hide_the_check(tmp_path):
    # The samples that the loop never asks for fill several of the ring's chunks.
    directory = damaged(tmp_path / "d", 1, 190, 95, width=4096)
    loader = DataLoader(StreamingDataset(directory), 100, drop_last=True)
    with pytest.raises(CorruptDataError, match=MISMATCH):
        next(iter(loader))


@pytest.mark.parametrize("name", ["xxh64", "sha256"])
def test_an_endless_pass_raises(tmp_path, name):
    dataset = StreamingDataset(damaged(tmp_path / "d", 3, hashes=[name]), epoch_size=math.inf)
    with pytest.raises(CorruptDataError, match=name):
        list(itertools.islice(StreamingDataLoader(dataset, 10), 500))


def test_passes_that_are_cut_short_do_not_put_the_check_off(tmp_path):
    dataset = StreamingDataset(damaged(tmp_path / "d", 0, 2000, 2000, width=2048))
    loader = StreamingDataLoader(dataset, 2)
    with pytest.raises(CorruptDataError, match=MISMATCH):
        [next(iter(loader)) for _ in range(3)]


def test_the_first_batch_does_not_wait_for_a_check(tmp_path):
    dataset = StreamingDataset(damaged(tmp_path / "d", 0))
    batches = iter(StreamingDataLoader(dataset, 10))
    assert ids([next(batches)]) == list(range(10))
    # The loop leaves time, so the check is made without being due.
    wait_until(lambda: hashed_bytes(dataset))
    with pytest.raises(CorruptDataError, match=MISMATCH):
        list(batches)
    with pytest.raises(CorruptDataError, match=MISMATCH):
        next(iter(StreamingDataset(tmp_path / "d", validate_hash="xxh3_64")))


def test_a_lookup_is_checked_first_and_a_restored_shard_is_read(tmp_path):
    dataset = LocalDataset(damaged(tmp_path / "d", 1))
    assert dataset[0]["id"] == 0
    with pytest.raises(CorruptDataError, match=rf"sample 200 .*1/{MISMATCH}"):
        dataset[200]
    flip(tmp_path / "d/1/shard.00000.mds")
    assert dataset[200]["id"] == 200


def test_a_new_version_is_checked_again(tmp_path):
    directory = settled(write_numbered(tmp_path / "d", 2000, 200))
    loader = StreamingDataLoader(dataset := StreamingDataset(directory), 10)
    for _epoch in range(2):
        assert ids(loader) == list(range(2000))
        assert hashed_bytes(dataset) == stored_bytes(directory)
    flip(directory / "5/shard.00000.mds")
    with pytest.raises(CorruptDataError, match=MISMATCH):
        ids(loader)
    flip(directory / "5/shard.00000.mds")
    assert ids(loader) == list(range(2000))


def test_the_decompressed_form_of_a_missing_shard_is_checked(tmp_path):
    packed = write_numbered(tmp_path / "d", 100, 100, compression="gz")
    stored, raw = packed / "0/shard.00000.mds.gz", packed / "0/shard.00000.mds"
    raw.write_bytes(gzip.decompress(stored.read_bytes()))
    stored.unlink()
    flip(raw)
    with pytest.raises(CorruptDataError, match=MISMATCH):
        list(StreamingDataset(settled(packed)))


@pytest.mark.parametrize("options", [["--workers", "1"], ["--workers", "2", "--shuffle"]])
def test_convert_publishes_no_damage(tmp_path, options):
    # Large enough for two parts, of which the first ends long before its pass does.
    directory = damaged(tmp_path / "d", 0, 4400, 1100, width=2048)
    with pytest.raises(SystemExit, match=MISMATCH):
        main(["convert", str(directory), str(tmp_path / "out"), *options])
    assert not (tmp_path / "out/index.json").exists()


RANK = """
    import json, sys
    from shmstream import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(sys.argv[1], shuffle=True, **json.loads(sys.argv[2]))
    samples = sum(len(batch["id"]) for batch in StreamingDataLoader(dataset, 50))
    print(json.dumps([samples, dataset._core.selected.shards.reader.hashed_bytes]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_own_copy", [False, True])
def test_the_processes_of_a_job_share_the_checks(start, tmp_path, shm_dir, cache_dir, is_own_copy):
    directory = write_numbered(tmp_path / "d", 2000, 100)
    options = {"job_id": "one"}
    if is_own_copy:
        options["local"] = str(settled(shutil.copytree(directory, tmp_path / "copy")))
    ranks = [start(RANK, settled(directory), json.dumps(options)) for _ in range(2)]
    reports = [json.loads(rank.stdout.readline()) for rank in ranks]
    assert [samples for samples, _ in reports] == [2000, 2000]
    # One may pass over the other, if that gets no CPU for a while.
    assert 1 <= sum(hashed for _, hashed in reports) / stored_bytes(directory) < 1.5
    for rank in ranks:
        rank.communicate()
    assert not leftovers(shm_dir, cache_dir)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One shard, which takes its time to hash."""
    samples = ({"id": n, "x": np.zeros(1 << 20, np.uint8)} for n in range(130))
    columns = {"id": "int", "x": "ndarray:uint8"}
    directory = write(tmp_path_factory.mktemp("large"), columns, samples, size_limit=None)
    yield settled(directory)
    shutil.rmtree(directory)


def test_later_jobs_do_not_hash_a_large_dataset_again(large, cache_dir):
    def hashed_by(job):
        dataset = StreamingDataset(large, columns=["id"], job_id=job)
        assert len(list(dataset)) == 130
        return hashed_bytes(dataset)

    assert [hashed_by("a"), hashed_by("b")] == [stored_bytes(large), 0]
    command("clean", "--cache")
    assert hashed_by("c") == stored_bytes(large)


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_no_one_waits_for_a_checker_that_has_stopped(start, large, fate):
    program = """
        import os, sys, threading
        from shmstream import StreamingDataset

        dataset = StreamingDataset(sys.argv[1], columns=["id"], job_id="one")
        reader = dataset._core.joined_reader()
        threading.Thread(target=dataset.__getitem__, args=[0]).start()
        while not reader.hashed_bytes:
            os.sched_yield()
        os.kill(os.getpid(), int(sys.argv[2]))
    """
    dataset = StreamingDataset(large, columns=["id"], job_id="one")
    other = start(program, large, int(fate))
    os.waitid(os.P_PID, other.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    assert [sample["id"] for sample in dataset] == list(range(130))


def test_damage_under_a_new_index_is_called_a_change(tmp_path):
    dataset = StreamingDataset(settled(write_numbered(tmp_path / "d", 20, 10)))
    assert dataset[0]["id"] == 0
    shutil.copytree(
        write_numbered(tmp_path / "new", 20, 10, first=50), tmp_path / "d", dirs_exist_ok=True
    )
    with pytest.raises(UsageError, match="has changed"):
        dataset[10]
