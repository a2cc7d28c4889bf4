"""Checks a dataset's options for its columns, and makes a request to the core of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from shmstream._columns._images import DecodeImage, image_operations
from shmstream._columns._operations import Operation, Widen
from shmstream._columns._ragged import Concat, Pack, Pad, Ragged
from shmstream._columns._stacking import Padding, padding
from shmstream._columns._structure import SUFFIXES, Structure
from shmstream._util import _arguments
from shmstream.errors import ConfigError

_NAMED: dict[str, Ragged] = {"pad": Pad(), "concat": Concat()}


class Grouping(NamedTuple):
    """`pack` or `max_tokens`. Checkpoints hold a digest of these fields, in this order."""

    column: str
    is_packed: bool
    tokens: int
    # The overlap of packed rows, or the multiple that a batch is padded to.
    extra: int
    drops_rest: bool = False


class Request(NamedTuple):
    """What to read, and in what form. The core takes the first four fields."""

    columns: list[str] | None
    operations: dict[str, Operation]
    # The ragged columns that the core reads, with `None` for one that is concatenated.
    stacked: dict[str, Padding | None]
    grouping: Grouping | None
    # Also for the arrays that a transform makes.
    ragged: dict[str, Ragged]
    # The names in the option `ragged`, if it is a dict.
    named: frozenset[str]
    # The option `ragged`, if it is one choice for all arrays.
    for_all: Ragged | None
    # With `for_all`, whether each column is an array that is known to have one size.
    are_fixed: dict[str, bool]

    def joined(self, other: "Request") -> "Request":
        """For collating the samples of two datasets that have the same `ragged`."""
        return self._replace(
            ragged=other.ragged | self.ragged, are_fixed=other.are_fixed | self.are_fixed
        )

    def check_all_stored(self) -> None:
        """Without a transform, each name in `ragged` must be that of an array that is read."""
        if others := self.ragged.keys() - self.stacked.keys():
            raise ConfigError(
                f"ragged names {min(others)!r}, which is not an array column that is read: only "
                "arrays can be ragged"
            )


@dataclass(frozen=True)
class ColumnOptions:
    # One choice stands for every array column of varying size.
    ragged: Ragged | dict[str, Ragged]
    dtypes: dict[str, str]
    pack: Pack | None
    max_tokens: int | None
    length_column: str | None
    images: dict[str, DecodeImage] = field(default_factory=dict)
    # For `TokensLoader`: a packed row is a bare array, and one that is not full is dropped.
    gives_blocks: bool = False

    @classmethod
    def of(
        cls,
        ragged: Any,
        dtypes: Any,
        pack: Any,
        max_tokens: Any,
        length_column: str | None,
        images: Any = None,
    ) -> Self:
        if isinstance(ragged, Mapping | None):
            ragged = {str(name): _choice(choice) for name, choice in (ragged or {}).items()}
        else:
            ragged = _choice(ragged)
        if not isinstance(dtypes, Mapping | None):
            raise ConfigError(
                f"dtypes must map columns to types, not be {_arguments.shown(dtypes)}"
            )
        names = {str(column): type_name(dtype) for column, dtype in (dtypes or {}).items()}
        pack = pack if isinstance(pack, Pack | None) else Pack(pack)
        max_tokens = _arguments.optional_integer("max_tokens", max_tokens, 1)
        if pack and max_tokens:
            raise ConfigError("pass pack or max_tokens, not both: packed rows are all as long")
        if length_column is not None and not (pack or max_tokens):
            raise ConfigError("length_column goes with pack or max_tokens")
        return cls(ragged, names, pack, max_tokens, length_column).with_images(images)

    def with_images(self, images: Any) -> Self:
        if images and (self.pack or self.max_tokens):
            raise ConfigError("images does not go with pack or max_tokens")
        return replace(self, images=image_operations(images))

    def with_blocks(self, block_size: int | None, are_blocks: set[bool]) -> Self:
        """Gives `TokensLoader` its meaning for documents, which is to pack them.

        `are_blocks` says of the streams whether their samples are blocks of tokens already.
        """
        if block_size is None or are_blocks == {True} or self.gives_blocks:
            return self
        if True in are_blocks or self.pack or self.max_tokens:
            raise ConfigError(
                "on documents, TokensLoader does not go with token files, pack or max_tokens"
            )
        return replace(self, pack=Pack(block_size), gives_blocks=True)

    def operations(self) -> dict[str, Operation]:
        """Each column's, whichever option chose it."""
        if both := self.images.keys() & self.dtypes.keys():
            raise ConfigError(f"images makes {min(both)!r} bytes of one shape: omit its dtypes")
        return {**{name: Widen(dtype) for name, dtype in self.dtypes.items()}, **self.images}

    def request(
        self,
        columns: list[str] | None,
        structure: Structure | None,
        available: Sequence[tuple[str, bool, bool]],
    ) -> Request:
        """`available` is what `_native.Catalog.columns` gives for `self.operations()`."""
        read = [each for each in available if columns is None or each[0] in columns]
        arrays = list(dict.fromkeys(name for name, is_array, _ in read if is_array))
        varying = list(
            dict.fromkeys(name for name, is_array, varies in read if is_array and varies)
        )
        if isinstance(self.ragged, dict):
            ragged, default = dict(self.ragged), _NAMED["pad"]
        else:
            ragged, default = dict.fromkeys(varying, self.ragged), self.ragged
        grouping = None
        if self.pack or self.max_tokens:
            column = self._length_column(arrays, varying)
            grouping = self._grouping(column, ragged.setdefault(column, default))
        if grouping and grouping.is_packed:
            columns = columns or list(ragged)
            ragged = dict.fromkeys(columns, Pad()) | ragged
            if Concat() in ragged.values():
                raise ConfigError("packed rows are padded: ragged= can only choose the value")
        known = {name for name, _, _ in read}
        for what, names in [("dtypes", self.dtypes.keys()), ("images", self.images.keys())]:
            if unknown := names - known:
                raise ConfigError(
                    f"{what} names {min(unknown)!r}, which is not among {sorted(known)}"
                )
        if self.pack and "position_ids" in ragged:
            raise ConfigError("pack would hide the column 'position_ids': leave it out of columns")
        if structure and (bits := self.dtypes.keys() & structure.columns_stored_as_integers):
            raise ConfigError(f"column {min(bits)!r} is bool or bfloat16, which cannot be widened")
        for name in ragged:
            added = {f"{name}_{suffix}" for suffix in SUFFIXES}
            if hidden := added & set(columns or known):
                raise ConfigError(f"a ragged {name!r} would hide the column {min(hidden)!r}")
        # Any other name in `ragged` may be that of an array which a transform makes.
        stackable = known if self.pack else set(arrays) - self.images.keys()
        stacked = {n: _padding(n, ragged[n], structure) for n in ragged if n in stackable}
        for_core = columns, self.operations(), stacked, grouping
        if isinstance(self.ragged, dict):
            return Request(*for_core, ragged, frozenset(self.ragged), None, {})
        fixed = set(arrays) - set(varying)
        return Request(*for_core, ragged, frozenset(), self.ragged, {n: n in fixed for n in known})

    def _length_column(self, arrays: list[str], varying: list[str]) -> str:
        candidates = [self.length_column] if self.length_column else varying or arrays
        if len(candidates) != 1 or candidates[0] not in arrays:
            raise ConfigError(
                f"say which array column's tokens to count: pass length_column=, one of {arrays}"
            )
        return candidates[0]

    def _grouping(self, column: str, choice: Ragged) -> Grouping:
        if self.pack:
            return Grouping(
                column, True, self.pack.seq_len, bool(self.pack.next_token), self.gives_blocks
            )
        multiple = choice.multiple if isinstance(choice, Pad) else 1
        return Grouping(column, False, self.max_tokens or 1, multiple)


def _choice(choice: Any) -> Ragged:
    found = _NAMED.get(choice) if isinstance(choice, str) else choice
    if not isinstance(found, Ragged):
        raise ConfigError(
            f"ragged takes 'pad', 'concat', Pad(...) or Concat(), not {_arguments.shown(choice)}"
        )
    return found


def type_name(dtype: Any) -> str:
    try:
        return np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype).name
    except TypeError:
        raise ConfigError(f"{_arguments.shown(dtype)} is not a type such as 'int64'") from None


def _padding(column: str, choice: Ragged, structure: Structure | None) -> Padding | None:
    if not isinstance(choice, Pad):
        return None
    value = structure.stored_number(column, choice.value) if structure else choice.value
    return padding(choice.multiple, value)


PLAIN = ColumnOptions({}, {}, None, None, None)
