"""Images as Pillow's objects. Pillow is imported only when one is used."""

import importlib.util
import io
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shmstream.errors import MissingPackageError

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION_TAG = 274
_PNG_START = b"\x89PNG"
_MAX_EMPTY_ROWS = 1 << 16
_PIXELS_HEADER = struct.Struct("<III")


def require_pillow(column: str) -> None:
    if importlib.util.find_spec("PIL") is None:
        raise MissingPackageError(f"column {column!r} holds images: install pillow to read it")


def open_file(data: bytes) -> "Image":
    import PIL.Image

    if data.startswith(_PNG_START):
        # Loading skips the checksums of the pixels.
        PIL.Image.open(io.BytesIO(data)).verify()
    return PIL.Image.open(io.BytesIO(data))


def upright(data: bytes, mode: str | None) -> "Image":
    """Loaded, turned as its EXIF data says, and in that mode."""
    import PIL.ImageOps

    image = open_file(data)
    image.load()
    if _ORIENTATION_TAG in image.getexif():
        image = PIL.ImageOps.exif_transpose(image) or image
    return image if mode in (None, image.mode) else image.convert(mode)


def decode_pixels(data: bytes) -> "Image":
    import PIL.Image

    width, height, mode_len = _PIXELS_HEADER.unpack_from(data)
    start = _PIXELS_HEADER.size + mode_len
    # Pillow allocates before it looks at the data. No mode has less than a bit per pixel.
    # Even a row without pixels takes memory.
    if width * height > 8 * (len(data) - start) or (width == 0 and height > _MAX_EMPTY_ROWS):
        raise ValueError(f"{width} x {height} pixels cannot fit in {len(data)} bytes")
    mode = data[_PIXELS_HEADER.size : start].decode()
    return PIL.Image.frombytes(mode, (width, height), data[start:])


def encode_pixels(image: "Image") -> bytes:
    if image.mode in ("P", "PA"):
        raise ValueError("the pil encoding would lose the palette: convert the image, or use png")
    mode = image.mode.encode()
    return _PIXELS_HEADER.pack(*image.size, len(mode)) + mode + image.tobytes()


def encode_png(image: "Image") -> bytes:
    return _save(image, "PNG")


def encode_jpeg(image: Any, other_format: str = "JPEG") -> bytes:
    """An image that is still what its JPEG file holds is copied, to lose no quality."""
    # Many cameras write JPEG files that Pillow calls MPO.
    is_jpeg = image.format in ("JPEG", "MPO") and image.tell() == 0
    if is_jpeg and (original := _original_file(image)) is not None:
        # Pending tiles mean that the pixels were never loaded, and so never changed.
        if image.tile and not image.decoderconfig:
            return original
        stored = open_file(original)
        if (stored.size, stored.tobytes()) == (image.size, image.tobytes()):
            return original
    return _save(image, other_format)


def _original_file(image: Any) -> bytes | None:
    if image.fp is not None and not image.fp.closed:
        image.fp.seek(0)
        return bytes(image.fp.read())
    path = Path(image.filename)
    return path.read_bytes() if path.is_file() else None


def _save(image: "Image", file_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return buffer.getvalue()
