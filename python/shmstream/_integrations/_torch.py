"""Everything that relies on the private parts of PyTorch's DataLoader.

PyTorch tells a dataset neither the loader's batch size nor when the rank starts a pass, so the
loader's objects are found on the call stack.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shmstream._integrations._consumer import CALL, Consumer
from shmstream._integrations._private import relying_on, require
from shmstream._integrations._stack import caller

# A method that is gone would not be found on the stack, and epochs would repeat in silence.
require(
    "torch",
    "2.6",
    "torch.utils.data.DataLoader._get_iterator",
    "torch.utils.data._utils.collate.collate_tensor_fn",
    "torch.utils.data._utils.collate.default_collate_fn_map",
    "torch.utils.data._utils.fetch._BaseDatasetFetcher.fetch",
    "torch.utils.data._utils.worker._worker_info",
    "torch.utils.data._utils.worker._worker_loop",
    "torch.utils.data.dataloader._BaseDataLoaderIter.__next__",
    "torch.utils.data.dataloader._BaseDataLoaderIter._next_data",
    "torch.utils.data.dataloader._BaseDataLoaderIter._reset",
)

from torch.utils.data._utils import collate as _torch_collate  # noqa: E402
from torch.utils.data._utils import worker as _torch_worker  # noqa: E402
from torch.utils.data._utils.fetch import _BaseDatasetFetcher  # noqa: E402
from torch.utils.data.dataloader import _BaseDataLoaderIter  # noqa: E402

_T = TypeVar("_T")

# Its `workers` are the `OwnWorkers` that this thread is starting.
_starting = threading.local()


@relying_on("torch")
def _describe(iterator: _BaseDataLoaderIter) -> Consumer:
    batch_size = getattr(iterator._index_sampler, "batch_size", None)
    is_in_order = getattr(iterator, "_in_order", True)
    return Consumer(
        iterator._dataset, batch_size, iterator._drop_last, iterator._num_workers, is_in_order
    )


def iterating_loader() -> Consumer | None:
    """The DataLoader, without workers, that is asking for data."""
    iterator = caller(_BaseDataLoaderIter, "__init__", "__next__")
    return None if iterator is None else _describe(iterator)


def measuring_loader() -> Consumer | None:
    """The DataLoader that is asking for its dataset's length."""
    loader = caller(DataLoader, "__len__")
    return None if loader is None else Consumer(loader.dataset, loader.batch_size)


def at_end_of_loop(callback: Callable[[], None]) -> None:
    """Calls back when the DataLoader, without workers, that is asking for data has no more."""
    if (iterator := caller(_BaseDataLoaderIter, "__init__", "__next__")) is not None:
        Workers(iterator).after_each_fetch(lambda has_batch: None if has_batch else callback())


def is_restoring() -> bool:
    """Whether the caller is the iterator of torchdata's `StatefulDataLoader`, loading a state."""
    return caller(_BaseDataLoaderIter, "load_state_dict") is not None


def is_saving() -> bool:
    return caller(_BaseDataLoaderIter, "state_dict") is not None


def state_for_workers() -> object:
    """What a `StatefulDataLoader` is about to give the workers that it starts."""
    return getattr(caller(DataLoader, "_get_iterator"), "next_iter_state", None)


def replays_steps(state: Any) -> bool:
    """Whether a `StatefulDataLoader` will read and discard batches, to get from its workers' states
    to where it was saved."""
    return bool(state.get("_steps_since_snapshot", True))


def worker_pass() -> object | None:
    """An object that is the same throughout one pass of this worker, and new in the next."""
    own = getattr(get_worker_info(), "current_pass", None)
    return own or caller(_BaseDatasetFetcher, "__init__", "fetch")


