"""Iterators around a native pass."""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from shmstream.errors import UsageError

# Whether the sample that is being fetched by its id is a repeat that makes the ranks equal.
IS_PADDING = contextvars.ContextVar("is_padding", default=False)


class Mapped:
    """Like `map`, except that a `StopIteration` from the function cannot end the epoch early."""

    def __init__(self, function: Callable[[Any], Any], items: Iterator[Any]) -> None:
        self._function = function
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = next(self._items)
        try:
            return self._function(item)
        except StopIteration as error:
            raise UsageError("the transform or __getitem__ raised StopIteration") from error


def fetched(fetch: Callable[[int], Any], ids: Iterator[int]) -> Mapped:
    """The samples with these ids, among which padding is inverted."""

    def sample(sample_id: int) -> Any:
        if sample_id >= 0:
            return fetch(sample_id)
        token = IS_PADDING.set(True)
        try:
            return fetch(~sample_id)
        finally:
            IS_PADDING.reset(token)

    return Mapped(sample, ids)


class Failing:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> NoReturn:
        raise self._error
