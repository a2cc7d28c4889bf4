"""What the prefetch ring takes from the rest of the process: pinned memory, and the GIL."""

import collections
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from support import wait_until, write

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream._loader import _delivery

RING_BYTES = 4 << 20


class RoundingAllocator:
    """Like PyTorch's pinned one, it takes powers of two and never gives a block back."""

    def __init__(self):
        self.free = collections.Counter()
        self.blocks = []

    def __call__(self, device):
        return self

    def is_available(self):
        return True

    def pin(self, value):
        return value

    def empty(self, shape, dtype):
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        size = 1 << (tensor.nbytes - 1).bit_length()
        if self.free[size]:
            self.free[size] -= 1
        else:
            self.blocks.append(size)
        weakref.finalize(tensor, self.free.update, [size])
        return tensor


@pytest.fixture
def one_cpu():
    """Each further thread may have a batch beyond the budget."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    yield
    os.sched_setaffinity(0, cpus)


@pytest.mark.usefixtures("one_cpu")
@pytest.mark.parametrize("lengths", [[66_000], [20_000, 66_000, 140_000]])
def test_the_budget_counts_whole_blocks_and_those_that_are_kept(tmp_path, monkeypatch, lengths):
    monkeypatch.setattr(_delivery, "Gpu", allocator := RoundingAllocator())
    expected = [length for length in lengths for _ in range(100)]
    rows = ({"x": np.ones(length, np.uint8)} for length in expected)
    dataset = StreamingDataset(write(tmp_path / "d", {"x": "ndarray:uint8"}, rows))
    seen = []
    for batch in StreamingDataLoader(dataset, 1, pin_memory=True):
        seen.append(batch["x"].numel())
        # Lets the ring fill.
        time.sleep(0.001)
    assert seen == expected
    # Whatever the budget, there is room for the loop's two batches and the three that come next.
    needed = 5 * sum(set(allocator.blocks))
    assert sum(allocator.blocks) <= RING_BYTES + needed


@pytest.mark.parametrize("end", ["dropped", "finished"])
def test_other_threads_run_while_a_ring_stops(tmp_path, end):
    directory = write(tmp_path / "d", {"n": "int"}, [{"n": 1}], hashes=[])
    dataset, turns, is_over = StreamingDataset(directory), [], threading.Event()

    def take_turns():
        while not is_over.is_set():
            turns.append(None)
            time.sleep(1e-5)

    def lets_another_run():
        samples = iter(dataset)
        # Its only chunk is then ready, so that taking it does not wait.
        time.sleep(0.02)
        before = len(turns)
        if end == "dropped":
            del samples
        else:
            next(samples)
        return len(turns) > before

    interval, other = sys.getswitchinterval(), threading.Thread(target=take_turns)
    # A thread now gets the GIL only when its holder lets go.
    sys.setswitchinterval(1000)
    other.start()
    try:
        assert wait_until(lets_another_run)
    finally:
        is_over.set()
        other.join()
        sys.setswitchinterval(interval)
