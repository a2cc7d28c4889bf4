"""Gets batches into pinned memory, and from there onto a GPU.

Every pinned tensor is a block of its own from PyTorch's allocator, and is written only before it is
handed over. That allocator reuses a block only after its last asynchronous copy has finished,
whether this module or the user started it.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Self

import torch

from shmstream import _launchers
from shmstream.errors import ConfigError

_PLAIN = {str, bytes, int, float, bool, type(None)}


class Gpu:
    """All of the CUDA calls."""

    def __init__(self, device: torch.device | None) -> None:
        index = own_gpu() if device is None or device.index is None else device.index
        self.device = torch.device("cuda", index)
        # Pinning uses whichever GPU has a context, and otherwise makes one on the first.
        with torch.cuda.device(self.device):
            self.empty([1], "uint8")
        self._stream = None if device is None else _side_stream(index)

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    def empty(self, shape: list[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu", pin_memory=True)

    def pin(self, value: Any) -> Any:
        """It leaves a pinned tensor as it is."""
        is_elsewhere = isinstance(value, torch.Tensor) and not value.is_cpu
        return value.pin_memory() if hasattr(value, "pin_memory") and not is_elsewhere else value

    def send(self, batch: Any) -> tuple[Any, Any]:
        """Starts copying its tensors. Gives the copy, and an event for its end."""
        assert self._stream is not None

        def send(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor) and value.is_cpu
            return self.pin(value).to(self.device, non_blocking=True) if is_tensor else value

        # Leaving the stream alone would select the first GPU's, and so make a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return map_values(batch, send), self._stream.record_event()

    def receive(self, batch: Any, event: Any) -> Any:
        """Makes what the current stream does next wait for the copy."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)

        def receive(value: Any) -> Any:
            value = _moved(value, self.device)
            # Otherwise its memory could go to a later copy while this stream still reads it.
            if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                value.record_stream(stream)
            return value

        return map_values(batch, receive)


@functools.cache
def _side_stream(index: int) -> Any:
    """One for all passes, because the allocator keeps each stream's freed memory apart."""
    return torch.cuda.Stream(index)  # type: ignore[no-untyped-call]


def own_gpu() -> int:
    """The current one if the user has chosen or used it, or else that of the local rank."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        current = torch.cuda.current_device()
        if current or torch.cuda.memory_reserved(current):
            return current
    return _launchers.find_local_rank() % torch.cuda.device_count()


class Delivery:
    """One loader's choice of `pin_memory` and `device`."""

    def __init__(self, device: torch.device | None, gpu: Gpu | None) -> None:
        self._device = device
        self._gpu = gpu
        self.empty = gpu.empty if gpu else None

    @classmethod
    def choose(cls, pin_memory: bool, device: torch.device | None) -> Self | None:
        """`None` if batches stay as they are."""
        if device is not None and device.type == "cuda":
            if not Gpu.is_available():
                raise ConfigError(f"device={str(device)!r} needs a GPU, and PyTorch finds none")
            return cls(device, Gpu(device))
        if device is not None and device.type != "cpu":
            return cls(device, None)
        return cls(None, Gpu(None)) if pin_memory and Gpu.is_available() else None

    def of(self, batches: Iterator[Any]) -> Iterator[Any]:
        gpu, device = self._gpu, self._device
        if gpu is None:
            change = functools.partial(_moved, device=device)
            return map(functools.partial(map_values, change=change), batches)
        if device is None:
            return map(functools.partial(map_values, change=gpu.pin), batches)
        return _Ahead(batches, gpu)


class _Ahead:
    """Sends the next batch too, if that is ready. It is not taken until it is handed over."""

    def __init__(self, batches: Iterator[Any], gpu: Gpu) -> None:
        self._batches = batches
        self._peek = getattr(batches, "peek", lambda: None)
        self._gpu = gpu
        self._sent: tuple[Any, Any] | None = None
        self._error: BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        sent, error, self._sent, self._error = self._sent, self._error, None, None
        if error is not None:
            raise error
        batch = next(self._batches)
        batch = self._gpu.receive(*sent or self._gpu.send(batch))
        try:
            if (following := self._peek()) is not None:
                self._sent = self._gpu.send(following)
        # This batch counts as taken, so the loop must get it first.
        except BaseException as raised:
            self._error = raised
        return batch


def _moved(value: Any, device: torch.device | None) -> Any:
    return value.to(device) if callable(getattr(value, "to", None)) else value


def map_values(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a batch's dicts, lists and tuples, with all else in them changed."""
    if isinstance(batch, Mapping):
        changed = {key: map_values(value, change) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return changed
        (same := copy.copy(batch)).update(changed)
        return same
    # A packed sequence is a tuple that must keep one of its parts on the CPU.
    if not isinstance(batch, list | tuple) or hasattr(batch, "to"):
        return change(batch)
    if _PLAIN.issuperset(map(type, batch)):
        return batch
    parts = [map_values(part, change) for part in batch]
    return getattr(batch, "_make", type(batch))(parts)
