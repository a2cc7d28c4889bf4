"""One source of a dataset."""

from pathlib import Path

from shmstream._arguments import PathLike, local_path
from shmstream.errors import ConfigError


class Stream:
    """A directory of MDS shards. A dataset's streams are mixed in proportion to their sizes.

    Args:
        remote: The directory. It is read in place and never written to.
        local: The directory, if there is no `remote`. Beside a `remote` it is not used.
        split: A subdirectory of it. By default, the dataset's `split`.
    """

    def __init__(
        self,
        *,
        remote: PathLike | None = None,
        local: PathLike | None = None,
        split: str | None = None,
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

    def _directory(self, default_split: str | None) -> Path:
        return self._root / (self.split or default_split or "")
