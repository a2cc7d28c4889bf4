"""One source of a dataset."""

from fractions import Fraction
from pathlib import Path

from shmstream._arguments import PathLike, local_path, optional_integer, weight
from shmstream.errors import ConfigError


class Stream:
    """A directory of MDS shards. Without weights, streams are mixed in proportion to their sizes.

    Args:
        remote: The directory. It is read in place and never written to.
        local: The directory, if there is no `remote`. Beside a `remote` it is not used.
        split: A subdirectory of it. By default, the dataset's `split`.
        proportion: Its share of an epoch, relative to the other streams', which all need one.
        repeat: How many times over it is read in an epoch. It may be a fraction.
        choose: How many of its samples are read in an epoch.
    """

    def __init__(
        self,
        *,
        remote: PathLike | None = None,
        local: PathLike | None = None,
        split: str | None = None,
        proportion: float | None = None,
        repeat: float | None = None,
        choose: int | None = None,
    ) -> None:
        if remote is not None:
            self._root = local_path("remote", remote)
        elif local is not None:
            self._root = local_path("local", local)
        else:
            raise ConfigError("say where the data is: pass a path, remote= or local=")
        self.remote = remote
        self.local = local
        self.split = split
        self.proportion = proportion
        self.repeat = repeat
        self.choose = choose
        self._stated_weight()

    def _stated_weight(self) -> Fraction | int | None:
        if [self.proportion, self.repeat, self.choose].count(None) < 2:
            raise ConfigError("a Stream takes only one of proportion, repeat and choose")
        if self.proportion is not None:
            return weight("proportion", self.proportion)
        if self.repeat is not None:
            return weight("repeat", self.repeat)
        return optional_integer("choose", self.choose, 0, 2**52 - 1)

    def _directory(self, default_split: str | None) -> Path:
        return self._root / (self.split or default_split or "")
