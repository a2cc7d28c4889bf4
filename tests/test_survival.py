"""Crowds, crashes and cleaners. `make soak` runs these at their full counts, and prints totals."""

import collections
import contextlib
import io
import json
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from launches import IS_SOAK, as_rank, is_released, pause, tell
from support import command, decodes, ids, leftovers, regions, wait_until
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset, cli

pytest_plugins = ["launches"]

SHARDS = 40
EVERY_ID = list(range(4000))
PHASES = ["claiming", "decoding", "publishing", "cleaning"]


@pytest.fixture
def chance():
    return random.Random(int(os.environ.get("SEED", 0)))


def check_epoch(dataset, **options):
    assert sorted(ids(StreamingDataLoader(dataset, 100, **options))) == EVERY_ID


def read_once(path, job_id=None, is_held=False):
    dataset = StreamingDataset(path, shuffle=True, job_id=job_id)
    if is_held:
        pause()
    check_epoch(dataset)


def test_simultaneous_launches(launch, packed, chance, shm_dir, cache_dir):
    count, rounds = (64, 3) if IS_SOAK else (12, 1)
    for _ in range(rounds):
        # Some are jobs of their own, and the rest race to create and to remove two shared ones.
        job_ids = chance.choices([None, None, "first", "second"], k=count)
        launches = [launch(read_once, packed, job_id, True) for job_id in job_ids]
        for each in launches:
            each.receive()
        for each in launches:
            each.release()
        assert [each.result() for each in launches] == [None] * count
        assert leftovers(shm_dir, cache_dir) == []
    print(f"{rounds} rounds of {count} simultaneous launches")


def test_launches_in_turn(launch, packed, chance, shm_dir, cache_dir):
    count = 1000 if IS_SOAK else 6
    for job_id in chance.choices([None, "same"], k=count):
        launch(read_once, packed, job_id).result()
        assert leftovers(shm_dir, cache_dir) == []
    print(f"{count} launches in turn")


def clean():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["clean", "--json"]) == 0
    return json.loads(output.getvalue())


def become(user):
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def train_as(user, path):
    become(user)
    dataset = StreamingDataset(path, shuffle=True, job_id="same", shm_limit="2mb")
    check_epoch(dataset)
    pause(regions())
    check_epoch(dataset)
    return decodes()


def take_names_as(user, names):
    become(user)
    for name in names:
        name.mkdir()
        name.chmod(0o777)


def reach_as(user, paths):
    """Returns what `clean` says, after failing to open, move or remove any of the paths."""
    become(user)
    for path in paths:
        # A lock needs an open file, so this also rules out blocking.
        with pytest.raises(PermissionError):
            os.open(path, os.O_RDONLY)
        with pytest.raises(PermissionError):
            path.rename(path.with_name("moved"))
        with pytest.raises(PermissionError):
            path.unlink()
    return clean()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize("is_name_taken", [False, True], ids=["plain", "name-taken"])
def test_two_users_side_by_side(launch, packed, shm_dir, monkeypatch, is_name_taken):
    # Other users cannot enter pytest's directories.
    with tempfile.TemporaryDirectory() as public:
        roots = [shm_dir, Path(public, "cache")]
        for directory in (Path(public), *roots):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o1777)
        monkeypatch.setenv("SHMSTREAM_CACHE_DIR", str(roots[1]))
        data = shutil.copytree(packed, Path(public, "data"))
        subprocess.run(["chmod", "-R", "a+rX", data], check=True)
        other_of = {12345: 12346, 12346: 12345}
        taken = []
        if is_name_taken:
            for user, other in other_of.items():
                names = [root / f"shmstream-{user}" for root in roots]
                launch(take_names_as, other, names).result()
                taken += names

        jobs = {user: launch(train_as, user, data) for user in other_of}
        own = {user: job.receive() for user, job in jobs.items()}
        for user, other in other_of.items():
            homes = [Path(region["path"]).parent for region in own[user]]
            assert [home.parent for home in homes] == roots
            files = leftovers(*homes)
            assert {path.stat().st_uid for path in homes + files} == {user}
            cleaned = launch(reach_as, other, homes + files).result()
            assert set(map(str, homes)) <= set(cleaned["foreign"])
            assert (cleaned["removed"], leftovers(*homes)) == ([], files)

        # Not even a dead job is another user's to remove.
        jobs[12345].kill()
        dead = [Path(region["path"]) for region in own[12345]]
        assert launch(reach_as, 12346, dead).result()["removed"] == []
        jobs[12346].release()
        assert jobs[12346].result() == SHARDS
        assert len(launch(reach_as, 12345, []).result()["removed"]) == 1
        assert sorted(leftovers(*roots)) == sorted(taken)


