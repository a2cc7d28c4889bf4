"""What a dataset reads, in which order, for which rank, and where it is in that order.

A dataset, a subset and a mixture each have one `Core`. The modules beside this one work on it.
"""

import weakref
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch.utils.data import get_worker_info

from shmstream._cluster._identity import Identity, Ranks
from shmstream._cluster._launchers import Job
from shmstream._epochs import _agreement
from shmstream._epochs._active_pass import ActivePass
from shmstream._epochs._cursor import Cursor
from shmstream._epochs._instructions import Instructions
from shmstream._integrations import _torch
from shmstream._integrations._consumer import Consumer
from shmstream._native import Reader
from shmstream._order._next_pass import NextPass
from shmstream._order._order import Layout, Order
from shmstream._order._settings import KEPT, Settings
from shmstream._reader._selection import SelectedSamples
from shmstream._util._lifetime import end_with_rank
from shmstream.errors import ConfigError, UsageError

# Any of them may be read by the workers that a loader starts.
LIVE: "weakref.WeakSet[Core]" = weakref.WeakSet()


class Core:
    def __init__(self, selected: SelectedSamples, settings: Settings, identity: Identity) -> None:
        self.selected = selected
        self.settings = settings
        self.identity = identity
        self.cursor = Cursor(NextPass())
        # Ranks compare the datasets that the same lines of code have built.
        self.built_at = _agreement.site()
        # Whether the latest loader turns the shuffle on. A state is that of its order.
        self.loader_shuffles = False
        self.has_trained_under_lightning = False
        # Whether no pass has used the weights of `set_weights` yet. A checkpoint leaves those be,
        # because Lightning and torchdata load theirs only when the pass begins.
        self.has_unused_weights = False
        self.enter_process(None)

    def enter_process(self, instructions: Instructions | None) -> None:
        """In a new process, or as a copy. Only a worker has `instructions`."""
        self.instructions = instructions
        self.cursor = self.cursor.successor()
        # In a worker: the loader's pass in which it last began to read the dataset, and how often
        # it had read the dataset before in that pass.
        self.loader_pass: weakref.ref[Any] | None = None
        self.rounds = 0
        LIVE.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`_handover` makes the state."""
        vars(self).update(state)
        self.enter_process(self.instructions)

    def job(self) -> Job:
        return self.instructions.job() if self.instructions else self.identity.job()

    def joined_reader(self) -> Reader:
        if get_worker_info() is not None:
            end_with_rank()
        shards = self.selected.shards
        return shards.reader if shards.reader.has_joined else shards.join(self.job())

    def ranks(self, consumer: Consumer, is_reading: bool) -> Ranks:
        if self.instructions is not None:
            return self.instructions.ranks()
        ranks = self.identity.ranks(is_reading, consumer.trainer.merged)
        return ranks._replace(threads=consumer.threads or ranks.threads)

    def settings_under(self, consumer: Consumer, is_reading: bool) -> Settings:
        if self.instructions is not None:
            return self.instructions.settings()
        if consumer.dataset is None:
            shuffles = self.loader_shuffles and not is_reading
        else:
            shuffles = consumer.shuffles and consumer.reads(self)
        return self.settings.changed(shuffle=True) if shuffles else self.settings

    def order(self, consumer: Consumer, is_reading: bool) -> Order:
        settings = self.settings_under(consumer, is_reading)
        batch_size = settings.batch_size_under(consumer.batch_size)
        drop_last = consumer.drop_last and consumer.reads_plainly(self)
        layout = Layout(self.ranks(consumer, is_reading), batch_size, settings.tail, drop_last)
        return Order(self.selected, settings, layout)

    def change(self, settings: Settings) -> None:
        """For the passes that have yet to begin."""
        if settings == self.settings:
            return
        if self.instructions is not None:
            raise UsageError("the rank decides the order for its workers: assign the setting there")
        next_pass = self.cursor.next_pass
        if next_pass.origin is not None:
            at = next_pass.origin.position
            for name, field in KEPT.items():
                kept = getattr(at, field)
                if getattr(settings, name) in (kept, getattr(self.settings, name)):
                    continue
                if next_pass.goes_on:
                    raise UsageError(
                        f"the next pass goes on with an order that has {name}={kept}: assign "
                        "another when its epoch is over"
                    )
                self.cursor.move(next_pass._replace(origin=None))
        self.settings = settings

    def set_weights(self, weights: Sequence[Fraction] | None) -> None:
        names = self.selected.names
        for name, weight, size in zip(
            names, weights or (), self.selected.item_counts, strict=False
        ):
            if weight and not size:
                raise ConfigError(f"{name} lists no samples, but it has a weight")
        self.change(self.settings.with_weights(weights, names))
        self.has_unused_weights = True

    def watch_use_of_weights(self, active: ActivePass) -> None:
        """They are used from the pass's first batch. It must not keep this alive."""
        weak = weakref.ref(self)
        weights = active.order.settings.set_weights

        def note(step: int) -> None:
            if step == 1 and (core := weak()) and core.settings.set_weights == weights:
                core.has_unused_weights = False

        if self.has_unused_weights:
            active.check_with(note)

    def current(self) -> ActivePass | None:
        """The pass that a checkpoint describes."""
        self.follow_rank()
        return self.cursor.current()

    def follow_rank(self) -> None:
        """In a worker that is between two of its loader's passes, takes up the rank's next."""
        if self.instructions is None:
            return
        begun = self.loader_pass and self.loader_pass()
        if begun is None or _torch.worker_pass() not in (None, begun):
            self.loader_pass = None
            self.cursor.forget_last()
            if not self.cursor.is_just_chosen:
                self.cursor.move(NextPass.resuming(self.instructions.start()))
