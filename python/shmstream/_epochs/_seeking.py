"""Saves and moves a dataset's place: `state_dict`, `load_state_dict`, `set_epoch` and `skip`."""

import contextlib
from typing import Any

from torch.utils.data import get_worker_info

from shmstream._epochs._core import Core
from shmstream._integrations import _torch
from shmstream._integrations._consumer import Consumer
from shmstream._order import _checkpoint
from shmstream._order._checkpoint import Saved
from shmstream._order._next_pass import NextPass
from shmstream._order._position import ResumePoint
from shmstream._order._resuming import Resumed, resume
from shmstream._util import _logging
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
    return _encode(core, point)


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
    return _encode(core, ResumePoint(at._replace(offset=0).after(offset)))


def _encode(core: Core, point: ResumePoint) -> dict[str, Any]:
    settings = core.settings_under(Consumer(), is_reading=False)
    return _checkpoint.encode(point, core.selected, settings)


def load(core: Core, state: Any, consumer: Consumer) -> None:
    if core.instructions is not None and core.instructions.overrules_states():
        point = core.instructions.start()
    else:
        resumed = _resume(core, _checkpoint.decode(state), consumer)
        _take_over(core, resumed)
        point = resumed.point
    if consumer.trainer.ends_epochs:
        point = point._replace(is_epoch_over=False)
    core.cursor.choose(NextPass.resuming(point), "a state was loaded")


def follow_workers_states(core: Core, state: object, consumer: Consumer) -> int | None:
    """Moves the rank to the states that the loader's workers are about to load.

    Each worker's state counts from the start of the pass, so with other weights or streams none can
    go on by itself. They then all begin at the rank's place, and this says with which of them.
    """
    states = []
    for found in _checkpoint.states_in(state):
        # The worker reports it.
        with contextlib.suppress(CheckpointError):
            states.append(_checkpoint.decode(found))
    is_plain = consumer.reads_plainly(core)
    offsets = [each.point.reader_offset for each in states if each.point.reader_offset]
    taken = sum(offset.samples * offset.world_size for offset in offsets) if is_plain else 0
    candidates = []
    # A wrapper's state may also hold those of other datasets.
    for saved in states[:1] if is_plain else states:
        with contextlib.suppress(CheckpointError):
            point = ResumePoint(saved.point.position.after(taken))
            candidates.append((saved, _resume(core, saved._replace(point=point), consumer)))
    if not candidates:
        return None
    saved, resumed = min(candidates, key=lambda each: len(each[1].added) + each[1].dropped)
    _take_over(core, resumed)
    at, offset, _, first_worker = saved.point
    next_pass = NextPass.resuming(ResumePoint(resumed.point.position))
    epoch = at.epoch - (offset.rounds if offset else 0)
    core.cursor.choose(next_pass._replace(epoch=epoch), "a state was loaded")
    is_changed = resumed.point.position != at.after(taken) or at.counts != core.settings.counts
    if not (is_changed and is_plain and _make_one_place(states, state, consumer)):
        return None
    turns = sum(offset.samples // offset.turn_len for offset in offsets)
    return (first_worker + turns) % consumer.workers


def _make_one_place(states: list[Saved], whole_state: object, consumer: Consumer) -> bool:
    """Whether the workers together have given exactly the pass's first so many batches."""
    offsets = [each.point.reader_offset for each in states if each.point.reader_offset]
    samples = sum(offset.samples for offset in offsets)
    return (
        len(states) == consumer.workers
        and consumer.is_in_order
        and not _torch.replays_steps(whole_state)
        and all(offset.world_size == 1 or samples % offset.batch_size == 0 for offset in offsets)
    )


def _resume(core: Core, saved: Saved, consumer: Consumer) -> Resumed:
    return resume(saved, core.selected, core.settings_under(consumer, is_reading=False))


def _take_over(core: Core, resumed: Resumed) -> None:
    """Takes a checkpoint's weights, and says what has become of its streams."""
    names = core.selected.names
    if core.instructions is not None:
        is_followed = core.has_unused_weights or core.instructions.settings().set_weights
        if resumed.weights is not None and not is_followed:
            raise CheckpointError(
                "the checkpoint has weights from set_weights(), which a worker cannot take up by "
                "itself: load it in the rank, or call set_weights() there"
            )
        return
    if not core.has_unused_weights:
        core.change(core.settings.with_weights(resumed.weights, names))
    if len(resumed.added) == len(names):
        _logging.warn(
            "the checkpoint has none of this dataset's streams, so all of them start at 0"
        )
    elif resumed.added or resumed.dropped:
        added = ", ".join(names[stream] for stream in resumed.added) or "none"
        _logging.inform(
            f"the resume leaves out {resumed.dropped} of the checkpoint's streams, and adds {added}"
        )
