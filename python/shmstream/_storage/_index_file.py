"""`index.json`, whose presence is what makes a dataset complete, and the names around it."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

NAME = "index.json"
# Marks a write from its start until its index is there. Beside an index it counts only if it has
# content, because a role that cannot delete leaves it empty.
UNFINISHED_NAME = "index.json.unfinished"
# Likewise for a dataset that is written in parts. It counts only if it has content.
PLAN_NAME = "parts.unfinished"
# Shards that are written beside others have a random tag, so that no name is used twice.
SHARD_NAME = re.compile(r"shard\.\d{5,}(\.[0-9a-f]{8})?\.mds(\.(br|bz2|gz|snappy|zstd))?")
PART_NAME = re.compile(r"part-(\d{5,})")
VERSION = 2
# Says how the columns make a sample. MosaicML's reader passes over it.
EXTRA_KEY = "shmstream"
# What reading a JSON file of another shape raises.
SHAPE_ERRORS = (AttributeError, KeyError, RecursionError, TypeError, ValueError)

Entries = list[dict[str, Any]]


def encode(shards: Entries, extra: dict[str, Any]) -> bytes:
    index = {"shards": shards, "version": VERSION} | ({EXTRA_KEY: extra} if extra else {})
    return json.dumps(index, sort_keys=True).encode()


def decode(content: bytes) -> tuple[Entries, dict[str, Any]]:
    """The shards and the extra. It raises one of `SHAPE_ERRORS` unless it is an MDS index."""
    index = json.loads(content)
    if index["version"] != VERSION:
        raise ValueError(f"its version is {index['version']!r}")
    shards = list(index["shards"])
    listed_files(shards)
    return shards, dict(index.get(EXTRA_KEY, {}))


def is_litdatas(content: bytes) -> bool:
    try:
        index = json.loads(content)
        return "config" in index and all("filename" in chunk for chunk in index["chunks"])
    except SHAPE_ERRORS:
        return False


def files_of(shard: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    yield shard["raw_data"]
    yield from filter(None, map(shard.get, ("zip_data", "raw_meta", "zip_meta")))


def listed_files(shards: Iterable[Mapping[str, Any]]) -> set[str]:
    return {posixpath.normpath(file["basename"]) for shard in shards for file in files_of(shard)}
