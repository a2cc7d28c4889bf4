"""A streaming data loader for multi-GPU PyTorch, on job-scoped shared memory."""

import importlib
from typing import TYPE_CHECKING

from shmstream._native import VERSION as _VERSION
from shmstream.cleanup import clean_stale_shared_memory
from shmstream.errors import ShmStreamError

if TYPE_CHECKING:
    from shmstream.combined import CombinedStreamingDataset
    from shmstream.dataset import StreamingDataset
    from shmstream.images import CenterCrop, Normalize, RandomResizedCrop, Resize
    from shmstream.lengths import record_lengths
    from shmstream.loader import StreamingDataLoader
    from shmstream.local import LocalDataset
    from shmstream.merge import merge_index
    from shmstream.optimizing import optimize
    from shmstream.ragged import Concat, Pack, Pad
    from shmstream.stream import Stream
    from shmstream.subset import train_test_split
    from shmstream.tokens import TokensLoader
    from shmstream.writer import MDSWriter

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
    "clean_stale_shared_memory",
    "merge_index",
    "optimize",
    "record_lengths",
    "train_test_split",
]

# Imported on first use, so that the commands need neither torch nor numpy.
_MODULES = {
    **dict.fromkeys(("CenterCrop", "Normalize", "RandomResizedCrop", "Resize"), "images"),
    "CombinedStreamingDataset": "combined",
    "Concat": "ragged",
    "LocalDataset": "local",
    "MDSWriter": "writer",
    "Pack": "ragged",
    "Pad": "ragged",
    "Stream": "stream",
    "StreamingDataLoader": "loader",
    "StreamingDataset": "dataset",
    "TokensLoader": "tokens",
    "merge_index": "merge",
    "optimize": "optimizing",
    "record_lengths": "lengths",
    "train_test_split": "subset",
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
