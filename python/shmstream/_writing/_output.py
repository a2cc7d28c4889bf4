"""One writer's hold on a directory or URL, and the switch from the dataset there to the next.

New files never take the name of one that the index lists. Replacing the index is the switch, and
only then is the old dataset deleted. So a writer may die at any moment.
"""

import contextlib
import json
import os
import posixpath
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from shmstream._storage import _index_file, _lengths_file, _lengths_record, _locks
from shmstream._storage._directory import PARTIAL_NAME, Directory, storage_errors
from shmstream._storage._index_file import (
    NAME,
    PART_NAME,
    PLAN_NAME,
    SHARD_NAME,
    UNFINISHED_NAME,
    Entries,
)
from shmstream._storage._lengths_record import Record
from shmstream._storage._location import Url
from shmstream.errors import OutputExistsError, StorageError

MAX_PARTS = 1 << 20

_LENGTHS_NAMES = (_lengths_file.PREVIOUS_NAME, _lengths_record.NAME)
_OWN_NAMES = (NAME, UNFINISHED_NAME, PLAN_NAME, *_LENGTHS_NAMES)


class Output:
    """It holds the lock until it is closed, and knows what was there when it got the lock.

    Args:
        place: Where to write.
        remedy: How the user allows it to hold files, or `None` if it may.
        is_part: Whether it lies in an output that the caller holds. Then only a worker of an
            earlier call can be at work in it, and that ends soon.
    """

    def __init__(self, place: Path | Url, remedy: str | None, is_part: bool = False) -> None:
        self.directory = Directory(place)
        self.lock: _locks.FileLock | _locks.Lease | None = None
        try:
            with storage_errors(f"write to {place}"):
                if not is_part:
                    self.lock = _locks.lock(self.directory)
                elif isinstance(place, Path):
                    self.lock = _locks.FileLock(place / _locks.NAME, waits=True)
                self.names = set(self.directory.names())
                self.plan = self._read_plan()
                if remedy is not None:
                    self.check_empty(remedy)
                self._read_dataset()
        except BaseException:
            self.close()
            raise
        # Whether an index may be on its way, even if its request has failed.
        self._is_switching = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.lock is not None:
            self.lock.release()

    def check_empty(self, remedy: str) -> None:
        if any(self._is_content(name) for name in self.names):
            what = "holds other work that is unfinished" if self.plan else "is not empty"
            raise OutputExistsError(
                f"{self.directory} {what}: choose another directory, or {remedy}"
            )

    def mark_unfinished(self) -> None:
        """For a writer whose shards go into the directory itself."""
        if UNFINISHED_NAME in self.names:
            self.reclaim(self._unlisted_shards(self.listed))
        if NAME in self.names or UNFINISHED_NAME not in self.names:
            self.directory.write(UNFINISHED_NAME, b"replacing" if NAME in self.names else b"")
            self.names.add(UNFINISHED_NAME)

    def needs_new_names(self) -> bool:
        """Whether the usual names of shards are taken, or another writer may still use them."""
        if self.directory.bucket is not None and self._was_unfinished:
            return True
        return NAME in self.names or any(map(SHARD_NAME.fullmatch, self.names))

    def write_plan(self, **plan: Any) -> None:
        """It also names the parts that a later writer is to delete, unless the index lists them."""
        self.plan = plan | {"earlier_parts": sorted(self.parts)}
        self.directory.write(PLAN_NAME, json.dumps(self.plan).encode())

    def old_files(self, kept: Iterable[str], keeps_shards: bool = False) -> list[str]:
        """What was there, and is to be deleted once the index lists only the `kept` files."""
        kept = set(kept)
        gone = self.parts - _parts_of(kept)
        files = [name for name in self.names if "/" in name and name.partition("/")[0] in gone]
        # A part's index goes first, so that what is left of it never looks complete.
        files = sorted(filter(_is_own, files), key=lambda name: not name.endswith(NAME))
        if self._was_unfinished or not keeps_shards:
            files += self._unlisted_shards(kept)
        # A worker may have died just after it had written its part's index.
        marks = (
            f"{p}/{n}" for p in planned_parts(self.plan) for n in (UNFINISHED_NAME, _locks.NAME)
        )
        files += self.names.intersection(marks)
        return files + [name for name in self.names if _is_partial(name)]

    def reclaim(self, names: Iterable[str]) -> None:
        """Deletes what a dead writer left. In a store that waits until the switch.

        There a writer that has lost its lease may only be slow, and still write its index.
        """
        if self.directory.bucket is None:
            self._delete(names := list(names))
            self.names.difference_update(names)

    def switch(self, shards: Entries, extra: dict[str, Any], lengths: Record) -> None:
        """Writes the index, and the lengths with it."""
        directory = self.directory
        with storage_errors(f"write the index in {directory}"):
            if not ((self.lock is None or self.lock.is_held()) and self._has_files_of(shards)):
                raise _locks.another_writer(directory)
            has_lengths = self._write_lengths(lengths, shards)
            self._is_switching = True
            if not directory.write_if(NAME, _index_file.encode(shards, extra), self._revision):
                raise _locks.another_writer(directory)
        unused = [name for name in _LENGTHS_NAMES if name in self.names]
        self._delete(
            [name for name in unused if not (has_lengths and name == _lengths_record.NAME)]
        )

    def replace(
        self, shards: Entries, extra: dict[str, Any], lengths: Record, appends: bool = False
    ) -> None:
        """Switches to the new dataset, and then deletes the old one and the marks of the work."""
        if self.parts and not self.plan:
            self.write_plan()
        self.switch(shards, extra, lengths)
        is_clean = self._delete(self.old_files(_index_file.listed_files(shards), appends))
        with storage_errors(f"finish in {self.directory}"):
            if UNFINISHED_NAME in self.names:
                self.directory.clear(UNFINISHED_NAME)
            if self.plan:
                self.directory.clear(PLAN_NAME)
        if not is_clean:
            warnings.warn(
                f"the dataset in {self.directory} is complete, but earlier files there could not "
                "be deleted: remove those that its index does not list",
                stacklevel=2,
            )

    def discard(self, shards: Iterable[str]) -> None:
        """After a failure, takes these new files away from beside the old dataset."""
        if NAME in self.names and not self._is_switching:
            self._delete(list(shards))

    def _is_content(self, name: str) -> bool:
        if name.startswith("."):
            return False
        if self.directory.bucket is not None or not (path := self.directory.path(name)).is_dir():
            return True
        return any(files for _, _, files in os.walk(path))

    def _read_plan(self) -> dict[str, Any]:
        if PLAN_NAME not in self.names or not (content := self.directory.read(PLAN_NAME)):
            return {}
        try:
            plan: dict[str, Any] = json.loads(content)
            _parts_of([*plan.get("earlier_parts", []), *planned_parts(plan)])
        except _index_file.SHAPE_ERRORS:
            return {"earlier_parts": []}
        return plan

    def _read_dataset(self) -> None:
        directory, self._revision = self.directory, None
        self._was_unfinished = UNFINISHED_NAME in self.names
        self._shards: Entries = []
        if NAME in self.names:
            self._revision, content = directory.revision(NAME), directory.read(NAME)
            try:
                self._shards, _ = _index_file.decode(content)
            except _index_file.SHAPE_ERRORS:
                if not _index_file.is_litdatas(content):
                    raise _foreign(directory, NAME) from None
        elif _lengths_record.NAME in self.names and not _lengths_file.is_record(
            directory.read(_lengths_record.NAME)
        ):
            raise _foreign(directory, _lengths_record.NAME)
        # The files of the index.
        self.listed = _index_file.listed_files(self._shards)
        # The subdirectories of that dataset, and those of work that is unfinished.
        planned = [*self.plan.get("earlier_parts", []), *planned_parts(self.plan)]
        self.parts = _parts_of([*self.listed, *planned])
        for part in self.parts if directory.bucket is None else ():
            # What a link leads to is another directory's.
            if (path := directory.path(part)).is_dir() and not path.is_symlink():
                self.names.update(f"{part}/{name}" for name in os.listdir(path))

    def _unlisted_shards(self, listed: set[str]) -> list[str]:
        return [name for name in self.names - listed if SHARD_NAME.fullmatch(name)]

    def _has_files_of(self, shards: Entries) -> bool:
        """Where locks do not reach all nodes, another writer may have reclaimed them."""
        if self.directory.bucket is not None or NAME not in self.names:
            return True
        new = (s for s in shards if s["raw_data"]["basename"] not in self.listed)
        stored = ((shard.get("zip_data") or shard["raw_data"])["basename"] for shard in new)
        return all(self.directory.path(name).exists() for name in stored)

    def _write_lengths(self, lengths: Record, shards: Entries) -> bool:
        """Says whether the new dataset has any."""
        directory, has_lengths = self.directory, bool(lengths.columns and shards)
        if _lengths_record.NAME in self.names:
            last = _lengths_file.last_shard_in(self._shards)
            if previous := _lengths_file.read(directory.read_if_there, _lengths_record.NAME, last):
                directory.write(_lengths_file.PREVIOUS_NAME, previous)
                self.names.add(_lengths_file.PREVIOUS_NAME)
        if has_lengths or _lengths_record.NAME in self.names:
            last = _lengths_file.last_shard_in(shards)
            directory.write(_lengths_record.NAME, _lengths_file.encode(lengths, last))
        return has_lengths

    def _delete(self, names: list[str]) -> bool:
        """Says whether it could. What is left does no harm, because no index lists it."""
        try:
            with storage_errors(f"delete in {self.directory}"):
                self.directory.delete(names)
        except StorageError:
            return False
        for part in self.parts if self.directory.bucket is None else ():
            with contextlib.suppress(OSError):
                self.directory.path(part).rmdir()
        return True


def planned_parts(plan: dict[str, Any]) -> list[str]:
    first, count = plan.get("first", 0), plan.get("parts", 0)
    if count > MAX_PARTS:
        raise ValueError(f"a plan has at most {MAX_PARTS} parts")
    return [f"part-{number:05}" for number in range(first, first + count)]


def _parts_of(names: Iterable[str]) -> set[str]:
    return set(filter(PART_NAME.fullmatch, {name.partition("/")[0] for name in names}))


def _is_partial(name: str) -> bool:
    return bool((match := PARTIAL_NAME.fullmatch(name)) and match[1] in _OWN_NAMES)


def _is_own(path: str) -> bool:
    """Whether writers give that name to a file in a part."""
    part, name = posixpath.split(path)
    is_known = name in (*_OWN_NAMES, _locks.NAME) or SHARD_NAME.fullmatch(name) or _is_partial(name)
    return bool(is_known) and "/" not in part


def _foreign(directory: Directory, name: str) -> OutputExistsError:
    return OutputExistsError(
        f"{directory.place / name} is not a dataset's, or is damaged, so it is never replaced: "
        "move it away, or choose another directory"
    )
