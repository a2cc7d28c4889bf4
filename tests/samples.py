"""Samples of every encoding, for the fixtures that MosaicML's writer makes and for ours."""

import io
import zlib
from decimal import Decimal

import numpy as np
from PIL import Image

DTYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64"]
COMPRESSIONS = ["br", "br:3", "bz2", "gz", "gz:0", "snappy", "zstd", "zstd:19"]
HASHES = sorted(
    ["blake2b", "blake2s", "md5", "sha1", "xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128"]
    + [f"{family}{bits}" for family in ("sha", "sha3_") for bits in (224, 256, 384, 512)]
)
COUNT = 5
SMALL_COLUMNS = {"id": "int", "text": "str"}


def small_samples():
    return [{"id": number, "text": "ab" * number} for number in range(40)]


def _image(number, mode="RGB"):
    return Image.new("RGB", (3 + number, 2), (40 * number, 9, 200)).convert(mode)


def _jpeg(number):
    buffer = io.BytesIO()
    _image(number).save(buffer, "JPEG")
    return buffer.getvalue()


def _extreme(dtype, number):
    info = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return np.dtype(dtype).type([info.min, info.max, 0, 1, 7][number])


def _array(dtype, *shape):
    return (np.arange(np.prod(shape)) % 100).astype(dtype).reshape(shape)


_SHAPES = [(1,), (2, 3), (300,), (1, 1, 1, 1, 2), (255,)]
MAKERS = {
    "bytes": lambda n: bytes(range(n * 50)),
    "str": lambda n: "naïve 日本 🙂\0"[: 3 * n],
    "int": lambda n: [-(2**63), 2**63 - 1, 0, -1, 7][n],
    "str_int": lambda n: (-10) ** (7 * n),
    "str_float": lambda n: [0.1, -1e-7, 1e300, float("inf"), 3.0][n],
    "str_decimal": lambda n: Decimal("1.50") ** n,
    "json": lambda n: [None, {"é": [1, 2.5]}, "text", [], 2**70][n],
    "pkl": lambda n: {"set": {n}, "complex": 1j * n},
    "ndarray": lambda n: _array(DTYPES[2 * n + 1], *_SHAPES[n]),
    "ndarray:uint8": lambda n: _array("uint8", 66_000 if n == 4 else 1 + n),
    "ndarray:float16": lambda n: _array("float16", *_SHAPES[n]),
    **{dtype: lambda n, dtype=dtype: _extreme(dtype, n) for dtype in DTYPES},
    **{f"ndarray:{dtype}:2,3": lambda n, d=dtype: _array(d, 2, 3) + n for dtype in DTYPES},
    "pil": lambda n: _image(n, ["RGB", "L", "RGBA", "1", "F"][n]),
    "png": lambda n: _image(n, ["RGB", "L", "RGBA", "1", "P"][n]),
    "jpeg": _image,
    "jpeg_array": lambda n: [bytearray(_jpeg(k)) for k in range(1 + n % 2)],
    "jpegarray": lambda n: [bytearray(_jpeg(n))],
    "list[pil]": lambda n: [_image(k) for k in range(n % 3)],
    "list[png]": lambda n: [_image(k) for k in range(n % 3)],
    "list[jpeg]": lambda n: [_image(k) for k in range(n % 3)],
}
# Each column is named after its encoding.
COLUMNS = {encoding: encoding for encoding in MAKERS}


def every_encoding():
    return [{name: make(number) for name, make in MAKERS.items()} for number in range(COUNT)]


def describe(value):
    """The type and content of a decoded value, as plain data."""
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [describe(item) for item in value]
    if isinstance(value, Image.Image):
        # JPEG decoders differ in the last bit, so the file itself is compared.
        content = value.fp.getvalue() if value.format == "JPEG" else value.tobytes()
        detail = f"{value.mode} {value.size} {_digest(content)}"
    elif isinstance(value, np.ndarray | np.generic):
        detail = f"{value.dtype} {value.shape} {_digest(value.tobytes())}"
    else:
        detail = _digest(value) if isinstance(value, bytes) else repr(value)
    return f"{type(value).__name__} {detail}"


def _digest(content):
    return content.hex() if len(content) <= 8 else f"crc{zlib.crc32(content):08x}"
