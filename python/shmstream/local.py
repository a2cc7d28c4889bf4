"""A map-style dataset."""

from typing import Any

from torch.utils.data import Dataset

from shmstream._arguments import PathLike
from shmstream._iterators import by_ids
from shmstream.dataset import StreamingDataset


class LocalDataset(Dataset[Any]):
    """All of a source's samples by id, for a `DataLoader` that has a sampler.

    Args:
        local: The source, in any format.
        split: A subdirectory of it.
        options: Those of `StreamingDataset` that say how to read, such as `columns`.
    """

    def __init__(self, local: PathLike, split: str | None = None, **options: Any) -> None:
        self.local = local
        self.split = split
        self._samples = StreamingDataset(local, split=split, rank=0, world_size=1, **options)
        self.num_samples = self._samples.num_samples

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
