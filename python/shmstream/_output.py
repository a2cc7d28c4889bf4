"""Where a writer's files go: a directory, a prefix in an object store, or both."""

import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shmstream import _index_file, _lengths, _native
from shmstream._index_file import NAME, SHARD_NAME, UNFINISHED_NAME
from shmstream._location import Url
from shmstream.errors import ConfigError, OutputExistsError


class Output:
    """It is marked as unfinished from its start until its index is there."""

    def __init__(self, directory: Path | None, url: Url | None, exist_ok: bool) -> None:
        self.directory = directory
        self.bucket = None if url is None else writable(url)
        self._url = url
        self._draft = None
        uploaded = [] if self.bucket is None else self.bucket.list()
        _check_empty(url, uploaded, exist_ok)
        if directory is not None:
            with _index_file.storage_errors(f"write to {directory}"):
                directory.mkdir(parents=True, exist_ok=True)
                _check_empty(directory, directory.iterdir(), exist_ok)
                self._draft = _index_file.IndexDraft(directory)
                names = [path.name for path in directory.iterdir()] if exist_ok else []
                for name in earlier_dataset(names):
                    (directory / name).unlink()
        if self.bucket is not None:
            self.bucket.write(UNFINISHED_NAME, b"")
            for name in earlier_dataset(uploaded):
                self.bucket.delete(name)

    def __str__(self) -> str:
        return str(self._url or self.directory)

    def publish(
        self, shards: list[dict[str, Any]], lengths: Mapping[str, Any], extra: dict[str, Any]
    ) -> None:
        index = _index_file.encode(shards, extra)
        if lengths and shards:
            content = _lengths.Record(_lengths.sizes_in(shards), lengths).encode()
            for place in (self.directory, self.bucket):
                if place is not None:
                    replace(place, _lengths.NAME, content)
        if self._draft is not None:
            with _index_file.storage_errors(f"write the index in {self.directory}"):
                self._draft.publish(index)
        if self.bucket is not None:
            self.bucket.write(NAME, index)
            self.bucket.delete(UNFINISHED_NAME)

    def abandon(self) -> None:
        if self._draft is not None:
            self._draft.abandon()


def writable(url: Url) -> _native.Bucket:
    address = url.address()
    if address.service == "http":
        raise ConfigError(
            f"{url} can only be read: write to S3, Google Cloud, Azure or a directory"
        )
    if address.service == "s3" and (acl := os.environ.get("S3_CANNED_ACL")):
        address.headers.append(("x-amz-acl", acl))
    return _native.Bucket(address)


def replace(place: Path | Url | _native.Bucket, name: str, content: bytes) -> None:
    """Writes a file in one step."""
    if not isinstance(place, Path):
        return (writable(place) if isinstance(place, Url) else place).write(name, content)
    with _index_file.storage_errors(f"write {place / name}"):
        draft = place / f".{name}.{secrets.token_hex(8)}"
        draft.write_bytes(content)
        draft.replace(place / name)


def _check_empty(place: object, content: Iterable[object], exist_ok: bool) -> None:
    if not exist_ok and any(content):
        raise OutputExistsError(
            f"{place} is not empty: choose another directory, or pass exist_ok=True to replace "
            "the dataset in it"
        )


def earlier_dataset(names: list[str]) -> list[str]:
    """The index comes first, so that what is left never looks complete."""
    own = [name for name in (NAME, _lengths.NAME) if name in names]
    return own + [name for name in names if SHARD_NAME.fullmatch(name)]
