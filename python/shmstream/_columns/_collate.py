"""Collates samples in Python, into the same form as the batches that the core makes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shmstream._columns._column_options import Request
from shmstream._columns._ragged import Ragged
from shmstream._columns._stacking import packed_boundaries, stack_ragged
from shmstream._columns._structure import attach, column_name
from shmstream.errors import CollateError, ConfigError

_Choose = Callable[[str, Sequence[Any]], Ragged | None]


def collate(samples: Sequence[Any], request: Request, are_transformed: Callable[[], bool]) -> Any:
    grouping = request.grouping
    if grouping is None or not grouping.is_packed:
        return _RaggedChooser(request, are_transformed).collate(samples)
    batch = _part(samples, lambda _name, _values: None, ())
    if isinstance(batch, dict) and "position_ids" in batch:
        boundaries = packed_boundaries(grouping.column, batch["position_ids"])
        batch |= {f"{grouping.column}_{suffix}": value for suffix, value in boundaries.items()}
    return batch


class _RaggedChooser:
    """Says which parts of one batch are ragged, and notices a name that matches none."""

    def __init__(self, request: Request, are_transformed: Callable[[], bool]) -> None:
        self._request = request
        self._for_transformed = request.for_all if request.for_all and are_transformed() else None
        self._unused = set(request.named)

    def collate(self, samples: Sequence[Any]) -> Any:
        batch = _part(samples, self._choose, ())
        if self._unused:
            raise ConfigError(
                f"ragged names {min(self._unused)!r}, which the samples do not have: with a "
                "transform, the names are those of its result"
            )
        return batch

    def _choose(self, name: str, values: Sequence[Any]) -> Ragged | None:
        self._unused.discard(name)
        if name in self._request.ragged:
            return self._request.ragged[name]
        # What a user's code makes may vary in the next batch, even if it does not in this one.
        if self._for_transformed is None or (is_fixed := self._request.are_fixed.get(name)):
            return None
        if isinstance(values[0], list) and is_fixed is None:
            starts = [value[0] for value in values if isinstance(value, list) and value]
            is_array = bool(starts) and all(isinstance(start, int | float) for start in starts)
        else:
            is_array = isinstance(values[0], np.ndarray | torch.Tensor) and values[0].ndim > 0
        return self._for_transformed if is_array else None


def stack(column: str | None, values: Sequence[Any]) -> Any:
    """`default_collate`, with the remedies in its errors."""
    first = values[0]
    is_numeric = type(first) is np.ndarray and first.dtype.kind in "biuf" and first.dtype.isnative
    if is_numeric and all(
        type(v) is np.ndarray and v.shape == first.shape and v.dtype == first.dtype for v in values
    ):
        return torch.from_numpy(np.array(values))
    if any(value is None for value in values):
        if all(isinstance(value, str | bytes | None) for value in values):
            return list(values)
        raise CollateError(
            f"cannot make a batch of column {column!r}, which has nulls. Fill them in a transform, "
            "pass a collate_fn, or choose other columns with columns=[...]."
        )
    try:
        return default_collate(list(values))
    except (KeyError, RuntimeError, TypeError) as error:
        what = "samples with different columns" if column is None else f"column {column!r}"
        remedy = "Pass a transform or a collate_fn, or choose other columns with columns=[...]."
        if isinstance(first, np.ndarray | torch.Tensor):
            remedy = f"Give the dataset ragged={{{column!r}: 'pad'}}, or 'concat'."
        raise CollateError(f"cannot make a batch of {what}: {error}. {remedy}") from error


def _part(values: Sequence[Any], choose: _Choose, path: tuple[Any, ...]) -> Any:
    """Collates what each sample has at `path`. A ragged part is a tuple with its boundaries."""
    value, boundaries = _with_boundaries(values, choose, path)
    return (value, *boundaries.values()) if boundaries else value


def _with_boundaries(
    values: Sequence[Any], choose: _Choose, path: tuple[Any, ...]
) -> tuple[Any, dict[str, Any]]:
    first, name = values[0], column_name(path)
    if type(first) is dict:
        batch: dict[Any, Any] = {}
        if not all(isinstance(v, dict) and v.keys() >= first.keys() for v in values):
            return stack(name if path else None, values), {}
        for key in first:
            column = [value[key] for value in values]
            attach(batch, key, *_with_boundaries(column, choose, (*path, key)))
        return batch, {}
    if (choice := choose(name, values)) is not None:
        return stack_ragged(name, values, choice)
    if type(first) is tuple and all(type(v) is tuple and len(v) == len(first) for v in values):
        columns = enumerate(zip(*values, strict=True))
        return [_part(column, choose, (*path, at)) for at, column in columns], {}
    return stack(name, values), {}
