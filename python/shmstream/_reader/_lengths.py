"""Finding and recording the lengths that `pack` and `max_tokens` need."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shmstream import _native
from shmstream._cluster import _launchers
from shmstream._columns._column_options import PLAIN
from shmstream._reader._shards import Shards
from shmstream._storage import _lengths_file, _lengths_record
from shmstream._storage._directory import Directory
from shmstream._storage._files import Files
from shmstream._storage._lengths_record import Lengths, Record
from shmstream._storage._location import Location, Url, parse
from shmstream._util._arguments import PathLike
from shmstream.errors import AccessError, ConfigError, NotFoundError

# A stream of this size is read in about a second.
_MAX_SCANNED_BYTES = 1 << 28


def record_lengths(
    source: PathLike,
    column: str,
    *,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Reads a dataset once, and writes an array column's lengths beside its index.

    Only data that `MDSWriter` did not write can need this.
    """
    location = Location.of(parse("source", source, storage_options), None, split, Files())
    reader = _joined_reader(Shards.plain(location, [column]))
    record = _recorded(reader, 0)
    columns = {**record.columns, column: _scan(reader, column)}
    content = _lengths_file.encode(record._replace(columns=columns), _last_shard(reader, 0))
    Directory(found_root(reader, 0, location)).write(_file_name(reader, 0), content)


def find_lengths(shards: Shards, stream: int, column: str) -> Lengths:
    record = _recorded(shards.reader, stream)
    if column in record.columns or not record.shard_sizes:
        return np.asarray(record.columns.get(column, []), np.uint32)
    if (stored := shards.reader.stored_lengths(stream)) is not None:
        return stored
    location = shards.locations[stream]
    location = (
        dataclasses.replace(location, files=dataclasses.replace(location.files, block_size=None))
        if shards.column_options.gives_blocks
        else location
    )
    one_column = dataclasses.replace(
        shards, locations=[location], columns=[column], stamps=None, column_options=PLAIN
    )
    reader = _joined_reader(one_column)
    if sum(size for _, size in record.shard_sizes) <= _MAX_SCANNED_BYTES:
        return _scan(reader, column)
    first, varying = reader.get(0, False)[column], one_column.varying_columns
    if column not in varying:
        return np.full(reader.streams[0].samples, len(first), np.uint32)
    sizes = reader.record_sizes(0) if varying == {column} else None
    if sizes is None or (lengths := _lengths_record.from_record_sizes(sizes, first)) is None:
        raise ConfigError(
            f"the lengths of {column!r} in {location} are not recorded, and its shards' tables do "
            f"not give them: call shmstream.record_lengths({str(location)!r}, {column!r}) once"
        )
    return lengths


def _joined_reader(shards: Shards) -> _native.Reader:
    return shards.join(_launchers.find_job())


def _file_name(reader: _native.Reader, stream: int) -> str:
    """Without an index, one directory may hold several datasets."""
    if reader.format(stream) == "mds":
        return _lengths_record.NAME
    return f"lengths-{reader.index_digest(stream):016x}.npz"


def found_root(reader: _native.Reader, stream: int, location: Location) -> Path | Url:
    """Where the files were found."""
    is_above = location.split is not None and reader.root(stream) == str(location.split[1])
    return location.split[1] if location.split and is_above else location.root


def _last_shard(reader: _native.Reader, stream: int) -> str:
    """Empty unless the stream is MDS: in other formats, the file's own name tells the data."""
    count = reader.shard_count(stream) if reader.format(stream) == "mds" else 0
    return reader.shard_files(stream, count - 1)[0] if count else ""


def _recorded(reader: _native.Reader, stream: int) -> Record:
    def read(name: str) -> bytes:
        # S3 refuses to say that an object is missing unless one may list the bucket.
        with contextlib.suppress(NotFoundError, AccessError):
            return reader.read_file(stream, name)
        return b""

    content = _lengths_file.read(read, _file_name(reader, stream), _last_shard(reader, stream))
    return Record.decode(content, reader.shard_sizes(stream))


def _scan(reader: _native.Reader, column: str) -> Lengths:
    count = reader.streams[0].samples
    try:
        return np.fromiter((reader.get(n, False)[column].shape[0] for n in range(count)), np.uint32)
    except (AttributeError, IndexError):
        raise ConfigError(f"column {column!r} has no lengths: it is not an array") from None
