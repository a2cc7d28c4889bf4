"""Where the next pass starts, as far as is known without its ranks and batch size."""

from typing import NamedTuple, Self

from shmstream._order._order import Order
from shmstream._order._position import ResumePoint
from shmstream.errors import CheckpointError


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
            at, reader_offset = (
                order.start_of(self.epoch, origin.position if origin else None),
                None,
            )
        else:
            at, reader_offset, _ = origin
            at = order.adapt(at) if at.left else at
        at = order.skip(at, self.skipped_samples, in_steps=False)
        at = order.skip(at, self.skipped_steps, in_steps=True)
        if origin is not None and reader_offset is not None and at != origin.position:
            raise CheckpointError(
                "a state that was saved by a worker, or in the middle of a batch, can only go on "
                "as it was: do not skip, or change the weights or the shuffle, until its epoch ends"
            )
        return ResumePoint(at, reader_offset)
