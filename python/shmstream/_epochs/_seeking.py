"""Saves and moves a dataset's place: `state_dict`, `load_state_dict`, `set_epoch` and `skip`."""

import contextlib
from typing import Any

from torch.utils.data import get_worker_info

from shmstream._epochs._core import Core
from shmstream._integrations._consumer import Consumer
from shmstream._order import _checkpoint
from shmstream._order._next_pass import NextPass
from shmstream._order._position import ResumePoint
from shmstream.errors import CheckpointError, ShmStreamError, UsageError


def set_epoch(core: Core, epoch: int, consumer: Consumer) -> None:
    with contextlib.suppress(ShmStreamError):
        core.follow_rank()
    next_pass = core.cursor.next_pass
    if next_pass.is_resuming and core.settings.is_endless:
        return
    may_go_back = next_pass.is_resuming or consumer.trainer.reads_ahead
    if get_worker_info() is None and next_pass.origin and may_go_back:
        saved = next_pass.origin.position.epoch
        if epoch < saved:
            raise UsageError(
                f"set_epoch({epoch}) would go back from the loaded checkpoint, which is in "
                f"epoch {saved}: count your epochs from dataset.next_epoch, and give "
                "them to the set_epoch() of a loader that Accelerate has prepared"
            )
    core.cursor.choose(next_pass._replace(epoch=epoch), f"set_epoch({epoch}) was called", epoch)


def skip(core: Core, samples: int = 0, steps: int = 0) -> None:
    active, next_pass = core.current(), core.cursor.next_pass
    if active is not None and active.is_counted and not active.is_finished:
        next_pass = NextPass.resuming(active.resume_point())
    next_pass = next_pass._replace(
        skipped_samples=next_pass.skipped_samples + samples,
        skipped_steps=next_pass.skipped_steps + steps,
    )
    core.cursor.choose(next_pass, "skip() was called")


def save(core: Core, consumer: Consumer) -> dict[str, Any]:
    active, trainer = core.current(), consumer.trainer
    if active is None:
        point = core.cursor.next_pass.resume_point(core.order(consumer, is_reading=False))
    elif trainer.saves_in_time:
        point = active.tallied_point()
    elif active.why_untracked and trainer.saves_unasked:
        return _checkpoint.encode_refusal(active.why_untracked)
    else:
        point = active.resume_point()
    return _checkpoint.encode(point, core.selected)


def save_after(core: Core, samples: int, from_beginning: bool) -> dict[str, Any]:
    """For a trainer that counts by itself, and ends the epoch by itself after resuming."""
    active = core.current()
    if active is None or (active.is_finished and not samples):
        order = active.order if active else core.order(Consumer(), is_reading=False)
        at = core.cursor.next_pass.resume_point(order).position
    else:
        order, at = active.order, active.start.position
    offset = samples - at.earlier if from_beginning else at.offset + samples
    if not 0 <= offset < at.length + order.layout.global_batch:
        raise CheckpointError(
            f"num_samples={samples} is outside this pass, which has the epoch's samples from "
            f"{at.sample_in_epoch} to {at.earlier + at.length}"
        )
    return _checkpoint.encode(ResumePoint(at._replace(offset=0).after(offset)), core.selected)


def load(core: Core, state: Any, consumer: Consumer) -> None:
    point = _decode(core, state, consumer)
    if consumer.trainer.ends_epochs:
        point = point._replace(is_epoch_over=False)
    core.cursor.choose(NextPass.resuming(point), "a state was loaded")


def follow_workers_states(core: Core, state: object, consumer: Consumer) -> None:
    """Moves the rank to the states that the loader's workers are about to load."""
    points = []
    for found in _checkpoint.states_in(state):
        # It may be another dataset's. If not, the worker reports it.
        with contextlib.suppress(CheckpointError):
            points.append(_decode(core, found, consumer))
    if not points:
        return
    at, first_offset, _ = points[0]
    if consumer.reads_plainly(core):
        offsets = [point.reader_offset for point in points if point.reader_offset]
        at = at.after(sum(offset.samples * offset.world_size for offset in offsets))
    epoch = at.epoch - (first_offset.rounds if first_offset else 0)
    next_pass = NextPass.resuming(ResumePoint(at))._replace(epoch=epoch)
    core.cursor.choose(next_pass, "a state was loaded")


def _decode(core: Core, state: Any, consumer: Consumer) -> ResumePoint:
    is_shuffled = core.settings_under(consumer, is_reading=False).shuffle
    return _checkpoint.decode(state, core.selected, is_shuffled)
