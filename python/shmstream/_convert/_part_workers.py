"""The processes that write a dataset's parts."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shmstream._storage._location import Url
from shmstream._util._failure import Failure
from shmstream._util._lifetime import end_with_rank
from shmstream.errors import SampleError, WorkerError

Extra = dict[str, Any]

_MAX_EXTRA_BYTES = 1 << 20


class Part(NamedTuple):
    items: range
    place: Path | Url
    # Takes the number of its items that are done.
    advance: Callable[[int], None]
    # Takes what the part would add to the index, or `None` if it has no samples. Gives what the
    # first part with samples added.
    agree: Callable[[Extra | None], Extra | None]


class _Board:
    """What the processes share."""

    def __init__(self, context: Any, parts: int, extra: Extra | None) -> None:
        self.taken, self.counts = context.Value("q"), context.RawArray("q", parts)
        # The part that may state the extra, or -1 once one has.
        self._turn, self._extra = context.Value("q"), context.RawArray("c", _MAX_EXTRA_BYTES)
        if extra is not None:
            self.agree(0, extra, lambda: None)

    def agree(self, part: int, extra: Extra | None, on_wait: Callable[[], None]) -> Extra | None:
        while self._turn.value not in (part, -1):
            on_wait()
            time.sleep(0.005)
        if self._turn.value == part:
            if len(text := json.dumps(extra).encode()) >= _MAX_EXTRA_BYTES:
                raise SampleError("the first sample has too many values: make them arrays")
            self._extra.value = text
            self._turn.value = part + 1 if extra is None else -1
            return extra
        agreed: Extra = json.loads(self._extra.value)
        return agreed


def run(
    write: Callable[[Part], None],
    tasks: list[tuple[range, Path | Url]],
    extra: Extra | None,
    workers: int,
    start_method: str,
    report: Callable[[int], object],
) -> None:
    """`extra` is that of the parts that were written earlier."""
    context: Any = multiprocessing.get_context(start_method)
    board, workers = _Board(context, len(tasks), extra), min(workers, len(tasks))
    if workers < 2:
        return _work(write, tasks, board, lambda: report(sum(board.counts)))
    running: dict[Any, Any] = {}
    try:
        for _ in range(workers):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(write, tasks, board, theirs))
            process.start()
            theirs.close()
            running[ours] = process
        while running:
            ended: list[Any] = multiprocessing.connection.wait(list(running), 0.2)
            for pipe in ended:
                failure = None
                with contextlib.suppress(EOFError):
                    failure = pipe.recv()
                if failure is not None:
                    failure.raise_from("a worker")
                running[pipe].join()
                if status := running.pop(pipe).exitcode:
                    raise WorkerError(f"a worker ended with status {status}")
            report(sum(board.counts))
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _serve(
    write: Callable[[Part], None], tasks: list[tuple[range, Path | Url]], board: _Board, pipe: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    end_with_rank()
    try:
        _work(write, tasks, board, lambda: None)
    except Exception as error:
        pipe.send(Failure.of(error))


def _work(
    write: Callable[[Part], None],
    tasks: list[tuple[range, Path | Url]],
    board: _Board,
    on_step: Callable[[], Any],
) -> None:
    def count(done: int) -> None:
        board.counts[at] = done
        on_step()

    def agree(extra: Extra | None) -> Extra | None:
        return board.agree(at, extra, on_step)

    while True:
        with board.taken.get_lock():
            at, board.taken.value = board.taken.value, board.taken.value + 1
        if at >= len(tasks):
            return
        write(Part(tasks[at][0], tasks[at][1], count, agree))
