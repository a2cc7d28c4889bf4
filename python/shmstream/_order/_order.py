"""From a dataset's settings to positions in its order. Checkpoints depend on all of it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from shmstream import _native
from shmstream._cluster._identity import Ranks
from shmstream._order._plan import OrderPlan, StreamPlan
from shmstream._order._position import Position, cycle_start
from shmstream._order._settings import KEPT, Settings
from shmstream._order._weights import apportion
from shmstream._reader._selection import SelectedSamples
from shmstream._util._arguments import MAX_LANES
from shmstream.errors import CheckpointError, ConfigError


class Layout(NamedTuple):
    """How positions become one rank's batches."""

    ranks: Ranks
    batch_size: int
    tail: str
    drop_last: bool

    @property
    def stride(self) -> int:
        """The positions from one of the rank's batches to its next."""
        return self.batch_size * self.ranks.world_size

    @property
    def global_batch(self) -> int:
        return self.stride * self.ranks.merged

    def rank_len(self, positions: int, rank: int) -> int:
        samples = _native.rank_len(
            self.tail, positions, rank, self.ranks.world_size, self.batch_size
        )
        return samples - samples % self.batch_size if self.drop_last else samples

    def steps(self, positions: int, rank: int = 0) -> int:
        """No rank has more than rank 0, or fewer than the last."""
        return -(-self.rank_len(positions, rank) // self.batch_size)


class Order:
    """The order under one layout."""

    def __init__(self, selected: SelectedSamples, settings: Settings, layout: Layout) -> None:
        self.selected = selected
        self.settings = settings
        self.layout = layout

    @property
    def depends_on_epoch(self) -> bool:
        settings = self.settings
        is_whole = (
            settings.counts == self.selected.item_counts and settings.batching_method == "random"
        )
        return settings.shuffle or not (is_whole or settings.sampling_method == "fixed")

    def start_of(self, epoch: int, origin: Position | None = None) -> Position:
        """`origin` is a checkpoint's position, from which later epochs go on."""
        if origin is not None and epoch > origin.epoch:
            last = self.adapt(origin) if origin.left else origin
            start = self._begin_epoch(last.after(last.left), origin.epoch + 1)
        elif origin is not None and epoch == origin.epoch and not origin.earlier:
            start = self._begin_epoch(origin._replace(offset=0), epoch)
        else:
            start = self._begin_epoch(self._blank(origin), 0)
        if start.epoch == epoch:
            return start
        return self._begin_epoch(start.after(start.left), epoch, epoch - start.epoch)

    def adapt(self, at: Position) -> Position:
        """The same place, with a new schedule for the rest of the epoch if it needs one."""
        if not at.sample_in_epoch:
            return self._begin_epoch(at, at.epoch)
        if at.later_counts == self.settings.counts:
            unchanged = dataclasses.replace(self.settings, counts=at.counts)
            order = Order(self.selected, unchanged, self.layout)
            at = order.adapt(at._replace(later_counts=None))
            return at._replace(later_counts=self.settings.counts)
        whole = self._begin_epoch(at, at.epoch)
        if (at.is_fixed, at.counts) == (whole.is_fixed, whole.counts):
            is_alike = (at.later_shapes, at.is_chained) == (whole.later_shapes, whole.is_chained)
            if is_alike and self._keeps_batches(at):
                return at
            rest = [rest - taken for rest, taken in zip(at.rest, at.taken(), strict=True)]
        elif at.is_fixed or whole.is_fixed:
            raise CheckpointError(
                "with sampling_method='fixed', the weights and the method can change only between "
                "epochs: finish this epoch with the checkpoint's settings"
            )
        else:
            rest = apportion(max(sum(whole.counts) - at.sample_in_epoch, 0), whole.counts)
        return self._schedule(at, _draws_at(at), rest)._replace(earlier=at.sample_in_epoch)

    def skip(self, at: Position, count: int, in_steps: bool) -> Position:
        """Moves on by samples or by steps, into later epochs if need be."""

        def left(position: Position) -> int:
            return self.layout.steps(position.left) if in_steps else position.left

        if not count:
            return at
        if count >= left(at):
            whole = left(self.start_of(at.epoch + 1, at))
            epochs, count = divmod(count - left(at), whole) if whole else (0, 0)
            at = self.start_of(at.epoch + 1 + epochs, at)
        return self.adapt(at.after(count * (self.layout.stride if in_steps else 1)))

    def plan(self, at: Position, salts: Sequence[int]) -> OrderPlan:
        streams = []
        for n, (selection, weight) in enumerate(zip(self.selected.items, at.weights, strict=True)):
            round_len = self._round_len(at, n)
            rounds, offset = divmod(at.draws[n], round_len)
            place = round_len, rounds % 2**64, offset
            shapes = at.shapes[n], at.later_shapes[n]
            streams.append(StreamPlan(selection, at.numbers[n], weight, *place, *shapes, salts[n]))
        shuffle, turns = (at.is_shuffled, at.seed, at.lanes), (at.turn_len, at.is_chained)
        return OrderPlan(at.version, streams, *shuffle, *turns, at.offset, at.length)

    def _blank(self, origin: Position | None) -> Position:
        """An empty schedule before the first epoch. A checkpoint keeps what keys its shuffle."""
        settings = self.settings
        blank = Position.blank(len(settings.counts))._replace(is_shuffled=settings.shuffle)
        if origin is not None:
            kept = (*KEPT.values(), "numbers", "removed")
            return blank._replace(**{field: getattr(origin, field) for field in kept})
        lanes = (
            min(max(16, -(-self.layout.ranks.everyone // 8)), MAX_LANES) if settings.shuffle else 1
        )
        return blank._replace(
            version=settings.order_version,
            seed=settings.shuffle_seed,
            lanes=settings.num_canonical_nodes or lanes,
        )

    def _begin_epoch(self, after: Position, epoch: int, times: int = 1) -> Position:
        """The epoch that begins when what is read of `after` has been read so many `times`."""
        counts = self.settings.counts
        is_fixed = self.settings.sampling_method == "fixed"
        draws = [epoch * count for count in counts] if is_fixed else _draws_at(after, times)
        start = self._schedule(after, draws, counts)._replace(epoch=epoch)
        for name, count, weight in zip(self.selected.names, counts, start.weights, strict=True):
            if count and not weight:
                raise ConfigError(
                    f"with batching_method={start.batching!r}, {name} would never be read: its "
                    f"{count} of an epoch's {sum(counts)} samples are too few for batches of "
                    f"{start.block}. Raise its weight, or use batching_method='random'."
                )
        return start

    def _schedule(self, after: Position, draws: list[int], rest: list[int]) -> Position:
        settings, layout = self.settings, self.layout
        batching, counts = settings.batching_method, settings.counts
        blocks = {"random": 1, "device_per_stream": layout.batch_size}
        shuffle = "global" if settings.shuffle_algo == "naive" else "windows"
        how, total = shuffle if after.is_shuffled else "off", sum(counts)
        windows = [
            settings.shuffle_block_size
            or (self.selected.block_size(n) if after.version == 1 else None)
            for n in range(len(counts))
        ]
        streams = zip(self.selected.items, windows, counts, strict=True)
        new = after._replace(
            earlier=0,
            offset=0,
            is_fixed=settings.sampling_method == "fixed",
            batching=batching,
            block=blocks.get(batching, layout.global_batch),
            is_chained=after.version > 1 and settings.chains_streams,
            later_counts=None,
            counts=counts,
            rest=rest,
            draws=draws,
            later_shapes=[
                each.shape(after.version, how, window, after.lanes, count, total)
                for each, window, count in streams
            ],
        )
        length = new.longest()
        return new._replace(
            length=length if batching == "random" else length - length % layout.global_batch,
            shapes=[self._shape(after, new, stream) for stream in range(len(counts))],
        )

    def _shape(self, old: Position, new: Position, stream: int) -> list[int]:
        """A cycle that has begun keeps its shape, or it would repeat samples."""
        sizes = self._round_len(new, stream), self.selected.item_counts[stream]
        start = cycle_start(new.draws[stream], *sizes)
        if start == new.draws[stream]:
            return new.later_shapes[stream]
        is_same_cycle = start == cycle_start(old.draws[stream], *sizes)
        return (old.shapes if is_same_cycle else old.later_shapes)[stream]

    def _round_len(self, at: Position, stream: int) -> int:
        return (at.counts if at.is_fixed else self.selected.item_counts)[stream] or 1

    def _keeps_batches(self, at: Position) -> bool:
        """Whether the rest of the schedule, cut into today's batches, suits the batching method."""
        if at.batching != self.settings.batching_method:
            return False
        if at.batching == "random":
            return True
        batch_size, global_batch = self.layout.batch_size, self.layout.global_batch
        if at.batching == "device_per_stream":
            return at.block == batch_size and not (at.offset % batch_size or at.left % global_batch)
        return not (at.block % global_batch or at.offset % global_batch)


def _draws_at(at: Position, times: int = 1) -> list[int]:
    return [draws + times * taken for draws, taken in zip(at.draws, at.taken(), strict=True)]
