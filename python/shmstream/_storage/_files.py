"""Which files a path, a glob or a brace pattern stands for, and how they are to be read."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shmstream import _native
from shmstream.errors import ConfigError

FORMATS = {each.name: each for each in _native.formats()}

_MAX_NAMES = 10**6
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{},]*(?:,[^{},]*)+))\}")


@dataclass(frozen=True)
class Files:
    """Which of a source's files the core reads, and how."""

    # Below the root. With none, that is read as a directory.
    patterns: Sequence[str] = ()
    are_globs: bool = False
    # Every file, for a source that the core cannot list.
    names: Sequence[str] | None = None
    format: str | None = None
    block_size: int | None = None
    dtype: str | None = None
    # Whether the fields of a tar file are decoded by their endings.
    decodes: bool = True
    validate_hash: str | None = None
    # Whether a malformed record fails only when it is read.
    is_tolerant: bool = False


def of_file(name: str) -> list[str]:
    """The patterns for a file that the user has named. An index stands for its directory."""
    return [] if name == "index.json" else [re.sub(r"\.idx$", ".bin", name)]


def split_path(path: Path) -> tuple[Path, list[str], bool]:
    """The directory, the patterns below it, and whether those are globs."""
    # Megatron names a dataset by what its two files' names share, and keeps a cache by that name.
    for file in (path, f"{path}.idx"):
        if os.path.isfile(file) and not os.path.exists(path / "index.json"):
            return path.parent, of_file(os.path.basename(file)), False
    at = next((at for at in range(len(path.parts)) if _is_wild(path, at)), None)
    if at is None:
        return path, [], False
    root, patterns = Path(*path.parts[:at]), expand("/".join(path.parts[at:]))
    return root, patterns, any(re.search(r"[*?[]", p) or os.path.isdir(root / p) for p in patterns)


def _is_wild(path: Path, at: int) -> bool:
    return bool(re.search(r"[*?[{]", path.parts[at])) and not os.path.exists(
        Path(*path.parts[: at + 1])
    )


def split_key(key: str) -> tuple[str, list[str]]:
    """For the path of a URL, in which `?` and `[` are ordinary unless there is a `*`."""
    starts = [match.start() for match in (re.search(r"\*", key), _BRACES.search(key)) if match]
    if not starts:
        return key, []
    directory = key[: min(starts)].rpartition("/")[0]
    return directory, expand(key[len(directory) + 1 :])


def expand(pattern: str) -> list[str]:
    """`{a,b}`, and `{08..10}` with both ends and its padding."""
    pieces = _BRACES.split(pattern)
    choices: list[Sequence[str]] = [[pieces[0]]]
    count = 1
    for first, last, listed, after in zip(*[iter(pieces[1:])] * 4, strict=True):
        count *= listed.count(",") + 1 if first is None else abs(int(last) - int(first)) + 1
        if count > _MAX_NAMES:
            raise ConfigError(f"{pattern} stands for more than the limit of {_MAX_NAMES} names")
        choices += [listed.split(",") if first is None else _numbers(first, last), [after]]
    return ["".join(parts) for parts in itertools.product(*choices)]


def _numbers(first: str, last: str) -> list[str]:
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    step = 1 if int(first) <= int(last) else -1
    numbers = range(int(first), int(last) + step, step)
    return [str(number).zfill(max(len(first), len(last)) * is_padded) for number in numbers]
