"""What a dataset says of its stored data, mostly under MosaicML's names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from shmstream._passes import Passes


class Fact:
    """Computed when it is read. A subclass may have an attribute of its own by that name."""

    def __init__(self, compute: Callable[["Inventory"], Any]) -> None:
        self._compute = compute

    def __get__(self, dataset: "Inventory | None", _owner: type) -> Any:
        return self if dataset is None else self._compute(dataset)


class Inventory:
    _passes: "Passes"

    @Fact
    def num_streams(self) -> int:
        return len(self._passes.source.sizes)

    @Fact
    def samples_per_stream(self) -> NDArray[np.int64]:
        return np.array(self._passes.source.sizes)

    @Fact
    def shards_per_stream(self) -> NDArray[np.int64]:
        reader = self._passes.source.shards.reader
        return np.array([reader.shard_count(stream) for stream in range(self.num_streams)])

    @Fact
    def num_shards(self) -> int:
        return int(self.shards_per_stream.sum())

    @Fact
    def samples_per_shard(self) -> NDArray[np.int64]:
        streams = map(self._passes.source.shards.reader.shard_sizes, range(self.num_streams))
        return np.array([samples for sizes in streams for samples, _ in sizes])

    @Fact
    def stream_per_shard(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(self.num_streams), self.shards_per_stream)

    @Fact
    def classes(self) -> list[str]:
        """Of a folder, by label."""
        first, *others = map(self._passes.source.shards.reader.classes, range(self.num_streams))
        if not first or any(other != first for other in others):
            raise AttributeError("only folders with the same directories have classes")
        return first

    @Fact
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}
