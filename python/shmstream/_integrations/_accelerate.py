"""Everything that relies on the private parts of Accelerate.

It rebuilds a DataLoader, and splits its stream among the ranks. If the dataset split itself as
well, most of the samples would silently be lost. So one of the two gives way:

- By default, rank 0 reads for all ranks, and the dataset does not split itself.
- With `dispatch_batches=False`, each rank would read everything and keep a part. That is turned
  off if the dataset can split itself in the same way. Behind a wrapper, the dataset gives way.
- A `StreamingDataLoader` is not rebuilt.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from shmstream._integrations._consumer import Consumer, Trainer
from shmstream._integrations._private import is_calling, relying_on, require
from shmstream._integrations._stack import caller
from shmstream._integrations._wrappers import find_datasets
from shmstream.errors import IntegrationError

_MODULE = "accelerate.data_loader"
_SKIPPED = "_shmstream_skip_batches"
_NAMES = (
    "DataLoaderAdapter",
    "DataLoaderDispatcher.__iter__",
    "DataLoaderShard.__iter__",
    "GradientState._add_dataloader",
    "GradientState._remove_dataloader",
    "IterableDatasetShard.__iter__",
    "IterableDatasetShard.set_epoch",
    "SkipDataLoader",
)


def _module() -> Any:
    require("accelerate", "1.0", *(f"{_MODULE}.{name}" for name in _NAMES))
    return sys.modules[_MODULE]


def _calling(class_name: str, *method_names: str) -> Any:
    return caller(getattr(_module(), class_name), *method_names)


@relying_on("accelerate")
def find_trainer(core: Any, has_loader: bool) -> Trainer:
    """What Accelerate does around this call to the dataset with this core, in a rank."""
    if _MODULE not in sys.modules:
        return Trainer()
    if not is_calling(_MODULE):
        is_main = threading.current_thread() is threading.main_thread()
        return Trainer() if is_main else _on_another_thread(core, has_loader)
    dispatcher = _calling("DataLoaderDispatcher", "__init__", "__iter__", "__len__")
    loader = dispatcher
    if loader is None:
        loader = _calling("DataLoaderShard", "__init__", "__iter__")
    shard = _calling("IterableDatasetShard", "__len__", "set_epoch", "__iter__")
    if shard is None and _is_shard(getattr(loader, "dataset", None)):
        shard = loader.dataset
    if shard is not None:
        _turn_off(shard, core)
    trainer = Trainer(merged=_parts(shard if dispatcher is None else dispatcher))
    if loader is None or _calling("DataLoaderAdapter", "__iter__") is None:
        return trainer
    if dispatcher is None:
        _read_directly(loader, core)
    # The batches of a loader inside a wrapper are not those that it skips.
    is_direct = Consumer(loader.dataset).reads(core)
    take = functools.partial(_take_skipped_steps, loader) if is_direct else None
    return trainer._replace(reads_ahead=True, take_skipped_steps=take)


@relying_on("accelerate")
def is_splitting() -> bool:
    """Whether the caller hands out parts of what it gets. A forked worker has the rank's frames."""
    return is_calling(_MODULE) and bool(
        _parts(_calling("IterableDatasetShard", "__iter__"))
        or _parts(_calling("DataLoaderDispatcher", "__iter__"))
    )


def _is_shard(dataset: Any) -> bool:
    return isinstance(dataset, _module().IterableDatasetShard)


def _parts(splitter: Any) -> int | None:
    """How many batches make a step, if this dispatcher or shard splits its stream among ranks."""
    if _is_shard(splitter):
        return int(splitter.num_processes) if splitter.num_processes > 1 else None
    if not isinstance(splitter, _module().DataLoaderDispatcher):
        return None
    if (processes := _module().PartialState().num_processes) == 1:
        return None
    # Its constructor has yet to set these.
    is_one_batch = vars(splitter).get("split_batches") or vars(splitter).get("submesh_tp")
    return 1 if is_one_batch else int(processes)


