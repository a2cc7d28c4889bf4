"""A dataset's native reader, in a form that can be pickled, and its membership of a job."""

import functools
import multiprocessing.util
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from shmstream import _codecs, _native
from shmstream._launchers import Job
from shmstream._location import Location
from shmstream.errors import CollateError


@dataclass(eq=False)
class Shards:
    locations: list[Location]
    columns: list[str] | None
    validate_hash: str | None
    allow_unsafe_types: bool
    sample_info: bool
    shm_limit: int | None
    cache_limit: int | None
    # Which version of each stream was found first. Copies hold to that one.
    stamps: list[Any] | None = None

    def __post_init__(self) -> None:
        self.stamps = self.reader.stamps

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reader"}

    # Opened again on first use after unpickling, where a worker can report an error.
    @functools.cached_property
    def reader(self) -> _native.Reader:
        decoder_for = functools.partial(_codecs.decoder, allow_unsafe=self.allow_unsafe_types)
        streams = zip(self.locations, self.stamps or [None] * len(self.locations), strict=True)
        places = [(location.open(), location.local, stamp) for location, stamp in streams]
        return _native.Reader(places, self, decoder_for, torch.from_numpy, _collate)

    def join(self, job: Job) -> _native.Reader:
        """Makes the reader ready for use in this process."""
        self.reader.check_unchanged()
        _leave_jobs_at_exit(os.getpid())
        self.reader.join(job.label, job.token, self.shm_limit, self.cache_limit)
        return self.reader


@functools.cache
def _leave_jobs_at_exit(_pid: int) -> None:
    # Unlike atexit, this also runs in multiprocessing's children. A negative priority puts it after
    # DataLoader workers have been stopped, so the last member to leave is never one that is killed.
    multiprocessing.util.Finalize(None, _native.leave_jobs, exitpriority=-100)


def _collate(column: str | None, values: list[Any]) -> Any:
    """For the values that have no native way of stacking."""
    try:
        return default_collate(values)
    except (KeyError, RuntimeError, TypeError) as error:
        what = "samples with different columns" if column is None else f"column {column!r}"
        raise CollateError(
            f"cannot make a batch of {what}: {error}. Pass a transform or a collate_fn, "
            "or choose other columns with columns=[...]."
        ) from error
