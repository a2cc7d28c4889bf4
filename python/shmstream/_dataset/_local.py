"""A map-style dataset."""

import copy
from typing import Any

from torch.utils.data import Dataset

from shmstream._dataset._dataset import KEYWORDS, StreamingDataset
from shmstream._dataset._iterators import by_ids
from shmstream._integrations import _peers
from shmstream._order._settings import CHECKS
from shmstream._util import _subclasses
from shmstream._util._arguments import PathLike
from shmstream.errors import ConfigError

# These shape a pass, and here the sampler does that.
_OF_PASSES = {*CHECKS, "epoch_size", "subsample", "max_bad_samples", "pack", "max_tokens"}
_OF_PASSES |= {"ragged", "rank", "world_size", "process_group", "replication"}


class LocalDataset(Dataset[Any]):
    """All of a source's samples by id, for a `DataLoader` that has a sampler.

    Args:
        local: The source, in any format.
        split: A subdirectory of it.
        options: Those of `StreamingDataset` that say how to read, such as `columns`.
    """

    local: PathLike
    split: str | None
    num_samples: int
    _samples: StreamingDataset

    def __init__(self, local: PathLike, split: str | None = None, **options: Any) -> None:
        for name, value in options.items():
            _check_applies(name, value)
        samples = StreamingDataset(local, split=split, rank=0, world_size=1, **options)
        vars(self).update(local=local, split=split, _samples=samples, num_samples=samples.size)

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = name in KEYWORDS and "_samples" in vars(self)
        if is_argument and not _subclasses.attributes_of(self).has(name):
            _check_applies(name, value)
            # A shallow copy of this dataset may have the same samples.
            self._samples = copy.copy(self._samples)
            setattr(self._samples, name, value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._samples!r})"

    @property
    def size(self) -> int:
        return self.num_samples

    def __len__(self) -> int:
        return self.num_samples

    def get_item(self, sample_id: int) -> Any:
        return self._samples[sample_id]

    def __getitem__(self, at: Any) -> Any:
        """One sample. A slice, list or array of ids gives a list."""
        return by_ids(self.get_item, at, self.num_samples)


def _check_applies(name: str, value: Any) -> None:
    if _peers.ALIASES.get(name, name) in _OF_PASSES and value != KEYWORDS[name]:
        raise ConfigError(
            f"{name} has no effect on a LocalDataset, which is only indexed: use a StreamingDataset"
        )
