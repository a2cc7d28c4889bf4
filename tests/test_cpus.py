"""A rank's share of the CPUs, and the threads that it runs."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import free_port, ids, write_huge
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream._cluster import _cpus
from shmstream.errors import ConfigError

TWO = sorted(os.sched_getaffinity(0))[:2]
needs_two_cpus = pytest.mark.skipif(
    len(TWO) < 2 or _cpus.read_quota(Path("/")) < 4, reason="needs two CPUs, and no quota"
)
SRUN = "SLURM_STEP_NUM_TASKS=8 SLURM_CPUS_ON_NODE=64 SLURM_CPU_BIND_TYPE=mask_cpu:"
TORCHRUN = "TORCHELASTIC_RUN_ID=none"
NODE, HALF, EIGHTH = range(64), range(32), range(8)


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "others", "quota", "expected"),
    [
        pytest.param("", NODE, NODE, [NODE] * 7, None, 8, id="unbound"),
        pytest.param("", HALF, NODE, None, None, 4, id="bound, with nothing to go by"),
        pytest.param("", NODE, NODE, None, 20, 2, id="a shared quota"),
        pytest.param(SRUN, EIGHTH, NODE, None, None, 8, id="srun"),
        pytest.param(SRUN, EIGHTH, NODE, None, 16, 2, id="srun under a quota"),
        pytest.param(SRUN, NODE, NODE, None, None, 8, id="a step's cgroup"),
        pytest.param(SRUN, HALF, NODE, [HALF] * 3 + [range(32, 64)] * 4, None, 8, id="sockets"),
        pytest.param(f"{SRUN} {TORCHRUN}", EIGHTH, EIGHTH, None, None, 1, id="torchrun in a task"),
        pytest.param(TORCHRUN, HALF, NODE, None, None, 8, id="NUMA nodes, ranks not running"),
        pytest.param(TORCHRUN, HALF, NODE, [HALF] * 7, None, 4, id="all on one NUMA node"),
        pytest.param("", HALF, NODE, [HALF] + [range(32, 64)] * 6, None, 16, id="uneven groups"),
        pytest.param("OMPI_COMM_WORLD_LOCAL_RANK=0", EIGHTH, NODE, None, None, 8, id="mpirun"),
    ],
)
def test_one_of_eight_ranks_on_64_cpus(
    monkeypatch, variables, own, launchers, others, quota, expected
):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(launchers if pid else own))
    monkeypatch.setattr(_cpus, "_bindings_of_ranks", lambda _: others and [own, *others])
    monkeypatch.setattr(_cpus, "read_quota", lambda _: quota or math.inf)
    assert _cpus.find_share(8, 8).cpus == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a:b/c", {"a:b/cpu.max": "250000 100000", "a:b/c/cpu.max": "max 100000"}, 2.5),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "150000"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1"}, math.inf),
    ],
)
def test_quotas_of_both_versions_of_cgroups(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "sys/fs/cgroup/cpu/cpu.cfs_period_us": "50000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _cpus.read_quota(tmp_path) == expected


# Each rank stays until all have looked, as in training.
DOCTOR = """
import os, pathlib, sys, time
from shmstream.cli import main

def meet(name):
    pathlib.Path(f"{name}-{os.getpid()}").touch()
    while len(list(pathlib.Path().glob(f"{name}-*"))) < 2:
        time.sleep(0.01)

