"""What a worker process does, and what it and its rank say to each other."""

import array
import enum
import gc
import hashlib
import os
import random
import signal
import socket
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from shmstream._integrations import _torch
from shmstream._loader._slots import Outbox
from shmstream._util._failure import Failure
from shmstream._util._lifetime import end_with_rank

if TYPE_CHECKING:
    from shmstream._dataset._dataset import StreamingDataset

# The rank sends lists of these and of the slots that are free again.
ANOTHER, BEGIN, STOP = -1, -2, -3
# The worker sends its pass's number, a `Kind` and a slot.
MESSAGE = struct.Struct("qqq")


class Kind(enum.IntEnum):
    BATCH = 0
    FAILURE = 1
    END = 2


class Task(NamedTuple):
    dataset: "StreamingDataset"
    # Gives this worker's batches of the pass that the rank has fixed.
    batches: Callable[[], Iterator[Any]]
    workers: int
    depth: int
    init: Callable[[int], None] | None
    seed: int


def serve(task: Task, number: int, channel: socket.socket) -> None:
    # Ctrl-C reaches the whole process group, and the rank decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_rank()
    torch.set_num_threads(1)
    # Collections then leave the rank's objects alone, and so their pages shared.
    gc.freeze()
    try:
        _Worker(task, number, channel).run()
    except (BrokenPipeError, ConnectionResetError):
        return


class _Worker:
    def __init__(self, task: Task, number: int, channel: socket.socket) -> None:
        self._task, self._number, self._channel = task, number, channel
        self._outbox = Outbox()
        self._pass = -1
        self._wanted = 0
        self._is_initialised = False
        self._batches: Iterator[Any] | None = None

    def run(self) -> None:
        while self._listen(may_wait=not (self._wanted and self._batches)):
            if self._wanted and self._batches:
                self._wanted -= 1
                self._produce(self._batches)

    def _listen(self, may_wait: bool) -> bool:
        flags = 0 if may_wait else socket.MSG_DONTWAIT
        while True:
            try:
                words = array.array("q", self._channel.recv(1 << 12, flags))
            except BlockingIOError:
                return True
            if not words or STOP in words:
                return False
            for word in words:
                if word == ANOTHER:
                    self._wanted += 1
                elif word == BEGIN:
                    self._pass, self._wanted = self._pass + 1, self._task.depth
                    self._batches = self._seeded_batches()
                else:
                    self._outbox.free.append(word)
            flags = socket.MSG_DONTWAIT

    def _produce(self, batches: Iterator[Any]) -> None:
        try:
            kind, (slot, descriptor) = Kind.BATCH, self._outbox.put(next(batches))
        except StopIteration:
            kind, slot, descriptor, self._batches = Kind.END, -1, None, None
        except Exception as error:
            kind, (slot, descriptor) = Kind.FAILURE, self._outbox.put(Failure.of(error))
            self._batches = None
        message = MESSAGE.pack(self._pass, kind, slot)
        if descriptor is None:
            self._channel.send(message)
        else:
            socket.send_fds(self._channel, [message], [descriptor])
            os.close(descriptor)

    def _seeded_batches(self) -> Iterator[Any]:
        """Each batch has its own seed, so neither the workers nor a resume change what it holds."""
        task, number = self._task, self._number
        instructions = task.dataset._core.instructions
        assert instructions is not None
        ranks, at = instructions.ranks(), instructions.start().position
        rank, stride = ranks.rank, (instructions.batch_size() or 1) * ranks.world_size

        def seed(step: int) -> int:
            place = (task.seed, at.seed, at.epoch, at.sample_in_epoch + step * stride, rank)
            return _seed_all(hashlib.blake2b(repr(place).encode(), digest_size=8).digest())

        if not self._is_initialised:
            self._first_seed = seed(number)
        _torch.begin_worker_pass(number, task.workers, self._first_seed, task.dataset)
        if task.init is not None and not self._is_initialised:
            task.init(number)
            self._is_initialised = True
        for turn, batch in enumerate(task.batches(), 1):
            yield batch
            # The user's own seeds stand.
            if task.init is None:
                seed(turn * task.workers + number)


def _seed_all(digest: bytes) -> int:
    seed = int.from_bytes(digest) >> 1
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed >> 16)
    return seed
