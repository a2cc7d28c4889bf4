"""A place in a dataset's order. It is all that a checkpoint needs, and it is plain data.

Each stream has an endless sequence of draws, and a schedule says which stream each position reads.
An epoch has one schedule, unless a checkpoint was resumed under settings that need another for the
rest of it.
"""

from typing import NamedTuple

from shmstream import _native
from shmstream._order._weights import apportion

BATCHING_METHODS = ("random", "stratified", "per_stream", "device_per_stream")


class Position(NamedTuple):
    epoch: int
    # The epoch's positions before this schedule, this schedule's, and how many of those are read.
    earlier: int
    length: int
    offset: int
    is_shuffled: bool
    seed: int
    lanes: int
    # Whether every epoch draws the same samples.
    is_fixed: bool
    batching: str
    # The positions that the batching method keeps together.
    block: int
    # For each stream: its samples in a whole epoch, those left for this schedule, and its draws
    # before this schedule.
    counts: list[int]
    rest: list[int]
    draws: list[int]
    # For each stream: the lanes and window of its current cycle, and of later ones.
    shapes: list[list[int]]
    later_shapes: list[list[int]]

    @property
    def left(self) -> int:
        return self.length - self.offset

    @property
    def sample_in_epoch(self) -> int:
        return self.earlier + self.offset

    @property
    def weights(self) -> list[int]:
        if self.batching == "stratified":
            return apportion(self.block, self.counts)
        return [rest // self.block for rest in self.rest]

    @property
    def turn_len(self) -> int:
        return 1 if self.batching == "stratified" else self.block

    def longest(self) -> int:
        """The most positions that the schedule can fill with whole blocks."""
        if self.batching == "stratified":
            pairs = zip(self.rest, self.weights, strict=True)
            return min((rest // quota for rest, quota in pairs if quota), default=0) * self.block
        return sum(self.weights) * self.block

    def taken(self) -> list[int]:
        """Each stream's draws in this schedule so far."""
        return _native.cursors(self.weights, self.turn_len, self.offset, False)

    def after(self, positions: int) -> "Position":
        return self._replace(offset=min(self.offset + positions, self.length))


class ReaderOffset(NamedTuple):
    """How far one reader is beyond a position: a worker, or a rank in the middle of a batch.

    It is the same on every rank.
    """

    world_size: int
    batch_size: int
    worker: int
    workers: int
    turn_len: int
    # How often a wrapper has read the dataset before, in this pass of the worker.
    rounds: int
    samples: int


class ResumePoint(NamedTuple):
    position: Position
    reader_offset: ReaderOffset | None = None
    # Whether the pass that follows is the next epoch's.
    is_epoch_over: bool = False