def _turn_off(shard: Any, core: Any) -> None:
    """Makes a shard pass everything on, if its dataset takes the same share by itself."""
    has_begun = _calling("IterableDatasetShard", "__iter__") is shard
    if has_begun or not Consumer(shard.dataset).reads_plainly(core):
        return
    own = core.identity.ranks(is_reading=False, merged=None)
    if (own.rank, own.world_size) == (shard.process_index, shard.num_processes):
        shard.process_index, shard.num_processes = 0, 1
        shard.batch_size, shard.split_batches = 1, False


def _read_directly(loader: Any, core: Any) -> None:
    """Takes a shard that is turned off out of its loader, which can then skip without reading."""
    dataset = loader.dataset
    if _is_shard(dataset) and _parts(dataset) is None:
        dataset = dataset.dataset
    if not Consumer(dataset).reads_plainly(core):
        return
    # `gather_for_metrics` would cut all ranks' last batches to the size of one.
    loader.remainder = 0
    # A state must fit the loader that the next launch builds, which has the shard.
    if not loader.use_stateful_dataloader:
        vars(loader.base_dataloader)["dataset"] = dataset


def _take_skipped_steps(loader: Any, steps: int) -> int:
    """Takes over what `skip_first_batches` would read and discard, of a pass with so many steps."""
    with relying_on("accelerate"):
        wanted: int = vars(loader).setdefault(_SKIPPED, loader.skip_batches)
    # It pads a short last step from the first that it reads, which must be whole.
    taken = max(min(wanted, steps - 2), 0)
    loader.skip_batches = wanted - taken
    return taken


def _on_another_thread(core: Any, has_loader: bool) -> Trainer:
    """The thread may be a wrapper's, and its stack does not show the loader around that."""
    for splitter in () if has_loader else _open_splitters():
        if find_datasets(splitter.dataset, [core]):
            return Trainer(merged=_parts(splitter), reads_ahead=True)
    return Trainer(splits_again=lambda: bool(_open_splitters()))


@relying_on("accelerate")
def _open_splitters() -> list[Any]:
    """The dispatchers and shards, in loops that are under way, whose datasets may use threads."""
    loaders = filter(lambda each: each is not None, _module().GradientState().dataloader_references)
    splitters = [each.dataset if _is_shard(each.dataset) else each for each in loaders]
    return [each for each in splitters if _parts(each) and _may_use_threads(each.dataset)]


def _may_use_threads(dataset: Any) -> bool:
    if hasattr(dataset, "_core"):
        return bool(dataset._overrides("__iter__"))
    return isinstance(dataset, IterableDataset)


class KeptLoader:
    """A base for a DataLoader that Accelerate must not replace with a plain one."""

    # `prepare` returns such a loader as it is.
    _is_accelerate_prepared = True
    _without_first: Callable[[int], Any]

    @property
    def dataset(self) -> Any:
        # Accelerate has no hook for its rebuilding, which begins by reading this attribute.
        if (frame := sys._getframe(1)).f_globals.get("__name__") == _MODULE:
            _before_rebuilding(frame.f_code.co_name)
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset


def _before_rebuilding(function_name: str) -> None:
    if function_name != "skip_first_batches":
        raise IntegrationError(
            f"Accelerate's {function_name}() would replace a StreamingDataLoader with a plain "
            "DataLoader: use the loader as it is, because it reads only this rank's share"
        )
    _module().SkipDataLoader.__new__ = staticmethod(_new_skipping_loader)


def _new_skipping_loader(kind: type, *_arguments: Any, **options: Any) -> Any:
    """Makes the result of `skip_first_batches`. That of any other loader stays as it was."""
    original = sys._getframe(1).f_locals.get("dataloader")
    if not isinstance(original, KeptLoader):
        return object.__new__(kind)
    with relying_on("accelerate"):
        batches = options["skip_batches"]
    return original._without_first(batches)


@contextlib.contextmanager
def open_loop(loader: Any) -> Iterator[None]:
    """Lets Accelerate see the loader's `end_of_dataloader` and `remainder`, as with its own."""
    state = _module().GradientState()
    state._add_dataloader(loader)
    try:
        yield
    finally:
        state._remove_dataloader(loader)
