"""Checks of users' arguments. Each error names the argument and its value."""

import contextlib
import operator
import os
import re
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from shmstream.errors import ConfigError

PathLike = str | os.PathLike[str]

MAX_COUNT = 2**31 - 1
MAX_SEED = 2**64 - 1
MAX_EPOCH = 2**63
MAX_LANES = 2**16
_UNITS = "kmgtp"
_SIZE = re.compile(rf"(\d+(?:\.\d+)?)\s*(?:([{_UNITS}])i?b|b)?")


def integer(name: str, value: Any, least: int, most: int = MAX_COUNT) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) <= most:
            return number
    raise ConfigError(f"{name} must be an integer from {least} to {most}, not {value!r}")


def optional_integer(name: str, value: Any, least: int, most: int = MAX_COUNT) -> int | None:
    return None if value is None else integer(name, value, least, most)


def weight(name: str, value: Any) -> Fraction:
    """The number as it is written, so that 0.29 of 100 is 29."""
    with contextlib.suppress(TypeError, ValueError):
        exact = value if isinstance(value, Fraction) else Fraction(repr(float(value)))
        if exact >= 0 and not isinstance(value, str):
            return exact
    raise ConfigError(f"{name} must be a finite number that is not negative, not {value!r}")


def choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def byte_count(name: str, value: float | str | None, least: int, most: int = 2**62) -> int | None:
    """A number of bytes, or text such as "64mb". Units are powers of 1024."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip().lower())):
            raise ConfigError(f"{name} must be a size such as '512mb' or '2gb', not {value!r}")
        value = int(float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0))
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return optional_integer(name, value, least, most)


def scheme(text: str) -> str | None:
    match = re.match(r"[a-z][a-z0-9+.-]*(?=://)", text, re.IGNORECASE)
    return match[0].lower() if match else None


def local_path(name: str, value: PathLike) -> Path:
    """An absolute path, so that it survives `chdir` and pickling."""
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a path, not {value!r}")
    if found := scheme(os.fspath(value)):
        raise ConfigError(f"{name} must be a path on this machine, not a {found}:// URL")
    return Path(value).expanduser().absolute()


def columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"columns must be a list of at least one name, not {columns!r}")
    return list(dict.fromkeys(names))
