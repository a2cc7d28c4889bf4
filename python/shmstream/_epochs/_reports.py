"""What workers tell their rank of the passes that they begin, where it cannot see that itself."""

import collections
import functools
import os
import secrets
import struct
from typing import NamedTuple

from shmstream._util._memory_file import MemoryFile

# Its size divides a page, so that a reader never sees half of one.
_FORMAT = struct.Struct("qqq8x")


class Report(NamedTuple):
    # How often the worker has read the dataset before, in this pass of the loader.
    rounds: int
    # The number of the loader's batch that the worker was making.
    batch: int


def new_topic() -> int:
    """Random, because a dataset may have come from another process with one."""
    return secrets.randbits(63)


def send(log: MemoryFile, topic: int, report: Report) -> None:
    log.append(_FORMAT.pack(topic, *report))


class Reports:
    """The rank's side."""

    def __init__(self) -> None:
        self.log = MemoryFile()
        self._read_bytes = 0
        self._by_topic: dict[int, set[Report]] = collections.defaultdict(set)

    def about(self, topic: int) -> set[Report]:
        start = self._read_bytes
        news = self.log.content(start)
        for other, *fields in _FORMAT.iter_unpack(news):
            self._by_topic[other].add(Report(*fields))
        self._read_bytes = start + len(news)
        return self._by_topic.get(topic, set())


@functools.cache
def _of_process(_pid: int) -> Reports:
    return Reports()


def own() -> Reports:
    """One for all datasets, so that many of them do not use up the file descriptors."""
    return _of_process(os.getpid())
