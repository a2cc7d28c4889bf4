"""The lengths of a stream's arrays, without reading the arrays."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmstream import _native
from shmstream._storage import _npy

NAME = "lengths.npz"

Lengths = NDArray[np.uint32]


class Record(NamedTuple):
    """The content of that file."""

    # The samples and the bytes in each shard, which tell whether it is of this data.
    shard_sizes: list[tuple[int, int]]
    columns: Mapping[str, ArrayLike]

    @classmethod
    def decode(cls, content: bytes, shard_sizes: Sequence[tuple[int, int]]) -> Self:
        """It has no columns if the file is damaged or of other shards."""
        sizes = [(samples, size) for samples, size in shard_sizes if samples]
        total, columns = sum(samples for samples, _ in sizes), {}
        try:
            # `encode` does not compress.
            stored = _npy.load_archive(content, max_bytes=len(content))
            if np.array_equal(stored["shards"], sizes):
                names = enumerate(map(str, stored["columns"]))
                columns = {name: stored[str(at)].astype(np.uint32) for at, name in names}
        # NumPy and zipfile raise many types for a damaged file.
        except Exception:
            columns = {}
        stored_bytes = sum(size for _, size in sizes)
        possible = {
            name: lengths
            for name, lengths in columns.items()
            if lengths.shape == (total,) and lengths.sum(dtype=np.uint64) <= stored_bytes
        }
        return cls(sizes, possible)

    @classmethod
    def joined(cls, records: Sequence[Self]) -> Self:
        filled = [record for record in records if record.shard_sizes]
        names = [
            name
            for name in (filled or records)[0].columns
            if all(name in r.columns for r in filled)
        ]
        columns = {name: np.concatenate([r.columns[name] for r in filled]) for name in names}
        return cls([pair for record in filled for pair in record.shard_sizes], columns)

    def encode(self) -> bytes:
        arrays: dict[str, Any] = {"shards": self.shard_sizes, "columns": list(self.columns)}
        for at, lengths in enumerate(map(np.asarray, self.columns.values())):
            arrays[str(at)] = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()


def sizes_in(shards: Iterable[Mapping[str, Any]]) -> list[tuple[int, int]]:
    """Of an index's entries."""
    return [(shard["samples"], shard["raw_data"]["bytes"]) for shard in shards]


def from_record_sizes(sizes: Lengths, first: NDArray[Any]) -> Lengths | None:
    """If the column is the only one of varying size, and its arrays are otherwise like `first`."""
    step = first.dtype.itemsize * int(np.prod(first.shape[1:]))

    def header_bytes(length: int) -> int:
        return len(_native.array_header(first.dtype.name, (length, *first.shape[1:]), False))

    values = sizes.astype(np.int64) - (int(sizes[0]) - header_bytes(len(first)) - first.nbytes)
    lengths = np.full(len(sizes), -1)
    # The header grows with the length.
    for least, most in [(0, 2**8), (2**8, 2**16), (2**16, 2**32)]:
        length, rest = np.divmod(values - header_bytes(least), step or 1)
        np.copyto(lengths, length, where=(rest == 0) & (least <= length) & (length < most))
    return lengths.astype(np.uint32) if step and lengths.min() >= 0 else None
