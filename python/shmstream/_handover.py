"""How a rank tells its workers about a pass.

It fixes the pass when a DataLoader starts or restarts its workers, and leaves the result in a
mailbox. A worker that is slow to read may find a later pass there, but only if its own has been
abandoned, and then nothing that it produces is delivered.
"""

import functools
import os
import threading
import traceback
import weakref
from collections.abc import Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import Dataset

from shmstream import _dataloader, _reports, errors
from shmstream._identity import Ranks
from shmstream._launchers import Job
from shmstream._mailbox import Mailbox
from shmstream._native import Tally
from shmstream._position import Place, Position, Within
from shmstream._reading import Reading
from shmstream._settings import Settings

if TYPE_CHECKING:
    from shmstream._passes import Passes

# How many objects to look at inside a DataLoader's dataset, in search of ours.
_SEARCH_LIMIT = 100_000

LIVE: "weakref.WeakSet[Passes]" = weakref.WeakSet()


class Ticket(NamedTuple):
    # Or why the rank could not hand the pass over.
    mailbox: Mailbox | str
    slot: int = 0
    log: Mailbox | None = None

    def job(self) -> Job:
        return Job(*self._read("job"))

    def ranks(self) -> Ranks:
        return Ranks(*self._read("ranks"))

    def settings(self) -> Settings:
        return Settings(**self._read("settings"))

    def seed(self) -> int:
        return int(self._read("seed"))

    def report(self, rounds: int) -> None:
        """Tells the rank of a pass that begins, unless it knows that already."""
        if self.log is not None and (rounds or not self._read("is_counted")):
            report = _reports.Report(rounds, _dataloader.batch_in_progress())
            _reports.send(self.log, self._read("topic"), report)

    def batch_size(self) -> int | None:
        batch_size: int | None = self._read("batch_size")
        return batch_size

    def is_epoch_known(self) -> bool:
        """False if the rank cannot see that the dataset is being read, and so does not count."""
        return bool(self._read("is_epoch_known"))

    def place(self) -> Place:
        position, within, _ = self._read("place")
        return Place(Position(*position), within and Within(*within))

    def _read(self, topic: str) -> Any:
        if isinstance(self.mailbox, str):
            raise errors.UsageError(self.mailbox)
        message = self.mailbox.read()[self.slot]
        if topic not in message:
            kind, text = message["error"]
            raise getattr(errors, kind)(text)
        return message[topic]


def ticket_for(passes: "Passes") -> Ticket | None:
    """If a DataLoader is now starting its workers."""
    handover = _dataloader.Workers.attached(_Handover)
    return None if handover is None else handover.ticket_for(passes)


