"""Regions live exactly as long as their job, and the commands that show and clean them."""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, decodes, ids, leftovers, regions, wait_until

import shmstream
from shmstream import StreamingDataLoader, StreamingDataset, _native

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


def read_everything(path):
    return sorted(
        ids(StreamingDataLoader(StreamingDataset(path, shuffle=True, job_id="same"), 500))
    )


def clean_until(stop):
    while not stop.is_set():
        assert _native.survey(remove_dead=True)["failures"] == []


def check_a_starting_job_is_untouched(path):
    dataset = StreamingDataset(path, job_id=f"own{os.getpid()}")
    assert dataset[0]["id"] == 0
    own = [r for r in regions() if r["job"].startswith(f"own{os.getpid()}-") and r["decodes"]]
    return [region["live"] for region in own]


def test_clean_in_a_tight_loop_beside_jobs_that_start_and_end(packed, shm_dir, cache_dir):
    context = multiprocessing.get_context("fork")
    stop = context.Event()
    cleaner = context.Process(target=clean_until, args=(stop,), daemon=True)
    cleaner.start()
    with context.Pool(4) as pool:
        assert pool.map(read_everything, [packed] * 20, 1) == [list(range(4000))] * 20
        assert pool.map(check_a_starting_job_is_untouched, [packed] * 300, 1) == [[True]] * 300
    stop.set()
    cleaner.join()
    assert cleaner.exitcode == 0
    assert leftovers(shm_dir, cache_dir) == []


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


@pytest.mark.parametrize("arguments", [["status"], ["clean", "--dry-run", "--json"]])
def test_the_commands_need_only_the_standard_library(arguments):
    # -S leaves out site-packages, and with it numpy and torch.
    environment = os.environ | {"PYTHONPATH": str(Path(shmstream.__file__).parents[1])}
    call = [sys.executable, "-S", "-m", "shmstream", *arguments]
    assert subprocess.check_output(call, env=environment, text=True) == command(*arguments)


def test_an_orphaned_worker_does_not_block_a_rerun(hold, packed):
    (process,) = hold("same", workers=1)
    worker = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0])
    os.kill(worker, signal.SIGSTOP)
    try:
        kill(process)
        assert read_everything(packed) == list(range(4000))
    finally:
        os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not any(region["live"] for region in regions()))
