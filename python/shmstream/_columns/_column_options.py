"""What a dataset has been told about its columns, checked and put as the core takes it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from shmstream._columns._codecs import NUMBER_TYPES
from shmstream._columns._images import Operation, operations
from shmstream._columns._ragged import Concat, Pack, Pad
from shmstream._columns._structure import SUFFIXES, Structure
from shmstream._util import _arguments
from shmstream.errors import ConfigError

Ragged = Pad | Concat
_NAMED: dict[str, Ragged] = {"pad": Pad(), "concat": Concat()}


class Treatment(NamedTuple):
    column: str
    dtype: str | None
    is_concatenated: bool
    multiple: int
    fills: list[tuple[str, bytes]]
    image: Operation | None = None


class Grouping(NamedTuple):
    column: str
    is_packed: bool
    tokens: int
    extra: int
    drops_rest: bool = False


class Request(NamedTuple):
    columns: list[str] | None
    treatments: list[Treatment]
    grouping: Grouping | None
    ragged: dict[str, Ragged]
    # The names that the user has given `ragged`.
    named: frozenset[str]
    # Its one choice for all arrays, if it has no names.
    for_all: Ragged | None
    # For each stored column, whether it is an array that is known to have one size.
    are_fixed: dict[str, bool]

    def joined(self, other: "Request") -> "Request":
        """For collating the samples of two datasets that have the same `ragged`."""
        return self._replace(
            ragged=other.ragged | self.ragged, are_fixed=other.are_fixed | self.are_fixed
        )

    def check_all_stored(self) -> None:
        """For samples that no Python code changes."""
        if others := self.ragged.keys() - {
            each.column for each in self.treatments if not each.image
        }:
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
    images: dict[str, Operation] = field(default_factory=dict)
    # Whether packed rows are whole, and bare arrays.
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
        return replace(self, images=operations(images))

    def resolve(
        self,
        columns: list[str] | None,
        structure: Structure | None,
        stored: Sequence[tuple[str, bool, bool]],
    ) -> Request:
        """`stored` has each column's name, whether it is an array, and whether its size varies."""
        read = [each for each in stored if columns is None or each[0] in columns]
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
        if structure and (bits := self.dtypes.keys() & structure.disguised_columns):
            raise ConfigError(f"column {min(bits)!r} is bool or bfloat16, which cannot be widened")
        for name in ragged:
            added = {f"{name}_{suffix}" for suffix in SUFFIXES}
            if hidden := added & set(columns or known):
                raise ConfigError(f"a ragged {name!r} would hide the column {min(hidden)!r}")
        # Another name may be that of an array which a transform makes.
        treatments = [
            _treatment(name, self.dtypes.get(name), ragged.get(name), structure)
            for name in (ragged.keys() & set(arrays if not self.pack else known))
            | self.dtypes.keys()
        ]
        if both := self.images.keys() & {each.column for each in treatments}:
            raise ConfigError(
                f"images makes {min(both)!r} bytes of one shape: omit its ragged and dtypes"
            )
        treatments += [
            Treatment(name, None, False, 0, [], each) for name, each in self.images.items()
        ]
        are_fixed = {n: n in self.images or (n in arrays and n not in varying) for n in known}
        if isinstance(self.ragged, dict):
            return Request(columns, treatments, grouping, ragged, frozenset(self.ragged), None, {})
        return Request(columns, treatments, grouping, ragged, frozenset(), self.ragged, are_fixed)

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


def _treatment(
    column: str, dtype: str | None, choice: Ragged | None, structure: Structure | None
) -> Treatment:
    if not isinstance(choice, Pad):
        return Treatment(column, dtype, choice is not None, 0, [])
    value = structure.stored_number(column, choice.value) if structure else choice.value
    fills = []
    for name in NUMBER_TYPES:
        with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            fill = np.array(value).astype(name)
            if fill.item() == value or fill.dtype.kind == "f":
                fills.append((name, fill.tobytes()))
    return Treatment(column, dtype, False, choice.multiple, fills)


PLAIN = ColumnOptions({}, {}, None, None, None)
