"""Joining datasets that were written in parallel."""

import functools
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from shmstream._storage import _index_file, _lengths_file, _lengths_record
from shmstream._storage._directory import Directory, parse_output, storage_errors
from shmstream._storage._index_file import NAME, PLAN_NAME, SHARD_NAME, UNFINISHED_NAME, Entries
from shmstream._storage._lengths_record import Record
from shmstream._storage._location import Url
from shmstream._util._arguments import PathLike
from shmstream._writing._output import Output
from shmstream.errors import ConfigError, CorruptDataError, NotFoundError, OutputExistsError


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
        parse_output, storage_options=storage_options, timeout=download_timeout
    )
    with storage_errors("merge the indexes"):
        if isinstance(root_or_indexes, str | os.PathLike):
            root = Root(Directory(parse("root", root_or_indexes)))
            indexes = _topmost_indexes(root)
        else:
            root = Root(Directory(parse("out", out or ".")))
            indexes = [root.relative(parse("an index", path)) for path in root_or_indexes]
        if not indexes:
            raise NotFoundError(f"there is no {NAME} below {root.place} to merge")
        merged = root.merged(indexes)
        with Output(root.place, None) as output:
            if NAME in output.names:
                raise OutputExistsError(f"{root.place / NAME} exists: delete it to merge again")
            output.switch(*merged)


class _Index(NamedTuple):
    path: PurePosixPath
    shards: Entries
    extra: dict[str, Any]
    # Its name in its own directory.
    last_shard: str


class Root:
    """A directory or prefix with datasets below it."""

    def __init__(self, directory: Directory) -> None:
        self.directory, self.place = directory, directory.place

    @functools.cached_property
    def files(self) -> list[PurePosixPath]:
        if self.directory.bucket is not None:
            return list(map(PurePosixPath, self.directory.names()))
        path = self.directory.path()
        return list(_files_below(path, PurePosixPath(), {path.resolve()}))

    def relative(self, index: Path | Url) -> PurePosixPath:
        path = PurePosixPath(os.path.relpath(str(index), str(self.place)))
        if ".." in path.parts:
            raise ConfigError(f"{index} is not below {self.place}, where the merged index goes")
        return path

    def shards_of(self, index: PurePosixPath) -> Entries:
        """With their names as seen from the root."""
        return self._read(index).shards

    def extra_of(self, index: PurePosixPath) -> dict[str, Any] | None:
        """`None` if it has no samples."""
        return part.extra if (part := self._read(index)).shards else None

    def merged(self, indexes: list[PurePosixPath]) -> tuple[Entries, dict[str, Any], Record]:
        """The shards, the extra and the lengths of one index for these."""
        parts = list(map(self._read, indexes))
        filled = [part for part in parts if part.shards]
        extra = filled[0].extra if filled else {}
        if other := next((part for part in filled if part.extra != extra), None):
            raise ConfigError(
                f"the samples of {self.place / str(other.path)} differ in their nesting or types "
                f"from those of {self.place / str(filled[0].path)}: {other.extra} against {extra}"
            )
        lengths = Record.joined(list(map(self._lengths, parts)))
        return [shard for part in parts for shard in part.shards], extra, lengths

    def _read(self, index: PurePosixPath) -> _Index:
        content = self.directory.read(str(index))
        try:
            shards, extra = _index_file.decode(content)
        except _index_file.SHAPE_ERRORS as error:
            path = self.place / str(index)
            raise CorruptDataError(f"{path} is not an MDS index: {error!r}") from error
        last_shard = _lengths_file.last_shard_in(shards)
        for shard in shards:
            for file in _index_file.files_of(shard):
                file["basename"] = str(index.parent / file["basename"])
        return _Index(index, shards, extra, last_shard)

    def _lengths(self, index: _Index) -> Record:
        def read(name: str) -> bytes:
            return self.directory.read_if_there(str(index.path.with_name(name)))

        try:
            content = _lengths_file.read(read, _lengths_record.NAME, index.last_shard)
            return Record.decode(content, _lengths_record.sizes_in(index.shards))
        except KeyError:
            # Any size marks it as a part whose lengths are unknown.
            return Record([(1, 1)] * len(index.shards), {})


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
    marks = [file for file in files if file.name in (PLAN_NAME, UNFINISHED_NAME)]
    marks = [file for file in marks if root.directory.read_if_there(str(file))]
    if plan := next((file for file in marks if file.name == PLAN_NAME), None):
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
    if replaced := _directories(marks, UNFINISHED_NAME.__eq__):
        raise CorruptDataError(
            f"{root.place / str(min(replaced))} may still hold its old dataset: the writer that "
            f"replaces it failed or is at work. Write it again, or delete its {UNFINISHED_NAME}."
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
