"""The loader."""

import copy
import functools
import multiprocessing
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from shmstream._cluster import _cpus
from shmstream._dataset import _iterators
from shmstream._dataset._dataset import StreamingDataset, state_of
from shmstream._epochs import _handover, _seeking
from shmstream._epochs._active_pass import ActivePass
from shmstream._integrations import _callers, _lightning, _peers
from shmstream._integrations._accelerate import KeptLoader
from shmstream._integrations._consumer import Call, Consumer, Trainer
from shmstream._loader._delivery import Delivery
from shmstream._loader._failed_batches import Uncounted
from shmstream._loader._pool import Batches, Pool
from shmstream._loader._recipe import Recipe
from shmstream._loader._stats import PassTimer, Stats
from shmstream._loader._worker import Task
from shmstream._order._weights import ENDLESS
from shmstream._util import _arguments
from shmstream.errors import ConfigError

_MAX_DEPTH = 4096
_WORKER_DEPTH = 2
# So that the messages between a worker and its rank always fit their socket.
_MAX_WORKER_DEPTH = 16


class StreamingDataLoader(KeptLoader, DataLoader[Any]):
    """Gives the same batches as `DataLoader`, and takes its arguments.

    Rust threads assemble the batches, and `num_workers` is not used, unless Python code must run: a
    `transform`, an override in a subclass, a `collate_fn` or a `batch_transform`. Then that many
    worker processes run it, and hand their batches over in shared memory.

    A pass takes its epoch at its first batch, and counts as that epoch from its second. A bare
    `iter()` or one look at a batch therefore changes nothing. Further looks in a row move on.

    Args:
        dataset: What to read.
        batch_size: By default the dataset's, or else 1. `None` gives single samples.
        shuffle: If true, this loader's passes are shuffled. If false, the dataset must not be.
        prefetch_factor: How many batches to keep ready. By default it suits their size.
        batch_transform: Applied to each finished batch.
        pin_memory: Whether batches are gathered in pinned memory, if there is a GPU.
        device: Where the batches' tensors are to be. For a GPU they are copied ahead.
        device_transform: Applied to each batch in this process, once it is on the device.
        threads: How many assemble batches, in the rank and its workers together. By default
            `SHMSTREAM_THREADS`, or else the rank's share of the CPUs.
        options: The other arguments of `DataLoader`.
    """

    dataset: StreamingDataset
    shuffle: bool | None
    prefetch_factor: int | None
    batch_transform: Callable[[Any], Any] | None
    device_transform: Callable[[Any], Any] | None
    # How many batches each pass leaves out at its start.
    _skipped = 0

    def __init__(
        self,
        dataset: StreamingDataset,
        batch_size: int | None = ...,  # type: ignore[assignment]
        shuffle: bool | None = None,
        sampler: None = None,
        batch_sampler: None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        prefetch_factor: int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        device_transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, StreamingDataset):
            raise ConfigError(
                f"StreamingDataLoader reads a StreamingDataset, not {type(dataset).__name__}: "
                "use torch's DataLoader for a wrapped dataset"
            )
        _no_sampler("sampler", sampler)
        _no_sampler("batch_sampler", batch_sampler)
        options = {name: options[name] for name in options.keys() - _peers.LOADER_TUNING}
        if batch_size is ...:  # type: ignore[comparison-overlap]
            batch_size = None if dataset._core.settings.is_batched else dataset.batch_size or 1
        batch_size = _arguments.optional_integer("batch_size", batch_size, 1)
        dataset._core.settings.batch_size_under(batch_size)
        try:
            super().__init__(
                dataset,
                batch_size,
                num_workers=_CHECKS["num_workers"]("num_workers", num_workers),
                collate_fn=collate_fn,
                pin_memory=pin_memory,
                drop_last=bool(drop_last),
                **options,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from error
        self.prefetch_factor = prefetch_factor
        self.batch_transform = batch_transform
        self.device_transform = device_transform
        self.threads = threads
        self.device: Any = device
        self._timer: PassTimer | None = None
        self._pool: Pool | None = None
        self._pool_was_given: list[Any] = []
        self.shuffle = shuffle
        dataset._core.loader_shuffles = self._consumer().shuffles

    def __setattr__(self, name: str, value: Any) -> None:
        # `DataLoader.__init__` assigns its samplers, and nothing after it may.
        if name in ("sampler", "batch_sampler") and name in vars(self):
            _no_sampler(name, value)
        else:
            super().__setattr__(name, _CHECKS[name](name, value) if name in _CHECKS else value)

    def __repr__(self) -> str:
        names = ["shuffle", "num_workers", "drop_last", "pin_memory", "device", "threads"]
        stated = "".join(f", {n}={value!r}" for n in names if (value := getattr(self, n, None)))
        return f"{type(self).__name__}({self.dataset!r}, batch_size={self.batch_size}{stated})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_pool_was_given": [], "_timer": None}

    def stats(self) -> Stats:
        """How fast the latest pass has gone in this process, and which stage limits it."""
        return (self._timer or PassTimer()).stats(
            self._recipe(self._consumer()).why_not_native,
            self.dataset._has_images,
            len(self.dataset.bad_samples),
        )

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        Call(self._consumer()).run(self.dataset.set_epoch, epoch)

    @property
    def sampler(self) -> Any:
        """For code that calls `loader.sampler.set_epoch`."""
        return _Sampler(self)

    @sampler.setter
    def sampler(self, unused: Any) -> None:
        vars(self)["sampler"] = unused

    def state_dict(self) -> dict[str, Any]:
        """Where the training loop is, as plain data that is the same on every rank."""
        return Call(self._consumer()).run(state_of, self.dataset)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Makes the next pass go on from that state, on any ranks, workers and batch size."""
        Call(self._consumer()).run(self.dataset.load_state_dict, obj)

    def skip(self, batches: int) -> Self:
        """Makes the next pass start this many batches later. Reads none."""
        _seeking.skip(self.dataset._core, steps=_arguments.integer("batches", batches, 0, ENDLESS))
        return self

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        items, size = Call(self._consumer()).run(len, self.dataset), self.batch_size or 1
        return max((items // size if self.drop_last else -(-items // size)) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _Pass(self)

    def _without_first(self, batches: int) -> Self:
        """The result of Accelerate's `skip_first_batches`. It shares the dataset and its epoch."""
        rest = copy.copy(self)
        rest._skipped += _arguments.integer("num_batches", batches, 0, ENDLESS)
        return rest

    def _can_seek(self) -> bool:
        """Whether each of its batches is one step of the dataset's order."""
        is_same_size = self.dataset.batch_size in (None, self.batch_size)
        return is_same_size and not self.dataset._may_change_count()

    def _consumer(self) -> Consumer:
        if self.shuffle is False and self.dataset.shuffle:
            raise ConfigError(
                "the loader has shuffle=False but its dataset has shuffle=True: omit one of them"
            )
        seed = 0 if self.generator is None else self.generator.initial_seed()
        return Consumer(
            self.dataset,
            self.batch_size,
            self.drop_last,
            shuffles=bool(self.shuffle),
            seed=seed,
            threads=self.threads,
            timeout=self.timeout,
            skipped_steps=self._skipped if self._skipped and self._can_seek() else 0,
            trainer=_callers.find_trainer(self.dataset._core),
        )

    def _recipe(self, consumer: Consumer) -> Recipe:
        stock = default_convert if self.batch_size is None else default_collate
        is_own = self.collate_fn == self.dataset.collate and not self.dataset._overrides("collate")
        collate_fn = None if self.collate_fn is stock or is_own else self.collate_fn
        transform, generator = self.batch_transform, self.generator
        return Recipe(consumer, collate_fn, transform, self.prefetch_factor, generator)

    def _start(
        self, consumer: Consumer, begun: list[ActivePass]
    ) -> tuple[Iterator[Any], list[int] | None]:
        """The batches, and the count of the bytes that workers send."""
        recipe, received = self._recipe(consumer), None
        batches: Iterator[Any]
        if recipe.why_not_native is None and not recipe.batch_transform:
            delivery = Delivery.choose(self.pin_memory, self.device)
            batches = self.dataset._batches(recipe.consumer, None, self.prefetch_factor, delivery)
            if delivery is None and not self.device_transform:
                return batches, None
        else:
            if self.num_workers:
                batches = self._start_workers(recipe)
                received = batches.received
            else:
                batches = recipe.batches()
            # After the workers have forked, so that they inherit no CUDA from this.
            if delivery := Delivery.choose(self.pin_memory, self.device):
                batches = delivery.of(batches, is_from_workers=received is not None)
        transform = self.device_transform
        batches = _iterators.Mapped(transform, batches) if transform else batches
        return Uncounted(batches, begun), received

    def _start_workers(self, recipe: Recipe) -> Batches:
        # What belongs to this process stays here.
        recipe = recipe._replace(
            consumer=recipe.consumer._replace(timeout=0, trainer=Trainer()),
            depth=None,
            generator=None,
        )
        consumer, pool = recipe.consumer._replace(workers=self.num_workers), self._pool
        depth = min(self.prefetch_factor or _WORKER_DEPTH, _MAX_WORKER_DEPTH)
        init, context = self.worker_init_fn, self.multiprocessing_context
        given = [
            *consumer[:-1],
            *recipe[1:],
            depth,
            init,
            context,
            self.timeout,
            *self.dataset._assigned_values(),
        ]
        if pool is not None and not _handover.are_same(self._pool_was_given, given):
            pool.stop()
        if pool is None or not pool.is_usable:
            seed = hash(tuple(self.dataset._core.selected.salts(consumer.seed)))
            task = Task(self.dataset, recipe.batches, self.num_workers, depth, init, seed)
            pool = Pool(consumer, task, context or multiprocessing.get_context(), self.timeout)
            self._pool, self._pool_was_given = (
                (pool, given) if self.persistent_workers else (None, [])
            )
        return pool.begin(is_last=not self.persistent_workers)


