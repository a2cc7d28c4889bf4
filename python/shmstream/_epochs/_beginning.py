"""Begins a pass: in the rank, which decides where it starts, or in a worker, which is told."""

import functools
import weakref
from collections.abc import Callable

from torch.utils.data import get_worker_info

from shmstream._epochs import _agreement
from shmstream._epochs._active_pass import ActivePass, Turns
from shmstream._epochs._announcing import announce
from shmstream._epochs._core import Core
from shmstream._epochs._cursor import OpenPasses, refuse
from shmstream._epochs._instructions import Instructions
from shmstream._integrations import _torch
from shmstream._integrations._consumer import Consumer
from shmstream._order._next_pass import NextPass
from shmstream._order._order import Order
from shmstream._order._position import Position
from shmstream._order._weights import ENDLESS
from shmstream._util._lifetime import end_with_rank
from shmstream.errors import ConfigError, UsageError


def begin(core: Core, consumer: Consumer) -> ActivePass:
    """A pass that this process reads."""
    if get_worker_info() is not None:
        active = _begin_in_worker(core)
        _check_split_once(consumer.trainer.splits_again, active.order)
    else:
        # An `__iter__` override may read on another thread, which knows nothing of the loader.
        if consumer.dataset is None and core.cursor.first_batch is not None:
            consumer = core.cursor.first_batch.consumer
        active = begin_in_rank(core, consumer)
        if consumer.reads(core) and not consumer.reads_plainly(core):
            _torch.at_end_of_loop(core.cursor.end_loop)
    return active


def begin_in_rank(core: Core, consumer: Consumer) -> ActivePass:
    """Fixes a pass, for the rank itself or for the loader's workers."""
    cursor, trainer, is_plain = core.cursor, consumer.trainer, consumer.reads_plainly(core)
    order, fit = core.order(consumer, is_reading=True), trainer.fit
    _check_split_once(trainer.splits_again, order)
    if fit is not None:
        cursor.move(fit.adopt(cursor.next_pass, order, core.has_trained_under_lightning))
        core.has_trained_under_lightning = True
    if trainer.overfits and (order.settings.is_endless or not cursor.next_pass.goes_on):
        cursor.move(NextPass())
    next_pass = cursor.next_pass
    if next_pass.is_lost and not order.settings.shuffle:
        raise UsageError(
            "this endless dataset cannot go on where its last pass stopped, because workers "
            "ran a wrapper or an `__iter__` around it: keep one iterator for the whole run, "
            "use num_workers=0, or shuffle it"
        )
    core.loader_shuffles = order.settings.shuffle != core.settings.shuffle
    start = next_pass.resume_point(order)
    steps, merged = consumer.skipped_steps, order.layout.ranks.merged
    if is_plain and trainer.take_skipped_steps is not None:
        whole = order.layout.steps(start.position.left) // merged
        steps += trainer.take_skipped_steps(whole) * merged
    if is_plain and steps:
        start = start._replace(position=_later_in_epoch(order, start.position, steps))
    active = ActivePass(order, next_pass, start, consumer.seed)
    active.why_untracked = _why_untracked(consumer, is_plain)
    active.is_tallied = is_plain or not consumer.workers
    first_batch = cursor.first_batch
    if fit is not None:
        fit.align(next_pass, order, start.position)
        active.counts_from = 1
        active.progress = fit.progress() if is_plain else None
    elif order.settings.repeats_short_passes or (first_batch and first_batch.is_free):
        active.counts_from = ENDLESS
    if first_batch is not None:
        first_batch.begun.append(active)
    if order.settings.is_endless and (earlier := list(cursor.open.values())):
        active.check_with(functools.partial(_overtake, cursor.open, earlier))
    if trainer.splits_again is not None:
        # A wrapper's thread may begin to read before the loop does.
        active.check_with(lambda _: _check_split_once(trainer.splits_again, order))
    core.watch_use_of_weights(active)
    cursor.add(active, next_pass)
    announce(active, consumer.workers)
    if check := _agreement.checker(core.identity, core.built_at, active, cursor.passed_over):
        active.check_with(check)
        # With `tail="exact"` this rank may take no step, and must still post what the others do.
        layout, left = order.layout, start.position.left
        if layout.steps(left) and not layout.steps(left, layout.ranks.rank):
            check(1)
    return active


