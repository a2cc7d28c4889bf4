"""Where each of a dataset's passes starts. Only the rank decides, and it tells its workers."""

import contextlib
import functools
import multiprocessing.context
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from torch.utils.data import get_worker_info

from shmstream import (
    _accelerate,
    _agreement,
    _checkpoint,
    _dataloader,
    _handover,
    _lightning,
    _reports,
)
from shmstream._dataloader import Loader
from shmstream._identity import Identity, Ranks
from shmstream._launchers import Job
from shmstream._native import Reader
from shmstream._order import Layout, Order
from shmstream._position import Place, Position
from shmstream._reading import Reading, Turns
from shmstream._settings import Settings
from shmstream._source import Source
from shmstream._upcoming import Upcoming
from shmstream._weights import ENDLESS
from shmstream._workers.lifetime import end_with_rank
from shmstream.errors import CheckpointError, ConfigError, ShmStreamError, UsageError

_OWN_LOADER = "use StreamingDataLoader, or pass state_dict() the samples that all ranks have taken"


class Refusable(Protocol):
    def refuse(self, reason: str) -> None: ...


class _FirstBatch(NamedTuple):
    """While a `StreamingDataLoader` makes it."""

    loader: Loader
    # Whether the pass counts only from its second batch.
    is_free: bool
    begun: list[Reading]


