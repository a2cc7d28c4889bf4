"""A streaming data loader for multi-GPU PyTorch, on job-scoped shared memory."""

import importlib
from typing import TYPE_CHECKING

from shmstream._native import VERSION as _VERSION
from shmstream.cleanup import clean_stale_shared_memory
from shmstream.errors import ShmStreamError

if TYPE_CHECKING:
    from shmstream._columns._images import CenterCrop, Normalize, RandomResizedCrop, Resize
    from shmstream._columns._ragged import Concat, Pack, Pad
    from shmstream._columns._tokens import TokensLoader
    from shmstream._convert._optimizing import optimize
    from shmstream._dataset._combined import CombinedStreamingDataset
    from shmstream._dataset._dataset import StreamingDataset
    from shmstream._dataset._local import LocalDataset
    from shmstream._dataset._subset import train_test_split
    from shmstream._integrations._dcp import state_from_dcp
    from shmstream._loader._loader import StreamingDataLoader
    from shmstream._reader._lengths import record_lengths
    from shmstream._reader._stream import Stream
    from shmstream._trainer._mixin import TrainerMixin
    from shmstream._writing._merge import merge_index
    from shmstream._writing._writer import MDSWriter

__version__ = _VERSION
__all__ = [
    "CenterCrop",
    "CombinedStreamingDataset",
    "Concat",
    "LocalDataset",
    "MDSWriter",
    "Normalize",
    "Pack",
    "Pad",
    "RandomResizedCrop",
    "Resize",
    "ShmStreamError",
    "Stream",
    "StreamingDataLoader",
    "StreamingDataset",
    "TokensLoader",
    "TrainerMixin",
    "clean_stale_shared_memory",
    "merge_index",
    "optimize",
    "record_lengths",
    "state_from_dcp",
    "train_test_split",
]

# Imported on first use, so that the commands need neither torch nor numpy.
_MODULES = {
    **dict.fromkeys(("CenterCrop", "Normalize", "RandomResizedCrop", "Resize"), "_columns._images"),
    "CombinedStreamingDataset": "_dataset._combined",
    "Concat": "_columns._ragged",
    "LocalDataset": "_dataset._local",
    "MDSWriter": "_writing._writer",
    "Pack": "_columns._ragged",
    "Pad": "_columns._ragged",
    "Stream": "_reader._stream",
    "StreamingDataLoader": "_loader._loader",
    "StreamingDataset": "_dataset._dataset",
    "TokensLoader": "_columns._tokens",
    "TrainerMixin": "_trainer._mixin",
    "merge_index": "_writing._merge",
    "optimize": "_convert._optimizing",
    "record_lengths": "_reader._lengths",
    "state_from_dcp": "_integrations._dcp",
    "train_test_split": "_dataset._subset",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "base":
            return importlib.import_module(f"{__name__}.base")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
