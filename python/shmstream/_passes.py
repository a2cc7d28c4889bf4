"""Which epoch each pass is, and how a rank tells its workers.

Only the rank counts. It fixes a pass when a DataLoader starts or restarts its workers, and leaves
the result in a mailbox. A worker that is slow to read may find a later pass there, but only if its
own has been abandoned, and then nothing that it produces is delivered.
"""

import multiprocessing.context
import os
import threading
import weakref
from typing import Any, NamedTuple, Protocol

from torch.utils.data import Dataset, get_worker_info

from shmstream import _dataloader, _native
from shmstream._identity import Ranks, resolve_job, resolve_ranks
from shmstream._launchers import Job
from shmstream._mailbox import Mailbox
from shmstream._shards import Shards
from shmstream.errors import ConfigError, ShmStreamError, UsageError

# How many objects to look at inside a DataLoader's dataset, in search of ours.
_SEARCH_LIMIT = 100_000


class Start(NamedTuple):
    """What a process needs to know to read its part of a pass."""

    epoch: int
    ranks: Ranks
    job: Job
    loader: _dataloader.Loader | None
    # False if the rank cannot see that this dataset is being read, and so does not count passes.
    is_epoch_known: bool = True
    # How often a wrapper has read the dataset before, in this pass of the worker.
    rounds: int = 0


class Refusable(Protocol):
    def refuse(self, reason: str) -> None: ...


class Passes:
    """One dataset's count of passes."""

    def __init__(self, shards: Shards, ranks: tuple[int, int] | None, job_id: str | None) -> None:
        self.shards = shards
        self.upcoming = 0
        self._explicit_ranks = ranks
        self._job_id = job_id
        self._was_ever_set = False
        self._start_afresh(None)

    def _start_afresh(self, ticket: "_Ticket | None") -> None:
        self._ticket = ticket
        self._open: weakref.WeakKeyDictionary[Refusable, int] = weakref.WeakKeyDictionary()
        self._is_set_here = False
        self._worker_pass: object = None
        self._rounds = 0
        _LIVE.add(self)

    def __getstate__(self) -> dict[str, Any]:
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        handover = _Handover.current() if is_spawning else None
        # A copy that a worker makes stays on that worker's pass.
        ticket = self._ticket if handover is None else handover.ticket_for(self)
        return vars(self) | {"_ticket": ticket, "_open": None, "_worker_pass": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh(self._ticket)

    def set_epoch(self, epoch: int) -> None:
        for open_pass, its_epoch in list(self._open.items()):
            if its_epoch != epoch:
                open_pass.refuse(
                    f"set_epoch({epoch}) was called while this pass over epoch {its_epoch} was "
                    "open: call it before iter()"
                )
        self.upcoming = epoch
        self._was_ever_set = self._is_set_here = True

    def watch(self, open_pass: Refusable, epoch: int) -> None:
        """Makes the pass raise if the epoch is changed under it."""
        self._open[open_pass] = epoch

    def ranks(self, is_reading: bool = True) -> Ranks:
        if self._ticket is not None:
            return Ranks(*self._ticket.read("ranks"))
        return resolve_ranks(self._explicit_ranks, is_reading)

    def job(self) -> Job:
        if self._ticket is not None:
            return Job(*self._ticket.read("job"))
        return resolve_job(self._job_id)

    def joined_reader(self) -> _native.Reader:
        reader = self.shards.reader
        return reader if reader.has_joined else self.shards.join(self.job())

    def begin(self) -> Start:
        """Counts a pass that this process reads."""
        worker = get_worker_info()
        start = Start(self.upcoming, self.ranks(), self.job(), None)
        if worker is None:
            start = start._replace(loader=_dataloader.iterating_loader())
        elif self._ticket is not None:
            epoch, batch_size, is_known = self._ticket.read("pass")
            previous, self._worker_pass = self._worker_pass, _dataloader.worker_pass()
            is_again = previous is not None and previous is self._worker_pass
            self._rounds = self._rounds + 1 if is_again else 0
            # A wrapper may go round several times in one pass of the loader, or set the epoch.
            if is_again or self._is_set_here:
                epoch, is_known = self.upcoming, True
            loader = _dataloader.Loader(worker.dataset, batch_size)
            start = Start(epoch, start.ranks, start.job, loader, is_known, self._rounds)
        self.upcoming = start.epoch + 1
        self._is_set_here = False
        return start


class _Ticket(NamedTuple):
    mailbox: Mailbox
    slot: int

    def read(self, topic: str) -> Any:
        message = self.mailbox.read()[self.slot]
        if topic not in message:
            raise ConfigError(message["error"])
        return message[topic]


class _Handover:
    """The passes of one DataLoader iterator's workers."""

    def __init__(self, workers: _dataloader.Workers) -> None:
        self._workers = workers
        self._inside = _find_passes(workers.loader.dataset)
        self._mailbox = Mailbox()
        self._messages: list[dict[str, Any]] = []
        self._slots: weakref.WeakKeyDictionary[Passes, int] = weakref.WeakKeyDictionary()
        workers.before_each_later_pass(self._begin_again)

    @classmethod
    def current(cls) -> "_Handover | None":
        return _dataloader.Workers.attached(cls)

    def ticket_for(self, passes: Passes) -> _Ticket:
        if passes not in self._slots:
            self._slots[passes] = len(self._messages)
            self._messages.append(self._begin(passes))
            self._mailbox.write(self._messages)
        return _Ticket(self._mailbox, self._slots[passes])

    def refuse(self, reason: str) -> None:
        self._workers.fail_rest_of_pass(lambda: UsageError(reason))

    def _begin_again(self) -> None:
        for passes, slot in list(self._slots.items()):
            self._messages[slot] = self._begin(passes)
        self._mailbox.write(self._messages)

    def _begin(self, passes: Passes) -> dict[str, Any]:
        epoch, is_inside = passes.upcoming, passes in self._inside
        message: dict[str, Any] = {"job": passes.job()}
        # An exception cannot leave a fork hook, so the workers raise it.
        try:
            if is_inside:
                # The rank's membership keeps the pool while workers come and go.
                passes.shards.join(message["job"])
            message["ranks"] = passes.ranks()
        except ShmStreamError as error:
            return message | {"error": str(error)}
        if is_counted := is_inside and self._workers.makes_passes:
            passes.upcoming += 1
            passes.watch(self, epoch)
        is_known = is_counted or passes._was_ever_set
        return message | {"pass": (epoch, self._workers.loader.batch_size, is_known)}


def _find_passes(dataset: object) -> set[Passes]:
    """Those of the streaming datasets that `dataset` is, or holds in datasets and containers.

    Other objects are not entered: a reference to a data module does not mean that its data is read.
    """
    found: set[Passes] = set()
    seen: set[int] = set()
    queue = [dataset]
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        parts = getattr(item, "__dict__", None) if isinstance(item, Dataset) else item
        if isinstance(item, Passes):
            found.add(item)
        elif isinstance(parts, dict | list | tuple) and len(queue) + len(parts) <= _SEARCH_LIMIT:
            queue += parts.values() if isinstance(parts, dict) else parts
    return found


_LIVE: "weakref.WeakSet[Passes]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.tickets = None
    if _LIVE and (handover := _Handover.current()) is not None:
        _forking.tickets = [(passes, handover.ticket_for(passes)) for passes in list(_LIVE)]


def _after_fork_in_parent() -> None:
    _forking.tickets = None


def _after_fork_in_child() -> None:
    for passes, ticket in _forking.tickets or ():
        passes._start_afresh(ticket)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
