"""Iterators around a native pass."""

import contextvars
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Self

from shmstream.errors import UsageError

# Whether the sample that is being fetched by its id is a repeat that makes the ranks equal.
IS_PADDING = contextvars.ContextVar("is_padding", default=False)
# What its random choices are made from, if it has images.
KEY: contextvars.ContextVar[int | None] = contextvars.ContextVar("key", default=None)


class Mapped:
    """Like `map`, except that a `StopIteration` from the function cannot end the epoch early."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        items: Iterator[Any],
        last_id: Callable[[None], int | None] | None = None,
    ) -> None:
        self._function = function
        self._items = items
        self._last_id = last_id

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = next(self._items)
        try:
            return self._function(item)
        except Exception as error:
            blame(error, self._last_id and self._last_id(None))


def blame(error: Exception, sample_id: int | None) -> NoReturn:
    if sample_id is not None:
        error.add_note(f"The sample's id is {sample_id}.")
    if isinstance(error, StopIteration):
        raise UsageError("the transform or __getitem__ raised StopIteration") from error
    raise error


def fetcher(fetch: Callable[[int], Any]) -> Callable[[int], Any]:
    """For the ids of a pass, among which padding is inverted."""

    def sample(sample_id: int) -> Any:
        token = IS_PADDING.set(True) if sample_id < 0 else None
        try:
            return fetch(max(sample_id, ~sample_id))
        except Exception as error:
            blame(error, max(sample_id, ~sample_id))
        finally:
            if token is not None:
                IS_PADDING.reset(token)

    return sample


def keyed(fetch: Callable[[int], Any], last_key: Callable[[], int | None]) -> Callable[[int], Any]:
    def sample(sample_id: int) -> Any:
        token = KEY.set(last_key())
        try:
            return fetch(sample_id)
        finally:
            KEY.reset(token)

    return sample


def chunked(items: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Not a generator, which an exception would end as if the epoch were over."""
    chunks = map(lambda _: list(itertools.islice(items, size)), itertools.repeat(None))  # noqa: C417
    return itertools.takewhile(lambda chunk: len(chunk) >= (size if drop_last else 1), chunks)


class Failing:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> NoReturn:
        raise self._error


def by_ids(get: Callable[[int], Any], at: Any, count: int) -> Any:
    """One sample, or a list of them for a slice, list or array of ids."""
    if isinstance(at, slice):
        at = range(*at.indices(count))
    if isinstance(at, Iterable) and not isinstance(at, str) and getattr(at, "ndim", 1) > 0:
        return [by_ids(get, each, count) for each in at]
    if isinstance(at, bool) or str(getattr(at, "dtype", "")).endswith("bool"):
        raise TypeError("an id is an integer, not a bool: for a mask, pass numpy.flatnonzero(mask)")
    return get(operator.index(at))
