"""How a rank tells its workers about a pass.

It fixes the pass when a loader starts or restarts its workers, and leaves the result in a file in
memory. A worker that is slow to read may find a later pass there, but only if its own has been
abandoned, and then nothing that it produces is delivered.
"""

import copyreg
import functools
import multiprocessing.context
import os
import threading
import traceback
import weakref
from collections.abc import Iterable
from types import MethodType
from typing import Any

from shmstream import errors
from shmstream._epochs import _reports, _seeking
from shmstream._epochs._active_pass import ActivePass
from shmstream._epochs._beginning import begin_in_rank
from shmstream._epochs._core import LIVE, Core
from shmstream._epochs._instructions import Instructions
from shmstream._integrations import _callers, _torch
from shmstream._integrations._wrappers import find_datasets
from shmstream._native import Tally
from shmstream._util._memory_file import MemoryFile


class _Watched:
    """One dataset's part in a pass of the workers."""

    def __init__(self, active: ActivePass) -> None:
        self.active = active
        self.refusal: str | None = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason


class _Handover:
    """The passes of one DataLoader iterator's workers."""

    def __init__(self, workers: _torch.Workers | _torch.OwnWorkers) -> None:
        self._workers = workers
        self._datasets = find_datasets(workers.consumer.dataset, list(LIVE))
        self._inside = {dataset._core for dataset in self._datasets}
        self._assigned = assigned(self._datasets)
        self._file = MemoryFile()
        self._messages: list[dict[str, Any]] = []
        self._slots: weakref.WeakKeyDictionary[Core, int] = weakref.WeakKeyDictionary()
        self._watched: list[_Watched] = []
        # For the first pass: the worker that is asked first, where the rank overrules their states.
        self._first_workers = {
            core: _seeking.follow_workers_states(core, _torch.state_for_workers(), workers.consumer)
            for core in self._inside
            if workers.makes_passes
        }
        if self._inside:
            workers.after_each_fetch(self._count)
        workers.before_each_later_pass(self._begin_again)

    def instructions_for(self, core: Core) -> Instructions:
        if core not in self._slots:
            self._messages.append(self._begin(core))
            self._slots[core] = len(self._messages) - 1
            self._file.write(self._messages)
        return Instructions(self._file, self._slots[core], _reports.own().log)

    def _count(self, has_batch: bool) -> None:
        for watched in self._watched:
            active = watched.active
            if not has_batch:
                active.tally.end()
            elif watched.refusal is not None:
                raise errors.UsageError(watched.refusal)
            elif active.tally.add(self._workers.consumer.batch_size or 1):
                active.on_due()

    def _begin_again(self) -> None:
        if not are_same(self._assigned, assigned(self._datasets)):
            raise errors.UsageError(
                "a dataset's transform or images were assigned after its DataLoader's persistent "
                "workers had started, and those still have the old ones: build a new DataLoader"
            )
        self._watched.clear()
        for core, slot in list(self._slots.items()):
            self._messages[slot] = self._begin(core)
        self._file.write(self._messages)

    def _begin(self, core: Core) -> dict[str, Any]:
        consumer = self._workers.consumer._replace(trainer=_callers.find_trainer(core))
        is_inside = core in self._inside
        is_counted = is_inside and self._workers.makes_passes
        # Workers may read a dataset that is not inside. Each choice of an epoch serves that once.
        topic = _reports.new_topic() if is_counted else core.cursor.choice or 0
        first_worker = self._first_workers.pop(core, None)
        message: dict[str, Any] = {
            "overrules_states": first_worker is not None,
            "is_counted": is_counted,
            "is_epoch_known": is_counted or bool(topic and not _reports.own().about(topic)),
            "topic": topic,
            "seed": consumer.seed,
            "batch_size": consumer.batch_size,
        }
        # An exception cannot leave a fork hook, so the workers raise it.
        try:
            message["job"] = core.job()
            if is_inside:
                # The rank's membership keeps the pool while workers come and go.
                core.selected.shards.join(message["job"])
            message["ranks"] = core.ranks(consumer, is_reading=True)
            message["settings"] = vars(core.settings_under(consumer, is_reading=True))
            if is_counted:
                self._watched.append(watched := _Watched(active := begin_in_rank(core, consumer)))
                active.later_rounds = functools.partial(
                    _rounds, topic, active.tally, consumer.batch_size
                )
                core.cursor.open[watched] = active
                message["start"] = active.start._replace(first_worker=first_worker or 0)
            else:
                message["start"] = core.cursor.next_pass.resume_point(
                    core.order(consumer, is_reading=True)
                )
        except errors.ShmStreamError as error:
            message["error"] = type(error).__name__, str(error)
        return message


def _rounds(topic: int, tally: Tally, batch_size: int | None) -> int:
    """Only for batches that the loop has taken, so that the workers' timing does not matter."""
    taken = tally.samples // (batch_size or 1)
    reports = _reports.own().about(topic)
    return max((each.rounds for each in reports if tally.is_over or each.batch < taken), default=0)


def assigned(datasets: Iterable[Any]) -> list[Any]:
    return [value for dataset in datasets for value in dataset._assigned_values()]


def are_same(earlier: list[Any], later: list[Any]) -> bool:
    """By identity, except for methods, which are made anew each time that they are named."""
    pairs = zip(earlier, later, strict=True)
    return all(a is b or (isinstance(a, MethodType | int | float) and a == b) for a, b in pairs)


_forking = threading.local()


def _failed() -> Instructions:
    """Python only prints what a fork hook raises. A worker would then go on as if all were well."""
    return Instructions(
        f"the rank could not hand its pass to this worker:\n\n{traceback.format_exc()}"
    )


def _before_fork() -> None:
    _forking.instructions = None
    try:
        if LIVE and (handover := _torch.Workers.attached(_Handover)) is not None:
            _forking.instructions = [(core, handover.instructions_for(core)) for core in list(LIVE)]
    except BaseException:
        _forking.instructions = [(core, _failed()) for core in list(LIVE)]


def _after_fork_in_parent() -> None:
    _forking.instructions = None


def _after_fork_in_child() -> None:
    for core, instructions in _forking.instructions or ():
        try:
            core.enter_process(instructions)
        except BaseException:
            core.instructions = _failed()


def _reduce(core: Core) -> tuple[Any, ...]:
    """Workers that are not forked get their instructions in the pickle of their dataset."""
    is_spawning = multiprocessing.context.get_spawning_popen() is not None
    handover = _torch.Workers.attached(_Handover) if is_spawning else None
    # A copy that a worker makes stays on that worker's pass.
    instructions = handover.instructions_for(core) if handover else core.instructions
    return object.__new__, (Core,), vars(core) | {"instructions": instructions, "loader_pass": None}


copyreg.pickle(Core, _reduce)
os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
