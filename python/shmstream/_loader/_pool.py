"""The rank's side of its workers. Batch `b` of a pass comes from worker `b mod W`."""

import array
import collections
import contextlib
import os
import select
import signal
import socket
import time
import weakref
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, NoReturn, Self

from shmstream._integrations import _torch
from shmstream._integrations._consumer import Consumer
from shmstream._loader._slots import Inbox
from shmstream._loader._worker import ANOTHER, BEGIN, MESSAGE, STOP, Kind, Task, serve
from shmstream._util import _logging
from shmstream.errors import UsageError, WorkerError

_LIVENESS_POLL_SECONDS = 0.1
_STOP_PATIENCE_SECONDS = 1.0
_STALL_SECONDS = 30.0


class _Member(NamedTuple):
    number: int
    process: BaseProcess
    channel: socket.socket
    inbox: Inbox

    def tell(self, *words: int) -> None:
        finished = self.inbox.finished
        message = array.array("q", [*(finished.popleft() for _ in range(len(finished))), *words])
        # If it has died, receiving says so.
        with contextlib.suppress(OSError):
            self.channel.send(message)


class Pool(_torch.OwnWorkers):
    def __init__(self, consumer: Consumer, task: Task, context: Any, timeout: float) -> None:
        super().__init__(consumer)
        self._timeout = timeout
        self._members: list[_Member] = []
        self._pid = os.getpid()
        self.current_pass = -1
        self.received = [0] * task.workers
        self.stop = weakref.finalize(self, _stop, self._members, self._pid)
        with self.starting():
            for number in range(task.workers):
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                ours.settimeout(_LIVENESS_POLL_SECONDS)
                theirs.setblocking(True)
                with theirs:
                    process = context.Process(
                        target=serve, args=(task, number, theirs), daemon=True
                    )
                    process.start()
                self._members.append(_Member(number, process, ours, Inbox(self.received, number)))

    @property
    def is_usable(self) -> bool:
        return self.stop.alive and os.getpid() == self._pid

    def begin(self, is_last: bool) -> "Batches":
        if self.current_pass >= 0:
            self.begin_again()
        self.current_pass += 1
        for member in self._members:
            member.tell(BEGIN)
        return Batches(self, collections.deque(self._members), is_last)

    def receive(self, member: _Member, may_wait: bool = True) -> tuple[Kind, Any] | None:
        """The worker's next message of the current pass."""
        started, stall = time.monotonic(), _STALL_SECONDS
        while may_wait or _has_message(member.channel):
            try:
                message, descriptors, flags, _ = socket.recv_fds(member.channel, MESSAGE.size, 1)
            except TimeoutError:
                self._check_alive(member, seconds := time.monotonic() - started)
                if seconds > stall:
                    stall *= 2
                    _logging.warn(
                        f"the loop has waited {seconds:.0f} s for a batch from worker "
                        f"{member.number} (process {member.process.pid})"
                    )
                continue
            except ConnectionResetError:
                message = b""
            if not message:
                self._fail_for(member)
            if flags & socket.MSG_CTRUNC:
                self.stop()
                raise WorkerError("a batch cannot be received: too many files are open (ulimit -n)")
            number, kind, slot = MESSAGE.unpack(message)
            for descriptor in descriptors:
                member.inbox.attach(slot, descriptor)
            if number == self.current_pass:
                return Kind(kind), None if kind == Kind.END else member.inbox.take(slot)
            if kind != Kind.END:
                member.inbox.finished.append(slot)
        return None

    def _check_alive(self, awaited: _Member, seconds: float) -> None:
        for member in self._members:
            if not member.process.is_alive():
                self._fail_for(member)
        if 0 < self._timeout < seconds:
            self.stop()
            raise WorkerError(f"worker {awaited.number} gave no batch in {self._timeout} s")

    def _fail_for(self, member: _Member) -> NoReturn:
        member.process.join(_STOP_PATIENCE_SECONDS)
        pid, status = member.process.pid, member.process.exitcode or 0
        self.stop()
        how = (
            f"was killed by {signal.strsignal(-status)!r}"
            if status < 0
            else f"exited with {status}"
        )
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        raise WorkerError(f"worker {member.number} (process {pid}) {how}{hint}")


class Batches:
    def __init__(self, pool: Pool, turns: "collections.deque[_Member]", is_last: bool) -> None:
        self._pool, self._turns, self._is_last = pool, turns, is_last
        self._number = pool.current_pass
        self.received = pool.received
        self._has_failed = False
        self._peeked: tuple[Kind, Any] | None = None

    def peek(self) -> Any:
        """The batch that comes next, if it is ready. It does not count as taken."""
        if self._peeked is None and self._turns:
            self._has_failed = True
            self._peeked = self._pool.receive(self._turns[0], may_wait=False)
            self._has_failed = False
        return self._peeked[1] if self._peeked and self._peeked[0] == Kind.BATCH else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pool, turns = self._pool, self._turns
        if turns and self._number != pool.current_pass:
            raise UsageError("a later pass has taken over the loader's persistent workers")
        if turns and (self._has_failed or not pool.is_usable):
            raise UsageError("this pass has failed, or is another process's: call iter() again")
        while turns:
            # Until it is known that an exception, such as Ctrl-C's, has not lost a batch.
            self._has_failed = True
            member, peeked, self._peeked = turns[0], self._peeked, None
            message = peeked or pool.receive(member)
            assert message is not None
            kind, value = message
            self._has_failed = kind == Kind.FAILURE
            if kind == Kind.BATCH:
                member.tell(ANOTHER)
                turns.rotate(-1)
                pool.note_fetch(True)
                return value
            if kind == Kind.FAILURE:
                self._finish()
                value.raise_from(f"worker {member.number}")
            turns.popleft()
            if not turns:
                pool.note_fetch(False)
                self._finish()
        raise StopIteration

    def _finish(self) -> None:
        if self._is_last:
            self._pool.stop()


def _has_message(channel: socket.socket) -> bool:
    (poll := select.poll()).register(channel, select.POLLIN)
    return [events for _, events in poll.poll(0)] == [select.POLLIN]


def _stop(members: list[_Member], pid: int) -> None:
    if os.getpid() != pid:
        return
    for member in members:
        member.tell(STOP)
    deadline = time.monotonic() + _STOP_PATIENCE_SECONDS
    for _, process, channel, _ in members:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
        process.close()
        channel.close()
    members.clear()
