"""A message from a rank to its workers, in a file that has no name and so cannot be left behind."""

import json
import multiprocessing.reduction
import os
import weakref
from typing import Any

from shmstream._native import memory_file


class MemoryFile:
    """Holds the latest message. It reaches workers by fork, or pickled while they are started."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = memory_file("shmstream-pass") if descriptor is None else descriptor
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (multiprocessing.reduction.DupFd(self._descriptor),)

    def __deepcopy__(self, _memo: object) -> "MemoryFile":
        return self

    def write(self, message: object) -> None:
        os.pwrite(self._descriptor, json.dumps(message).encode(), 0)

    def read(self) -> Any:
        # The end of a longer, earlier message may follow.
        return json.JSONDecoder().raw_decode(self.content().decode())[0]

    def append(self, data: bytes) -> None:
        """For use as a log that several processes add to."""
        # A descriptor of its own, because the shared one would then append in `write` too.
        with open(f"/proc/self/fd/{self._descriptor}", "ab", buffering=0) as log:
            log.write(data)

    def content(self, start: int = 0) -> bytes:
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size - start, start)


def _receive(handle: Any) -> MemoryFile:
    return MemoryFile(handle.detach())
