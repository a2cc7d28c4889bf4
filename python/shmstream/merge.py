"""Joining datasets that were written in parallel."""

import functools
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from shmstream import _index_file, _lengths, _location, _output
from shmstream._arguments import PathLike
from shmstream._index_file import NAME, PLAN_NAME, SHARD_NAME, UNFINISHED_NAME
from shmstream._lengths import Record
from shmstream._location import Url
from shmstream.errors import ConfigError, CorruptDataError, NotFoundError, OutputExistsError

Shards = list[dict[str, Any]]


def merge_index(
    root_or_indexes: PathLike | Sequence[PathLike],
    /,
    out: PathLike | None = None,
    *,
    keep_local: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    download_timeout: float = 60,
) -> None:
    """Writes one index for the datasets in the subdirectories of a directory or URL.

    `merge_index(root)` takes every dataset below `root`, with "part2" before "part10", and refuses
    if one is unfinished. `merge_index(indexes, out)` takes the given `index.json` files, which must
    be below `out`, in the given order. No shard is moved. `keep_local` is accepted for MosaicML's
    sake.
    """
    if isinstance(root_or_indexes, str | os.PathLike) != (out is None):
        raise ConfigError("call merge_index(root) or merge_index(indexes, out)")
    parse = functools.partial(
        _location.parse, storage_options=storage_options, timeout=download_timeout
    )
    with _index_file.storage_errors("merge the indexes"):
        if isinstance(root_or_indexes, str | os.PathLike):
            root = Root(parse("root", root_or_indexes))
            indexes = _topmost_indexes(root)
        else:
            root = Root(parse("out", out or "."))
            indexes = [root.relative(parse("an index", path)) for path in root_or_indexes]
        if not indexes:
            raise NotFoundError(f"there is no {NAME} below {root.place} to merge")
        if root.has(NAME):
            raise OutputExistsError(f"{root.place / NAME} exists: delete it to merge again")
        root.publish(indexes)


class Root:
    """A directory or prefix with datasets below it."""

    def __init__(self, place: Path | Url) -> None:
        self.place = place
        self._bucket = _output.writable(place) if isinstance(place, Url) else None
        self._extras: dict[PurePosixPath, dict[str, Any]] = {}

    @functools.cached_property
    def files(self) -> list[PurePosixPath]:
        if self._bucket is not None:
            return list(map(PurePosixPath, self._bucket.list()))
        path = Path(str(self.place))
        return list(_files_below(path, PurePosixPath(), {path.resolve()}))

    def relative(self, index: Path | Url) -> PurePosixPath:
        path = PurePosixPath(os.path.relpath(str(index), str(self.place)))
        if ".." in path.parts:
            raise ConfigError(f"{index} is not below {self.place}, where the merged index goes")
        return path

    def shards_of(self, index: PurePosixPath) -> Shards:
        """With their names as seen from the root."""
        path, text = self.place / str(index), self.read(index)
        try:
            content = json.loads(text)
            if content["version"] != _index_file.VERSION:
                raise ValueError(f"its version is {content['version']}")
            shards: Shards = list(content["shards"])
            if shards:
                self._extras[index] = dict(content.get(_index_file.EXTRA_KEY, {}))
            for shard in shards:
                for key in ("raw_data", "zip_data", "raw_meta", "zip_meta"):
                    if key == "raw_data" or shard.get(key):
                        shard[key]["basename"] = str(index.parent / shard[key]["basename"])
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise CorruptDataError(f"{path} is not an MDS index: {error!r}") from error
        return shards

    def extra_of(self, index: PurePosixPath) -> dict[str, Any] | None:
        """`None` if it has no samples."""
        return self._extras[index] if self.shards_of(index) else None

    def has(self, name: str) -> bool:
        path = self.place / name
        return path.exists() if isinstance(path, Path) else PurePosixPath(name) in self.files

    def delete(self, name: PurePosixPath) -> None:
        if self._bucket is not None:
            return self._bucket.delete(str(name))
        Path(str(self.place), name).unlink(missing_ok=True)

    def publish(self, indexes: list[PurePosixPath]) -> None:
        parts = [(index, self.shards_of(index)) for index in indexes]
        filled = [index for index, shards in parts if shards]
        extra = self._extras[filled[0]] if filled else {}
        if other := next((index for index in filled if self._extras[index] != extra), None):
            raise ConfigError(
                f"the samples of {self.place / str(other)} differ in their nesting or types from "
                f"those of {self.place / str(filled[0])}: {self._extras[other]} against {extra}"
            )
        lengths = Record.joined([self._lengths(*part) for part in parts])
        if lengths.columns:
            _output.replace(self._bucket or self.place, _lengths.NAME, lengths.encode())
        index = _index_file.encode([shard for _, own in parts for shard in own], extra)
        if self._bucket is not None:
            self._bucket.write(NAME, index)
        else:
            _index_file.IndexDraft(Path(str(self.place))).publish(index)

    def _lengths(self, index: PurePosixPath, shards: Shards) -> Record:
        try:
            return Record.decode(self.read(index.parent / _lengths.NAME), _lengths.sizes_in(shards))
        except (FileNotFoundError, KeyError):
            # Any size marks it as a part whose lengths are unknown.
            return Record([(1, 1)] * len(shards), {})

    def read(self, name: PurePosixPath) -> bytes:
        if self._bucket is not None:
            return self._bucket.read(str(name))
        return Path(str(self.place), name).read_bytes()


def _files_below(root: Path, part: PurePosixPath, visited: set[Path]) -> Iterator[PurePosixPath]:
    for name in sorted(os.listdir(root / part), key=_natural_order):
        path = root / part / name
        if name.startswith("."):
            continue
        # Unlike `is_dir`, this raises for a link to a disk that is not mounted.
        if not stat.S_ISDIR(path.stat().st_mode):
            yield part / name
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            yield from _files_below(root, part / name, visited)


def _topmost_indexes(root: Root) -> list[PurePosixPath]:
    """An index that was merged earlier must cover everything below it."""
    files = [file for file in root.files if not any(part[0] == "." for part in file.parts)]
    if plan := next((file for file in files if file.name == PLAN_NAME), None):
        raise CorruptDataError(
            f"{root.place / str(plan.parent)} is unfinished: run optimize or convert to its end"
        )
    finished = _directories(files, NAME.__eq__)
    begun = _directories(files, lambda name: name == UNFINISHED_NAME or SHARD_NAME.fullmatch(name))
    if begun - finished:
        part = min(begun - finished)
        raise CorruptDataError(
            f"{root.place / str(part)} has no {NAME}: its writer failed or is still at work. "
            "Write that part again, or remove it."
        )

    @functools.cache
    def listed(part: PurePosixPath) -> set[str]:
        return {json.dumps(s["raw_data"], sort_keys=True) for s in root.shards_of(part / NAME)}

    topmost = []
    for part in sorted(finished, key=lambda part: [*map(_natural_order, part.parts)]):
        above = next((parent for parent in part.parents if parent in finished), None)
        if above is None:
            topmost.append(part / NAME)
        elif not listed(part) <= listed(above):
            outer, inner = (root.place / str(each / NAME) for each in (above, part))
            raise CorruptDataError(f"{outer} does not list what {inner} does: delete it first")
    return topmost


def _directories(
    files: Iterable[PurePosixPath], has_name: Callable[[str], object]
) -> set[PurePosixPath]:
    """Those below the root that hold such a file."""
    return {file.parent for file in files if has_name(file.name)} - {PurePosixPath()}


def _natural_order(name: str) -> tuple[list[int | str], str]:
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name
