"""How a batch gets from a worker to its rank: through shared buffers that are used again and again.

The buffers have no name, so they take no room in /dev/shm and cannot be left behind.
"""

import collections
import io
import mmap
import os
import pickle
import struct
import weakref
from typing import Any

import numpy as np
import torch

from shmstream._native import memory_file

_ALIGNMENT = 64
_HEADER = struct.Struct("qq")
# Smaller arrays are copied out, which is cheap, and lets the labels outlive the images' buffer.
_LEAST_LEASED_BYTES = 1 << 17
# Beyond this, the loop is keeping its batches, and they are copied out too.
_MAX_LEASES = 4
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_NUMPY_TYPES = {torch.uint8, torch.bool, torch.float32, torch.float64, *_SAME_SIZE.values()}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Makes a tensor's data a buffer of its own, as NumPy does for an array."""
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            return NotImplemented
        if value.requires_grad or value.is_quantized or value.is_nested or not value.is_cpu:
            return NotImplemented
        if value.is_contiguous() and value.dtype in _NUMPY_TYPES:
            return torch.from_numpy, (value.numpy(force=True),)
        axes = sorted(range(value.ndim), key=value.stride, reverse=True)
        dense = value.resolve_conj().resolve_neg().permute(axes).contiguous()
        return _tensor, (dense.view(_SAME_SIZE[value.itemsize]).numpy(), value.dtype, axes)


def _tensor(array: Any, dtype: torch.dtype, axes: list[int]) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype).permute(np.argsort(axes).tolist())


def _places(sizes: Any) -> list[int]:
    """Of the parts, after the header and their sizes, and then the end."""
    places = [_aligned(_HEADER.size + 8 * len(sizes))]
    for size in sizes:
        places.append(_aligned(places[-1] + size))
    return places


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Outbox:
    """A worker's slots."""

    def __init__(self) -> None:
        self._slots: dict[int, mmap.mmap] = {}
        self.free: list[int] = []

    def put(self, value: Any) -> tuple[int, int | None]:
        """Returns the slot, and a descriptor to send and close if its buffer is new."""
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(file := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
        parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        sizes = [part.nbytes for part in parts]
        *places, end = _places(sizes)
        slot, descriptor = self.free.pop() if self.free else len(self._slots), None
        if len(self._slots.get(slot, b"")) < end:
            descriptor = memory_file("shmstream-batch")
            # Spare pages are free until touched, and let batches of varying size share it.
            os.ftruncate(descriptor, 2 * end)
            self._slots[slot] = mmap.mmap(descriptor, 2 * end)
        memory = self._slots[slot]
        struct.pack_into(
            f"qq{len(sizes)}q", memory, 0, len(sizes), max(sizes[1:], default=0), *sizes
        )
        for place, part in zip(places, parts, strict=True):
            memory[place : place + part.nbytes] = part
        return slot, descriptor


class Inbox:
    """The rank's view of one worker's slots."""

    def __init__(self, received: list[int], worker: int) -> None:
        # The bytes that have come from each worker.
        self._received, self._worker = received, worker
        self._slots: dict[int, mmap.mmap] = {}
        self._leased: set[int] = set()
        # The slots to give back. The garbage collector adds to it, from any thread.
        self.finished: collections.deque[int] = collections.deque()

    def attach(self, slot: int, descriptor: int) -> None:
        with open(descriptor, "r+b", buffering=0):
            self._slots[slot] = mmap.mmap(descriptor, 0)

    def take(self, slot: int) -> Any:
        memory = self._slots[slot]
        count, largest = _HEADER.unpack_from(memory)
        sizes = struct.unpack_from(f"{count}q", memory, _HEADER.size)
        self._received[self._worker] += sum(sizes)
        whole = np.frombuffer(memory, np.uint8)
        pickled, *parts = (whole[at : at + n] for at, n in zip(_places(sizes), sizes, strict=False))
        if largest < _LEAST_LEASED_BYTES or len(self._leased) >= _MAX_LEASES:
            try:
                return pickle.loads(pickled.data, buffers=[part.copy() for part in parts])
            finally:
                self.finished.append(slot)
        self._leased.add(slot)
        weakref.finalize(whole, _end_lease, self._leased, self.finished, slot).atexit = False
        kept = [part if len(part) >= _LEAST_LEASED_BYTES else part.copy() for part in parts]
        return pickle.loads(pickled.data, buffers=kept)


def _end_lease(leased: set[int], finished: "collections.deque[int]", slot: int) -> None:
    leased.discard(slot)
    finished.append(slot)
