"""Who is reading a dataset, as one value. Everything that counts epochs goes by it alone.

`StreamingDataLoader` states its own part. `_callers` finds the rest, once for each call.
"""

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shmstream._integrations._lightning import Fit

_T = TypeVar("_T")


class Trainer(NamedTuple):
    """What a training library does around the loader."""

    # How many batches make a step, if this rank reads for all ranks.
    merged: int | None = None
    # Whether it takes batches before the loop asks for them.
    reads_ahead: bool = False
    # Says whether it may be keeping only a part of what it gets, although `merged` is not set.
    splits_again: Callable[[], bool] | None = None
    # Given a pass's steps, says how many it was going to read and discard, and will now not read.
    take_skipped_steps: Callable[[int], int] | None = None
    # Lightning's training loop.
    fit: Fit | None = None
    # Whether it wants the same batches in every epoch.
    overfits: bool = False
    # Whether it asks for a state even if its user never loads one.
    saves_unasked: bool = False
    # Whether it saves a state before it reads ahead.
    saves_in_time: bool = False
    # Whether it ends a resumed epoch itself, with a pass that may be empty.
    ends_epochs: bool = False


class Consumer(NamedTuple):
    """The defaults are those of a plain loop over the dataset."""

    # What the loader iterates: the dataset or a wrapper around it. None without a loader.
    dataset: Any = None
    # None if the loader hands over single items.
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    is_in_order: bool = True
    # The next five are `StreamingDataLoader`'s. The seed is that of its generator.
    shuffles: bool = False
    seed: int = 0
    threads: int | None = None
    timeout: float = 0
    skipped_steps: int = 0
    trainer: Trainer = Trainer()

    def reads(self, core: object) -> bool:
        """Whether it iterates the dataset with this core, and no wrapper around it."""
        return getattr(self.dataset, "_core", None) is core

    def reads_plainly(self, core: object) -> bool:
        """Whether its batches are that dataset's samples, one for one."""
        return self.reads(core) and not self.dataset._may_change_count()


class Call(NamedTuple):
    """A `StreamingDataLoader` calling a method whose override would not pass a `Consumer` on."""

    consumer: Consumer
    # How many batches this process has made in the pass.
    batches: int = 0

    def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        token = CALL.set(self)
        try:
            return function(*arguments)
        finally:
            CALL.reset(token)


CALL: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)
