"""A real memory limit, as Slurm and Kubernetes set."""

import contextlib
import os
import time
from pathlib import Path

import pytest


@contextlib.contextmanager
def memory_limit(limit_bytes):
    """A cgroup below this process's own. The test is skipped where none can be made."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("memory", ""):
            break
    group = Path(f"/sys/fs/cgroup/{controllers}{path}/shmstream-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("cannot create a cgroup")
    try:
        limit = group / ("memory.limit_in_bytes" if controllers else "memory.max")
        if not limit.exists():
            pytest.skip("the memory controller is not delegated")
        limit.write_text(str(limit_bytes))
        yield group
    finally:
        deadline = time.monotonic() + 30
        while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.01)
        group.rmdir()


def enter(group):
    """Only what the process allocates from now on counts."""
    (group / "cgroup.procs").write_text(str(os.getpid()))


def drop_from_page_cache(directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open() as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
