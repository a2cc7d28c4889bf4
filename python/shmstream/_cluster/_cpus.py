"""How many CPUs a rank has for itself, and so how many threads it runs. Needs no torch.

A launcher may or may not have divided the node's CPUs among its ranks already. Only those that
ranks share are divided here. A wrong count costs time, never correctness.
"""

import contextlib
import math
import os
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from shmstream._cluster import _launchers, _slurm
from shmstream._util import _arguments, _variables

_VARIABLE = "SHMSTREAM_THREADS"
_MAX_CHOSEN_THREADS = 1024
# By default, in one process. More would only compete for the memory's bandwidth.
_MAX_THREADS, _MAX_IMAGE_THREADS = 16, 64
# Scripts may stand between a launcher and its ranks.
_MAX_STEPS_TO_LAUNCHER = 3


class Share(NamedTuple):
    cpus: int
    evidence: str


def check_threads(name: str, threads: Any) -> int | None:
    return _arguments.optional_integer(name, threads, 1, _MAX_CHOSEN_THREADS)


def chosen_threads() -> int | None:
    """The rank's total, if the variable states one."""
    if not os.environ.get(_VARIABLE):
        return None
    return _variables.number(_VARIABLE, 1, _MAX_CHOSEN_THREADS)


def threads_of(worker: int, workers: int, cpus: int, chosen: int | None, has_images: bool) -> int:
    """One process's part of its rank's threads. A rank without workers is worker 0 of 1."""
    part = max(len(range(worker, chosen or cpus, workers)), 1)
    return part if chosen else min(part, _MAX_IMAGE_THREADS if has_images else _MAX_THREADS)


def for_one_process() -> int:
    """For work that a process does alone, such as writing a dataset."""
    return chosen_threads() or find_share(1, 1).cpus


def find_share(local_ranks: int, world_size: int) -> Share:
    """This rank's part of the CPUs that it may run on, and of its cgroup's quota."""
    own = os.sched_getaffinity(0)
    cpus, sharing = _part_of(own, local_ranks, world_size)
    # The ranks of a node are in one container, or under one service.
    if (quota := read_quota(Path("/"))) / local_ranks < cpus:
        among = f", shared by {local_ranks} ranks" if local_ranks > 1 else ""
        return Share(max(int(quota / local_ranks), 1), f"a cgroup's quota of {quota:g} CPUs{among}")
    return Share(max(int(cpus), 1), f"{len(own)} CPU{'s' * (len(own) > 1)}{sharing}")


def _part_of(own: set[int], local_ranks: int, world_size: int) -> tuple[Fraction, str]:
    whole = Fraction(len(own))
    if local_ranks == 1:
        return whole, ""
    if not _launchers.is_under_torchrun() and _slurm.binds_ranks(len(own), local_ranks, world_size):
        return whole, ", bound to this task by Slurm"
    is_bound = len(own) != os.cpu_count()
    if is_bound and (bindings := _bindings_of_ranks(local_ranks)):
        sharers = [sum(cpu in binding for binding in bindings) or 1 for cpu in own]
        part = sum((Fraction(1, count) for count in sharers), Fraction())
    else:
        part = min(whole, Fraction(len(own | _launchers_cpus()), local_ranks))
    if part == whole:
        return whole, ", bound to this rank alone"
    return part, f", shared by {math.ceil(whole / part)} ranks"


def _bindings_of_ranks(local_ranks: int) -> list[set[int]] | None:
    """The CPUs of each of the node's ranks, if they are all running.

    They run the same Python as this process, and are equally far below their launcher.
    """
    ancestor, python = os.getpid(), _program_of(os.getpid())
    # A process may end at any time, or be hidden.
    with contextlib.suppress(OSError):
        for steps in range(1, _MAX_STEPS_TO_LAUNCHER + 1):
            ancestor = _parent_of(ancestor)
            processes = [ancestor]
            for _ in range(steps):
                processes = [child for pid in processes for child in _children_of(pid)]
            ranks = [pid for pid in processes if _program_of(pid) == python]
            if len(ranks) >= local_ranks:
                # A launcher's helpers, such as multiprocessing's resource tracker, are not bound.
                return sorted(map(os.sched_getaffinity, ranks), key=len)[:local_ranks]
    return None


def _launchers_cpus() -> set[int]:
    """Those that it hands out to its ranks, if it is known to be this process's parent."""
    if _launchers.is_under_torchrun() or _launchers.is_under_mpi():
        with contextlib.suppress(OSError):
            return os.sched_getaffinity(os.getppid())
    return set()


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _children_of(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                children += map(
                    int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
                )
    return children


def _program_of(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/exe")
    return None


def read_quota(root: Path) -> float:
    """The least CPU time that any cgroup above this process allows, in CPUs, or infinity."""
    quotas = [math.inf]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container sees only the lower part of its path, mounted at the top.
        below = PurePath(group.lstrip("/"))
        for directory in (below, *below.parents):
            # Without a quota, the first word is "max" or "-1".
            words = " ".join(_text(mount / directory / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():
                quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
