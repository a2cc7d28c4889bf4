"""Runs one contender in a process of its own, so that none inherits another's threads or heap."""

import contextlib
import gc
import multiprocessing
import os
import shutil
import tempfile
import time
import traceback
from pathlib import Path

from workloads import DATA

# A round is one epoch, or as much of it as a slow contender gets through in about this time.
ROUND_SECONDS = 3.0

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


class _Rounds:
    def __init__(self, workload, contender, source, scratch):
        self._workload = workload
        self._contender = contender
        self._source = source
        self._scratch = scratch
        self._path = None
        self._loader = None
        self._batches = None

    def prepare(self):
        """The peers decompress beside their source, so they read a directory of links to it."""
        if self._path is None or self._workload.is_cold:
            self._loader = None
            gc.collect()
            if self._path is not None:
                shutil.rmtree(self._path)
            self._path = tempfile.mkdtemp(dir=self._scratch)
            for file in self._source.iterdir():
                os.link(file, Path(self._path, file.name))

    def warm_up(self):
        """Reads the files into the page cache, sizes the rounds, and returns their samples."""
        for file in self._source.iterdir():
            file.read_bytes()
        self.prepare()
        self._batches = None
        deadline = None
        counts = []
        for batch in self._open():
            counts.append(_touch(batch))
            deadline = deadline or time.perf_counter() + ROUND_SECONDS
            # A first epoch cannot be cut short: its decoding is not spread evenly.
            if time.perf_counter() > deadline and not self._workload.is_cold:
                self._batches = len(counts)
                break
        return sum(counts)

    def run(self):
        samples = 0
        for number, batch in enumerate(self._open(), 1):
            samples += _touch(batch)
            if number == self._batches:
                break
        return samples

    def _open(self):
        if self._loader is None:
            self._loader = self._contender.make_loader(self._workload, self._path)
        # LitData would otherwise resume a pass that was cut short.
        getattr(self._loader.dataset, "reset_state_dict", lambda: None)()
        return self._loader


def _touch(batch):
    return len(batch["id"] if isinstance(batch, dict) else batch)


def _serve(connection, *arguments):
    multiprocessing.set_start_method("fork", force=True)
    rounds = _Rounds(*arguments)
    while command := connection.recv():
        try:
            connection.send(getattr(rounds, command)())
        except Exception:
            connection.send(RuntimeError(traceback.format_exc()))


@contextlib.contextmanager
def running(workload, contender):
    """Gives a function that runs a method of `_Rounds` in the contender's process."""
    source = workload.directory(contender.layout)
    ours, theirs = _CONTEXT.Pipe()

    def ask(command):
        ours.send(command)
        if isinstance(answer := ours.recv(), Exception):
            raise answer
        return answer

    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        arguments = (theirs, workload, contender, source, scratch)
        process = _CONTEXT.Process(target=_serve, args=arguments)
        process.start()
        theirs.close()
        try:
            yield ask
        finally:
            with contextlib.suppress(OSError):
                ours.send(None)
            process.join(30)
            process.kill()
