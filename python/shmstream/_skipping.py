"""Passing over bad samples, with a repeat in each one's place so that steps stay equal."""

import multiprocessing.context
import struct
from collections.abc import Callable, Iterator
from typing import Any

from shmstream._mailbox import Mailbox
from shmstream.errors import StorageError, UsageError

_ID = struct.Struct("q")


class Skips:
    """The ids that a rank and its workers have skipped."""

    def __init__(self, limit: int, log: Mailbox | None = None) -> None:
        self._limit = limit
        self._log = log or Mailbox()
        self._known: dict[int, None] = {}
        self._read_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        is_for_worker = multiprocessing.context.get_spawning_popen() is not None
        return Skips, (self._limit, self._log if is_for_worker else None)

    @property
    def ids(self) -> list[int]:
        self._catch_up()
        return list(self._known)

    def _catch_up(self) -> None:
        news = self._log.content(self._read_bytes)
        self._read_bytes += len(news)
        self._known.update((sample_id, None) for (sample_id,) in _ID.iter_unpack(news))

    def fetched(self, fetch: Callable[[int], Any], ids: Iterator[int]) -> Iterator[Any]:
        """`fetch` takes an inverted id for a repeat."""
        last_good, owed, failure = None, 0, None
        for sample_id in ids:
            try:
                sample = fetch(sample_id)
            except Exception as error:
                self._note(max(sample_id, ~sample_id), failure := error)
                owed += 1
            else:
                last_good = max(sample_id, ~sample_id)
                yield sample
            while owed and last_good is not None:
                try:
                    sample = fetch(~last_good)
                except Exception as error:
                    self._note(last_good, error)
                    last_good = None
                else:
                    owed -= 1
                    yield sample
        if owed and failure:
            failure.add_note("This reader has no good sample to repeat in its place.")
            raise failure

    def _note(self, sample_id: int, error: Exception) -> None:
        # These say nothing about the sample.
        if isinstance(error, StorageError | UsageError | MemoryError):
            raise error
        if sample_id not in self._known:
            self._log.append(_ID.pack(sample_id))
        self._catch_up()
        if len(self._known) > self._limit:
            error.add_note(f"That is more than max_bad_samples={self._limit}.")
            raise error
