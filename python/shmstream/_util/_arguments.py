"""Checks of users' arguments. Each error names the argument and its value, without secrets."""

import contextlib
import itertools
import numbers
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from shmstream import _text
from shmstream.errors import ConfigError

PathLike = str | os.PathLike[str]

MAX_COUNT = 2**31 - 1
MAX_SEED = 2**64 - 1
MAX_EPOCH = 2**63
MAX_LANES = 2**16
_UNITS = "kmgtp"
_SIZE = re.compile(rf"(\d+(?:\.\d+)?)\s*(?:([{_UNITS}])i?b|b)?")

_MAX_SHOWN_ITEMS = 8
_MAX_SHOWN_DEPTH = 3
_MAX_SHOWN_CHARACTERS = 200
# What follows is a secret: in a connection string, a header, JSON, or as the Hub's token.
_BEFORE_SECRET = re.compile(
    rf"""(?:{_text.SECRET_WORDS})[\w-]*\\?["']?\s*[=:]|\b(?:bearer|basic) |\bhf_|\?(?=[\w-]+=)""",
    re.IGNORECASE,
)
# As a user may write it: with a space in the password, or without the scheme.
_LOGIN = re.compile(r"^(\s*\w+://|)[^\s/:]*:[^/]*@")
_PATH_OF_URL = re.compile(r"(s3|gs|azure|azure-dl|az|abfss?|hf|https?):/", re.IGNORECASE)


def shown(value: object, _depth: int = 0) -> str:
    """Like `repr`, but short and without secrets. Messages quote a user's value only with this."""
    if isinstance(value, str):
        return repr(shown_text(value))
    if isinstance(value, os.PathLike):
        return shown(os.fsdecode(value))
    if isinstance(value, Mapping):
        return "{" + _shown_items(value.items(), _depth, separator=": ") + "}"
    if type(value) is tuple:
        # It may be a name with its value, or a user with a password.
        if len(value) == 2 and isinstance(value[0], str):
            return f"({_shown_items([value], _depth)})"
        return f"({_shown_items(zip(value), _depth)}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{_shown_items(zip(value), _depth)}]"
    if isinstance(value, set | frozenset) and value:
        return "{" + _shown_items(zip(value), _depth) + "}"
    if isinstance(value, int) and value.bit_length() > _MAX_SHOWN_CHARACTERS:
        return f"<int of {value.bit_length()} bits>"
    if value is None or isinstance(value, numbers.Number | type | range):
        return repr(value)
    if type(value).__module__.split(".")[0] in ("numpy", "torch") and not hasattr(value, "shape"):
        return _text.escaped_line(shown_text(repr(value)))
    # Its `repr` could hold anything.
    return f"<{type(value).__name__}>"


def shown_text(text: str) -> str:
    """Text that a user gave, up to its first secret."""
    # Secrets go first, because a login that is cut short no longer looks like one.
    text = _LOGIN.sub(rf"\1{_text.HIDDEN}@", _text.without_secrets(text))
    if len(text) > _MAX_SHOWN_CHARACTERS:
        text = f"{text[:_MAX_SHOWN_CHARACTERS]}..."
    match = _BEFORE_SECRET.search(text)
    return text[: match.end()] + _text.HIDDEN if match else text


def _shown_items(items: Iterable[tuple[Any, ...]], depth: int, separator: str = ", ") -> str:
    """Each is a lone value, or a name and its value. Any text under a name may be a secret."""
    if depth >= _MAX_SHOWN_DEPTH:
        return "..."

    def under_name(value: object) -> str:
        has_text = isinstance(value, str | os.PathLike | list | tuple | set | frozenset)
        return _text.HIDDEN if has_text else shown(value, depth + 1)

    texts = [
        separator.join([shown(first, depth + 1), *map(under_name, rest)])
        for first, *rest in itertools.islice(items, _MAX_SHOWN_ITEMS + 1)
    ]
    texts[_MAX_SHOWN_ITEMS:] = ["..."] * (len(texts) > _MAX_SHOWN_ITEMS)
    return ", ".join(texts)


def integer(name: str, value: Any, least: int, most: int = MAX_COUNT) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) <= most:
            return number
    raise ConfigError(f"{name} must be an integer from {least} to {most}, not {shown(value)}")


def optional_integer(name: str, value: Any, least: int, most: int = MAX_COUNT) -> int | None:
    return None if value is None else integer(name, value, least, most)


def optional_flag(name: str, value: Any) -> bool | None:
    """Text is refused, because "false" is true."""
    if isinstance(value, str) or value not in (False, True, None):
        raise ConfigError(f"{name} must be True or False, not {shown(value)}")
    return None if value is None else bool(value)


def weight(name: str, value: Any) -> Fraction:
    """The number as it is written, so that 0.29 of 100 is 29."""
    with contextlib.suppress(TypeError, ValueError):
        exact = value if isinstance(value, Fraction) else Fraction(repr(float(value)))
        if exact >= 0 and not isinstance(value, str):
            return exact
    raise ConfigError(f"{name} must be a finite number that is not negative, not {shown(value)}")


def choice(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str | None) or value not in choices:
        raise ConfigError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {shown(value)}"
        )
    return value


def byte_count(name: str, value: float | str | None, least: int, most: int = 2**62) -> int | None:
    """A number of bytes, or text such as "64mb". Units are powers of 1024."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip().lower())):
            raise ConfigError(f"{name} must be a size such as '512mb' or '2gb', not {shown(value)}")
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
        raise ConfigError(f"{name} must be a path, not {shown(value)}")
    if found := scheme(os.fspath(value)):
        raise ConfigError(f"{name} must be a path on this machine, not a {found}:// URL")
    if _is_mangled_url(value):
        raise ConfigError(
            f"{name} looks like a URL, and {shown(value)} is no path. Where a URL is taken, "
            "pass it as a str that begins with its scheme"
        )
    return Path(value).expanduser().absolute()


def _is_mangled_url(value: PathLike) -> bool:
    """As a path it would show its secrets, and a writer would make a directory of it."""
    text = os.fspath(value)
    # `Path` merges the two slashes.
    if _PATH_OF_URL.match(text.lstrip(" \t\n'\"")):
        return True
    has_secret = _text.without_secrets(text) != text or _LOGIN.match(text)
    return bool(has_secret) and not os.path.exists(text)


def columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"columns must be a list of at least one name, not {shown(columns)}")
    return list(dict.fromkeys(names))
