"""The files of a directory, or of a prefix in an object store, as a writer handles them."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shmstream import _native
from shmstream._storage import _location
from shmstream._storage._location import Url
from shmstream.errors import (
    AccessError,
    ConfigError,
    NotFoundError,
    OutputExistsError,
    ShmStreamError,
    StorageError,
    UnreachableError,
    UsageError,
)

# Differs after each write to a file.
Revision = tuple[str | None, str | None]

# A file that `Directory.write` has not yet given its name, which is the group.
PARTIAL_NAME = re.compile(r"\.(.+)\.[0-9a-f]{16}")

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


def parse_output(
    name: str, value: Any, storage_options: Mapping[str, Any] | None, **options: Any
) -> Path | Url:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a path or a URL, not {type(value).__name__}")
    place = _location.parse(name, value, storage_options, **options)
    if storage_options and not isinstance(place, Url):
        raise ConfigError(f"storage_options is for a URL, but {name} is a path: omit it")
    return place


class Directory:
    """Names are relative to it, and may have slashes."""

    def __init__(self, place: Path | Url) -> None:
        self.place = place
        self.bucket = _writable(place) if isinstance(place, Url) else None

    def __str__(self) -> str:
        return str(self.place)

    def path(self, name: str = "") -> Path:
        assert isinstance(self.place, Path)
        return self.place / name

    def names(self) -> list[str]:
        """Every object below a prefix. Of a directory, only its own entries."""
        if self.bucket is not None:
            return self.bucket.list()
        return os.listdir(self.path()) if self.path().exists() else []

    def read(self, name: str) -> bytes:
        if self.bucket is None:
            return self.path(name).read_bytes()
        # It raises this if the object is replaced between its two requests, as a lease may be.
        with contextlib.suppress(UsageError):
            return self.bucket.read(name)
        return self.bucket.read(name)

    def read_if_there(self, name: str) -> bytes:
        """Empty if it is missing."""
        try:
            return self.read(name)
        except FileNotFoundError:
            return b""

    def revision(self, name: str) -> Revision | None:
        """`None` if it is missing."""
        try:
            if self.bucket is not None:
                return self.bucket.revision(name)[0]
            status = self.path(name).stat()
        except FileNotFoundError:
            return None
        return str(status.st_ino), str(status.st_mtime_ns)

    def write(self, name: str, content: bytes, is_durable: bool = False) -> None:
        """In one step. If it `is_durable`, a power cut loses neither it nor the names beside it."""
        if self.bucket is not None:
            return self.bucket.write(name, content)
        partial = self.path(f".{name}.{secrets.token_hex(8)}")
        with storage_errors(f"write {self.path(name)}"):
            try:
                partial.write_bytes(content)
                if is_durable:
                    _sync(partial, self.path())
                partial.replace(self.path(name))
            finally:
                partial.unlink(missing_ok=True)
            if is_durable:
                _sync(self.path())

    def write_if(self, name: str, content: bytes, expected: Revision | None) -> bool:
        """Writes unless another has done so since that revision, and says whether it did.

        Only a store with conditional writes makes the check and the write one step.
        """
        if self._has_changed(name, expected):
            return False
        if self.bucket is not None:
            try:
                if self.bucket.write_if(name, content, expected):
                    return True
            except UnreachableError:
                raise
            except StorageError:
                # The store or the role has no conditional writes. Any other fault comes again.
                pass
            else:
                # Some stores refuse every write that names a revision.
                if expected is None or self._has_changed(name, expected):
                    # A request that was sent again finds its own first try.
                    return self.read_if_there(name) == content
        self.write(name, content, is_durable=True)
        return True

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            if self.bucket is not None:
                self.bucket.delete(name)
            else:
                self.path(name).unlink(missing_ok=True)

    def clear(self, name: str) -> None:
        """Deletes a file that means nothing when it is empty. A role that may not, empties it."""
        try:
            self.delete([name])
        except PermissionError:
            with contextlib.suppress(PermissionError):
                self.write(name, b"")

    def _has_changed(self, name: str, expected: Revision | None) -> bool:
        # A role may be allowed to write and not to read.
        with contextlib.suppress(AccessError):
            return self.revision(name) != expected
        return False


def _writable(url: Url) -> _native.Bucket:
    address = url.address()
    if address.service == "http":
        raise ConfigError(
            f"{url} can only be read: write to S3, Google Cloud, Azure or a directory"
        )
    if address.service == "s3" and (acl := os.environ.get("S3_CANNED_ACL")):
        address.headers.append(("x-amz-acl", acl))
    return _native.Bucket(address)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
