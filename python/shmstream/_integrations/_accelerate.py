"""Accelerate, and so the Transformers Trainer, split a DataLoader's stream among ranks themselves.

Splitting it here as well would silently deliver one rank's share to all of them together.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from shmstream._util._stack import caller

_MODULE = "accelerate.data_loader"
_SKIPPED = "_shmstream_skip_batches"


def _calling(class_name: str, *method_names: str) -> Any:
    module = sys.modules.get(_MODULE)
    return module and caller(getattr(module, class_name), *method_names)


def batches_per_step() -> int | None:
    """If the caller is Accelerate's default loader, whose rank 0 reads for everyone."""
    loader = _calling("DataLoaderDispatcher", "__init__", "__iter__", "__len__")
    if loader is None or (processes := sys.modules[_MODULE].PartialState().num_processes) == 1:
        return None
    # Its constructor has yet to set these.
    is_one_batch = vars(loader).get("split_batches") or vars(loader).get("submesh_tp")
    return 1 if is_one_batch else int(processes)


def is_splitting() -> bool:
    """Whether the caller keeps only this rank's share of the samples."""
    return _calling("IterableDatasetShard", "__iter__") is not None


def is_reading_ahead() -> bool:
    kinds = ("DataLoaderDispatcher", "DataLoaderShard")
    return any(_calling(kind, "__iter__") is not None for kind in kinds)


def skipped_steps_taker() -> Callable[[int], int] | None:
    loader = _calling("DataLoaderDispatcher", "__iter__")
    return None if loader is None else functools.partial(_take_skipped_steps, loader)


def _take_skipped_steps(loader: Any, steps: int) -> int:
    """Takes over what `skip_first_batches` would read and discard, of a pass with so many steps."""
    wanted: int = vars(loader).setdefault(_SKIPPED, loader.skip_batches)
    # It pads a short last step from the first that it reads, which must be whole.
    taken = max(min(wanted, steps - 2), 0)
    loader.skip_batches = wanted - taken
    return taken
