"""Writing `index.json`, whose presence is what makes a dataset complete."""

import contextlib
import fcntl
import json
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmstream.errors import (
    AccessError,
    NotFoundError,
    OutputExistsError,
    ShmStreamError,
    StorageError,
)

NAME = "index.json"
# Marks a write from its start until it is renamed to the index.
UNFINISHED_NAME = "index.json.unfinished"
# Likewise for a dataset that is written in parts.
PLAN_NAME = "parts.unfinished"
SHARD_NAME = re.compile(r"shard\.\d{5,}\.mds(\.(br|bz2|gz|snappy|zstd))?")
VERSION = 2
# Says how the columns make a sample. MosaicML's reader passes over it.
EXTRA_KEY = "shmstream"

_ERRORS = {
    FileNotFoundError: NotFoundError,
    PermissionError: AccessError,
    FileExistsError: OutputExistsError,
}


@contextlib.contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Gives an `OSError` the matching shmstream type, and says what was being done."""
    try:
        yield
    except ShmStreamError:
        raise
    except OSError as error:
        raise _ERRORS.get(type(error), StorageError)(f"cannot {action}: {error}") from error


def encode(shards: list[dict[str, Any]], extra: dict[str, Any]) -> bytes:
    index = {"shards": shards, "version": VERSION} | ({EXTRA_KEY: extra} if extra else {})
    return json.dumps(index, sort_keys=True).encode()


class IndexDraft:
    """The right to write a directory's index, which one process has at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / UNFINISHED_NAME
        self._file = self._path.open("ab", buffering=0)
        _OPEN_DRAFTS.add(self)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:
            # Some cluster file systems have no locks. Shards are still never overwritten.
            is_ours = True
        if not is_ours:
            self._file.close()
            raise OutputExistsError(f"another writer is at work in {directory}")

    def publish(self, index: bytes) -> None:
        with self._file:
            self._file.truncate(0)
            with open(self._file.fileno(), "wb", closefd=False) as buffered:
                buffered.write(index)
            os.fsync(self._file)
            self._path.replace(self._directory / NAME)
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def abandon(self) -> None:
        """Leaves the marker, so that `merge_index` does not take the directory for an empty one."""
        self._file.close()


_OPEN_DRAFTS: "weakref.WeakSet[IndexDraft]" = weakref.WeakSet()


def _abandon_inherited_drafts() -> None:
    """A child's copy of the descriptor would keep the lock after the writer has died."""
    for draft in _OPEN_DRAFTS:
        draft.abandon()


os.register_at_fork(after_in_child=_abandon_inherited_drafts)
