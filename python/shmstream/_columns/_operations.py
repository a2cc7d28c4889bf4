"""Work that the core does on each value of a column as it is read."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Operation:
    """A subclass holds the arguments of the entry in the bindings' `operations.rs` that it names.

    The core says which columns an operation takes, and what it makes of them.
    """

    name: ClassVar[str]


@dataclass(frozen=True)
class Widen(Operation):
    name = "widen"

    dtype: str
