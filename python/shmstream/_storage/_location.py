"""Where a dataset is: a directory, or a URL with the options to reach it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote

from shmstream import _native, _text
from shmstream._storage import _files, _services
from shmstream._storage._files import Files
from shmstream._util import _arguments
from shmstream._util._arguments import PathLike
from shmstream.errors import AccessError, ConfigError, NotFoundError

_TRIES_PER_RETRY = 5
_MAX_TIMEOUT = 10**6


@dataclass(frozen=True)
class Url:
    """It is shown without its secrets. Those of the environment are read by each process."""

    text: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    retry: int
    timeout: float
    subdirectory: PurePosixPath = field(default_factory=PurePosixPath)

    def __str__(self) -> str:
        return _services.shown(self.text, self.subdirectory)

    def __truediv__(self, name: str) -> Self:
        if ".." in (subdirectory := self.subdirectory / name).parts or subdirectory.is_absolute():
            raise ConfigError(f"{_arguments.shown(name)} is not a subdirectory of {self}")
        return replace(self, subdirectory=subdirectory)

    def address(self) -> _services.Address:
        tries = _TRIES_PER_RETRY * self.retry or 1
        return _services.address(self.text, self.subdirectory, self.options, tries, self.timeout)

    def split(self) -> tuple[Self, list[str], bool]:
        """The directory, the patterns below it, and whether those are globs."""
        directory, patterns = _files.split_key(_services.path_of(self.text))
        parent, _, name = directory.rpartition("/")
        # A web address is escaped, and the core escapes the names below one.
        plain = unquote if _arguments.scheme(self.text) in ("http", "https") else str
        if not patterns and _native.may_be_data_file(name):
            # It may as well be a directory, as Spark writes them.
            with contextlib.suppress(AccessError, ConfigError, NotFoundError):
                _native.Bucket((root := self._at(parent)).address()).size(plain(name))
                return root, _files.of_file(plain(name)), False
        root = self._at(directory) if patterns else self
        return root, list(map(plain, patterns)), any("*" in pattern for pattern in patterns)

    def _at(self, path: str) -> Self:
        return replace(self, text=_services.with_path(self.text, path))


@dataclass(frozen=True)
class Location:
    """Of one stream."""

    root: Path | Url
    # The directory to keep the cache in, and the split's directory there. Without the second, a
    # mounted source is copied only if it would be copied to the usual cache.
    local: tuple[Path, Path | None] | None
    # Keeps a dataset that was built for the job, for as long as this process can read it.
    shared_build: _native.SharedBuild | None = None
    files: Files = field(default_factory=Files)
    # The split, and the directory whose files may be named after it.
    split: tuple[str, Path | Url] | None = None

    @classmethod
    def of(cls, source: Path | Url, local: Path | None, split: str | None, files: Files) -> Self:
        root, patterns, are_globs = (
            source.split() if isinstance(source, Url) else _files.split_path(source)
        )
        files = replace(files, patterns=patterns, are_globs=are_globs)
        if split and (not isinstance(split, str) or _text.without_secrets(split) != split):
            raise ConfigError(
                f"split must be a name such as 'train', not {_arguments.shown(split)}"
            )
        below = "" if patterns else split or ""
        cache = None if local is None else (local, local / below)
        return cls(root / below, cache, None, files, (split, root) if split else None)

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shared_build": None}

    def __str__(self) -> str:
        return "/".join([str(self.root), *self.files.patterns[:1]])

    def place(self, stamp: Any) -> tuple[Any, ...]:
        """As the core takes it."""
        split = self.split and (self.split[0], _open(self.split[1]))
        return _open(self.root), split, self.files, self.local, stamp

    def listed(self) -> Self:
        """With its files' names, if only Python can get those."""
        root = self.split[1] if self.split else self.root
        is_named = self.files.names is not None or (
            self.files.patterns and not self.files.are_globs
        )
        if is_named or not isinstance(root, Url) or _arguments.scheme(root.text) != "hf":
            return self
        from shmstream._storage._hub import list_files

        with contextlib.suppress(NotFoundError):
            return replace(self, files=replace(self.files, names=list_files(root.address())))
        return self


def _open(root: Path | Url) -> Path | _native.Bucket:
    return _native.Bucket(root.address()) if isinstance(root, Url) else root


def parse(
    name: str,
    value: PathLike,
    storage_options: Mapping[str, Any] | None = None,
    retry: int = 2,
    timeout: float = 60,
) -> Path | Url:
    """A URL, or an absolute path."""
    if not isinstance(storage_options, Mapping | None):
        raise ConfigError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    retry = _arguments.integer("download_retry", retry, 0, 10**6)
    if not (isinstance(timeout, int | float) and 0 < timeout <= _MAX_TIMEOUT):
        found = _arguments.shown(timeout)
        raise ConfigError(f"download_timeout must be a positive number of seconds, not {found}")
    if isinstance(value, str) and _arguments.scheme(value):
        _services.check(name, value)
        return Url(value, dict(storage_options or {}), retry, timeout)
    return _arguments.local_path(name, value)
