"""Keeps a checkpoint before a batch that failed on its way from the dataset to the loop."""

from collections.abc import Iterator
from typing import Any, Self

from shmstream._epochs._active_pass import ActivePass


class Uncounted:
    """Takes back the count of a batch whose transform, collation or copy has raised.

    A batch counts when it leaves the dataset or the workers, which is before those. If the loop
    catches the error and goes on, the batch counts again.
    """

    def __init__(self, batches: Iterator[Any], begun: list[ActivePass]) -> None:
        """`begun` may get its pass only during the first batch."""
        self._batches, self._begun = batches, begun
        self._taken_back: tuple[int, bool] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        before = self._count()
        try:
            if self._taken_back is not None:
                self._begun[-1].tally.restore(*self._taken_back)
                self._taken_back = None
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException:
            if self._begun:
                self._taken_back = self._count()
                self._begun[-1].tally.restore(*before)
            raise

    def _count(self) -> tuple[int, bool]:
        if not self._begun:
            return 0, False
        tally = self._begun[-1].tally
        return tally.samples, tally.is_over
