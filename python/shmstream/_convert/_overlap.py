"""Refuses to replace files that the new dataset is made from."""

import contextlib
import gc
import os
import posixpath
import types
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np

from shmstream import _native
from shmstream._reader._lengths import found_root
from shmstream._reader._shards import Shards
from shmstream._storage import _index_file, _locks, _services
from shmstream._storage._files import FORMATS
from shmstream._storage._index_file import NAME
from shmstream._storage._location import Url
from shmstream._util import _arguments, _references
from shmstream._writing._output import Output
from shmstream.errors import ConfigError, ShmStreamError

_MAX_PATH_LEN = 4096


def check(inputs: Any, output: Output, doomed: list[str]) -> None:
    """`doomed` are the output's files that will be deleted or replaced."""
    if not doomed:
        return
    files = _Doomed(output, doomed)
    for source in _sources(inputs):
        found = files.read_by(source) if isinstance(source, Shards) else files.named_by(source)
        if found is not None:
            raise ConfigError(
                f"the input reads {output.directory.place / found}, which this would delete or "
                "replace: write to another directory"
            )


def _sources(inputs: Any) -> Iterator[Shards | str]:
    """The datasets that it holds, and the strings that may be paths of what it reads."""
    # With each value, whether it is in plain containers only.
    waiting, seen = [(inputs, True)], {}
    while waiting:
        value, is_listed = waiting.pop()
        if isinstance(value, str | PurePath | os.DirEntry):
            # An object's settings may well name the output's directory.
            if len(path := os.fsdecode(value)) < _MAX_PATH_LEN and (
                is_listed or not os.path.isdir(path)
            ):
                yield path
        elif id(value) not in seen and not isinstance(value, int | float | types.ModuleType | type):
            # It is kept, so that no later value gets its id.
            seen[id(value)] = value
            if isinstance(value, Shards):
                yield value
            else:
                is_listed &= isinstance(value, list | tuple | dict | set | np.ndarray)
                waiting += ((each, is_listed) for each in _held_by(value))


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        if _references.is_library(value):
            return _references.bound_values(value)
        used = _references.global_values(value)
        return [*_references.bound_values(value), *(each for _, each in used)]
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.kind in "UO" else []
    if isinstance(value, types.GeneratorType | types.FrameType):
        return []
    return gc.get_referents(value)


class _Doomed:
    """Its methods give the name of one of those files, or `None`."""

    def __init__(self, output: Output, names: list[str]) -> None:
        self._output, self._names = output, set(names)
        self._basenames = set(map(posixpath.basename, names))
        # By their inodes, which are the same through any link or mount.
        self._inodes: dict[tuple[int, int] | None, str] = {}
        if output.directory.bucket is None:
            self._inodes = {_inode(output.directory.path(name)): name for name in names}
            self._inodes.pop(None, None)
        self._is_output: dict[str, bool] = {}

    def read_by(self, shards: Shards) -> str | None:
        reader = shards.reader
        for stream, location in enumerate(shards.locations):
            root = found_root(reader, stream, location)
            names = {NAME} if FORMATS[reader.format(stream)].has_index else set()
            for shard in range(reader.shard_count(stream)):
                names.update(reader.shard_files(stream, shard))
            if found := next(filter(None, (self._find(root, name) for name in names)), None):
                return found
        return None

    def named_by(self, text: str) -> str | None:
        """A directory stands for the dataset in it."""
        if _arguments.scheme(text):
            name = text.removeprefix(f"{self._output.directory}/")
            return name if name in self._names else None
        if not os.path.exists(text):
            return None
        names = {""}
        if os.path.isdir(text):
            with contextlib.suppress(OSError, *_index_file.SHAPE_ERRORS):
                shards, _ = _index_file.decode(Path(text, NAME).read_bytes())
                names = {NAME, *_index_file.listed_files(shards)}
        return next(filter(None, (self._find(Path(text), name) for name in names)), None)

    def _find(self, root: Path | Url, name: str) -> str | None:
        if isinstance(root, Path) and self._output.directory.bucket is None:
            return self._inodes.get(_inode(root / name))
        # A store has many addresses, and may be mounted or served from a directory. So the place
        # where the output would then be is asked for the output's lock.
        if isinstance(root, Path):
            path = PurePosixPath(os.path.realpath(root / name))
        else:
            path = PurePosixPath(_services.path_of(root.text) or "/", root.subdirectory, name)
        for depth in (1, 2) if path.name in self._basenames else ():
            tail = "/".join(path.parts[-depth:])
            if tail in self._names and self._holds_lock(root, path.parents[depth - 1]):
                return tail
        return None

    def _holds_lock(self, root: Path | Url, path: PurePosixPath) -> bool:
        place: Path | Url = Path(path)
        if isinstance(root, Url):
            text = _services.with_path(root.text, str(path))
            place = Url(text, root.options, root.retry, root.timeout)
        if (shown := str(place)) not in self._is_output:
            # The input's role may be unable to read the lock.
            self._is_output[shown] = shown == str(self._output.directory)
            with contextlib.suppress(OSError, ShmStreamError):
                assert self._output.lock is not None
                self._is_output[shown] = _read_lock(place).startswith(self._output.lock.token)
        return self._is_output[shown]


def _read_lock(place: Path | Url) -> bytes:
    if isinstance(place, Path):
        return (place / _locks.NAME).read_bytes()
    return _native.Bucket(place.address()).read(_locks.NAME)


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
