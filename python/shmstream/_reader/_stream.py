"""One source of a dataset."""

import collections
import dataclasses
import inspect
import weakref
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shmstream._storage import _location
from shmstream._storage._files import FORMATS, Files
from shmstream._storage._location import Location, Url
from shmstream._util import _subclasses
from shmstream._util._arguments import PathLike, choice, local_path, optional_integer, shown, weight
from shmstream.errors import ConfigError

if TYPE_CHECKING:
    from shmstream._columns._structure import Structure


class StreamDefaults(NamedTuple):
    """The arguments of a dataset that a stream may have its own for."""

    split: Any
    storage_options: Any
    download_retry: Any
    download_timeout: Any


class Stream:
    """One source of samples. Without weights, streams are mixed in proportion to their sizes.

    Args:
        path: A directory, file, glob or brace pattern, or its URL. It is never written to.
        name: What checkpoints and `set_weights` know it by. Otherwise checkpoints go by its data.
        remote: MosaicML's name for `path`.
        local: Where to cache what is read from `remote`. Without a `remote`, the directory itself.
        split: A subdirectory of it, or else a word in its files' names. By default, the dataset's.
        proportion: Its share of an epoch, relative to the other streams', which all need one.
        repeat: How many times over it is read in an epoch. It may be a fraction.
        choose: How many of its samples are read in an epoch.
        storage_options: Credentials and settings for its URL. By default, the dataset's.
        download_retry: As for the dataset, and by default the dataset's.
        download_timeout: Likewise.
        validate_hash: Likewise.
        format: Likewise.
        keep_zip: MosaicML's, which has no effect.
    """

    # Set by `from_generator`.
    _structure: "Structure | None" = None
    name: str | None = None
    # The argument. A subclass may have its own use for the attribute `name`.
    _name: str | None = None

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        name: str | None = None,
        remote: PathLike | None = None,
        local: PathLike | None = None,
        split: str | None = None,
        proportion: float | None = None,
        repeat: float | None = None,
        choose: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        download_retry: int | None = None,
        download_timeout: float | None = None,
        validate_hash: str | None = None,
        format: str | None = None,
        keep_zip: bool | None = None,
    ) -> None:
        if path is not None:
            if remote is not None:
                raise ConfigError("pass a path or remote=, not both")
            _location.parse("the path", path)
            remote = path
        if name is not None:
            self.name = self._name = _checked_name(name)
        self._storage_options = storage_options
        self.download_retry = download_retry
        self.download_timeout = download_timeout
        self.validate_hash = validate_hash
        self.format = format
        self.keep_zip = keep_zip
        self.remote = remote
        self.local = local
        self.split = split
        self.proportion = proportion
        self.repeat = repeat
        self.choose = choose
        self._find_places()
        self._stated_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = name in _ARGUMENTS and not _subclasses.attributes_of(self).has(name)
        if is_argument and self in _IN_USE:
            raise ConfigError(
                f"a dataset has been built on this Stream, and would not notice another {name}: "
                "build a new dataset on a new Stream, or on a copy.copy of this one"
            )
        if is_argument and name == "name":
            self._name = _checked_name(value)
        # It holds secrets, so it cannot be read back.
        super().__setattr__("_storage_options" if name == "storage_options" else name, value)
        if name in ("remote", "local") and "_root" in vars(self):
            self._find_places()

    def __repr__(self) -> str:
        """Without the secrets of its URL and its `storage_options`."""
        stated = {
            "name": self._name,
            "remote": self.remote and str(self._root),
            "local": self._local and str(self._local),
        }
        stated |= {
            n: getattr(self, n) for n in ("split", "format", "proportion", "repeat", "choose")
        }
        parts = (f"{name}={value!r}" for name, value in stated.items() if value is not None)
        return f"{type(self).__name__}({', '.join(parts)})"

    def _freeze(self) -> None:
        _IN_USE.add(self)

    def _find_places(self) -> None:
        """Now, so that a relative path survives `chdir`."""
        self._local = None if self.local is None else local_path("local", self.local)
        root = self._local if self.remote is None else _location.parse("remote", self.remote)
        if root is None:
            raise ConfigError("say where the data is: pass a path, remote= or local=")
        self._root = root

    def _stated_weight(self) -> Fraction | int | None:
        if [self.proportion, self.repeat, self.choose].count(None) < 2:
            raise ConfigError("a Stream takes only one of proportion, repeat and choose")
        if self.proportion is not None:
            return weight("proportion", self.proportion)
        if self.repeat is not None:
            return weight("repeat", self.repeat)
        return optional_integer("choose", self.choose, 0, 2**52 - 1)

    def _locate(self, defaults: StreamDefaults, files: Files, cache_dir: Path | None) -> Location:
        """The arguments are the dataset's."""
        own = StreamDefaults(
            self.split or None, self._storage_options, self.download_retry, self.download_timeout
        )
        split, *access = (b if a is None else a for a, b in zip(own, defaults, strict=True))
        root = _location.parse(
            "remote", self._root.text if isinstance(self._root, Url) else self._root, *access
        )
        local, format = self._local, self.format or files.format
        if local is not None and isinstance(root, Path) and root.resolve() == local.resolve():
            local = None
        files = dataclasses.replace(
            files,
            format=format and choice("format", format, FORMATS),
            validate_hash=self.validate_hash or files.validate_hash,
        )
        location = Location.of(
            root, local or (cache_dir if isinstance(root, Url) else None), split, files
        )
        if location.local is None and cache_dir is not None:
            return dataclasses.replace(location, local=(cache_dir, None))
        return location


_ARGUMENTS = inspect.signature(Stream).parameters.keys() - {"path", "keep_zip"}
_IN_USE: weakref.WeakSet[Stream] = weakref.WeakSet()


def _checked_name(name: Any) -> str | None:
    if name is not None and not (isinstance(name, str) and name):
        raise ConfigError(f"a Stream's name must be text that is not empty, not {shown(name)}")
    return name


def streams_of(
    path: PathLike | None,
    streams: Sequence[Stream] | None,
    remote: PathLike | None,
    local: PathLike | None,
) -> list[Stream]:
    if streams is None:
        return [Stream(path, remote=remote, local=local)]
    if path is not None or remote is not None or local is not None:
        raise ConfigError("pass streams=, or a path, remote= or local=, not both")
    if not streams or not all(isinstance(stream, Stream) for stream in streams):
        raise ConfigError(f"streams must be a list of at least one Stream, not {shown(streams)}")
    names = collections.Counter(stream._name for stream in streams if stream._name)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ConfigError(f"several streams are named {repeated[0]!r}: give each its own name")
    return list(streams)
