"""Keeps other writers out of a directory or URL, for as long as the holder lives."""

import contextlib
import fcntl
import os
import secrets
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from shmstream._storage._directory import Directory, Revision, storage_errors
from shmstream.errors import AccessError, NotFoundError, OutputExistsError, StorageError

# The names of all locks begin with this.
NAME = ".shmstream-lock"

_RENEWAL_SECONDS = 5.0
_EXPIRY_SECONDS = 30.0
_POLL_SECONDS = 0.5


def lock(directory: Directory) -> "FileLock | Lease":
    return Lease(directory) if directory.bucket else FileLock(directory.path(NAME), waits=False)


def another_writer(place: object) -> OutputExistsError:
    return OutputExistsError(f"another writer is at work in {place}")


class FileLock:
    """The kernel releases it when its process dies. It makes its directory if need be."""

    def __init__(self, path: Path, waits: bool) -> None:
        self._path = path
        # The file begins with this, so that the directory can be recognised under another name.
        self.token = secrets.token_hex(16).encode()
        # False on a file system that has no locks, as some clusters have.
        self.is_exclusive = True
        with storage_errors(f"write to {path.parent}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            while not self._acquire(waits):
                self._file.close()
            try:
                self._file.truncate(0)
                self._file.write(self.token)
            except BaseException:
                # The traceback would keep this object, and so the lock, through the next attempt.
                self.release()
                raise

    def is_held(self) -> bool:
        """False also if the directory was deleted, and another writer has locked the new one."""
        if self._file.closed:
            return False
        # Where locks do not work, a writer that was turned away has removed the file.
        with contextlib.suppress(OSError):
            return self._is_at_path()
        return True

    def release(self) -> None:
        if self._file.closed:
            return
        with self._file:
            with contextlib.suppress(OSError):
                if self._is_at_path():
                    self._path.unlink()
            # Closing is not enough if another thread forked while the file was being opened.
            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)

    def _is_at_path(self) -> bool:
        return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def _acquire(self, waits: bool) -> bool:
        """False if the last holder has removed the file meanwhile."""
        self._file = self._path.open("ab", buffering=0)
        _FILE_LOCKS.add(self)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            self._file.close()
            raise another_writer(self._path.parent) from None
        except OSError:
            self.is_exclusive = False
        try:
            return self._is_at_path()
        except FileNotFoundError:
            return False


_FILE_LOCKS: "weakref.WeakSet[FileLock]" = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A child's copy of the descriptor would keep the lock after its holder has died."""
    for each in _FILE_LOCKS:
        each._file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class _Holder(NamedTuple):
    # Empty if there is none.
    content: bytes = b""
    revision: Revision | None = None
    age_seconds: int = 0


class Lease:
    """An object that its holder keeps writing anew. Once that stops, another may take it over."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._pid = directory, os.getpid()
        # The object begins with this, which tells whose lease it is.
        self.token = secrets.token_hex(16).encode()
        if not self._write_over(self._wait_for_holder()):
            raise another_writer(directory)
        self._is_released = threading.Event()
        # By a weak reference, so that a writer which is dropped lets its lease run out.
        arguments = weakref.ref(self), self._is_released
        self._renewer = threading.Thread(
            None, _keep_renewing, "shmstream-lease", arguments, daemon=True
        )
        self._renewer.start()

    def is_held(self) -> bool:
        try:
            return self._directory.read_if_there(NAME).startswith(self.token)
        except AccessError:
            return True

    def release(self) -> None:
        if os.getpid() == self._pid and not self._is_released.is_set():
            self._is_released.set()
            self._renewer.join()
            # If it cannot be deleted, it runs out.
            with contextlib.suppress(StorageError):
                if self.is_held():
                    self._directory.clear(NAME)

    def renew(self) -> None:
        if (holder := self._holder()).content.startswith(self.token):
            self._write_over(holder)

    def _wait_for_holder(self) -> _Holder:
        """Until it has shown that it lives, which raises, or has finished, or has run out."""
        holder = first = self._holder()
        deadline = time.monotonic() + _EXPIRY_SECONDS - max(first.age_seconds, 0)
        while holder.content and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (holder := self._holder()).content not in (first.content, b""):
                raise another_writer(self._directory)
        return holder

    def _holder(self) -> _Holder:
        assert self._directory.bucket is not None
        # A role may be allowed to write and not to read.
        with contextlib.suppress(AccessError, NotFoundError):
            revision, age = self._directory.bucket.revision(NAME)
            return _Holder(self._directory.read(NAME), revision, age)
        return _Holder()

    def _write_over(self, holder: _Holder) -> bool:
        # The same content would have the same revision.
        content = b"%s %d" % (self.token, time.monotonic_ns())
        return self._directory.write_if(NAME, content, holder.revision)


def _keep_renewing(reference: "weakref.ref[Lease]", is_released: threading.Event) -> None:
    while not is_released.wait(_RENEWAL_SECONDS) and (lease := reference()) is not None:
        # The next renewal may get through. If the lease is lost by then, its holder finds out.
        with contextlib.suppress(StorageError):
            lease.renew()
        del lease
