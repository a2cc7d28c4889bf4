"""Accelerate, and so the Transformers Trainer, split a DataLoader's stream among ranks themselves.

Splitting it here as well would silently deliver one rank's share to all of them together.
"""

import sys

from shmstream._dataloader import caller
from shmstream.errors import ConfigError

_MODULE = "accelerate.data_loader"


def is_dispatching(explicit: tuple[int, int] | None) -> bool:
    """Whether the caller is Accelerate's default loader, whose rank 0 reads for everyone."""
    module = sys.modules.get(_MODULE)
    if not module or caller(module.DataLoaderDispatcher, "__init__", "__iter__", "__len__") is None:
        return False
    if module.PartialState().num_processes == 1:
        return False
    if explicit not in (None, (0, 1)):
        raise ConfigError(
            "Accelerate splits this dataset among the ranks itself: remove rank= and world_size="
        )
    return True


def check_not_split_again(world_size: int) -> None:
    module = sys.modules.get(_MODULE)
    if module and world_size > 1 and caller(module.IterableDatasetShard, "__iter__") is not None:
        raise ConfigError(
            "with dispatch_batches=False, Accelerate would split this rank's share again and lose "
            "the rest: use StreamingDataLoader(dataset, batch_size) in place of DataLoader"
        )
