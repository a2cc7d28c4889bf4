"""Where the next pass starts, as far as is known without its ranks and batch size."""

from typing import NamedTuple, Self

from shmstream._order._order import Order
from shmstream._order._position import PINNED, Position, ResumePoint
from shmstream._order._settings import KEPT, Settings
from shmstream.errors import CheckpointError


class Previous(NamedTuple):
    """The latest pass that counted as an epoch."""

    settings: Settings
    end: Position
    # Whether it, or a pass before it, had weights from `set_weights`.
    follows_set_weights: bool


class NextPass(NamedTuple):
    epoch: int = 0
    # A checkpoint. Later epochs go on from it.
    origin: ResumePoint | None = None
    # Whether a pass over the checkpoint's epoch starts at its place.
    is_resuming: bool = False
    # Whether the user chose it, instead of a count of passes.
    is_chosen: bool = False
    skipped_samples: int = 0
    skipped_steps: int = 0
    # Whether it follows a pass over an endless dataset whose end the rank could not see.
    is_lost: bool = False
    previous: Previous | None = None

    @classmethod
    def resuming(cls, resume_point: ResumePoint) -> Self:
        return cls(
            resume_point.position.epoch + resume_point.is_epoch_over, resume_point, True, True
        )

    @property
    def skips(self) -> bool:
        return bool(self.skipped_samples or self.skipped_steps)

    @property
    def goes_on(self) -> bool:
        """Whether the pass starts at the origin's place."""
        origin = self.origin
        return origin is not None and self.is_resuming and self.epoch == origin.position.epoch

    def resume_point(self, order: Order) -> ResumePoint:
        origin = self.origin
        if origin is not None and origin.position.is_shuffled != order.settings.shuffle:
            if self.goes_on:
                raise CheckpointError(
                    f"this epoch was begun with shuffle={origin.position.is_shuffled}: go on with "
                    "that"
                )
            origin = None
        if origin is None or not self.goes_on:
            earlier = self._end_of_previous(order.settings) or (origin and origin.position)
            at, reader_offset, first_worker = order.start_of(self.epoch, earlier), None, 0
        else:
            at, reader_offset, _, first_worker = origin
            at = order.adapt(at) if at.left else at
        at = order.skip(at, self.skipped_samples, in_steps=False)
        at = order.skip(at, self.skipped_steps, in_steps=True)
        if origin is not None and reader_offset is not None and at != origin.position:
            raise CheckpointError(PINNED)
        return ResumePoint(at, reader_offset, first_worker=first_worker)

    def _end_of_previous(self, settings: Settings) -> Position | None:
        """Once weights have been set, an epoch's number no longer says where the streams are."""
        if self.previous is None:
            return None
        then, end, follows_set_weights = self.previous
        is_same_order = all(getattr(then, n) == getattr(settings, n) for n in ("shuffle", *KEPT))
        return end if is_same_order and (follows_set_weights or settings.set_weights) else None
