"""Joining datasets that were written in parallel."""

import json
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shmstream import _arguments, _index_file
from shmstream._arguments import PathLike
from shmstream.errors import ConfigError, CorruptDataError, NotFoundError, OutputExistsError


def merge_index(
    root_or_indexes: PathLike | Sequence[PathLike],
    /,
    out: PathLike | None = None,
    *,
    keep_local: bool = True,
) -> None:
    """Writes one index for the datasets in a directory's subdirectories. No shard is moved.

    `merge_index(root)` takes every dataset below `root`, with "part2" before "part10", and refuses
    if one is unfinished. `merge_index(indexes, out)` takes the given `index.json` files, which must
    be below `out`, in the given order. `keep_local` is accepted for MosaicML's sake.
    """
    if isinstance(root_or_indexes, str | os.PathLike) != (out is None):
        raise ConfigError("call merge_index(root) or merge_index(indexes, out)")
    with _index_file.storage_errors("merge the indexes"):
        if isinstance(root_or_indexes, str | os.PathLike):
            root = _arguments.local_path("root", root_or_indexes)
            indexes = _indexes_below(root, {root.resolve()})
        else:
            root = _arguments.local_path("out", out or ".")
            indexes = [_arguments.local_path("an index", path) for path in root_or_indexes]
        if not indexes:
            raise NotFoundError(f"there is no {_index_file.NAME} below {root} to merge")
        if (root / _index_file.NAME).exists():
            raise OutputExistsError(f"{root / _index_file.NAME} exists: delete it to merge again")
        shards = [shard for index in indexes for shard in _shards_of(index, root)]
        _index_file.IndexDraft(root).publish(shards)


def _indexes_below(directory: Path, visited: set[Path]) -> list[Path]:
    """The topmost ones. An index that was merged earlier must cover everything below it."""
    indexes = []
    for part in sorted(directory.iterdir(), key=_natural_order):
        if part.name.startswith("."):
            continue
        # Unlike `is_dir`, this raises for a link to a disk that is not mounted.
        if not stat.S_ISDIR(part.stat().st_mode) or part.resolve() in visited:
            continue
        visited.add(part.resolve())
        names = os.listdir(part)
        deeper = _indexes_below(part, visited)
        if _index_file.NAME in names:
            indexes.append(part / _index_file.NAME)
            _check_covers(indexes[-1], deeper)
        elif _index_file.UNFINISHED_NAME in names or any(
            map(_index_file.SHARD_NAME.fullmatch, names)
        ):
            raise CorruptDataError(
                f"{part} has no {_index_file.NAME}: its writer failed or is still at work. "
                "Write that part again, or remove it."
            )
        else:
            indexes += deeper
    return indexes


def _check_covers(index: Path, deeper: list[Path]) -> None:
    def files(path: Path) -> set[str]:
        return {json.dumps(s["raw_data"], sort_keys=True) for s in _shards_of(path, index.parent)}

    listed = files(index) if deeper else set()
    for other in deeper:
        if not files(other) <= listed:
            raise CorruptDataError(f"{index} does not list what {other} does: delete it first")


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], path.name


def _shards_of(index: Path, root: Path) -> list[dict[str, Any]]:
    prefix = Path(os.path.relpath(index.parent, root))
    if ".." in prefix.parts:
        raise ConfigError(f"{index} is not below {root}, where the merged index goes")
    try:
        content = json.loads(index.read_bytes())
        if content["version"] != _index_file.VERSION:
            raise ValueError(f"its version is {content['version']}")
        shards: list[dict[str, Any]] = list(content["shards"])
        for shard in shards:
            for key in ("raw_data", "zip_data", "raw_meta", "zip_meta"):
                if key == "raw_data" or shard.get(key):
                    shard[key]["basename"] = str(prefix / shard[key]["basename"])
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise CorruptDataError(f"{index} is not an MDS index: {error!r}") from error
    return shards
