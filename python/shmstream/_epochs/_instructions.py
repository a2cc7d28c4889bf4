"""What a worker learns from its rank about a pass. `_handover` writes it."""

from typing import Any, NamedTuple

from shmstream import errors
from shmstream._cluster._identity import Ranks
from shmstream._cluster._launchers import Job
from shmstream._epochs import _reports
from shmstream._integrations import _torch
from shmstream._order._position import Position, ReaderOffset, ResumePoint
from shmstream._order._settings import Settings
from shmstream._util._memory_file import MemoryFile


class Instructions(NamedTuple):
    """For one dataset. They are read anew each time, as the rank replaces them for each pass."""

    # The rank's messages about all of its datasets, or why it could not write them.
    messages: MemoryFile | str
    slot: int = 0
    log: MemoryFile | None = None

    def job(self) -> Job:
        return Job(*self._read("job"))

    def ranks(self) -> Ranks:
        return Ranks(*self._read("ranks"))

    def settings(self) -> Settings:
        return Settings(**self._read("settings"))

    def seed(self) -> int:
        return int(self._read("seed"))

    def batch_size(self) -> int | None:
        batch_size: int | None = self._read("batch_size")
        return batch_size

    def is_epoch_known(self) -> bool:
        """False if the rank cannot see that the dataset is being read, and so does not count."""
        return bool(self._read("is_epoch_known"))

    def start(self) -> ResumePoint:
        position, offset, _, first_worker = self._read("start")
        return ResumePoint(
            Position(*position), offset and ReaderOffset(*offset), False, first_worker
        )

    def overrules_states(self) -> bool:
        """Whether `start` takes the place of the states that torchdata gives the workers."""
        return bool(self._read("overrules_states"))

    def report(self, rounds: int) -> None:
        """Tells the rank of a pass that begins, unless it knows that already."""
        if self.log is not None and (rounds or not self._read("is_counted")):
            report = _reports.Report(rounds, _torch.batch_in_progress())
            _reports.send(self.log, self._read("topic"), report)

    def _read(self, key: str) -> Any:
        if isinstance(self.messages, str):
            raise errors.UsageError(self.messages)
        message = self.messages.read()[self.slot]
        if key not in message:
            kind, text = message["error"]
            raise getattr(errors, kind)(text)
        return message[key]