def cramped(path, job_id):
    """Half of the data fits, so every epoch claims, decodes, spills and evicts."""
    order = {"shuffle": True, "num_canonical_nodes": 2, "shuffle_block_size": 200}
    return StreamingDataset(path, job_id=job_id, shm_limit="1mb", cache_limit="1mb", **order)


def read_until_released(path, job_id, is_rejoining):
    """Returns the number of epochs. With `is_rejoining`, it leaves the job after each."""
    dataset, epochs = cramped(path, job_id), 0
    tell("started")
    while True:
        is_last = is_released()
        check_epoch(dataset, prefetch_factor=2)
        epochs += 1
        if is_last:
            return epochs
        if is_rejoining:
            dataset = cramped(path, job_id)


def is_stopped(pid):
    try:
        states = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    except (FileNotFoundError, ProcessLookupError):
        return False
    states = {state.rpartition(")")[2].split()[0] for state in states}
    assert states != {"Z"}, "it died by itself"
    return states == {"T"}


def phases_of(pid):
    """What a stopped process is in the middle of, going by its locks and its unfinished shards."""
    phases, claims, drafts = set(), 0, 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        name = link.readlink().name
        if draft := re.fullmatch(r"[0-9a-f]{32}-(\d+)-[0-9a-f]{16}", name):
            phases.add("publishing" if link.stat().st_size == int(draft[1]) else "decoding")
            drafts += 1
        elif name == "members":
            locks = Path(f"/proc/{pid}/fdinfo/{link.name}").read_text()
            for byte in re.findall(r"OFDLCK +ADVISORY +WRITE \S+ \S+ (\d+)", locks):
                claims += byte != "0"
                phases |= {"cleaning"} if byte == "0" else set()
    return phases | ({"claiming"} if claims > drafts else set())


def stop_in(phase, process, chance):
    """Stops the process at random moments, until one is in the phase. Most last microseconds."""

    def is_caught():
        os.kill(process.pid, signal.SIGCONT)
        time.sleep(chance.uniform(0, 0.002))
        os.kill(process.pid, signal.SIGSTOP)
        wait_until(lambda: is_stopped(process.pid))
        return phase in phases_of(process.pid)

    wait_until(is_caught)


def test_kills_at_random_moments(launch, packed, chance, shm_dir, cache_dir):
    kills, epochs = collections.Counter(), 0
    for _ in range(50 if IS_SOAK else 1):
        survivors = [launch(read_until_released, packed, "shared", False) for _ in range(2)]
        for survivor in survivors:
            survivor.receive()
        for phase in chance.sample([*PHASES, "anywhere"] * 2, 10):
            # Only a job's last member cleans up.
            job_id = "own" if phase == "cleaning" else "shared"
            victim = launch(read_until_released, packed, job_id, True)
            victim.receive()
            if phase == "anywhere":
                time.sleep(chance.uniform(0, 0.03))
            else:
                stop_in(phase, victim, chance)
            assert victim.kill() == -signal.SIGKILL
            kills[phase] += 1
        for survivor in survivors:
            survivor.release()
        epochs += sum(survivor.result() for survivor in survivors)
        assert not any(region["live"] for region in regions())
        launch(read_once, packed).result()
        assert leftovers(shm_dir, cache_dir) == []
    print(f"{kills.total()} kills {dict(kills)}, {epochs} epochs of survivors")


def test_stops_at_random_moments(launch, packed, chance, shm_dir, cache_dir):
    rounds = 5 if IS_SOAK else 1
    for _ in range(rounds):
        # A job for each phase, so that the survivors all wait out their patience at once.
        stopped = []
        for phase in PHASES:
            stopped.append(launch(read_until_released, packed, phase, True))
            stopped[-1].receive()
            stop_in(phase, stopped[-1], chance)
        for survivor in [launch(read_once, packed, phase) for phase in PHASES]:
            survivor.result()
        for process in stopped:
            assert is_stopped(process.pid)
            process.release()
            os.kill(process.pid, signal.SIGCONT)
        assert all(process.result() > 0 for process in stopped)
        assert leftovers(shm_dir, cache_dir) == []
    print(f"{rounds} stops in each of {PHASES}")


