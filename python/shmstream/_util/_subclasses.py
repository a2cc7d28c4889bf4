"""Which attributes a user's subclass has a use of its own for.

Subclasses written for MosaicML keep a `transform`, a `split` or an `images` of their own, which
must be left alone. On any other dataset such an attribute is a setting, to be applied or refused.
"""

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_LIBRARIES = ("shmstream.", "torch.")


class Attributes(NamedTuple):
    """The names in a subclass's methods."""

    read: frozenset[str]
    written: frozenset[str]

    def has(self, name: str) -> bool:
        return name in self.read or name in self.written


def attributes_of(dataset: object) -> Attributes:
    return _attributes_of(type(dataset))  # type: ignore[arg-type]


@functools.cache
def _attributes_of(kind: type) -> Attributes:
    own = [base for base in kind.__mro__ if not base.__module__.startswith(_LIBRARIES)]
    seen: set[int] = set()
    steps = [step for base in own for value in vars(base).values() for step in _steps(value, seen)]
    # A string may be for `getattr`.
    reading = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    return Attributes(
        frozenset(s.argval for s in steps if s.opname in reading and isinstance(s.argval, str)),
        frozenset(s.argval for s in steps if s.opname == "STORE_ATTR"),
    )


def _steps(value: Any, seen: set[int]) -> Iterator[dis.Instruction]:
    """The bytecode of a method, of the functions inside it, and of those that it decorates."""
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, types.CodeType):
        yield from dis.get_instructions(value)
        parts += value.co_consts
    elif isinstance(value, types.FunctionType):
        parts += [value.__code__, *(value.__closure__ or ())]
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):
            parts.append(value.cell_contents)
    elif isinstance(value, property):
        parts += [value.fget, value.fset]
    elif isinstance(value, functools.cached_property):
        parts.append(value.func)
    elif callable(value) or isinstance(value, classmethod):
        parts.append(getattr(value, "__wrapped__", None))
    for part in parts:
        yield from _steps(part, seen)


def applies_transform(dataset: object) -> bool:
    """torchvision's `VisionDataset` applies it as a part of `transforms`."""
    return not attributes_of(dataset).read.isdisjoint(("transform", "transforms"))