class _Watched:
    """One dataset's part in a pass of the workers."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.refusal: str | None = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason


class _Handover:
    """The passes of one DataLoader iterator's workers."""

    def __init__(self, workers: _dataloader.Workers | _dataloader.OwnWorkers) -> None:
        self._workers = workers
        self._datasets = _find_datasets(workers.loader.dataset)
        self._inside = {dataset._passes for dataset in self._datasets}
        self._assigned = assigned(self._datasets)
        self._mailbox = Mailbox()
        self._messages: list[dict[str, Any]] = []
        self._slots: weakref.WeakKeyDictionary[Passes, int] = weakref.WeakKeyDictionary()
        self._watched: list[_Watched] = []
        if workers.makes_passes:
            for passes in self._inside:
                passes.adopt(_dataloader.state_for_workers(), workers.loader)
        if self._inside:
            workers.after_each_fetch(self._count)
        workers.before_each_later_pass(self._begin_again)

    def ticket_for(self, passes: "Passes") -> Ticket:
        if passes not in self._slots:
            self._slots[passes] = len(self._messages)
            self._messages.append(self._begin(passes))
            self._mailbox.write(self._messages)
        return Ticket(self._mailbox, self._slots[passes], _reports.own().log)

    def _count(self, has_batch: bool) -> None:
        for watched in self._watched:
            reading = watched.reading
            if not has_batch:
                reading.tally.end()
            elif watched.refusal is not None:
                raise errors.UsageError(watched.refusal)
            elif reading.tally.add(self._workers.loader.batch_size or 1):
                reading.on_due()

    def _begin_again(self) -> None:
        if not are_same(self._assigned, assigned(self._datasets)):
            raise errors.UsageError(
                "a dataset's transform or images were assigned after its DataLoader's persistent "
                "workers had started, and those still have the old ones: build a new DataLoader"
            )
        self._watched.clear()
        for passes, slot in list(self._slots.items()):
            self._messages[slot] = self._begin(passes)
        self._mailbox.write(self._messages)

    def _begin(self, passes: "Passes") -> dict[str, Any]:
        loader, is_inside = self._workers.loader, passes in self._inside
        is_counted = is_inside and self._workers.makes_passes
        # Workers may read a dataset that is not inside. Each choice of an epoch serves that once.
        topic = _reports.new_topic() if is_counted else passes.choice or 0
        message: dict[str, Any] = {
            "is_counted": is_counted,
            "is_epoch_known": is_counted or bool(topic and not _reports.own().about(topic)),
            "topic": topic,
            "seed": loader.seed,
            "batch_size": loader.batch_size,
        }
        # An exception cannot leave a fork hook, so the workers raise it.
        try:
            message["job"] = passes.job()
            if is_inside:
                # The rank's membership keeps the pool while workers come and go.
                passes.source.shards.join(message["job"])
            message["ranks"] = passes.ranks(loader, is_reading=True)
            message["settings"] = vars(passes.settings_under(loader, is_reading=True))
            if is_counted:
                self._watched.append(watched := _Watched(reading := passes.open(loader)))
                reading.later_rounds = functools.partial(
                    _rounds, topic, reading.tally, loader.batch_size
                )
                passes.watch(watched, reading)
                message["place"] = reading.start
            else:
                message["place"] = passes.upcoming.place(passes.order(loader, is_reading=True))
        except errors.ShmStreamError as error:
            message["error"] = type(error).__name__, str(error)
        return message


def _rounds(topic: int, tally: Tally, batch_size: int | None) -> int:
    """Only for batches that the loop has taken, so that the workers' timing does not matter."""
    taken = tally.samples // (batch_size or 1)
    reports = _reports.own().about(topic)
    return max((each.rounds for each in reports if tally.is_over or each.batch < taken), default=0)


def assigned(datasets: Iterable[Any]) -> list[Any]:
    return [value for dataset in datasets for value in dataset._assigned()]


def are_same(earlier: list[Any], later: list[Any]) -> bool:
    """By identity, except for methods, which are made anew each time that they are named."""
    pairs = zip(earlier, later, strict=True)
    return all(a is b or (isinstance(a, MethodType | int | float) and a == b) for a, b in pairs)


def _find_datasets(dataset: object) -> list[Any]:
    """The streaming datasets that `dataset` is, or holds in datasets and containers.

    Other objects are not entered: a reference to a data module does not mean that its data is read.
    """
    live = set(map(id, list(LIVE)))
    seen: set[int] = set()
    queue, found = [dataset], []
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        parts: Any = getattr(item, "__dict__", None) if isinstance(item, Dataset) else item
        if parts is not item and parts and id(parts.get("_passes")) in live:
            found.append(item)
        if isinstance(parts, dict | list | tuple) and len(queue) + len(parts) <= _SEARCH_LIMIT:
            queue += parts.values() if isinstance(parts, dict) else parts
    return found


_forking = threading.local()


def _failed() -> Ticket:
    """Python only prints what a fork hook raises. A worker would then go on as if all were well."""
    return Ticket(f"the rank could not hand its pass to this worker:\n\n{traceback.format_exc()}")


def _before_fork() -> None:
    _forking.tickets = None
    try:
        if LIVE and (handover := _dataloader.Workers.attached(_Handover)) is not None:
            _forking.tickets = [(passes, handover.ticket_for(passes)) for passes in list(LIVE)]
    except BaseException:
        _forking.tickets = [(passes, _failed()) for passes in list(LIVE)]


def _after_fork_in_parent() -> None:
    _forking.tickets = None


def _after_fork_in_child() -> None:
    for passes, ticket in _forking.tickets or ():
        try:
            passes.start_afresh(ticket)
        except BaseException:
            passes.hold(_failed())


os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
