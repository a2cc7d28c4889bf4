"""Runs one contender in a process of its own, so that none inherits another's threads or heap."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
import traceback
from pathlib import Path

from workloads import DATA

# A round is one epoch, or as much of it as a peer gets through in about this time.
ROUND_SECONDS = 1.5
# A first epoch cannot be cut short, since its decoding is not spread evenly. This rules it out.
COLD_ROUND_SECONDS = 20.0
HANG_SECONDS = 60.0

_CONTEXT = multiprocessing.get_context("spawn")


class ContenderError(Exception):
    pass


class _Rounds:
    def __init__(self, workload, contender, source, scratch):
        self._workload = workload
        self._contender = contender
        # The other formats' own libraries keep nothing from one epoch to the next.
        self._is_cold = workload.is_cold and (
            not workload.format or contender.library == "shmstream"
        )
        self._source = source
        self._scratch = scratch
        self._path = None
        self._loader = None
        self._opened = None
        self._batches = None

    def warm_up(self):
        """Reads the files into the page cache, sizes the rounds, and returns their samples."""
        for file in filter(Path.is_file, self._source.rglob("*")):
            file.read_bytes()
        self.prepare()
        seconds = COLD_ROUND_SECONDS if self._is_cold else ROUND_SECONDS
        deadline = time.perf_counter() + seconds
        counts = []
        for batch in self._opened or self._open():
            counts.append(count_samples(batch))
            if time.perf_counter() > deadline and self._contender.library != "shmstream":
                if self._is_cold:
                    raise TimeoutError(f"the epoch takes more than {seconds} s")
                self._batches = len(counts)
                break
        return sum(counts)

    def prepare(self):
        """What comes before the clock starts."""
        self._opened = None
        if self._path is None or self._is_cold:
            self._loader = None
            gc.collect()
            if self._path is not None:
                shutil.rmtree(self._path, ignore_errors=True)
            # The peers decompress beside their source, so they read a directory of links to it.
            self._path = tempfile.mkdtemp(dir=self._scratch)
            shutil.copytree(self._source, self._path, copy_function=os.link, dirs_exist_ok=True)
        # The peers take up to seconds to start workers, which a long epoch would hide.
        if self._contender.library != "shmstream" and not self._is_cold:
            self._opened = self._open()
            next(self._opened)

    def run(self):
        return sum(
            map(count_samples, itertools.islice(self._opened or self._open(), self._batches))
        )

    def _open(self):
        if self._loader is None:
            self._loader = self._contender.make_loader(self._workload, self._path)
        # LitData would otherwise resume a pass that was cut short.
        getattr(getattr(self._loader, "dataset", None), "reset_state_dict", lambda: None)()
        # Kept, so that stopping a pass that was cut short is not timed.
        self._opened = (batch for batch in self._loader)
        return self._opened


def count_samples(batch):
    if isinstance(batch, dict):
        return len(next(batch[key] for key in ("id", "tokens", "image") if key in batch))
    return len(batch[0] if isinstance(batch, list) else batch)


def _serve(connection, *arguments):
    os.setpgrp()
    # LitData's iceoryx2 mode fails if a wait is interrupted by a worker's exit.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    multiprocessing.set_start_method("fork", force=True)
    # The indexes that it builds go with its scratch directory.
    os.environ["SHMSTREAM_CACHE_DIR"] = os.environ["HF_HOME"] = arguments[-1]
    rounds = _Rounds(*arguments)
    while command := connection.recv():
        try:
            connection.send(getattr(rounds, command)())
        except Exception:
            connection.send(ContenderError(traceback.format_exc()))


@contextlib.contextmanager
def running(workload, contender):
    """Gives a function that runs a method of `_Rounds` in the contender's process."""
    source = workload.directory(contender.layout)
    ours, theirs = _CONTEXT.Pipe()

    def ask(command):
        ours.send(command)
        if not ours.poll(HANG_SECONDS):
            raise ContenderError(f"it hung for {HANG_SECONDS} s")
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
            process.join(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