meet("started"), main(["doctor", "--json"]), meet("done")
"""


def evidence(directory, *launcher, wrapper='exec "$@"'):
    """Of two ranks that a launcher starts on two CPUs."""
    command = ["taskset", "-c", ",".join(map(str, TWO)), *launcher]
    command += ["sh", "-c", wrapper, "sh", sys.executable, "-c", DOCTOR]
    lines = subprocess.check_output(command, cwd=directory).splitlines()
    return [json.loads(line)["threads_evidence"] for line in lines]


@needs_two_cpus
@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ('exec "$@"', "2 CPUs, shared by 2 ranks"),
        ('exec taskset -c {0} "$@"', "1 CPU, shared by 2 ranks"),
        ('taskset -c $((LOCAL_RANK ? {1} : {0})) "$@" | cat', "1 CPU, bound to this rank alone"),
    ],
)
def test_taskset_under_torchrun(tmp_path, wrapper, expected):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert evidence(tmp_path, *torchrun, wrapper=wrapper.format(*TWO)) == [expected] * 2


@needs_two_cpus
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize(
    ("binding", "expected"),
    [("none", "shared by 2 ranks"), ("hwthread", "bound to this rank alone")],
)
def test_mpirun(tmp_path, binding, expected):
    mpirun = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-n", "2"]
    found = evidence(tmp_path, *mpirun, "--bind-to", binding)
    assert [expected in each for each in found] == [True, True], found


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """So long that a pass is far from its end, with all of its threads, at its first batches."""
    return write_huge(tmp_path_factory.mktemp("long"), 100)


def threads_here(*_):
    return set(os.listdir("/proc/self/task"))


def started_threads(loader):
    """In each process that reads: those that assemble batches, and a fixed number of others."""
    before, batches = threads_here(), iter(loader)
    firsts = [next(batches) for _ in range(loader.num_workers or 1)]
    return [len(each - before) for each in firsts]


@pytest.mark.parametrize(("workers", "expected"), [(0, [21]), (2, [11, 10])])
def test_chosen_threads_are_divided_among_the_workers(long, monkeypatch, workers, expected):
    monkeypatch.setenv("SHMSTREAM_THREADS", "3")
    options = {"num_workers": workers, "persistent_workers": workers > 0, "threads": 1}
    loader = StreamingDataLoader(StreamingDataset(long), 8, batch_transform=threads_here, **options)
    ones = started_threads(loader)
    assert loader.stats()["threads"] == len(expected)
    loader.threads = 21
    assert [n - one + 1 for n, one in zip(started_threads(loader), ones, strict=True)] == expected
    assert loader.stats()["threads"] == 21
    loader.threads = None
    next(iter(loader))
    assert loader.stats()["threads"] == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_the_variable_applies_to_a_stock_loader(long, monkeypatch, report, workers):
    def total(threads):
        monkeypatch.setenv("SHMSTREAM_THREADS", str(threads))
        loader = DataLoader(StreamingDataset(long), 8, num_workers=workers, collate_fn=threads_here)
        return sum(started_threads(loader))

    assert total(2) + 5 == total(7)
    found = report("doctor")[1]
    assert (found["threads"], found["threads_evidence"]) == (7, "SHMSTREAM_THREADS=7")


def test_by_default_a_process_runs_no_more_than_is_of_use(plain, monkeypatch):
    monkeypatch.setattr(_cpus, "find_share", lambda *_: _cpus.Share(100, ""))
    for workers, expected in [(0, 16), (2, 32)]:
        options = {"num_workers": workers, "batch_transform": dict}
        assert len(ids(loader := StreamingDataLoader(StreamingDataset(plain), 8, **options))) == 103
        assert loader.stats()["threads"] == expected


@pytest.mark.parametrize("value", [0, -1, 1.5, "many", 10**6])
def test_bad_numbers_of_threads_are_refused(plain, monkeypatch, report, value):
    dataset, refusal = StreamingDataset(plain), "must be an integer from 1 to 1024"
    with pytest.raises(ConfigError, match=f"threads {refusal}"):
        StreamingDataLoader(dataset, threads=value)
    with pytest.raises(ConfigError, match=f"threads {refusal}"):
        StreamingDataLoader(dataset).threads = value
    monkeypatch.setenv("SHMSTREAM_THREADS", str(value))
    for loader in (StreamingDataLoader(dataset), DataLoader(dataset, num_workers=1)):
        with pytest.raises(ConfigError, match=f"SHMSTREAM_THREADS {refusal}"):
            next(iter(loader))
    assert any(refusal in problem for problem in report("doctor")[1]["problems"])
