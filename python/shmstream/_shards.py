"""A dataset's native reader, in a form that can be pickled, and its membership of a job."""

import functools
import multiprocessing.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from shmstream import _codecs, _collate, _native
from shmstream._arrangement import PLAIN, Arrangement, Request
from shmstream._launchers import Job
from shmstream._location import Location, Url
from shmstream._structure import Structure

_UNPICKLED = ("reader", "restore_sample", "restore_batch")


@dataclass(eq=False)
class Shards:
    locations: list[Location]
    columns: list[str] | None
    validate_hash: str | None
    allow_unsafe_types: bool
    sample_info: bool
    shm_limit: int | None
    cache_limit: int | None
    arrangement: Arrangement
    structure: Structure | None = None
    # Which version of each stream was found first. Copies hold to that one.
    stamps: list[Any] | None = None

    @classmethod
    def plain(cls, root: Path | Url, columns: list[str] | None) -> Self:
        """One stream, with default settings."""
        return cls([Location(root, None)], columns, None, False, False, None, None, PLAIN)

    def __post_init__(self) -> None:
        self.stamps = self.reader.stamps

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _UNPICKLED}

    # Opened again on first use after unpickling, where a worker can report an error.
    @functools.cached_property
    def reader(self) -> _native.Reader:
        decoder_for = functools.partial(_codecs.decoder, allow_unsafe=self.allow_unsafe_types)
        streams = zip(self.locations, self.stamps or [None] * len(self.locations), strict=True)
        places = [(location.open(), location.local, stamp) for location, stamp in streams]
        return _native.Reader(
            places, self, self._resolve, decoder_for, torch.from_numpy, _collate.stack
        )

    def _resolve(self, stored: Sequence[tuple[str, bool, bool]]) -> Request:
        self.varying_columns = {name for name, _, varies in stored if varies}
        self.request = self.arrangement.resolve(self.columns, self.structure, stored)
        return self.request

    @functools.cached_property
    def restore_sample(self) -> Callable[[Any], Any] | None:
        return self._restorer(is_batch=False)

    @functools.cached_property
    def restore_batch(self) -> Callable[[Any], Any] | None:
        return self._restorer(is_batch=True)

    def _restorer(self, is_batch: bool) -> Callable[[Any], Any] | None:
        stays_flat = self.arrangement.pack is not None
        return self.structure.restorer(is_batch, stays_flat) if self.structure else None

    def join(self, job: Job) -> _native.Reader:
        """Makes the reader ready for use in this process."""
        self.reader.check_unchanged()
        leave_jobs_at_exit(os.getpid())
        self.reader.join(job.label, job.token, self.shm_limit, self.cache_limit)
        return self.reader


@functools.cache
def leave_jobs_at_exit(_pid: int) -> None:
    # Unlike atexit, this also runs in multiprocessing's children. A negative priority puts it after
    # DataLoader workers have been stopped, so the last member to leave is never one that is killed.
    multiprocessing.util.Finalize(None, _native.leave_jobs, exitpriority=-100)
