"""What a dataset says of its stored data, mostly under MosaicML's names."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstream._epochs._core import Core


class Computed:
    """Computed when it is read. A subclass may have an attribute of its own by that name."""

    def __init__(self, compute: Callable[["StoredCounts"], Any]) -> None:
        self._compute = compute

    def __get__(self, dataset: "StoredCounts | None", _owner: type) -> Any:
        return self if dataset is None else self._compute(dataset)


class StoredCounts:
    _core: Core
    _runs_python_per_sample: Callable[[], bool]

    @Computed
    def num_streams(self) -> int:
        return len(self._core.selected.sizes)

    @Computed
    def samples_per_stream(self) -> NDArray[np.int64]:
        return np.array(self._core.selected.sizes)

    @Computed
    def shards_per_stream(self) -> NDArray[np.int64]:
        reader = self._core.selected.shards.reader
        return np.array([reader.shard_count(stream) for stream in range(self.num_streams)])

    @Computed
    def num_shards(self) -> int:
        return int(self.shards_per_stream.sum())

    @Computed
    def samples_per_shard(self) -> NDArray[np.int64]:
        streams = map(self._core.selected.shards.reader.shard_sizes, range(self.num_streams))
        return np.array([samples for sizes in streams for samples, _ in sizes])

    @Computed
    def stream_per_shard(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(self.num_streams), self.shards_per_stream)

    @Computed
    def classes(self) -> list[str]:
        """Of a folder, by label."""
        first, *others = map(self._core.selected.shards.reader.classes, range(self.num_streams))
        if not first or any(other != first for other in others):
            raise AttributeError("only folders with the same directories have classes")
        return first

    @Computed
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}
