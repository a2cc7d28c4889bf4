"""Regions live exactly as long as their job, and the commands that show and clean them."""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    after_mounting,
    command,
    decodes,
    ids,
    leftovers,
    regions,
    wait_until,
    write_numbered,
)

import shmstream
from shmstream import StreamingDataLoader, StreamingDataset

HOLD = """
    import sys
    from torch.utils.data import DataLoader
    from shmstream import StreamingDataset
    from support import ids

    dataset = StreamingDataset(sys.argv[1], job_id=sys.argv[2], shm_limit="2mb")
    loader = DataLoader(dataset, 50, num_workers=int(sys.argv[3]))
    ids(loader)
    batches = iter(loader)
    first = ids([next(batches)])
    print("ready", flush=True)
    order = input()
    if order == "raise":
        raise RuntimeError("as ordered")
    if order == "finish":
        print(first + ids(batches) == list(range(4000)))
"""


@pytest.fixture
def hold(start, packed):
    """Starts jobs that have decoded everything, and wait in mid-epoch for an order."""

    def hold(*job_ids, workers=0):
        processes = [start(HOLD, packed, job_id, workers) for job_id in job_ids]
        assert all(process.stdout.readline() == "ready\n" for process in processes)
        return processes

    return hold


def kill(process):
    process.kill()
    process.wait()


def labels(jobs):
    return [job["job"].split("-")[0] for job in jobs]


@pytest.mark.parametrize(("order", "workers"), [("finish", 0), ("exit", 2), ("raise", 0)])
def test_an_orderly_exit_leaves_nothing(hold, shm_dir, cache_dir, order, workers):
    (process,) = hold("job", workers=workers)
    assert leftovers(shm_dir)
    assert leftovers(cache_dir)
    process.communicate(order + "\n")
    assert process.returncode == (order == "raise")
    assert leftovers(shm_dir, cache_dir) == []


def test_dropping_the_last_dataset_leaves_nothing(packed, shm_dir, cache_dir):
    gc.collect()
    descriptors = set(os.listdir("/proc/self/fd"))
    first, second = StreamingDataset(packed), StreamingDataset(packed)
    kept = list(StreamingDataLoader(first, 1000))
    assert second[0]["id"] == 0
    del first
    assert decodes() == 40
    del second
    assert leftovers(shm_dir, cache_dir) == []
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    assert ids(kept) == list(range(4000))


def test_status_and_clean(hold, shm_dir, cache_dir):
    assert command("status") == "No jobs.\n"
    doomed, survivor = hold("doomed", "survivor")
    kill(doomed)
    jobs = json.loads(command("status", "--json"))["jobs"]
    assert (labels(jobs), [job["live"] for job in jobs]) == (["doomed", "survivor"], [False, True])
    assert all(job["bytes"] > 2_000_000 and len(job["regions"]) == 2 for job in jobs)
    assert [line.split()[1] for line in command("status").splitlines()[1::2]] == ["dead", "live"]

    before = leftovers(shm_dir, cache_dir)
    assert "Would remove 1 dead job" in command("clean", "--dry-run")
    assert leftovers(shm_dir, cache_dir) == before
    cleaned = json.loads(command("clean", "--json"))
    assert (labels(cleaned["removed"]), labels(cleaned["live"])) == (["doomed"], ["survivor"])
    assert cleaned["bytes"] == jobs[0]["bytes"]
    assert set(labels(regions())) == {"survivor"}
    assert survivor.communicate("finish\n")[0] == "True\n"
    assert leftovers(shm_dir, cache_dir) == []


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_launch_sweeps_dead_jobs(hold, plain, ending):
    (process,) = hold("doomed")
    process.send_signal(ending)
    process.wait()
    dataset = StreamingDataset(plain, job_id="next")
    assert len(list(dataset)) == 103
    assert labels(regions()) == ["next"]


def test_a_forked_child_does_not_keep_a_dead_job_alive(start, packed):
    program = """
        import os, sys
        from shmstream import StreamingDataset

        dataset = StreamingDataset(sys.argv[1])
        dataset[0]
        if os.fork() == 0:
            print("ready", flush=True)
        sys.stdin.read()
    """
    process = start(program, packed)
    assert process.stdout.readline() == "ready\n"
    kill(process)
    assert [region["live"] for region in regions()] == [False, False]


def test_regions_are_private_and_a_job_id_stays_text(plain, shm_dir):
    dataset = StreamingDataset(plain, job_id="../../x y\n" + "z" * 999)
    dataset[0]
    (region,) = regions()
    assert Path(region["path"]).parent == shm_dir / f"shmstream-{os.geteuid()}"
    assert all(path.stat().st_mode & 0o077 == 0 for path in leftovers(shm_dir))


