"""The values of other formats than MDS that only Python can make, as their own libraries do."""

import datetime
import functools
import importlib
import io
import json
import struct
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from shmstream._columns import _pillow
from shmstream._storage import _npy
from shmstream.errors import ConfigError, MissingPackageError

_EPOCH = datetime.datetime(1970, 1, 1)
_MICRO = 10**6
_MAX_DEPTH = 64
_MAX_SAMPLE_BYTES = 1 << 30


def decoder(column: str, encoding: str) -> Callable[[bytes], Any] | None:
    family, _, detail = encoding.partition(":")
    if family in ("image", "rgb", "rgb_tensor"):
        _pillow.require_pillow(column)
    match family:
        case "image":
            return lambda data: _pillow.upright(data, detail or None)
        case "rgb":
            return lambda data: _pillow.open_file(data).convert("RGB")
        case "rgb_tensor":
            return _rgb_tensor
        case "npy":
            return _npy.load
        case "npz":
            return lambda data: _npy.load_archive(data, _MAX_SAMPLE_BYTES)
        case "pth":
            return lambda data: _package("torch", column).load(io.BytesIO(data), weights_only=True)
        case "msgpack":
            unpack: Callable[[bytes], Any] = _package("msgpack", column).unpackb
            return unpack
        case "litdata_json":
            return lambda data: json.loads(data) if data[0] > 0x20 else _Tagged(data).value(0)
        case "litdata":
            raise ConfigError(
                f"column {column!r} has LitData's serializer {detail!r}, which shmstream does not "
                "decode: pass decode=False to get its bytes, or leave it out with columns=[...]"
            )
        case "unsigned":
            return lambda data: int.from_bytes(data, "little")
        case "decimal":
            return lambda data: Decimal(f"{_integer(data)}E{-int(detail)}")
        case "date":
            return lambda data: _EPOCH.date() + datetime.timedelta(_integer(data) // int(detail))
        case "time" | "duration" | "timestamp":
            per_second, _, zone = detail.partition(":")
            return functools.partial(_temporal, family, int(per_second), _zone(zone))
    return None


def _package(name: str, column: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingPackageError(f"install {name} to read column {column!r}") from None


def _rgb_tensor(data: bytes) -> Any:
    import torch

    pixels = np.asarray(_pillow.upright(data, "RGB"))
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _zone(name: str) -> datetime.tzinfo | None:
    if name[:1] in ("+", "-"):
        return datetime.datetime.strptime(name, "%z").tzinfo
    return zoneinfo.ZoneInfo(name) if name else None


def _temporal(family: str, per_second: int, zone: datetime.tzinfo | None, data: bytes) -> Any:
    count = _integer(data)
    microseconds, finer = divmod(count * _MICRO, per_second)
    # Python's own types would lose the nanoseconds.
    if finer:
        return np.datetime64(count, "ns") if family == "timestamp" else np.timedelta64(count, "ns")
    span = datetime.timedelta(microseconds=microseconds)
    if family != "timestamp":
        return span if family == "duration" else (_EPOCH + span).time()
    return (_EPOCH + span).replace(tzinfo=datetime.UTC).astimezone(zone) if zone else _EPOCH + span


class _Tagged:
    """LitData's binary form of JSON."""

    def __init__(self, data: bytes) -> None:
        self._file = io.BytesIO(data)
        self._scalars: list[Callable[[], Any]] = [
            self._text,
            *(functools.partial(self._number, code) for code in "qd?"),
        ]

    def value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {_MAX_DEPTH}")
        match tag := self._number("B"):
            case 0:
                return json.loads(self._text())
            case 1 | 2 | 3 | 4:
                return [self._scalars[tag - 1]() for _ in self._counted()]
            case 5:
                return {self._text(): self.value(depth + 1) for _ in self._counted()}
            case 6:
                rows, keys = self._counted(), [self._text() for _ in self._counted()]
                return [{key: self.value(depth + 1) for key in keys} for _ in rows]
            case 7 | 8 | 9 | 10 | 0x11 | 0x12 | 0x13 | 0x14:
                return self._scalars[tag - (7 if tag < 0x11 else 0x11)]()
            case 11 | 0x10:
                return None
        raise ValueError(f"it has the unknown tag {tag}")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._file.read(struct.calcsize(code)))[0]

    def _counted(self) -> range:
        if (count := self._number("I")) > self._file.getbuffer().nbytes:
            raise ValueError(f"it is too short for {count} items")
        return range(count)

    def _text(self) -> str:
        size = len(self._counted())
        if len(text := self._file.read(size)) < size:
            raise ValueError(f"it is too short for a text of {size} bytes")
        return text.decode()