def _device(_name: str, device: torch.device | str | int | None) -> torch.device | None:
    try:
        if device is None:
            return None
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f"device={_arguments.shown(device)} is not one of PyTorch's") from None


def _function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be callable, not {_arguments.shown(value)}")
    return value


def _no_sampler(name: str, value: Any) -> None:
    if value is not None:
        raise ConfigError(f"the dataset decides the order: pass shuffle=True, and no {name}")


# For the loader's attributes, whether they are arguments or are assigned later.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "shuffle": _arguments.optional_flag,
    "num_workers": functools.partial(_arguments.integer, least=0),
    "prefetch_factor": functools.partial(_arguments.optional_integer, least=1, most=_MAX_DEPTH),
    "threads": _cpus.check_threads,
    "device": _device,
    **dict.fromkeys(("batch_transform", "device_transform"), _function),
}


class _Sampler:
    def __init__(self, loader: StreamingDataLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        # Lightning's numbers are not the data's: they also count epochs that were cut short.
        if (fit := _lightning.starting_epoch()) is not None:
            fit.restore_loaders()
            core = self._loader.dataset._core
            order = core.order(self._loader._consumer(), is_reading=True)
            next_pass = core.cursor.next_pass
            fit.align(next_pass, order, next_pass.resume_point(order).position)
        # Fabric counts from 0 again after a state is loaded.
        elif not (_lightning.is_evaluating() or _lightning.is_fabric_starting_pass()):
            self._loader.set_epoch(epoch)


class _Pass:
    _timer: PassTimer

    def __init__(self, loader: StreamingDataLoader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None
        # Until it has been asked for a second batch.
        self._look: ActivePass | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            return self._first()
        if self._look is not None:
            self._look.count()
            self._look.look = None
            self._look = None
        timer = self._timer
        timer.waiting_since = asked = time.perf_counter()
        try:
            batch = next(self._batches)
        except StopIteration:
            timer.note_end()
            self._loader.dataset._core.cursor.end_loop()
            raise
        finally:
            timer.waiting_since = None
        timer.latest = time.perf_counter()
        timer.waits.append(wait := timer.latest - asked)
        timer.waited += wait
        timer.batches += 1
        return batch

    def _first(self) -> Any:
        loader, consumer = self._loader, self._loader._consumer()
        if (fit := consumer.trainer.fit) is not None:
            fit.restore_loaders()
            if fit.is_epoch_spent:
                raise StopIteration
        self._timer = loader._timer = PassTimer()
        self._timer.waiting_since = time.perf_counter()
        with loader.dataset._core.cursor.making_first_batch(consumer) as begun:
            received = None
            try:
                self._batches, received = loader._start(consumer, begun)
                for _ in range(loader._skipped - consumer.skipped_steps):
                    next(self._batches)
                return next(self._batches)
            # Also if it fails, because the loop may catch that and go on.
            finally:
                self._timer.note_first(begun[-1] if begun else None, received)
                if begun:
                    self._look, begun[-1].look = begun[-1], weakref.ref(self)