class Passes:
    def __init__(self, source: Source, settings: Settings, identity: Identity) -> None:
        self.source = source
        self.settings = settings
        self.identity = identity
        # Names the user's latest choice of a place, for the workers' reports.
        self.choice: int | None = None
        # Whether the latest loader turns the shuffle on. A state is that of its order.
        self.loader_shuffles = False
        self._site = _agreement.site()
        self._upcoming = Upcoming()
        self._has_trained = False
        self._first_batch: _FirstBatch | None = None
        self._pending: list[Reading] = []
        self.start_afresh(None)

    def start_afresh(self, ticket: _handover.Ticket | None) -> None:
        """In a new process, or as a copy."""
        self._upcoming = self.upcoming
        # Passes that began at `_upcoming`, and move it on once one of them counts.
        self._pending = []
        self._last: Reading | None = None
        self._open: weakref.WeakKeyDictionary[Refusable, Reading] = weakref.WeakKeyDictionary()
        self._passed_over: list[Reading] = []
        self._ticket = ticket
        self._is_chosen_here = False
        self._rounds = 0
        self._worker_pass: weakref.ref[Any] | None = None
        _handover.LIVE.add(self)

    def __getstate__(self) -> dict[str, Any]:
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        # A copy that a worker makes stays on that worker's pass.
        ticket = (_handover.ticket_for(self) if is_spawning else None) or self._ticket
        local = dict.fromkeys(("_last", "_open", "_passed_over", "_first_batch", "_worker_pass"))
        return vars(self) | local | {"_ticket": ticket, "_upcoming": self.upcoming, "_pending": []}

    def hold(self, ticket: _handover.Ticket) -> None:
        """For a worker that could not start afresh, and is to raise."""
        self._ticket = ticket

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.start_afresh(self._ticket)

    def ranks(self, loader: Loader | None, is_reading: bool) -> Ranks:
        if self._ticket is not None:
            return self._ticket.ranks()
        ranks = self.identity.ranks(is_reading)
        return ranks._replace(threads=loader.threads) if loader and loader.threads else ranks

    def job(self) -> Job:
        return self._ticket.job() if self._ticket else self.identity.job()

    def assignment(self) -> tuple[int, Position, int]:
        """In a worker: its rank, where the pass starts, and the positions in each step."""
        assert self._ticket is not None
        ranks, batch_size = self._ticket.ranks(), self._ticket.batch_size() or 1
        return ranks.rank, self._ticket.place().position, batch_size * ranks.world_size

    def joined_reader(self) -> Reader:
        if get_worker_info() is not None:
            end_with_rank()
        shards = self.source.shards
        return shards.reader if shards.reader.has_joined else shards.join(self.job())

    def order(self, loader: Loader | None, is_reading: bool) -> Order:
        settings = self.settings_under(loader, is_reading)
        batch_size = settings.batch_size_under(loader.batch_size if loader else None)
        drop_last = loader is not None and loader.drop_last and self._is_read_plainly(loader)
        layout = Layout(self.ranks(loader, is_reading), batch_size, settings.tail, drop_last)
        return Order(self.source, settings, layout)

    def settings_under(self, loader: Loader | None, is_reading: bool) -> Settings:
        if self._ticket is not None:
            return self._ticket.settings()
        if loader is None:
            shuffles = self.loader_shuffles and not is_reading
        else:
            shuffles = loader.shuffles and loader.reads(self)
        return self.settings.changed(shuffle=True) if shuffles else self.settings

    def change(self, settings: Settings) -> None:
        """For the passes that have yet to begin."""
        if settings == self.settings:
            return
        if self._ticket is not None:
            raise UsageError("the rank decides the order for its workers: assign the setting there")
        upcoming = self.upcoming
        if upcoming.origin is not None:
            at = upcoming.origin.position
            for name, kept in [("shuffle_seed", at.seed), ("num_canonical_nodes", at.lanes)]:
                if getattr(settings, name) in (kept, getattr(self.settings, name)):
                    continue
                if upcoming.goes_on:
                    raise UsageError(
                        f"the next pass goes on with an order that has {name}={kept}: assign "
                        "another when its epoch is over"
                    )
                self._upcoming, self._pending = upcoming._replace(origin=None), []
        self.settings = settings

    @property
    def upcoming(self) -> Upcoming:
        counted = [reading for reading in reversed(self._pending) if reading.is_counted]
        if not counted:
            return self._upcoming
        if self.settings.is_endless:
            return max(counted, key=lambda reading: reading.reach).successor()
        return counted[0].successor()

    def set_epoch(self, epoch: int) -> None:
        with contextlib.suppress(ShmStreamError):
            self._follow_ticket()
        upcoming, is_rank = self.upcoming, get_worker_info() is None
        if upcoming.is_resuming and self.settings.is_endless:
            return
        if is_rank and upcoming.origin and (upcoming.is_resuming or _accelerate.is_reading_ahead()):
            saved = upcoming.origin.position.epoch
            if epoch < saved:
                raise UsageError(
                    f"set_epoch({epoch}) would go back from the loaded checkpoint, which is in "
                    f"epoch {saved}: count your epochs from dataset.next_epoch, and give "
                    "them to the set_epoch() of a loader that Accelerate has prepared"
                )
        last, pending = self._last, self._pending
        reason = f"set_epoch({epoch}) was called"
        self.choose(upcoming._replace(epoch=epoch), reason, spared_epoch=epoch)
        # Trainers call it after iter(), with the epoch that is already open.
        if last and last in self._open.values() and last.start.position.epoch == epoch:
            self._last = None if last.is_finished else last
            self._pending = [reading for reading in pending if not reading.is_counted]

    def load(self, state: Any) -> None:
        place = self._decode(state, _dataloader.own_loader(self))
        # torchdata ends the epoch itself, with a pass that may be empty.
        if get_worker_info() or _dataloader.is_restoring():
            place = place._replace(is_epoch_over=False)
        self.choose(Upcoming.resuming(place), "a state was loaded")

    def skip(self, samples: int = 0, steps: int = 0) -> None:
        self._follow_ticket()
        reading, upcoming = self.current(), self.upcoming
        if reading is not None and reading.is_counted and not reading.is_finished:
            upcoming = Upcoming.resuming(reading.place())
        upcoming = upcoming._replace(
            skipped_samples=upcoming.skipped_samples + samples,
            skipped_steps=upcoming.skipped_steps + steps,
        )
        self.choose(upcoming, "skip() was called")

    def choose(self, upcoming: Upcoming, what: str, spared_epoch: int | None = None) -> None:
        for open_pass, reading in list(self._open.items()):
            if (epoch := reading.start.position.epoch) != spared_epoch:
                open_pass.refuse(
                    f"{what} while this pass over epoch {epoch} was open: do that before iter()"
                )
        self._upcoming, self._pending = upcoming._replace(is_chosen=True), []
        self._last, self._passed_over = None, []
        self.choice, self._is_chosen_here = _reports.new_topic(), True

    def current(self) -> Reading | None:
        """The pass that a checkpoint describes. A peek does not displace one that is under way."""
        self._follow_ticket()
        last, opened = self._last, list(self._open.values())
        if last is None or last in opened or last.steps > 1:
            return last
        return next((r for r in reversed(opened) if r.steps > 1 and not r.is_finished), last)

    def place(self, loader: Loader | None) -> Place:
        reading = self.current()
        return reading.place() if reading else self.upcoming.place(self.order(loader, False))

    def place_after(self, samples: int, from_beginning: bool) -> Place:
        """For a trainer that counts by itself, and ends the epoch by itself after resuming."""
        reading = self.current()
        if reading is None or (reading.is_finished and not samples):
            order = reading.order if reading else self.order(None, is_reading=False)
            at = self.upcoming.place(order).position
        else:
            order, at = reading.order, reading.start.position
        offset = samples - at.earlier if from_beginning else at.offset + samples
        if not 0 <= offset < at.length + order.layout.global_batch:
            raise CheckpointError(
                f"num_samples={samples} is outside this pass, which has the epoch's samples from "
                f"{at.sample_in_epoch} to {at.earlier + at.length}"
            )
        return Place(at._replace(offset=0).after(offset))

    @contextlib.contextmanager
    def first_batch_of(self, loader: Loader) -> Iterator[list[Reading]]:
        """Collects the passes that begin for a `StreamingDataLoader`, which counts them itself.

        One look at a batch is free. When the pass before was such a look, this one counts at once,
        so that a loop of looks moves on.
        """
        last = None if self._is_chosen_here else self._last
        look = last.look if last is not None and not last.is_finished else None
        if last is not None and look is not None and look() is not None:
            self._make_way_for_second_pass(last)
        self._first_batch = _FirstBatch(loader, look is None, [])
        try:
            yield self._first_batch.begun
        finally:
            self._first_batch = None

    def _make_way_for_second_pass(self, first: Reading) -> None:
        """The first is still open after one batch, and may or may not go on."""
        is_resumed = first.start.position.sample_in_epoch > 0 and not self.settings.is_endless
        if not is_resumed or first.is_counted or first.order.settings.repeats_short_passes:
            return first.count()
        # Counting it would drop the rest of the epoch if it was only a look.
        _refuse(self._open, [first], "a later pass has resumed this epoch from the same place")

    def end_loop(self) -> None:
        """A loop has been told that there is no more. Another may still be under way."""
        if self._last is not None and self._last.tally.is_over:
            self._last.has_loop_ended = True

    def watch(self, open_pass: Refusable, reading: Reading) -> None:
        """Makes the pass raise if the place is changed under it."""
        self._open[open_pass] = reading

    def begin(self, loader: Loader | None) -> Reading:
        """A pass that this process reads."""
        if get_worker_info() is not None:
            return self._begin_in_worker()
        loader = loader or _dataloader.own_loader(self) or _dataloader.iterating_loader()
        # An `__iter__` may read on another thread.
        if loader is None and self._first_batch is not None:
            loader = self._first_batch.loader
        reading = self.open(loader)
        if loader is not None and loader.reads(self) and loader.dataset._may_change_count():
            _dataloader.at_end_of_loop(self.end_loop)
        return reading

    def open(self, loader: Loader | None) -> Reading:
        """Fixes a pass in the rank, for itself or for the loader's workers."""
        order, fit = self.order(loader, is_reading=True), _lightning.training()
        is_plain = loader is not None and self._is_read_plainly(loader)
        if fit is not None:
            self._upcoming, self._pending = fit.adopt(self.upcoming, order, self._has_trained), []
            self._has_trained = True
        upcoming = self.upcoming
        if upcoming.is_lost and not order.settings.shuffle:
            raise UsageError(
                "this endless dataset cannot go on where its last pass stopped, because workers "
                "ran a wrapper or an `__iter__` around it: keep one iterator for the whole run, "
                "use num_workers=0, or shuffle it"
            )
        self.loader_shuffles = order.settings.shuffle != self.settings.shuffle
        start = upcoming.place(order)
        if is_plain:
            merged = order.layout.ranks.merged
            steps = _accelerate.take_skipped_steps(
                order.layout.steps(start.position.left) // merged
            )
            start = start._replace(
                position=order.skip(start.position, steps * merged, in_steps=True)
            )
        reading = Reading(order, upcoming, start, loader.seed if loader else 0)
        reading.blindness = _blindness(loader, is_plain)
        reading.is_tallied = is_plain or loader is None or not loader.workers
        first_batch = self._first_batch
        if fit is not None:
            fit.align(upcoming, order, start.position)
            reading.counts_from = 1
            reading.progress = fit.progress() if is_plain else None
        elif order.settings.repeats_short_passes or (first_batch and first_batch.is_free):
            reading.counts_from = ENDLESS
        if first_batch is not None:
            first_batch.begun.append(reading)
        if order.settings.is_endless and (earlier := list(self._open.values())):
            reading.check_with(functools.partial(_overtake, self._open, earlier))
        self._register(reading, upcoming)
        if check := _agreement.checker(self, self._site, reading, self._passed_over):
            reading.check_with(check)
        return reading

    def adopt(self, state: object, loader: Loader) -> None:
        """Follows the states that the loader's workers are about to load."""
        places = []
        for found in _checkpoint.states_in(state):
            # It may be another dataset's. If not, the worker reports it.
            with contextlib.suppress(CheckpointError):
                places.append(self._decode(found, loader))
        if not places:
            return
        at = places[0].position
        withins = [place.within for place in places if place.within]
        if self._is_read_plainly(loader):
            at = at.after(sum(within.samples * within.world_size for within in withins))
        epoch = at.epoch - (places[0].within.rounds if places[0].within else 0)
        self.choose(Upcoming.resuming(Place(at))._replace(epoch=epoch), "a state was loaded")

    def _decode(self, state: Any, loader: Loader | None) -> Place:
        is_shuffled = self.settings_under(loader, is_reading=False).shuffle
        return _checkpoint.decode(state, self.source, is_shuffled)

    def _register(self, reading: Reading, upcoming: Upcoming) -> None:
        last = self._last
        if upcoming is self._upcoming:
            self._pending = [each for each in self._pending if each in self._open.values()]
        else:
            # An endless pass that is still open may yet come further than this one.
            still_open = [each for each in self._pending if each in self._open.values()]
            self._upcoming, self._pending = upcoming, still_open if self.settings.is_endless else []
            is_unread = last is not None and last.steps <= 1 and not last.is_finished
            self._passed_over = [*self._passed_over[-7:], last] if last and is_unread else []
        self._pending.append(reading)
        self._last, self._is_chosen_here = reading, False

    def _is_read_plainly(self, loader: Loader) -> bool:
        """Whether the loader's batches are the dataset's samples, one for one."""
        return loader.reads(self) and not loader.dataset._may_change_count()

    def _follow_ticket(self) -> None:
        """In a worker that is between two of its loader's passes, takes up the rank's next."""
        if self._ticket is None:
            return
        begun = self._worker_pass and self._worker_pass()
        if begun is None or _dataloader.worker_pass() not in (None, begun):
            self._last = self._worker_pass = None
            if not self._is_chosen_here:
                self._upcoming, self._pending = Upcoming.resuming(self._ticket.place()), []

    def _begin_in_worker(self) -> Reading:
        end_with_rank()
        self._follow_ticket()
        info, ticket, upcoming = get_worker_info(), self._ticket, self.upcoming
        assert info is not None
        loader = ticket and Loader(info.dataset, ticket.batch_size())
        if info.num_workers > 1 and loader is None and self.settings.batch_size is None:
            raise ConfigError("a dataset that is built inside a worker needs batch_size=")
        order = self.order(loader, is_reading=True)
        # A wrapper may go round several times in one pass of the loader, or set the epoch.
        is_again = self._worker_pass is not None
        if order.depends_on_epoch and not (is_again or self._is_chosen_here):
            _check_epoch_is_known(ticket)
        start = upcoming.place(order)
        if start.within is not None:
            self._rounds = start.within.rounds
        else:
            self._rounds = self._rounds + 1 if is_again else 0
        is_by_sample = loader and loader.batch_size is None and self._is_read_plainly(loader)
        turn_len = 1 if is_by_sample and info.num_workers > 1 else order.layout.batch_size
        turns = Turns(info.id, info.num_workers, turn_len, self._rounds)
        reading = Reading(order, upcoming, start, ticket.seed() if ticket else 0, turns)
        if ticket is not None:
            ticket.report(self._rounds)
        fetcher = _dataloader.worker_pass()
        self._worker_pass = None if fetcher is None else weakref.ref(fetcher)
        self._register(reading, upcoming)
        return reading


