"""One pass as one process sees it: where it began, and how much of it the loop has taken."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from shmstream import _native
from shmstream._cluster import _cpus
from shmstream._integrations._lightning import Progress
from shmstream._order._next_pass import NextPass, Previous
from shmstream._order._order import Order
from shmstream._order._plan import Plan
from shmstream._order._position import ReaderOffset, ResumePoint
from shmstream._order._weights import ENDLESS
from shmstream.errors import CheckpointError, UsageError


class Turns(NamedTuple):
    """Which of the rank's samples this process reads."""

    worker: int
    workers: int
    turn_len: int
    rounds: int = 0


class ActivePass:
    """It holds no thread or shard, so it can outlive its pass."""

    def __init__(
        self,
        order: Order,
        next_pass: NextPass,
        start: ResumePoint,
        seed: int,
        turns: Turns | None = None,
    ) -> None:
        self.order = order
        self.start = start
        self.tally = _native.Tally()
        self.tally.set_due(ENDLESS)
        # From how many samples the pass counts as its epoch. One that is read to its end does.
        self.counts_from = 0
        # Why the loop's progress cannot be known, if it cannot.
        self.why_untracked: str | None = None
        # A trainer's count of steps, which leaves out what it has read ahead.
        self.progress: Progress | None = None
        self.turns = turns or Turns(0, 1, order.layout.batch_size)
        # Unless workers read it.
        self.meter: _native.Meter | None = None
        # A `StreamingDataLoader`'s iterator, for as long as it has been asked for only one batch.
        self.look: weakref.ref[Any] | None = None
        # Whether the loop has reached its end, which behind an `__iter__` may come later.
        self.has_loop_ended = False
        # False if workers run a wrapper, whose batches say nothing of how many samples it took.
        self.is_tallied = True
        # How many more times workers have gone round the dataset for the batches that were taken.
        self.later_rounds: Callable[[], int] = int
        self._seed = seed
        self._origin = next_pass.origin
        self._follows_set_weights = order.settings.set_weights is not None or (
            next_pass.previous is not None and next_pass.previous.follows_set_weights
        )
        self._skipped = 0 if start.reader_offset is None else self._convert(start.reader_offset)
        self._checks: list[Callable[[int], None]] = []

    @property
    def steps(self) -> int:
        return -(-self.tally.samples // self.order.layout.batch_size)

    @property
    def is_finished(self) -> bool:
        """From the same step on every rank, even if `tail="exact"` makes their lengths differ."""
        return self.tally.is_over or self._skipped + self.tally.samples >= self._shortest_len()

    @property
    def is_counted(self) -> bool:
        return self.tally.samples >= self.counts_from or self.is_finished

    @property
    def reach(self) -> tuple[int, int]:
        """For comparing how far two passes have come."""
        at = self.start.position
        return at.epoch, at.sample_in_epoch + self.steps * self.order.layout.stride

    def count(self) -> None:
        """Makes it count as its epoch, unless it has to be read to its end for that."""
        if not self.order.settings.repeats_short_passes:
            self.counts_from = min(self.counts_from, 1)

    def successor(self) -> NextPass:
        is_endless = self.order.settings.is_endless
        if is_endless and (self.is_tallied or not self.tally.samples):
            return NextPass.resuming(self.tallied_point())
        at = self.start.position
        if rounds := self.later_rounds():
            at = self.order.start_of(at.epoch + rounds, at)
        previous = Previous(self.order.settings, at.after(at.left), self._follows_set_weights)
        return NextPass(at.epoch + 1, self._origin, is_lost=is_endless, previous=previous)

    def plan(self, has_images: bool) -> Plan:
        order, at, (worker, workers, turn_len, rounds) = self.order, self.start.position, self.turns
        ranks, batch_size, tail, _ = order.layout
        # Only images need them, and they cost a look at the data.
        salts = order.selected.salts(self._seed) if has_images else [0] * len(at.counts)
        following, worker = None, (worker - self.start.first_worker) % workers
        if not order.settings.is_endless:
            following = order.plan(order.start_of(at.epoch + 1, at), salts)
            # Workers go on taking turns where the last round ended, so none runs ahead or idle.
            worker = (worker - rounds * -(-order.layout.rank_len(at.left, 0) // turn_len)) % workers
        threads = self.threads(self.turns.worker, workers)
        node = ranks.local_ranks, ranks.distinct_local_ranks
        share = ranks.rank, ranks.world_size, *node, threads, batch_size
        return Plan(
            order.plan(at, salts), following, tail, *share, worker, workers, turn_len, self._skipped
        )

    def threads(self, worker: int, workers: int) -> int:
        ranks, reader = self.order.layout.ranks, self.order.selected.shards.reader
        return _cpus.threads_of(worker, workers, ranks.cpus, ranks.threads, reader.is_slow)

    def resume_point(self) -> ResumePoint:
        """Where the loop is now."""
        if self.why_untracked is not None:
            raise UsageError(
                f"the dataset cannot tell how far it has been read, because {self.why_untracked}"
            )
        return self.tallied_point()

    def tallied_point(self) -> ResumePoint:
        """After what the dataset has handed over, even if the loop has yet to get some of it."""
        layout, at = self.order.layout, self.start.position
        samples, is_over = self.tally.samples, self.tally.is_over
        if self.progress is not None:
            taken = self.progress.steps * layout.batch_size
            is_over = self.progress.is_epoch_over and not self.order.settings.is_endless
            samples = min(samples, taken)
        samples += self._skipped
        if self.turns.workers > 1:
            samples += -samples % self.turns.turn_len if is_over else 0
            return ResumePoint(at, self._reader_offset(samples), False, self.start.first_worker)
        if is_over or samples >= layout.rank_len(at.left, layout.ranks.rank):
            samples += -samples % layout.batch_size
        steps, samples = divmod(samples, layout.batch_size)
        at = at.after(steps * layout.stride)
        if is_over or not layout.steps(at.left):
            return ResumePoint(at.after(at.left), self._reader_offset(0), is_epoch_over=True)
        if layout.ranks.world_size == 1:
            at, samples = at.after(samples), 0
        return ResumePoint(at, self._reader_offset(samples))

    def check_with(self, check: Callable[[int], None]) -> None:
        """Calls it at steps 1, 2, 4 and so on, and at the last that all ranks take."""
        self._checks.append(check)
        self.tally.set_due(1)

    def on_due(self) -> None:
        batch_size, steps = self.order.layout.batch_size, self.steps
        last = -(-self._shortest_len() // batch_size)
        self.tally.set_due((min(2 * steps, last) - 1) * batch_size + 1 if steps < last else ENDLESS)
        for check in self._checks:
            check(steps)

    def _shortest_len(self) -> int:
        layout = self.order.layout
        return layout.rank_len(self.start.position.left, layout.ranks.world_size - 1)

    def _reader_offset(self, samples: int) -> ReaderOffset | None:
        layout = self.order.layout
        if not (samples or self.turns.rounds):
            return None
        return ReaderOffset(layout.ranks.world_size, layout.batch_size, *self.turns, samples)

    def _convert(self, reader_offset: ReaderOffset) -> int:
        """The samples of this process that a reader at `reader_offset` has taken."""
        layout, (worker, workers, turn_len, _) = self.order.layout, self.turns
        if (reader_offset.worker, reader_offset.workers) == (worker, workers):
            saved = reader_offset.world_size, reader_offset.batch_size, reader_offset.turn_len
            if saved == (layout.ranks.world_size, layout.batch_size, turn_len):
                return reader_offset.samples
            steps, part = divmod(reader_offset.samples, reader_offset.batch_size)
            is_by_batch = (reader_offset.turn_len, turn_len) == (
                reader_offset.batch_size,
                layout.batch_size,
            )
            if (
                is_by_batch
                and not part
                and reader_offset.world_size * reader_offset.batch_size == layout.stride
            ):
                return min(steps * layout.batch_size, ENDLESS)
        where = (
            f"by worker {reader_offset.worker}"
            if reader_offset.workers > 1
            else "in the middle of a batch"
        )
        raise CheckpointError(
            f"the state was saved {where}, so it resumes only with world size "
            f"{reader_offset.world_size}, batch size {reader_offset.batch_size} and "
            f"{reader_offset.workers if reader_offset.workers > 1 else 'no'} workers. The state of "
            "a StreamingDataLoader resumes on any."
        )
