"""An exception on its way from a worker process to the one that started it."""

import pickle
import traceback
from typing import NamedTuple, NoReturn, Self

from shmstream.errors import WorkerError


class Failure(NamedTuple):
    # Apart, because the exception may not survive the trip.
    pickled: bytes
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        return cls(pickled, "".join(traceback.format_exception(error)))

    def raise_from(self, worker: str) -> NoReturn:
        origin = WorkerError(f"{worker} raised:\n\n{self.traceback}")
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            raise origin from None
        raise error from origin