CLEAN_IN_A_LOOP = """
    import contextlib, io, os, select, sys
    from shmstream import cli

    print(os.readlink("/proc/self/ns/pid"), flush=True)
    runs = 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(["clean"]) == 0
        runs += 1
    print(runs)
"""


def start_and_end_jobs(path, job_id, count):
    """A job that lost its region would be seen dead, or have fewer decodes."""
    for number in range(count):
        dataset = StreamingDataset(path, shuffle=True, job_id=job_id)
        assert dataset[0]["id"] == 0
        if is_whole := number % 20 == 0:
            check_epoch(dataset)
        own = [region for region in regions() if region["job"].startswith(f"{job_id}-")]
        assert [region["live"] for region in own] == [True, True]
        assert sum(region["decodes"] for region in own) == (SHARDS if is_whole else 1)
        del dataset


@pytest.mark.parametrize("namespace", ["same", "other"])
def test_clean_in_a_tight_loop(launch, start, packed, shm_dir, cache_dir, namespace):
    prefix = []
    if namespace == "other":
        prefix = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
        if subprocess.run([*prefix, "true"]).returncode:
            pytest.skip("cannot create a PID namespace")
    cleaner = start(CLEAN_IN_A_LOOP, prefix=prefix)
    is_same = cleaner.stdout.readline().strip() == os.readlink("/proc/self/ns/pid")
    assert is_same == (namespace == "same")

    count = 1000 if IS_SOAK else 40
    doomed = launch(read_until_released, packed, "doomed", False)
    for each in [launch(start_and_end_jobs, packed, f"job{n}", count) for n in range(3)]:
        each.result()
    wait_until(decodes)
    assert doomed.kill() == -signal.SIGKILL
    # Nothing starts any more, so only the cleaner can remove it.
    wait_until(lambda: not any([*shm_dir.iterdir(), *cache_dir.iterdir()]))
    runs = int(cleaner.communicate("stop")[0])
    assert cleaner.returncode == 0
    print(f"{runs} cleans beside {3 * count} jobs")


def read_with_pauses(path, workers, steps_to_pause):
    dataset = StreamingDataset(path, shuffle=True, num_canonical_nodes=2, shm_limit="2mb")
    kind = DataLoader if workers else StreamingDataLoader
    loader = kind(dataset, 100, num_workers=workers, prefetch_factor=2)
    epochs = []
    for steps in steps_to_pause:
        epochs.append([])
        for step, batch in enumerate(loader):
            epochs[-1] += ids([batch])
            if step in steps:
                pause()
    return epochs


@pytest.mark.parametrize("workers", [0, 2])
def test_regions_unlinked_under_a_live_job(launch, packed, chance, shm_dir, cache_dir, workers):
    jobs, removed = 10 if IS_SOAK else 1, 0
    for _ in range(jobs):
        steps = [chance.sample(range(20), 2) for _ in range(3)]
        ranks = [launch(read_with_pauses, packed, workers, steps, **as_rank(r, 2)) for r in (0, 1)]
        # Single files, as systemd's RemoveIPC and tmpfiles take them, and then everything.
        for share in [0.3, 0.3, 0.7, 1, 0.5, 1]:
            for rank in ranks:
                rank.receive()
            paths = [Path(top, name) for top, name in walk(shm_dir, cache_dir)]
            for rank in ranks:
                rank.release()
            for path in paths:
                if chance.random() < share:
                    # The job adds and removes files meanwhile.
                    with contextlib.suppress(OSError):
                        path.rmdir() if path.is_dir() else path.unlink()
                        removed += 1
        for first, second in zip(*[rank.result() for rank in ranks], strict=True):
            assert sorted(first + second) == EVERY_ID
        command("clean")
        assert leftovers(shm_dir, cache_dir) == []
    assert removed > 0
    print(f"{removed} files and directories unlinked under {jobs} jobs")


def walk(*roots):
    """Deepest first. Unlike `rglob`, it goes on if a directory vanishes."""
    for root in roots:
        for top, directories, files in os.walk(root, topdown=False):
            yield from ((top, name) for name in sorted(files + directories))
