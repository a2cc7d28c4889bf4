"""Replacing bad samples with others, so that batches and steps stay equal."""

import bisect
import itertools
import multiprocessing.context
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from shmstream._native import Replacements
from shmstream._util import _logging
from shmstream._util._memory_file import MemoryFile
from shmstream.errors import StorageError, UsageError

_ID = struct.Struct("q")
# These say nothing about the sample.
_NEVER_SKIPPED = StorageError, UsageError, MemoryError
_MAX_BAD_CANDIDATES = 1000


class Limit(NamedTuple):
    """For the ids from `first_id` up to that of the next limit. A mixture has one per dataset."""

    first_id: int
    samples: int


class BadSamples:
    """The ids that a rank and its workers have replaced."""

    def __init__(self, limits: Sequence[Limit], log: MemoryFile | None = None) -> None:
        self.limits = limits
        self._log = log or MemoryFile()
        self._known: dict[int, None] = {}
        self._by_part = [set[int]() for _ in limits]
        self._read_bytes = self._replaced = 0

    @classmethod
    def allowing(cls, limits: Sequence[Limit]) -> Self | None:
        return cls(limits) if any(limit.samples for limit in limits) else None

    def __reduce__(self) -> tuple[Any, ...]:
        is_for_worker = multiprocessing.context.get_spawning_popen() is not None
        return BadSamples, (self.limits, self._log if is_for_worker else None)

    @property
    def ids(self) -> list[int]:
        self._catch_up()
        return list(self._known)

    def note(self, sample_id: int, error: Exception) -> None:
        """Raises the error if the sample is one too many."""
        part = self._part(sample_id)
        if not (limit := self.limits[part].samples):
            raise error
        if is_new := sample_id not in self._known:
            self._log.append(_ID.pack(sample_id))
        self._catch_up()
        if (count := len(self._by_part[part])) > limit:
            error.add_note(f"That is more than max_bad_samples={limit}.")
            raise error
        # Each process tells of its 1st, 2nd, 4th and so on, so that a damaged shard is no flood.
        self._replaced += is_new
        if is_new and self._replaced.bit_count() == 1:
            _logging.warn(
                f"sample {sample_id} is replaced, which makes {count} of "
                f"max_bad_samples={limit}: {type(error).__name__}: {error}"
            )

    def _part(self, sample_id: int) -> int:
        return bisect.bisect_right(self.limits, sample_id, key=lambda limit: limit.first_id) - 1

    def _catch_up(self) -> None:
        start = self._read_bytes
        news = self._log.content(start)
        for (sample_id,) in _ID.iter_unpack(news):
            self._known[sample_id] = None
            self._by_part[self._part(sample_id)].add(sample_id)
        # Another thread may have read the same, as for `stats()`.
        self._read_bytes = start + len(news)


class Replacing:
    """The samples of a pass, with another in the place of each bad one.

    As in the pass's ids, an inverted id tells `fetch` that the sample is a repeat.
    """

    def __init__(
        self,
        bad_samples: BadSamples,
        fetch: Callable[[int], Any],
        ids: Iterator[int],
        replacements: Replacements,
        streams: int,
    ) -> None:
        self._bad_samples, self._fetch, self._ids = bad_samples, fetch, enumerate(ids)
        self._replacements, self._streams = replacements, streams
        # The latest batch that had a bad sample, and the ids in it with their replacements.
        self._batch, self._in_batch = -1, set[int]()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        at, sample_id = next(self._ids)
        try:
            return self._fetch(sample_id)
        except _NEVER_SKIPPED:
            raise
        except Exception as error:
            self._bad_samples.note(max(sample_id, ~sample_id), error)
            return self._replacement(at, error)

    def _replacement(self, at: int, error: Exception) -> Any:
        batch, ids = self._replacements.batch(at)
        if batch != self._batch:
            self._batch, self._in_batch = batch, set(ids)
        # A bad candidate does not count towards the limit, as it may be another rank's.
        for candidate in itertools.islice(self._candidates(at), _MAX_BAD_CANDIDATES):
            try:
                sample = self._fetch(~candidate)
            except _NEVER_SKIPPED:
                raise
            except Exception:
                continue
            self._in_batch.add(candidate)
            return sample
        error.add_note("No good sample was found to take its place.")
        raise error

    def _candidates(self, at: int) -> Iterator[int]:
        """Its own stream's come first, because another's may not fit in the batch."""
        for streams_on in range(self._streams):
            twins = []
            for attempt in itertools.count():
                if (candidate := self._replacements.candidate(at, streams_on, attempt)) is None:
                    break
                if candidate in self._in_batch:
                    twins.append(candidate)
                else:
                    yield candidate
            yield from dict.fromkeys(twins)