@pytest.mark.parametrize("squatter", ["link", "file", "open", "foreign"])
def test_something_else_under_our_name_is_avoided_and_reported(packed, shm_dir, tmp_path, squatter):
    name = shm_dir / f"shmstream-{os.geteuid()}"
    target = tmp_path / "target" if squatter in ("link", "file") else name
    bait = target / "job-0123456789abcdef/precious"
    bait.parent.mkdir(parents=True)
    bait.touch()
    if squatter == "link":
        name.symlink_to(target)
    elif squatter == "file":
        name.touch()
    elif squatter == "open":
        name.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(name, 12345, 12345)
    else:
        pytest.skip("only root can plant another user's directory")
    dataset = StreamingDataset(packed)
    assert dataset[0]["id"] == 0
    assert Path(regions()[0]["path"]).parent.name == name.name + ".1"
    assert json.loads(command("clean", "--json"))["foreign"] == [str(name)]
    assert leftovers(target) == [bait.parent, bait]


@pytest.mark.parametrize(
    "arguments", [["status"], ["clean", "--dry-run", "--json"], ["doctor", "-h"]]
)
def test_the_commands_need_only_the_standard_library(arguments):
    # -S leaves out site-packages, and with it numpy and torch.
    environment = os.environ | {"PYTHONPATH": str(Path(shmstream.__file__).parents[1])}
    call = [sys.executable, "-S", "-m", "shmstream", *arguments]
    assert subprocess.check_output(call, env=environment, text=True) == command(*arguments)


def test_cleaning_from_a_program_is_safe_in_mid_training(hold, packed):
    batches = iter(StreamingDataLoader(StreamingDataset(packed, job_id="own"), 50))
    first = ids([next(batches)])
    kill(*hold("doomed"))
    shmstream.clean_stale_shared_memory()
    assert set(labels(regions())) == {"own"}
    assert first + ids(batches) == list(range(4000))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_root_cleans_for_all_users(start, shm_dir):
    program = """
        import os, sys
        from shmstream import StreamingDataset

        dataset = StreamingDataset(sys.argv[1], job_id=f"user{sys.argv[2]}")
        os.setuid(int(sys.argv[2]))
        print(dataset[0]["id"], flush=True)
        sys.stdin.read()
    """
    shm_dir.chmod(0o1777)
    data = write_numbered(shm_dir / "data", 5, 5, compression="zstd")
    dead, live = processes = [start(program, data, user) for user in (12345, 12346)]
    assert [process.stdout.readline() for process in processes] == ["0\n"] * 2
    kill(dead)
    own = json.loads(command("clean", "--json"))
    assert (own["removed"], len(own["foreign"])) == ([], 2)
    cleaned = json.loads(command("clean", "--all-users", "--json"))
    assert (labels(cleaned["removed"]), labels(cleaned["live"])) == (["user12345"], ["user12346"])
    assert cleaned["foreign"] == []
    assert sorted(path.name for path in shm_dir.iterdir()) == ["data", "shmstream-12346"]
    assert live.poll() is None


def test_only_mosaics_unused_files_are_removed(run, tmp_path):
    program = """
        import json, mmap, os, subprocess, sys
        from pathlib import Path

        def clean(*options):
            call = [sys.executable, "-m", "shmstream", "clean", "--json", *options]
            return json.loads(subprocess.check_output(call)).get("mosaic")

        shm, temporary = Path("/dev/shm"), Path(os.environ["TMPDIR"])
        stale = [shm / "000000_locals", shm / "000000_barrier", temporary / "000007_cache_filelock"]
        live = [shm / "000001_locals", shm / "000001_resume", temporary / "000001_cache_filelock"]
        for path in [*stale, *live, shm / "000002_notes"]:
            path.write_bytes(b"x")
        with live[0].open("r+b") as file:
            mapping = mmap.mmap(file.fileno(), 1)
        assert clean() is None
        assert clean("--mosaic", "--dry-run") == clean("--mosaic") == sorted(map(str, stale))
        print(*sorted(path.name for path in [*shm.iterdir(), *temporary.iterdir()]))
    """
    (tmp_path / "temporary").mkdir()
    prefix = after_mounting("-t tmpfs tmpfs /dev/shm")
    left = run(program, prefix=prefix, TMPDIR=str(tmp_path / "temporary")).split()
    assert left == ["000001_cache_filelock", "000001_locals", "000001_resume", "000002_notes"]


def test_an_orphaned_worker_does_not_block_a_rerun(hold, packed):
    (process,) = hold("same", workers=1)
    worker = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0])
    os.kill(worker, signal.SIGSTOP)
    try:
        kill(process)
        rerun = StreamingDataLoader(StreamingDataset(packed, job_id="same"), 500)
        assert ids(rerun) == list(range(4000))
        del rerun
    finally:
        os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not any(region["live"] for region in regions()))
