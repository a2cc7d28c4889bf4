"""Has the core pad or concatenate arrays: those that it reads, and those that Python hands it."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shmstream import _native
from shmstream._columns._ragged import Pad, Ragged
from shmstream.errors import CollateError

# The types that NumPy, PyTorch and the core all have.
_SHARED_DTYPES = {getattr(torch, name): name for name in _native.dtype_names()}
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Padding(NamedTuple):
    """`Pad` as the core takes it. In its place, `None` stands for `Concat`."""

    multiple: int
    # The value's bytes in each type that can hold it.
    fills: dict[str, bytes]


def padding(multiple: int, value: float, dtypes: Iterable[str] | None = None) -> Padding:
    """For arrays of these types, or of any."""
    fills = {}
    for dtype in dtypes or _SHARED_DTYPES.values():
        with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            fill = np.array(value).astype(dtype)
            if fill.item() == value or fill.dtype.kind in "fc":
                fills[dtype] = fill.tobytes()
    return Padding(multiple, fills)


def stack_ragged(column: str, values: Sequence[Any], choice: Ragged) -> tuple[Any, dict[str, Any]]:
    """One tensor, and its lengths or offsets by the suffixes of their keys."""
    try:
        tensors = _of_one_type([torch.as_tensor(value) for value in values])
        dtype, device = tensors[0].dtype, tensors[0].device
        # The core only copies elements, so a type such as bfloat16 can pass as an integer.
        shared = dtype if dtype in _SHARED_DTYPES else _INTEGER_OF_SIZE[dtype.itemsize]
        tensors = tensors if shared == dtype else [tensor.view(shared) for tensor in tensors]
        arrays = [tensor.contiguous().numpy(force=True) for tensor in tensors]
    except (RuntimeError, TypeError, ValueError) as error:
        raise CollateError(
            f"cannot make a batch of column {column!r}, whose arrays may differ only in their "
            f"first axis: {error}"
        ) from error
    padded_with = None
    if isinstance(choice, Pad):
        value = choice.value
        if shared != dtype:
            value = torch.tensor(value).to(dtype).view(shared).item()
        padded_with = padding(choice.multiple, value, [_SHARED_DTYPES[shared]])
    stacked, boundaries = _native.stack_ragged(column, arrays, padded_with, torch.from_numpy)
    return stacked.view(dtype).to(device), boundaries


def packed_boundaries(column: str, position_ids: torch.Tensor) -> dict[str, Any]:
    """The offsets of the documents in a batch of packed rows, by the suffixes of their keys."""
    positions = position_ids.long().contiguous().view(-1).numpy(force=True)
    return _native.packed_boundaries(column, positions, torch.from_numpy)


def _of_one_type(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Promoted as by `torch.cat`. An empty list has no type or shape of its own."""
    filled = [tensor for tensor in tensors if len(tensor)] or tensors
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in filled})
    if len(filled) < len(tensors):
        tensors = [tensor if len(tensor) else filled[0][:0] for tensor in tensors]
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]
