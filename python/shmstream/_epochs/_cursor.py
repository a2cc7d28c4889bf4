"""Where a dataset's next pass starts, given the user's choices and the passes so far."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from shmstream._epochs import _reports
from shmstream._epochs._active_pass import ActivePass
from shmstream._integrations._consumer import Consumer
from shmstream._order._next_pass import NextPass


class Refusable(Protocol):
    """The iterator of a pass. It can be made to raise."""

    def refuse(self, reason: str) -> None: ...


OpenPasses = Mapping[Refusable, ActivePass]


class FirstBatch(NamedTuple):
    """Set while a `StreamingDataLoader` makes the first batch of a pass."""

    consumer: Consumer
    # Whether the pass counts as an epoch only from its second batch.
    is_free: bool
    begun: list[ActivePass]


class Cursor:
    """It belongs to one process. Another one, or a copy of the dataset, gets a `successor`."""

    def __init__(self, start: NextPass, choice: int | None = None) -> None:
        self._start = start
        # Passes that began at `_start`, and move it on once one of them counts.
        self._pending: list[ActivePass] = []
        self._last: ActivePass | None = None
        self.open: weakref.WeakKeyDictionary[Refusable, ActivePass] = weakref.WeakKeyDictionary()
        # Passes that used up their epoch without being read.
        self.passed_over: list[ActivePass] = []
        # Names the user's latest choice of a place, for the workers' reports.
        self.choice = choice
        # Whether that choice was made in this process, and no pass has begun since.
        self.is_just_chosen = False
        self.first_batch: FirstBatch | None = None

    def __reduce__(self) -> tuple[type, tuple[NextPass, int | None]]:
        return Cursor, (self.next_pass, self.choice)

    def successor(self) -> "Cursor":
        return Cursor(self.next_pass, self.choice)

    @property
    def next_pass(self) -> NextPass:
        counted = [active for active in reversed(self._pending) if active.is_counted]
        if not counted:
            return self._start
        if counted[0].order.settings.is_endless:
            return max(counted, key=lambda active: active.reach).successor()
        return counted[0].successor()

    def current(self) -> ActivePass | None:
        """The pass that a checkpoint describes. A look does not displace one that is under way."""
        last, opened = self._last, list(self.open.values())
        if last is None or last in opened or last.steps > 1:
            return last
        return next((a for a in reversed(opened) if a.steps > 1 and not a.is_finished), last)

    def move(self, next_pass: NextPass) -> None:
        self._start, self._pending = next_pass, []

    def forget_last(self) -> None:
        self._last = None

    def choose(self, next_pass: NextPass, what: str, spared_epoch: int | None = None) -> None:
        """The user's choice. It ends the open passes, except those over `spared_epoch`."""
        last, pending = self._last, self._pending
        for iterator, active in list(self.open.items()):
            if (epoch := active.start.position.epoch) != spared_epoch:
                iterator.refuse(
                    f"{what} while this pass over epoch {epoch} was open: do that before iter()"
                )
        self.move(next_pass._replace(is_chosen=True))
        self._last, self.passed_over = None, []
        self.choice, self.is_just_chosen = _reports.new_topic(), True
        # Trainers call `set_epoch` after iter(), with the epoch that is already open.
        if last and last in self.open.values() and last.start.position.epoch == spared_epoch:
            self._last = None if last.is_finished else last
            self._pending = [active for active in pending if not active.is_counted]

    def add(self, active: ActivePass, start: NextPass) -> None:
        """A pass has begun at `start`, which was `next_pass`."""
        last, still_open = self._last, [a for a in self._pending if a in self.open.values()]
        if start is self._start:
            self._pending = still_open
        else:
            self.move(start)
            # An endless pass that is still open may yet come further than this one.
            self._pending = still_open if active.order.settings.is_endless else []
            is_unread = last is not None and last.steps <= 1 and not last.is_finished
            self.passed_over = [*self.passed_over[-7:], last] if last and is_unread else []
        self._pending.append(active)
        self._last, self.is_just_chosen = active, False

    @contextlib.contextmanager
    def making_first_batch(self, consumer: Consumer) -> Iterator[list[ActivePass]]:
        """Collects the passes that begin for a `StreamingDataLoader`, which counts them itself.

        One look at a batch is free. When the pass before was such a look, this one counts at once,
        so that a loop of looks moves on.
        """
        last = None if self.is_just_chosen else self._last
        look = last.look if last is not None and not last.is_finished else None
        if last is not None and look is not None and look() is not None:
            self._settle_open_look(last)
        self.first_batch = FirstBatch(consumer, look is None, [])
        try:
            yield self.first_batch.begun
        finally:
            self.first_batch = None

    def _settle_open_look(self, look: ActivePass) -> None:
        """A second pass begins while the first is open after one batch, and may yet go on."""
        settings = look.order.settings
        is_resumed = look.start.position.sample_in_epoch > 0 and not settings.is_endless
        if not is_resumed or look.is_counted or settings.repeats_short_passes:
            return look.count()
        # Counting it would drop the rest of the epoch if it was only a look.
        refuse(self.open, [look], "a later pass has resumed this epoch from the same place")

    def end_loop(self) -> None:
        """A loop has been told that there is no more. Another may still be under way."""
        if self._last is not None and self._last.tally.is_over:
            self._last.has_loop_ended = True


def refuse(opened: OpenPasses, ended: list[ActivePass], reason: str) -> None:
    for iterator, active in list(opened.items()):
        if active in ended:
            iterator.refuse(reason)
