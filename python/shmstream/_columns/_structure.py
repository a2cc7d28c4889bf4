"""Nested samples as columns, and back."""

import functools
import json
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from shmstream._columns._codecs import NUMBER_TYPES
from shmstream._columns._pillow import encode_jpeg
from shmstream.errors import ConfigError, CorruptDataError, SampleError

# Plain data, so that it can be stored: {"dict": [[key, node], ...]}, {"tuple": [node, ...]},
# {"list": [node, ...]} or {"leaf": kind, "dtype": name}.
Node = dict[str, Any]
Path = tuple[Any, ...]

_MAX_DEPTH = 32
# Of the keys that hold a ragged column's boundaries.
SUFFIXES = ("lengths", "offsets", "max_length")
# Types that MDS lacks are stored as others of their size.
_STORED_AS = {"bool": "uint8", "bfloat16": "int16"}
_BUILT_IN = {bool: "uint8", int: "int", float: "float64", str: "str", bytes: "bytes"}
_ENCODINGS = {kind.__name__: encoding for kind, encoding in _BUILT_IN.items()}


def column_name(path: Path) -> str:
    return ".".join(map(str, path)) or "value"


def attach(batch: dict[Any, Any], key: Any, value: Any, boundaries: Mapping[str, Any]) -> None:
    """In a dict, a ragged column's lengths or offsets go beside it. Elsewhere they make a tuple."""
    batch[key] = value
    for suffix, boundary in boundaries.items():
        batch[f"{key}_{suffix}"] = boundary


@dataclass(frozen=True)
class Structure:
    root: Node

    @classmethod
    def of(cls, sample: Any, keeps_objects: bool = False) -> Self:
        """With `keeps_objects`, lists stay lists, and images and `None` are taken."""
        structure = cls(_infer(sample, (), keeps_objects))
        if not 0 < len(structure._leaves) == len(list(_leaves(structure.root, ()))):
            raise SampleError("sample 0 holds no value, or two whose keys give one column name")
        return structure

    @classmethod
    def parse(cls, text: str | None, where: str) -> Self | None:
        try:
            structure = None if text is None else cls(json.loads(text))
            return structure if structure and structure.restorer(False, False) else None
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise CorruptDataError(f"the index of {where} has a damaged structure") from error

    @staticmethod
    def common(structures: Sequence["Structure | None"]) -> "Structure | None":
        if any(each != structures[0] for each in structures):
            raise ConfigError(
                "the streams' samples differ in their nesting, or in which arrays are tensors: mix "
                "them as datasets, with CombinedStreamingDataset"
            )
        return structures[0]

    @functools.cached_property
    def _leaves(self) -> dict[str, Node]:
        return dict(_leaves(self.root, ()))

    @property
    def encodings(self) -> dict[str, str]:
        return {name: _encoding(leaf) for name, leaf in self._leaves.items()}

    @property
    def columns_stored_as_integers(self) -> set[str]:
        """Those of a type that MDS lacks."""
        leaves = self._leaves.items()
        return {name for name, leaf in leaves if leaf.get("dtype", leaf["leaf"]) in _STORED_AS}

    def flatten(self, sample: Any) -> dict[str, Any]:
        """Raises `ValueError` if the sample is not like the first."""
        return dict(_flatten(self.root, sample, ()))

    def stored_number(self, column: str, value: float) -> float:
        """The value itself, or its bits if the column is stored as integers."""
        dtype = self._leaves.get(column, {}).get("dtype")
        if dtype not in _STORED_AS:
            return value
        return int(_bits(torch.tensor(value).to(getattr(torch, dtype)), dtype))

    def restorer(self, is_batch: bool, stays_flat: bool) -> Callable[[dict[str, Any]], Any] | None:
        """Gives the core's flat sample or batch its nesting and types. `None` if it has them."""
        converters = {name: _converter(leaf, is_batch) for name, leaf in self._leaves.items()}
        changes = [(name, convert) for name, convert in converters.items() if convert]
        keys = self.root.get("dict", ())
        stays_flat |= bool(keys) and all(isinstance(k, str) and "leaf" in n for k, n in keys)

        def restore(flat: dict[str, Any]) -> Any:
            for name, convert in changes:
                if name in flat:
                    flat[name] = convert(flat[name])
            if stays_flat:
                return flat
            value = _Rebuilder(flat, self._leaves, is_batch).alone(self.root, ())
            # What is left is from `sample_info`.
            return value | flat if isinstance(value, dict) else (value, flat) if flat else value

        return restore if changes or not stays_flat else None


def _infer(value: Any, path: Path, keeps_objects: bool) -> Node:
    if len(path) > _MAX_DEPTH:
        raise SampleError(f"sample 0 is nested deeper than {_MAX_DEPTH}")
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {
            "dict": [
                [key, _infer(part, (*path, key), keeps_objects)] for key, part in value.items()
            ]
        }
    if keeps_objects and (value is None or isinstance(value, list)) and _is_json(value):
        return {"leaf": "json"}
    if keeps_objects and hasattr(value, "getbands"):
        return {"leaf": "jpeg"}
    if isinstance(value, list) and value and all(isinstance(v, int | float) for v in value):
        value = np.asarray(value)
    if isinstance(value, tuple | list) and value:
        parts = [_infer(part, (*path, at), keeps_objects) for at, part in enumerate(value)]
        return {"list" if keeps_objects and isinstance(value, list) else "tuple": parts}
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and not isinstance(value, str):
        dtype = _dtype(value)
        kind = "tensor" if isinstance(value, torch.Tensor) else "numpy"
        if _STORED_AS.get(dtype, dtype) in NUMBER_TYPES:
            return {"leaf": kind, "dtype": dtype, "is_scalar": value.ndim == 0}
    for built_in in _BUILT_IN:
        if isinstance(value, built_in):
            return {"leaf": built_in.__name__}
    what = f"{_dtype(value)} array" if hasattr(value, "dtype") else type(value).__name__
    raise SampleError(
        f"sample 0 has a {what} as {column_name(path)!r}: a sample is a dict, a tuple or a bare "
        "value, of arrays, tensors, numbers, strings and bytes"
    )


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except (TypeError, ValueError):
        return False