@relying_on("torch")
def batch_in_progress() -> int:
    """The number, in the loader's pass, of the batch that this worker is making."""
    info, frame = get_worker_info(), sys._getframe(1)
    if info is not None and (call := CALL.get()) is not None:
        return call.batches * info.num_workers + info.id
    if caller(_BaseDatasetFetcher, "fetch") is None:
        return 0
    while frame.f_code.co_name != "_worker_loop" and frame.f_back is not None:
        frame = frame.f_back
    return int(frame.f_locals["idx"])


class _Token:
    """An object that can be referred to weakly."""


def begin_worker_pass(number: int, workers: int, seed: int, dataset: Any) -> None:
    """Makes `get_worker_info` work in one of `StreamingDataLoader`'s own workers."""
    info = SimpleNamespace(id=number, num_workers=workers, seed=seed, dataset=dataset)
    info.current_pass = _Token()
    _torch_worker._worker_info = info  # type: ignore[assignment]
    if _torch_collate.default_collate_fn_map[Tensor] is _torch_collate.collate_tensor_fn:
        _torch_collate.default_collate_fn_map[Tensor] = _stack_privately


def _stack_privately(batch: Any, **options: Any) -> Any:
    """In a worker, `default_collate` would make a new shared segment for every tensor."""
    info, _torch_worker._worker_info = _torch_worker._worker_info, None
    try:
        return _torch_collate.collate_tensor_fn(batch, **options)
    finally:
        _torch_worker._worker_info = info


class OwnWorkers:
    """What `Workers` is for a DataLoader, for the workers of a `StreamingDataLoader`."""

    makes_passes = True

    def __init__(self, consumer: Consumer) -> None:
        self.consumer = consumer
        self.attachment: Any = None
        self.begin_again: Callable[[], None] = lambda: None
        self.note_fetch: Callable[[bool], None] = lambda _: None

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        _starting.workers = self
        try:
            yield
        finally:
            _starting.workers = None

    def before_each_later_pass(self, callback: Callable[[], None]) -> None:
        self.begin_again = callback

    def after_each_fetch(self, callback: Callable[[bool], None]) -> None:
        self.note_fetch = callback


class Workers:
    """The rank's side of a DataLoader iterator with workers.

    It refers to the iterator weakly, because dropping the iterator is what stops its workers.
    """

    def __init__(self, iterator: _BaseDataLoaderIter) -> None:
        self._iterator = weakref.ref(iterator)
        self._class = type(iterator)
        self.consumer = _describe(iterator)
        self.makes_passes = isinstance(self.consumer.dataset, IterableDataset)

    @classmethod
    def attached(cls, create: "Callable[[Workers | OwnWorkers], _T]") -> _T | None:
        """What `create` made, once, for the iterator that is now starting its workers."""
        own: OwnWorkers | None = getattr(_starting, "workers", None)
        if own is not None and not get_worker_info():
            # Weakly, because dropping them is what stops them.
            made: _T = own.attachment or create(weakref.proxy(own))
            own.attachment = made
            return made
        # A forked worker still has its parent's frames.
        iterator = None if get_worker_info() else caller(_BaseDataLoaderIter, "__init__")
        if iterator is None or _describe(iterator).workers == 0:
            return None
        if "_shmstream" not in vars(iterator):
            vars(iterator)["_shmstream"] = create(cls(iterator))
        attached: _T = vars(iterator)["_shmstream"]
        return attached

    def before_each_later_pass(self, callback: Callable[[], None]) -> None:
        """Calls back before persistent workers are told to start again."""

        def reset(loader: Any, first_iter: bool = False, **options: Any) -> None:
            iterator: Any = self._iterator()
            if not first_iter:
                callback()
            self._class._reset(iterator, loader, first_iter, **options)

        vars(self._iterator())["_reset"] = reset

    def after_each_fetch(self, callback: Callable[[bool], None]) -> None:
        """Calls back with whether there was a batch, before the loop gets it."""

        def next_data() -> Any:
            iterator: Any = self._iterator()
            try:
                batch: Any = self._class._next_data(iterator)
            except StopIteration:
                callback(False)
                raise
            callback(True)
            return batch

        vars(self._iterator())["_next_data"] = next_data