def _check_epoch_is_known(ticket: _handover.Ticket | None) -> None:
    if ticket is None:
        raise UsageError(
            "a dataset that is built inside a worker cannot know the epoch, and would repeat the "
            "first: build it before the DataLoader, or call its set_epoch()"
        )
    if not ticket.is_epoch_known():
        raise UsageError(
            "this dataset's epochs cannot be counted, because the DataLoader's dataset is not "
            "an IterableDataset with it in an attribute: call set_epoch() before each pass"
        )


def _refuse(opened: Mapping[Refusable, Reading], readings: list[Reading], reason: str) -> None:
    for open_pass, reading in list(opened.items()):
        if reading in readings:
            open_pass.refuse(reason)


def _overtake(opened: Mapping[Refusable, Reading], earlier: list[Reading], step: int) -> None:
    """Two passes over an endless dataset would give the same samples. A look does no harm."""
    if step > 1:
        _refuse(opened, earlier, "a later pass over this endless dataset has gone on from here")
        earlier.clear()


def _blindness(loader: Loader | None, is_plain: bool) -> str | None:
    if _accelerate.is_reading_ahead():
        return f"Accelerate's loader reads ahead: {_OWN_LOADER}"
    if loader is None or not loader.workers:
        return None
    if not is_plain:
        return (
            "workers run a wrapper or an `__iter__` around it: give that a state of its own and "
            "use torchdata's StatefulDataLoader, or set iter_is_one_to_one if that holds"
        )
    return None if loader.is_in_order else "in_order=False lets batches overtake: remove it"
