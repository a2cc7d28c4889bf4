"""How long training would wait for its batches, with a sleep in place of the step."""

import itertools
import multiprocessing
import os
import secrets
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, Self

import numpy as np

STEP_SECONDS = 0.010
HANG_SECONDS = 120.0

_CONTEXT = multiprocessing.get_context("spawn")
_barrier = None


class Waits(NamedTuple):
    """In seconds, over all ranks. Start-up is apart, since a long run would hide it."""

    median: float
    mean: float
    p99: float
    # The longest wait of any rank for its first batch.
    first: float

    @classmethod
    def of(cls, by_rank: list[list[float]]) -> Self:
        later = np.concatenate([waits[1:] for waits in by_rank])
        first = max(waits[0] for waits in by_rank)
        return cls(*map(float, (np.median(later), later.mean(), np.percentile(later, 99), first)))


def time_steps(loader, steps=None, epochs=1, step_seconds=STEP_SECONDS) -> list[float]:
    """The wait before each step. That for an epoch's first batch includes the turnover."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader, epochs))
    waits = []
    asked = time.perf_counter()
    for _batch in itertools.islice(batches, steps):
        waits.append(time.perf_counter() - asked)
        time.sleep(step_seconds)
        asked = time.perf_counter()
    return waits


def time_ranks(make_loader, ranks=1, **options) -> list[list[float]]:
    """Runs `time_steps` in each rank of a new job. `make_loader` must be picklable."""
    barrier = _CONTEXT.Barrier(ranks, timeout=HANG_SECONDS)
    job_id = f"bench{secrets.token_hex(4)}"
    with ProcessPoolExecutor(ranks, _CONTEXT, _keep, (barrier,)) as pool:
        runs = [pool.submit(_rank, r, ranks, job_id, make_loader, options) for r in range(ranks)]
        return [run.result() for run in runs]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def _keep(barrier):
    global _barrier
    _barrier = barrier


def _rank(rank, ranks, job_id, make_loader, options):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ["SHMSTREAM_JOB_ID"] = job_id
    loader = make_loader()
    # No rank is timed while another imports torch or exits.
    _barrier.wait()
    waits = time_steps(loader, **options)
    _barrier.wait()
    return waits
