"""A place in a dataset's order. It is all that a checkpoint needs, and it is plain data.

Each stream has an endless sequence of draws, and a schedule says which stream each position reads.
An epoch has one schedule, unless a checkpoint was resumed under settings that need another for the
rest of it.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from shmstream import _native
from shmstream._order._weights import apportion
from shmstream._reader._selection import StreamIdentity

BATCHING_METHODS = ("random", "stratified", "per_stream", "device_per_stream")
# The latest, which is the default.
ORDER_VERSION = 2
PINNED = (
    "a state that was saved by a worker, or in the middle of a batch, can only go on as it was: do "
    "not skip, or change the weights, the streams or the shuffle, until its epoch ends"
)


class StreamPlace(TypedDict):
    """Where one stream is, apart from any schedule. It is a dict so that JSON keeps it as it is."""

    identity: StreamIdentity
    number: int
    # The epoch in which it was there, its samples in that epoch, and how many of those were left.
    epoch: int
    count: int
    rest: int
    # Its draws before its latest schedule, and by now.
    first_draw: int
    draws: int
    # Of the cycle that `first_draw` is in, and of later ones.
    shape: list[int]
    later_shape: list[int]


class Position(NamedTuple):
    epoch: int
    # The epoch's positions before this schedule, this schedule's, and how many of those are read.
    earlier: int
    length: int
    offset: int
    version: int
    is_shuffled: bool
    seed: int
    lanes: int
    # Whether every epoch draws the same samples.
    is_fixed: bool
    batching: str
    # The positions that the batching method keeps together.
    block: int
    # Whether the streams come one after another.
    is_chained: bool
    # For each stream: what keys its shuffle. It stays the same when the list of streams changes.
    numbers: list[int]
    # For each stream: its samples in a whole epoch, those left for this schedule, and its draws
    # before this schedule.
    counts: list[int]
    rest: list[int]
    draws: list[int]
    # For each stream: the shuffle's sizes in its current cycle, and in later ones.
    shapes: list[list[int]]
    later_shapes: list[list[int]]
    # The streams that resumes have left out, in case they come back.
    removed: list[StreamPlace]
    # Counts that were set during this epoch, and wait for the next.
    later_counts: list[int] | None = None

    @classmethod
    def blank(cls, streams: int) -> "Position":
        """An empty schedule before the first epoch."""
        zeros = [0] * streams
        return cls(
            epoch=0,
            earlier=0,
            length=0,
            offset=0,
            version=ORDER_VERSION,
            is_shuffled=False,
            seed=0,
            lanes=1,
            is_fixed=False,
            batching="random",
            block=1,
            is_chained=False,
            numbers=list(range(streams)),
            counts=zeros,
            rest=zeros,
            draws=zeros,
            shapes=[],
            later_shapes=[],
            removed=[],
        )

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
        return _native.cursors(self.weights, self.turn_len, self.offset, self.is_chained)

    def after(self, positions: int) -> "Position":
        return self._replace(offset=min(self.offset + positions, self.length))

    def places(self, identities: Sequence[StreamIdentity]) -> list[StreamPlace]:
        return [
            StreamPlace(
                identity=identities[n],
                number=self.numbers[n],
                epoch=self.epoch,
                count=self.counts[n],
                rest=max(self.rest[n] - taken, 0),
                first_draw=self.draws[n],
                draws=self.draws[n] + taken,
                shape=self.shapes[n],
                later_shape=self.later_shapes[n],
            )
            for n, taken in enumerate(self.taken())
        ]


def cycle_start(draw: int, round_len: int, size: int) -> int:
    """The first draw of the cycle through a stream's `size` samples that this draw is in."""
    return draw - draw % (round_len or 1) % (size or 1)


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
    # The worker that makes the batch at the position. torchdata resumes with any of them.
    first_worker: int = 0