def _later_in_epoch(order: Order, at: Position, steps: int) -> Position:
    at = at.after(steps * order.layout.stride)
    return order.adapt(at) if at.left else at


def _check_split_once(splits_again: Callable[[], bool] | None, order: Order) -> None:
    if order.layout.ranks.world_size > 1 and splits_again is not None and splits_again():
        raise ConfigError(
            "this dataset reads only its rank's share, in a thread or worker where Accelerate may "
            "split that again and lose the rest: give it rank=0 and world_size=1, so that "
            "Accelerate alone splits it, or read it with a StreamingDataLoader"
        )


def _begin_in_worker(core: Core) -> ActivePass:
    end_with_rank()
    core.follow_rank()
    info, instructions, next_pass = get_worker_info(), core.instructions, core.cursor.next_pass
    assert info is not None
    if info.num_workers > 1 and instructions is None and core.settings.batch_size is None:
        raise ConfigError("a dataset that is built inside a worker needs batch_size=")
    consumer = Consumer()
    if instructions is not None:
        consumer = Consumer(info.dataset, instructions.batch_size(), seed=instructions.seed())
    order = core.order(consumer, is_reading=True)
    # A wrapper may go round several times in one pass of the loader, or set the epoch.
    is_again = core.loader_pass is not None
    if order.depends_on_epoch and not (is_again or core.cursor.is_just_chosen):
        _check_epoch_is_known(instructions)
    start = next_pass.resume_point(order)
    if start.reader_offset is not None:
        core.rounds = start.reader_offset.rounds
    else:
        core.rounds = core.rounds + 1 if is_again else 0
    is_by_sample = consumer.batch_size is None and consumer.reads_plainly(core)
    turn_len = 1 if is_by_sample and info.num_workers > 1 else order.layout.batch_size
    turns = Turns(info.id, info.num_workers, turn_len, core.rounds)
    active = ActivePass(order, next_pass, start, consumer.seed, turns)
    if instructions is not None:
        instructions.report(core.rounds)
    loader_pass = _torch.worker_pass()
    core.loader_pass = None if loader_pass is None else weakref.ref(loader_pass)
    core.cursor.add(active, next_pass)
    return active


def _check_epoch_is_known(instructions: Instructions | None) -> None:
    if instructions is None:
        raise UsageError(
            "a dataset that is built inside a worker cannot know the epoch, and would repeat the "
            "first: build it before the DataLoader, or call its set_epoch()"
        )
    if not instructions.is_epoch_known():
        raise UsageError(
            "this dataset's epochs cannot be counted, because the DataLoader's dataset is not "
            "an IterableDataset with it in an attribute: call set_epoch() before each pass"
        )


def _overtake(opened: OpenPasses, earlier: list[ActivePass], step: int) -> None:
    """Two passes over an endless dataset would give the same samples. A look does no harm."""
    if step > 1:
        refuse(opened, earlier, "a later pass over this endless dataset has gone on from here")
        earlier.clear()


def _why_untracked(consumer: Consumer, is_plain: bool) -> str | None:
    """Why the rank cannot tell how much of the pass the loop has taken, if it cannot."""
    if consumer.trainer.reads_ahead:
        return (
            "Accelerate's loader reads ahead: use StreamingDataLoader, or pass state_dict() the "
            "samples that all ranks have taken"
        )
    if not consumer.workers:
        return None
    if not is_plain:
        return (
            "workers run a wrapper or an `__iter__` around it: give that a state of its own and "
            "use torchdata's StatefulDataLoader, or set iter_is_one_to_one if that holds"
        )
    return None if consumer.is_in_order else "in_order=False lets batches overtake: remove it"