def _dtype(value: Any) -> str:
    dtype = value.dtype
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def _children(node: Node) -> Any:
    return node["dict"] if "dict" in node else enumerate(node.get("tuple") or node.get("list", ()))


def _leaves(node: Node, path: Path) -> Iterator[tuple[str, Node]]:
    if "leaf" in node:
        yield column_name(path), node
        return
    for key, child in _children(node):
        yield from _leaves(child, (*path, key))


def _encoding(leaf: Node) -> str:
    if "dtype" not in leaf:
        return str(_ENCODINGS.get(leaf["leaf"], leaf["leaf"]))
    dtype: str = leaf["dtype"]
    stored = _STORED_AS.get(dtype, dtype)
    return stored if leaf["is_scalar"] else f"ndarray:{stored}"


def _flatten(node: Node, value: Any, path: Path) -> Iterator[tuple[str, Any]]:
    if "leaf" in node:
        yield column_name(path), _stored(node, value, path)
        return
    children = list(_children(node))
    if not (
        isinstance(value, Mapping if "dict" in node else tuple | list)
        and len(value) == len(children)
        and ("dict" not in node or all(key in value for key, _ in children))
    ):
        where = f" at {column_name(path)!r}" if path else ""
        raise ValueError(f"its keys or length{where} are not those of sample 0")
    for key, child in children:
        yield from _flatten(child, value[key], (*path, key))


def _stored(leaf: Node, value: Any, path: Path) -> Any:
    """The writer then refuses numbers that would change."""
    kind, dtype = leaf["leaf"], leaf.get("dtype")
    if kind in ("json", "jpeg"):
        try:
            # The column's reader goes by a file's content, and a PNG loses nothing.
            return json.dumps(value).encode() if kind == "json" else encode_jpeg(value, "PNG")
        except (AttributeError, OSError, TypeError) as error:
            what = "JSON" if kind == "json" else "an image file"
            raise ValueError(f"its {column_name(path)!r} cannot be {what}: {error}") from None
    value = np.asarray(value) if isinstance(value, list) else value
    found = _dtype(value) if hasattr(value, "dtype") else type(value).__name__
    expected = dtype or kind
    # The writer would take bytes as encoded, and anything as bits.
    if found != expected and {found, expected} & {"bytes", *_STORED_AS}:
        raise ValueError(f"its {column_name(path)!r} is {found}, but sample 0's is {expected}")
    if dtype is None:
        return value
    array = _bits(value, found) if hasattr(value, "dtype") else np.asarray(value)
    return array[()] if leaf["is_scalar"] else array


def _bits(value: Any, dtype: str) -> Any:
    stored = _STORED_AS.get(dtype, dtype)
    if isinstance(value, torch.Tensor):
        return value.detach().view(getattr(torch, stored)).numpy(force=True)
    return np.asarray(value).view(stored) if dtype in _STORED_AS else np.asarray(value)


def _converter(leaf: Node, is_batch: bool) -> Callable[[Any], Any] | None:
    kind = leaf["leaf"]
    dtype = leaf.get("dtype", kind)
    view = operator.methodcaller("view", getattr(torch, dtype)) if dtype in _STORED_AS else None
    if is_batch:
        return view
    if kind == "tensor":
        return _to_tensor if view is None else lambda value: view(_to_tensor(value))
    if kind == "numpy":
        return view and operator.methodcaller("view", bool)
    return {"bool": bool, "float": float}.get(kind)


def _to_tensor(value: Any) -> torch.Tensor:
    return torch.from_numpy(np.asarray(value))


class _Rebuilder(NamedTuple):
    """Takes what it uses out of `flat`. A column that was not read is `None`."""

    flat: dict[str, Any]
    columns: Container[str]
    is_batch: bool

    def alone(self, node: Node, path: Path) -> Any:
        value, boundaries = self._with_boundaries(node, path)
        return (value, *boundaries.values()) if boundaries else value

    def _with_boundaries(self, node: Node, path: Path) -> tuple[Any, dict[str, Any]]:
        if "leaf" in node:
            name, flat = column_name(path), self.flat
            keys = {suffix: f"{name}_{suffix}" for suffix in SUFFIXES}
            added = [
                pair for pair in keys.items() if pair[1] in flat and pair[1] not in self.columns
            ]
            return flat.pop(name, None), {suffix: flat.pop(key) for suffix, key in added}
        if "dict" not in node:
            parts = [self.alone(child, (*path, at)) for at, child in _children(node)]
            return parts if self.is_batch or "list" in node else tuple(parts), {}
        by_key: dict[Any, Any] = {}
        for key, child in _children(node):
            attach(by_key, key, *self._with_boundaries(child, (*path, key)))
        return by_key, {}
