"""Opens a dataset's native reader, lets it be pickled, and joins it to a job."""

import functools
import multiprocessing.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from shmstream import _native
from shmstream._cluster._launchers import Job
from shmstream._columns import _codecs, _collate
from shmstream._columns._column_options import PLAIN, ColumnOptions
from shmstream._columns._structure import Structure
from shmstream._storage._location import Location
from shmstream._util import _progress
from shmstream.errors import ConfigError, NotFoundError

_UNPICKLED = ("reader", "restore_sample", "restore_batch")


@dataclass(eq=False)
class Shards:
    locations: list[Location]
    columns: list[str] | None
    allow_unsafe_types: bool
    sample_info: bool
    shm_limit: int | None
    cache_limit: int | None
    column_options: ColumnOptions
    structure: Structure | None = None
    # The version of each stream that was first opened. A copy raises if it finds another.
    stamps: list[Any] | None = None
    # Whether images, pickles and the like come as bytes.
    keeps_encoded: bool = False
    # Whether no sample is read before its shard has passed its checks.
    is_checked_before_use: bool = False

    @classmethod
    def plain(
        cls, location: Location, columns: list[str] | None, keeps_encoded: bool = True
    ) -> Self:
        """One stream, as it is stored."""
        return cls(
            [location], columns, False, False, None, None, PLAIN, keeps_encoded=keeps_encoded
        )

    def __post_init__(self) -> None:
        """Opens the catalog, settles what to read from what it lists, and makes the reader."""
        catalog = self._open_catalog()
        if self.columns != []:
            pairs = zip(catalog.structures, self.locations, strict=True)
            found = [Structure.parse(text, str(where)) for text, where in pairs]
            self.structure = self.structure or Structure.common(found)
            self.column_options = self.column_options.with_blocks(
                self.locations[0].files.block_size, set(catalog.are_blocks)
            )
        available = catalog.columns(self.column_options.operations())
        self.varying_columns = {name for name, _, varies in available if varies}
        self.request = self.column_options.request(self.columns, self.structure, available)
        self.reader = self._reader_of(catalog)
        self.stamps = self.reader.stamps
        classes = {tuple(self.reader.classes(n)) for n in range(len(self.locations))} - {()}
        if len(classes) > 1 and (self.columns is None or "label" in self.columns):
            raise ConfigError(
                "the folders have different classes, so a label would mean different things: read "
                "'path' in place of 'label', and number the classes in a transform"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _UNPICKLED}

    # Opened again on first use after unpickling, where a worker can report an error.
    @functools.cached_property
    def reader(self) -> _native.Reader:
        return self._reader_of(self._open_catalog())

    def _open_catalog(self) -> _native.Catalog:
        try:
            return self._catalog_at(self.locations)
        except NotFoundError:
            # The core cannot list every source, but Python may be able to name its files.
            listed = [location.listed() for location in self.locations]
            if listed == self.locations:
                raise
        self.locations = listed
        return self._catalog_at(listed)

    def _catalog_at(self, locations: list[Location]) -> _native.Catalog:
        streams = zip(locations, self.stamps or [None] * len(locations), strict=True)
        specs = [location.place(stamp) for location, stamp in streams]
        with _progress.Progress("shmstream: indexing", _progress.size) as progress:
            return _native.Catalog(specs, self.cache_limit, progress)

    def _reader_of(self, catalog: _native.Catalog) -> _native.Reader:
        decoder_for = functools.cache(
            functools.partial(_codecs.decoder, self.allow_unsafe_types, self.keeps_encoded)
        )
        return _native.Reader(
            catalog, self.request, self.sample_info, decoder_for, torch.from_numpy, _collate.stack
        )

    @functools.cached_property
    def restore_sample(self) -> Callable[[Any], Any] | None:
        return self._restorer(is_batch=False)

    @functools.cached_property
    def restore_batch(self) -> Callable[[Any], Any] | None:
        return self._restorer(is_batch=True)

    def _restorer(self, is_batch: bool) -> Callable[[Any], Any] | None:
        stays_flat = self.column_options.pack is not None
        restore = self.structure.restorer(is_batch, stays_flat) if self.structure else None
        if not (self.column_options.gives_blocks and (grouping := self.request.grouping)):
            return restore
        return lambda row: (restore(row) if restore else row)[grouping.column]

    def check_before_use(self) -> None:
        """For a reader that stops its passes early, and must not keep a damaged sample."""
        self.is_checked_before_use = True

    def join(self, job: Job) -> _native.Reader:
        """Makes the reader ready for use in this process."""
        self.reader.check_unchanged()
        if self.is_checked_before_use:
            self.reader.check_before_use()
        leave_jobs_at_exit(os.getpid())
        self.reader.join(job.label, job.token, self.shm_limit, self.cache_limit)
        return self.reader


@functools.cache
def leave_jobs_at_exit(_pid: int) -> None:
    # Unlike atexit, this also runs in multiprocessing's children. A negative priority puts it after
    # DataLoader workers have been stopped, so the last member to leave is never one that is killed.
    multiprocessing.util.Finalize(None, _native.leave_jobs, exitpriority=-100)
