"""MDS values to and from Python objects. The core decodes numbers, arrays, text and bytes."""

import functools
import itertools
import json
import operator
import pickle
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from shmstream import _native
from shmstream._columns import _foreign_codecs, _pillow
from shmstream.errors import ConfigError

Encode = Callable[[Any], bytes]
Decode = Callable[[bytes], Any]

# For `struct`, which unlike NumPy refuses a number that does not fit.
_SCALAR_CODES = {
    "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
    "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip

NUMBER_TYPES = tuple(_SCALAR_CODES)


class _Codec(NamedTuple):
    encode: Encode
    decode: Decode
    needs_pillow: bool = False


def _join(parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f"<{1 + len(parts)}I", len(parts), *map(len, parts)), *parts])


def _split(data: bytes, at: int) -> list[bytes]:
    (count,) = struct.unpack_from("<I", data, at)
    sizes = struct.unpack_from(f"<{count}I", data, at + 4)
    ends = list(itertools.accumulate(sizes, initial=at + 4 + 4 * count))
    if ends[-1] != len(data):
        raise ValueError(f"its parts need {ends[-1]} bytes, but it has {len(data)}")
    return [data[start:end] for start, end in itertools.pairwise(ends)]


def _list_of(item: _Codec, prefix: bytes) -> _Codec:
    return _Codec(
        lambda values: prefix + _join([_unless_bytes(item.encode, value) for value in values]),
        lambda data: [item.decode(part) for part in _split(data, len(prefix))],
        item.needs_pillow,
    )


def _unless_bytes(encode: Encode, value: Any) -> bytes:
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else encode(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _refuse(value: Any) -> bytes:
    raise TypeError(f"expected bytes, not {type(value).__name__}")


_PIL = _Codec(_pillow.encode_pixels, _pillow.decode_pixels, needs_pillow=True)
_JPEG = _Codec(_pillow.encode_jpeg, _pillow.open_file, needs_pillow=True)
_PNG = _Codec(_pillow.encode_png, _pillow.open_file, needs_pillow=True)
_CODECS = {
    "bytes": _Codec(_refuse, bytes),
    "str": _Codec(str.encode, bytes.decode),
    "str_int": _Codec(lambda value: b"%d" % operator.index(value), int),
    "str_float": _Codec(lambda value: str(float(value)).encode(), float),
    "str_decimal": _Codec(lambda v: str(Decimal(v)).encode(), lambda data: Decimal(data.decode())),
    "json": _Codec(lambda value: json.dumps(value, default=_plain).encode(), json.loads),
    "pkl": _Codec(pickle.dumps, pickle.loads),
    "pil": _PIL,
    "jpeg": _JPEG,
    "png": _PNG,
    "jpeg_array": _list_of(_JPEG, b""),
    "jpegarray": _list_of(_JPEG, b""),
    "list[pil]": _list_of(_PIL, bytes(4)),
    "list[jpeg]": _list_of(_JPEG, bytes(4)),
    "list[png]": _list_of(_PNG, bytes(4)),
}


def _codec(column: str, encoding: str) -> _Codec:
    if encoding not in _CODECS:
        known = ", ".join(["int", *_SCALAR_CODES, "ndarray[:DTYPE[:SHAPE]]", *_CODECS])
        raise ConfigError(
            f"column {column!r} has the unknown encoding {encoding!r}. The known ones are {known}."
        )
    return _CODECS[encoding]


def decoder(
    allow_unsafe: bool, keeps_encoded: bool, column: str, encoding: str, is_inside: bool
) -> Decode | None:
    """For a column, or for a value that `is_inside` one. `None` leaves a column's values bytes."""
    if keeps_encoded and not is_inside:
        return None
    if keeps_encoded and _native.is_image_encoding(encoding):
        return bytes
    if encoding == "pkl" and not allow_unsafe:
        raise ConfigError(
            f"column {column!r} is pickled, and unpickling can run any code: pass "
            "allow_unsafe_types=True if you trust the data, or leave it out with columns=[...]"
        )
    if encoding == "list[rgb_tensor]":
        item = decoder(allow_unsafe, False, column, "rgb_tensor", False) or bytes
        return lambda data: list(map(item, _split(data, 0)))
    if (foreign := _foreign_codecs.decoder(column, encoding)) is not None:
        return foreign
    codec = _codec(column, encoding)
    if codec.needs_pillow:
        _pillow.require_pillow(column)
    return codec.decode


def is_of_mds(encoding: str) -> bool:
    return encoding in _CODECS or encoding.partition(":")[0] in ("int", "ndarray", *NUMBER_TYPES)


def encoder(column: str, encoding: str) -> Encode:
    """As in MosaicML's writer, a value that is bytes counts as already encoded."""
    described = _native.describe_column(column, encoding)
    dtype, shape = described["dtype"], described["shape"]
    encode: Encode
    if described["is_array"]:
        encode = _ArrayEncoder(dtype, shape)
    elif dtype is not None:
        encode = struct.Struct("<" + _SCALAR_CODES[dtype]).pack
    else:
        encode = _codec(column, encoding).encode
    return functools.partial(_unless_bytes, encode)


class _ArrayEncoder:
    def __init__(self, dtype: str | None, shape: list[int] | None) -> None:
        self._dtype = None if dtype is None else np.dtype(dtype)
        self._shape = None if shape is None else tuple(shape)

    def __call__(self, value: Any) -> bytes:
        array = np.asarray(value)
        dtype = array.dtype.newbyteorder("=") if self._dtype is None else self._dtype
        if array.dtype != dtype:
            array = _convert_exactly(array, dtype)
        if self._shape is None:
            return _array_header(dtype, array.shape, self._dtype is None) + array.tobytes()
        if array.shape != self._shape:
            raise ValueError(f"expected the shape {self._shape}, not {array.shape}")
        return array.tobytes()


@functools.lru_cache(maxsize=4096)
def _array_header(dtype: np.dtype[Any], shape: tuple[int, ...], states_dtype: bool) -> bytes:
    return _native.array_header(dtype.name, shape, states_dtype)


def _convert_exactly(array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            # Either comparison alone misses something: a wrapped sign, or a large integer rounded.
            pairs = (converted, converted.astype(array.dtype))
            if all(np.array_equal(other, array, equal_nan=True) for other in pairs):
                return converted
    raise ValueError(f"these {array.dtype} values would change as {dtype}: convert them yourself")
