"""How fast a pass goes, and what holds it back."""

import collections
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

import numpy as np

from shmstream import _native
from shmstream._epochs._active_pass import ActivePass

_KEPT_WAITS = 10_000
# A loop that waits for less of its time than this is fed.
_FED_SHARE = 0.02


class Stats(TypedDict):
    """Of a pass so far. The rates and waits leave out its first batch."""

    native: bool
    why_not_native: str | None
    batches: int
    samples: int
    seconds: float
    samples_per_second: float
    gb_per_second: float
    first_batch_seconds: float
    median_wait_ms: float
    p99_wait_ms: float
    wait_share: float
    # Those that the rank has replaced, in all passes.
    bad_samples: int
    threads: int
    cpu_cores: float
    memory_bytes: int
    limit: str | None


class PassTimer:
    """Of one pass. The loader keeps the public fields itself, which saves a call per batch."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.waits: collections.deque[float] = collections.deque(maxlen=_KEPT_WAITS)
        self.batches = 0
        self.waited = self._first = self.latest = self._cpu_at_first = 0.0
        # When the loop asked for the batch that it is waiting for, if it is.
        self.waiting_since: float | None = None
        self._cpu_at_end: float | None = None
        self._at_first = [0] * 5
        self._counts: Callable[[], list[int]] = lambda: [0] * 5
        self._meter: _native.Meter | None = None
        self._has_workers = False
        self._threads = 0

    def note_first(self, active: ActivePass | None, received: list[int] | None) -> None:
        """`received` holds the bytes that have come from each worker, if there are any."""
        self.batches, self._cpu_at_first = 1, time.process_time()
        self._first = self.latest = time.perf_counter()
        self._has_workers, self.waiting_since = received is not None, None
        if active is not None:
            tally, meter, received = active.tally, active.meter, received or [0]
            self._meter = meter
            self._threads = sum(active.threads(n, len(received)) for n in range(len(received)))
            self._counts = lambda: [
                tally.samples,
                *(meter.read() if meter else [sum(received), 0, 0, 0]),
            ]
        self._at_first = self._counts()

    def note_end(self) -> None:
        self._cpu_at_end = self._cpu_at_end or time.process_time()

    def stats(self, why_not_native: str | None, has_images: bool, bad_samples: int) -> Stats:
        now, since = time.perf_counter(), self.waiting_since
        # Another thread may ask in the middle of a wait, which then counts as far as it has come.
        stall = 0 if since is None or not self.batches else now - since
        counts, waited = self._counts(), self.waited + stall
        seconds = (now if stall else self.latest) - self._first
        first = now if since is not None and not self.batches else self._first
        samples, size, *nanoseconds = (a - b for a, b in zip(counts, self._at_first, strict=True))
        loading, gathering, waiting = (count / 1e9 for count in nanoseconds)
        loading += stall if self._meter and self._meter.is_loading else 0
        median, p99 = np.percentile(
            [*self.waits.copy(), stall] if stall else self.waits.copy() or [0], [50, 99]
        ).tolist()
        per_second = 1 / seconds if seconds else 0
        if not seconds:
            limit = None
        elif waited < _FED_SHARE * seconds:
            limit = "step"
        elif self._has_workers:
            limit = "workers"
        elif waiting < waited / 2:
            limit = "python"
        else:
            limit = "shards" if loading > gathering else "images" if has_images else "gathering"
        cpu, wall = (
            (self._cpu_at_end, self.latest) if self._cpu_at_end else (time.process_time(), now)
        )
        return Stats(
            native=why_not_native is None,
            why_not_native=why_not_native,
            batches=self.batches,
            samples=counts[0],
            seconds=seconds,
            samples_per_second=samples * per_second,
            gb_per_second=size * per_second / 1e9,
            first_batch_seconds=max(first - self._started, 0),
            median_wait_ms=1000 * median,
            p99_wait_ms=1000 * p99,
            wait_share=waited * per_second,
            bad_samples=bad_samples,
            threads=self._threads,
            cpu_cores=(cpu - self._cpu_at_first) / (wall - self._first) if seconds else 0,
            memory_bytes=memory_bytes(Path("/proc/self")),
            limit=limit,
        )


def memory_bytes(process: Path) -> int:
    """What the kernel cannot take back, with shared pages divided among those who map them."""
    rollup = process / "smaps_rollup"
    fields = _fields(rollup) if rollup.exists() else []
    # gVisor lacks the file, and Linux before 5.3 these two lines.
    sums = [int(words[1]) for words in fields if words[0] in (b"Pss_Anon:", b"Pss_Shmem:")]
    return 1024 * sum(sums or _kib_by_mapping(process / "smaps"))


def _kib_by_mapping(smaps: Path) -> Iterator[int]:
    in_memory = (b"/dev/", b"/memfd:", b"/SYSV", os.fsencode(_native.roots()[0]) + b"/")
    is_file, share = False, 0
    for words in _fields(smaps):
        if not words[0].endswith(b":"):
            path = b"".join(words[5:])
            is_file = path.startswith(b"/") and not path.startswith(in_memory)
        elif words[0] == b"Pss:":
            share = int(words[1])
        elif words[0] == b"Anonymous:":
            # Of a file, only the pages that this process has changed.
            yield min(share, int(words[1])) if is_file else share


def _fields(path: Path) -> list[list[bytes]]:
    return [line.split(maxsplit=5) for line in path.read_bytes().split(b"\n") if line]
