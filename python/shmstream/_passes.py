"""Where each of a dataset's passes starts. Only the rank decides, and it tells its workers."""

import contextlib
import multiprocessing.context
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from torch.utils.data import get_worker_info

from shmstream import _accelerate, _agreement, _checkpoint, _dataloader, _handover, _lightning
from shmstream._dataloader import Loader
from shmstream._identity import Identity, Ranks
from shmstream._launchers import Job
from shmstream._native import Reader
from shmstream._order import Layout, Order, Settings
from shmstream._position import Place, Position
from shmstream._reading import Reading, Turns
from shmstream._source import Source
from shmstream._upcoming import Upcoming
from shmstream._weights import ENDLESS
from shmstream.errors import CheckpointError, ConfigError, ShmStreamError, UsageError

_OWN_LOADER = "use StreamingDataLoader, or pass state_dict() the samples that all ranks have taken"


class Refusable(Protocol):
    def refuse(self, reason: str) -> None: ...


class Passes:
    def __init__(self, source: Source, settings: Settings, identity: Identity) -> None:
        self.source = source
        self.settings = settings
        self.identity = identity
        self.was_ever_chosen = False
        self._site = _agreement.site()
        self._upcoming = Upcoming()
        self._has_trained = False
        self._uncounted: list[Reading] | None = None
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
        local = dict.fromkeys(("_last", "_open", "_passed_over", "_uncounted", "_worker_pass"))
        return vars(self) | local | {"_ticket": ticket, "_upcoming": self.upcoming, "_pending": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.start_afresh(self._ticket)

    def ranks(self, is_reading: bool) -> Ranks:
        return self._ticket.ranks() if self._ticket else self.identity.ranks(is_reading)

    def job(self) -> Job:
        return self._ticket.job() if self._ticket else self.identity.job()

    def assignment(self) -> tuple[int, Position, int]:
        """In a worker: its rank, where the pass starts, and the positions in each step."""
        assert self._ticket is not None
        ranks, batch_size = self._ticket.ranks(), self._ticket.batch_size() or 1
        return ranks.rank, self._ticket.place().position, batch_size * ranks.world_size

    def joined_reader(self) -> Reader:
        shards = self.source.shards
        return shards.reader if shards.reader.has_joined else shards.join(self.job())

    def order(self, loader: Loader | None, is_reading: bool) -> Order:
        batch_size = self.settings.batch_size_under(loader.batch_size if loader else None)
        drop_last = loader is not None and loader.drop_last and self._is_read_plainly(loader)
        layout = Layout(self.ranks(is_reading), batch_size, self.settings.tail, drop_last)
        return Order(self.source, self.settings, layout)

    @property
    def upcoming(self) -> Upcoming:
        counted = (reading for reading in reversed(self._pending) if reading.is_counted)
        return next((reading.successor() for reading in counted), self._upcoming)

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
        place = _checkpoint.decode(state, self.source, bool(self.settings.shuffle))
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
        self.was_ever_chosen = self._is_chosen_here = True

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
    def ignoring_peeks(self) -> Iterator[list[Reading]]:
        """Collects the passes that begin, for a loader that says itself when they count."""
        self._uncounted = []
        try:
            yield self._uncounted
        finally:
            self._uncounted = None

    def watch(self, open_pass: Refusable, reading: Reading) -> None:
        """Makes the pass raise if the place is changed under it."""
        self._open[open_pass] = reading

    def begin(self, loader: Loader | None) -> Reading:
        """A pass that this process reads."""
        if get_worker_info() is None:
            return self.open(loader or _dataloader.iterating_loader())
        return self._begin_in_worker()

    def open(self, loader: Loader | None) -> Reading:
        """Fixes a pass in the rank, for itself or for the loader's workers."""
        order, fit = self.order(loader, is_reading=True), _lightning.training()
        is_plain = loader is not None and self._is_read_plainly(loader)
        if fit is not None:
            self._upcoming, self._pending = fit.adopt(self.upcoming, order, self._has_trained), []
            self._has_trained = True
        upcoming = self.upcoming
        start = upcoming.place(order)
        if is_plain:
            merged = order.layout.ranks.merged
            steps = _accelerate.take_skipped_steps(
                order.layout.steps(start.position.left) // merged
            )
            start = start._replace(
                position=order.skip(start.position, steps * merged, in_steps=True)
            )
        reading = Reading(order, upcoming, start)
        reading.blindness = _blindness(loader, is_plain)
        if fit is not None:
            fit.align(upcoming, order, start.position)
            reading.counts_from = 1
            reading.progress = fit.progress() if is_plain else None
        elif self._uncounted is not None or not self.settings.shuffle:
            reading.counts_from = ENDLESS
        if self._uncounted is not None:
            self._uncounted.append(reading)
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
                places.append(_checkpoint.decode(found, self.source, bool(self.settings.shuffle)))
        if not places:
            return
        at = places[0].position
        withins = [place.within for place in places if place.within]
        if self._is_read_plainly(loader):
            at = at.after(sum(within.samples * within.world_size for within in withins))
        epoch = at.epoch - (places[0].within.rounds if places[0].within else 0)
        self.choose(Upcoming.resuming(Place(at))._replace(epoch=epoch), "a state was loaded")

    def _register(self, reading: Reading, upcoming: Upcoming) -> None:
        last = self._last
        if upcoming is self._upcoming:
            self._pending = [each for each in self._pending if each in self._open.values()]
        else:
            self._upcoming, self._pending = upcoming, []
            is_unread = last is not None and last.steps <= 1 and not last.is_finished
            self._passed_over = [*self._passed_over[-7:], last] if last and is_unread else []
        self._pending.append(reading)
        self._last, self._is_chosen_here = reading, False

    def _is_read_plainly(self, loader: Loader) -> bool:
        """Whether the loader's batches are the dataset's samples, one for one."""
        is_ours = getattr(loader.dataset, "_passes", None) is self
        return is_ours and not loader.dataset._overrides("__iter__")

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
        self._follow_ticket()
        info, ticket, upcoming = get_worker_info(), self._ticket, self.upcoming
        assert info is not None
        loader = ticket and Loader(info.dataset, ticket.batch_size())
        if info.num_workers > 1 and loader is None and self.settings.batch_size is None:
            raise ConfigError("a dataset that is built inside a worker needs batch_size=")
        order = self.order(loader, is_reading=True)
        # A wrapper may go round several times in one pass of the loader, or set the epoch.
        is_again = self._worker_pass is not None
        is_known = ticket is None or is_again or self._is_chosen_here or ticket.is_epoch_known()
        if not is_known and order.depends_on_epoch:
            raise UsageError(
                "this dataset's epochs cannot be counted, because the DataLoader's dataset is not "
                "an IterableDataset with it in an attribute: call set_epoch() before each pass"
            )
        start = upcoming.place(order)
        if start.within is not None:
            self._rounds = start.within.rounds
        else:
            self._rounds = self._rounds + 1 if is_again else 0
        is_by_sample = loader and loader.batch_size is None and self._is_read_plainly(loader)
        turn_len = 1 if is_by_sample and info.num_workers > 1 else order.layout.batch_size
        reading = Reading(
            order, upcoming, start, Turns(info.id, info.num_workers, turn_len, self._rounds)
        )
        fetcher = _dataloader.worker_pass()
        self._worker_pass = None if fetcher is None else weakref.ref(fetcher)
        self._register(reading, upcoming)
        return reading


def _blindness(loader: Loader | None, is_plain: bool) -> str | None:
    if _accelerate.is_reading_ahead():
        return f"Accelerate's loader reads ahead: {_OWN_LOADER}"
    if loader is None or not loader.workers:
        return None
    if not is_plain:
        return (
            "workers run a wrapper or an `__iter__` around it: use torchdata's StatefulDataLoader"
        )
    return None if loader.is_in_order else "in_order=False lets batches overtake: remove it"
