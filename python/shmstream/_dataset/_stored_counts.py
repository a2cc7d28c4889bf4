"""What a dataset says of its stored data: its columns, and its counts under MosaicML's names."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstream._epochs._core import Core
from shmstream._reader._shards import Shards


class Computed:
    """Computed when it is read. A subclass may have an attribute of its own by that name."""

    def __init__(self, compute: Callable[["StoredCounts"], Any]) -> None:
        self._compute = compute

    def __get__(self, dataset: "StoredCounts | None", _owner: type) -> Any:
        return self if dataset is None else self._compute(dataset)


class StoredCounts:
    _core: Core

    def _shard_readers(self) -> list[Shards]:
        """Its own, or those of a mixture's parts."""
        return [self._core.selected.shards]

    def __repr__(self) -> str:
        if not hasattr(self, "_core"):
            return object.__repr__(self)
        selected, settings = self._core.selected, self._core.settings
        sources = _shortened([repr(str(where)) for where in selected.shards.locations])
        formats = map(selected.shards.reader.format, range(len(selected.sizes)))
        columns = _shortened([f"{name!r}: {kind!r}" for name, kind in _schema(self).items()], 20)
        parts = [
            sources,
            f"format={'+'.join(dict.fromkeys(formats))!r}",
            f"size={sum(selected.sizes)}",
        ]
        if settings.counts != selected.sizes:
            parts.append(f"epoch_size={'inf' if settings.is_endless else sum(settings.counts)}")
        parts += [f"shuffle={settings.shuffle}", f"schema={{{columns}}}"]
        return f"{type(self).__name__}({', '.join(parts)})"

    @Computed
    def schema(self) -> dict[str, str]:
        """The columns that are read, with their types, before any transform."""
        return _schema(self)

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


def _schema(dataset: StoredCounts) -> dict[str, str]:
    """A column whose type differs between files has each of them."""
    types: dict[str, dict[str, None]] = {}
    for shards in dataset._shard_readers():
        stored = [column for schema in shards.reader.schemas() for column in schema]
        if (chosen := shards.request.columns) is not None:
            stored = [column for name in chosen for column in stored if column[0] == name]
        for name, encoding in stored:
            types.setdefault(name, {})[_as_read(shards, name, encoding)] = None
    return {name: " or ".join(found) for name, found in types.items()}


def _as_read(shards: Shards, name: str, encoding: str) -> str:
    options = shards.column_options
    if name in options.images:
        return "ndarray:uint8:3,{},{}".format(*options.images[name].size)
    if name not in options.dtypes:
        return encoding
    (family, *details), wide = encoding.split(":"), options.dtypes[name]
    return ":".join([family, wide, *details[1:]]) if family == "ndarray" else wide


def _shortened(items: list[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + f", and {len(items) - most} more" * (len(items) > most)
