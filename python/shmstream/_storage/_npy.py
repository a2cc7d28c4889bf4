"""NumPy's files. Its own reader allocates the size that a header states before it reads."""

import io
import math
import zipfile
from typing import Any

from numpy.lib import format as npy_format
from numpy.typing import NDArray


def load(content: bytes) -> NDArray[Any]:
    """The array in a `.npy` file."""
    file = io.BytesIO(content)
    # Version 3 differs from 2 only in how the names of fields are encoded.
    if npy_format.read_magic(file) == (1, 0):
        shape, _, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy_format.read_array_header_2_0(file)
    found = len(content) - file.tell()
    if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > found:
        raise ValueError(f"an array of the shape {shape} cannot fit in {found} bytes")
    file.seek(0)
    array: NDArray[Any] = npy_format.read_array(file)
    return array


def load_archive(content: bytes, max_bytes: int) -> dict[str, Any]:
    """The members of a `.npz` file. As in NumPy, one that is not an array stays bytes."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if (total := sum(member.file_size for member in archive.infolist())) > max_bytes:
            raise ValueError(f"its arrays have {total} bytes, and the limit is {max_bytes}")
        members = {}
        for member in archive.infolist():
            with archive.open(member) as file:
                data = file.read(member.file_size)
            is_array = data.startswith(npy_format.MAGIC_PREFIX)
            members[member.filename.removesuffix(".npy")] = load(data) if is_array else data
        return members
