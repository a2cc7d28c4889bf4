"""Accelerate, and so the Transformers Trainer, split a DataLoader's stream among ranks themselves.

Splitting it here as well would silently deliver one rank's share to all of them together.
"""

import sys
from typing import Any

from shmstream._dataloader import caller
from shmstream.errors import ConfigError

_MODULE = "accelerate.data_loader"
_SKIPPED = "_shmstream_skip_batches"


def _calling(class_name: str, *method_names: str) -> Any:
    module = sys.modules.get(_MODULE)
    return module and caller(getattr(module, class_name), *method_names)


def batches_per_step(explicit: tuple[int, int] | None, replication: int) -> int | None:
    """If the caller is Accelerate's default loader, whose rank 0 reads for everyone."""
    loader = _calling("DataLoaderDispatcher", "__init__", "__iter__", "__len__")
    if loader is None or (processes := sys.modules[_MODULE].PartialState().num_processes) == 1:
        return None
    if explicit not in (None, (0, 1)) or replication > 1:
        raise ConfigError(
            "Accelerate splits this dataset among the ranks itself: remove rank= and world_size=, "
            "process_group= and replication="
        )
    # Its constructor has yet to set these.
    is_one_batch = vars(loader).get("split_batches") or vars(loader).get("submesh_tp")
    return 1 if is_one_batch else int(processes)


def check_not_split_again(world_size: int) -> None:
    if world_size > 1 and _calling("IterableDatasetShard", "__iter__") is not None:
        raise ConfigError(
            "with dispatch_batches=False, Accelerate would split this rank's share again and lose "
            "the rest: use StreamingDataLoader(dataset, batch_size) in place of DataLoader"
        )


def is_reading_ahead() -> bool:
    kinds = ("DataLoaderDispatcher", "DataLoaderShard")
    return any(_calling(kind, "__iter__") is not None for kind in kinds)


def take_skipped_steps(steps: int) -> int:
    """Takes over what `skip_first_batches` would read and discard, of a pass with so many steps."""
    loader = _calling("DataLoaderDispatcher", "__iter__")
    if loader is None:
        return 0
    wanted: int = vars(loader).setdefault(_SKIPPED, loader.skip_batches)
    # It pads a short last step from the first that it reads, which must be whole.
    taken = max(min(wanted, steps - 2), 0)
    loader.skip_batches = wanted - taken
    return taken
