"""Where a dataset is: a directory, or a URL with the options to reach it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from shmstream import _arguments, _native, _services
from shmstream._arguments import PathLike
from shmstream.errors import ConfigError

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
            raise ConfigError(f"{name!r} is not a subdirectory of {self}")
        return replace(self, subdirectory=subdirectory)

    def address(self) -> _services.Address:
        tries = _TRIES_PER_RETRY * self.retry or 1
        return _services.address(self.text, self.subdirectory, self.options, tries, self.timeout)


@dataclass(frozen=True)
class Location:
    """Of one stream."""

    root: Path | Url
    # The directory to keep the cache in, and the split's directory there.
    local: tuple[Path, Path] | None
    # Keeps a dataset that was built for the job, for as long as this process can read it.
    workshop: _native.Workshop | None = None

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"workshop": None}

    def __str__(self) -> str:
        return str(self.root)

    def open(self) -> Path | _native.Bucket:
        return _native.Bucket(self.root.address()) if isinstance(self.root, Url) else self.root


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
        raise ConfigError(f"download_timeout must be a positive number of seconds, not {timeout!r}")
    if isinstance(value, str) and _arguments.scheme(value):
        _services.check(name, value)
        return Url(value, dict(storage_options or {}), retry, timeout)
    # `Path` merges the two slashes.
    if isinstance(value, os.PathLike) and re.match(r"(s3|gs|azure|hf|https?):/", os.fspath(value)):
        raise ConfigError(f"{name} is a URL, so pass it as a str and not as a path")
    return _arguments.local_path(name, value)
