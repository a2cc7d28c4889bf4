"""Gets batches into pinned memory, and from there onto a GPU.

Every pinned tensor is a block of its own from PyTorch's allocator, and is written only before it is
handed over. That allocator reuses a block only after its last asynchronous copy has finished,
whether this module or the user started it.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, Self

import torch

from shmstream._cluster import _launchers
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
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                return value
            # Pinning keeps the strides, so it fails where elements overlap, and pins all gaps.
            value = value if _is_dense(value) or value.is_pinned() else value.clone()
        return value.pin_memory() if hasattr(value, "pin_memory") else value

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


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_contiguous():
        return True
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()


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

    def of(self, batches: Iterator[Any], is_from_workers: bool = False) -> Iterator[Any]:
        gpu, device = self._gpu, self._device
        if gpu is None:
            move = functools.partial(map_values, change=functools.partial(_moved, device=device))
            return _Copied(batches, move, is_early=False)
        # The workers' batches are not in pinned memory yet, which takes a copy of all their bytes.
        thread = _pinning_thread() if is_from_workers else None
        if device is None:
            pin = functools.partial(map_values, change=gpu.pin, own_method="pin_memory")
            return _Copied(batches, pin, is_early=is_from_workers, thread=thread)
        return _Copied(batches, gpu.send, lambda sent: gpu.receive(*sent), thread=thread)


def _pinning_thread() -> ThreadPoolExecutor:
    """It ends with its pass, or when that is dropped."""
    # Fixes this thread's own number first, which would otherwise follow the other's.
    torch.get_num_threads()
    # As in DataLoader, so that a copy does not take all CPUs.
    return ThreadPoolExecutor(1, "shmstream-pin", torch.set_num_threads, (1,))


class _Copied:
    """Batches after a copy. One whose copy has failed is kept, and is the next to be asked for."""

    def __init__(
        self,
        batches: Iterator[Any],
        start: Callable[[Any], Any],
        finish: Callable[[Any], Any] = lambda copied: copied,
        is_early: bool = True,
        thread: ThreadPoolExecutor | None = None,
    ) -> None:
        """`is_early` also starts on the next batch, if that is ready, without taking it."""
        self._batches, self._start, self._finish, self._thread = batches, start, finish, thread
        self._peek = getattr(batches, "peek", None) if is_early else None
        self._taken: list[Any] = []
        self._early: tuple[Any, Callable[[], list[Any]]] | None = None
        self._error: BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        error, self._error = self._error, None
        if error is not None:
            raise error
        if not self._taken:
            self._taken.append(self._take())
        copied = self._finish(self._started(self._taken[0]))
        self._taken.clear()
        try:
            if self._peek is not None and (following := self._peek()) is not None:
                self._early = following, self._start_early(following)
        # This batch is complete, so the loop gets it first.
        except BaseException as raised:
            self._error = raised
        return copied

    def _take(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            if self._thread is not None:
                self._thread.shutdown()
            raise

    def _started(self, batch: Any) -> Any:
        early, self._early = self._early, None
        if early is not None and early[0] is batch and (started := early[1]()):
            return started[0]
        return (
            self._thread.submit(self._start, batch).result() if self._thread else self._start(batch)
        )

    def _start_early(self, batch: Any) -> Callable[[], list[Any]]:
        """Gives a function that waits for the attempt."""
        if self._thread is not None:
            return self._thread.submit(_attempt, self._start, batch).result
        started = _attempt(self._start, batch)
        return lambda: started


def _attempt(start: Callable[[Any], Any], batch: Any) -> list[Any]:
    """Empty if it fails. It is tried again at its turn, when the last step has freed its memory."""
    try:
        return [start(batch)]
    except Exception:
        return []


def _moved(value: Any, device: torch.device | None) -> Any:
    return value.to(device) if callable(getattr(value, "to", None)) else value


def map_values(batch: Any, change: Callable[[Any], Any], own_method: str = "to") -> Any:
    """A copy of a batch's containers, with all else in them changed.

    A tuple or record that has `own_method` is left to it: a packed sequence, for one, must keep a
    part on the CPU.
    """

    def changed(part: Any) -> Any:
        return map_values(part, change, own_method)

    if isinstance(batch, Mapping):
        items = {key: changed(value) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return items
        (same := copy.copy(batch)).update(items)
        return same
    if callable(getattr(batch, own_method, None)):
        return change(batch)
    if isinstance(batch, list | tuple):
        if _PLAIN.issuperset(map(type, batch)):
            return batch
        return getattr(batch, "_make", type(batch))([changed(part) for part in batch])
    if not (names := _field_names(batch)):
        return change(batch)
    record = copy.copy(batch)
    for name in names:
        # Past the guard of a frozen dataclass.
        object.__setattr__(record, name, changed(getattr(batch, name)))
    return record


def _field_names(value: Any) -> list[str]:
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return []
