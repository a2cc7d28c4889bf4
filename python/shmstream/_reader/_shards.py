"""A dataset's native reader, in a form that can be pickled, and its membership of a job."""

import dataclasses
import functools
import multiprocessing.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from shmstream import _native
from shmstream._cluster._launchers import Job
from shmstream._columns import _codecs, _collate
from shmstream._columns._column_options import PLAIN, ColumnOptions, Request
from shmstream._columns._ragged import Pack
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
    # Which version of each stream was found first. Copies hold to that one.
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
        try:
            return self._open()
        except NotFoundError:
            listed = [location.listed() for location in self.locations]
            if listed == self.locations:
                raise
        self.locations = listed
        return self._open()

    def _open(self) -> _native.Reader:
        decoder_for = functools.cache(
            functools.partial(_codecs.decoder, self.allow_unsafe_types, self.keeps_encoded)
        )
        streams = zip(self.locations, self.stamps or [None] * len(self.locations), strict=True)
        places = [location.place(stamp) for location, stamp in streams]
        with _progress.Progress("shmstream: indexing", _progress.size) as progress:
            return _native.Reader(
                places, self, self._resolve, decoder_for, torch.from_numpy, _collate.stack, progress
            )

    def _resolve(
        self, stored: Sequence[tuple[str, bool, bool]], streams: Sequence[tuple[str | None, bool]]
    ) -> Request:
        """`streams` has each one's structure, and whether the core cuts it into blocks."""
        if self.columns != []:
            pairs = zip(streams, self.locations, strict=True)
            found = [Structure.parse(text, str(where)) for (text, _), where in pairs]
            self.structure = self.structure or Structure.common(found)
            self._cut_blocks({is_cut for _, is_cut in streams})
        self.varying_columns = {name for name, _, varies in stored if varies}
        self.request = self.column_options.resolve(self.columns, self.structure, stored)
        return self.request

    def _cut_blocks(self, are_cut: set[bool]) -> None:
        """Gives `TokensLoader` its meaning for documents."""
        size, column_options = self.locations[0].files.block_size, self.column_options
        if size is None or are_cut == {True} or column_options.gives_blocks:
            return
        if True in are_cut or column_options.pack or column_options.max_tokens:
            raise ConfigError(
                "on documents, TokensLoader does not go with token files, pack or max_tokens"
            )
        self.column_options = dataclasses.replace(
            column_options, pack=Pack(size), gives_blocks=True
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
