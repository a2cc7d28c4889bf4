"""Keeps `lengths.npz` with the index that it is of, while both are replaced.

The file is replaced first, and names the last shard of its index. Until the index is replaced too,
readers see that this is not their shard, and find their lengths under `PREVIOUS_NAME`.
"""

import contextlib
import io
import zipfile
from collections.abc import Callable

from shmstream._storage._index_file import Entries
from shmstream._storage._lengths_record import Record

PREVIOUS_NAME = "lengths.previous.npz"


def encode(record: Record, last_shard: str) -> bytes:
    file = io.BytesIO(record.encode())
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = last_shard.encode()
    return file.getvalue()


def last_shard_in(shards: Entries) -> str:
    names = (shard["raw_data"]["basename"] for shard in reversed(shards) if shard.get("samples"))
    return next(names, "none")


def read(read_file: Callable[[str], bytes], name: str, last_shard: str) -> bytes:
    """The content for the index with that last shard. Both give no bytes for a missing file."""
    for candidate in (name, PREVIOUS_NAME):
        # Those of version 0.1.0 name no shard.
        if _shard_named_by(content := read_file(candidate)) in (None, b"", last_shard.encode()):
            return content
    return b""


def is_record(content: bytes) -> bool:
    return _shard_named_by(content) is not None


def _shard_named_by(content: bytes) -> bytes | None:
    # zipfile raises many types for a damaged file.
    with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if {"shards.npy", "columns.npy"} <= set(archive.namelist()):
            return archive.comment
    return None
