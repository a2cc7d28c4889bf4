"""StreamingDataLoader, and the lifetime of what it hands over."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import batch_ids, ids, read_shuffled, wait_until, write
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError, UsageError


def test_no_python_runs_per_sample_whatever_num_workers_says(packed):
    def python_calls(batch_size):
        batches = iter(StreamingDataLoader(StreamingDataset(packed), batch_size, num_workers=2))
        next(batches), next(batches)
        # What earlier tests left would otherwise run Python here: finalizers, and torch's handler
        # for the end of a worker.
        gc.collect()
        handler, calls = signal.signal(signal.SIGCHLD, signal.SIG_DFL), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        batch = next(batches)
        sys.setprofile(None)
        signal.signal(signal.SIGCHLD, handler)
        assert batch["id"].tolist() == list(range(2 * batch_size, 3 * batch_size))
        return [code.co_qualname for code in calls]

    assert python_calls(1000) == python_calls(1) == ["_Pass.__next__"]


def test_kept_batches_never_change(packed):
    dataset = StreamingDataset(packed, shuffle=True)
    loader = StreamingDataLoader(dataset, 50)
    chance = random.Random(0)
    kept = []
    for _ in range(3):
        kept += [(b["x"][3:, :2], b["id"].tolist()) for b in loader if chance.random() < 0.3]
    kept_whole = list(loader)
    for batch in loader:
        batch["x"].zero_()
    del loader, dataset, batch
    gc.collect()
    assert all(view.tolist() == [[n, n + 1] for n in numbers[3:]] for view, numbers in kept)
    assert sorted(ids(kept_whole)) == list(range(4000))


def test_buffers_are_reused_even_if_another_column_is_kept(packed):
    labels, addresses = [], set()
    for batch in StreamingDataLoader(StreamingDataset(packed), 20, prefetch_factor=4):
        labels.append(batch["id"])
        addresses.add(batch["x"].data_ptr())
    assert len(labels) == 200
    assert len(addresses) <= 8
    assert all(address % 64 == 0 for address in addresses)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_byte_strings_of_every_size(tmp_path, compression, batch_size):
    chance = random.Random(1)
    sizes = chance.choices([0, 1, 100, 5000, 70_000], k=300)
    samples = [{"a": chance.randbytes(size), "b": chance.randbytes(size // 2)} for size in sizes]
    options = {"size_limit": "1mb", "compression": compression}
    write(tmp_path / "d", {"a": "bytes", "b": "bytes"}, samples, **options)
    dataset = StreamingDataset(tmp_path / "d")
    expected = list(DataLoader(samples, batch_size))
    assert list(StreamingDataLoader(dataset, batch_size)) == expected
    assert list(DataLoader(dataset, batch_size)) == expected


def test_dataloaders_arguments(plain):
    dataset = StreamingDataset(plain, batch_size=50, shuffle=True)
    assert [len(batch["id"]) for batch in StreamingDataLoader(dataset, shuffle=True)] == [50, 50, 3]
    assert list(StreamingDataLoader(dataset, collate_fn=len, drop_last=True)) == [50, 50]
    options = {"pin_memory": True, "num_workers": 1, "persistent_workers": True, "timeout": 60}
    assert len(ids(StreamingDataLoader(dataset, **options))) == 103
    for options in ({"batch_size": 8}, {"sampler": [1]}, {"persistent_workers": True}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            StreamingDataLoader(dataset, **options)
    assert ids(StreamingDataLoader(StreamingDataset(plain), 8, shuffle=True)) == read_shuffled(
        plain
    )


def test_assigning_to_the_loader_works_as_on_a_dataloader(plain):
    loader = StreamingDataLoader(StreamingDataset(plain), 50)
    loader.collate_fn = len
    assert list(loader) == [50, 50, 3]
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 8


def test_a_batch_too_large_for_memory_is_an_exception(tmp_path, run):
    program = """
        import resource, sys
        from pathlib import Path
        from shmstream import StreamingDataLoader, StreamingDataset

        loader = StreamingDataLoader(StreamingDataset(sys.argv[1]), 150)
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (260 << 20),) * 2)
        try:
            next(iter(loader))
        except MemoryError as error:
            print(error)
    """
    write(tmp_path / "d", {"x": f"ndarray:uint8:{1 << 20}"}, [{"x": bytes(1 << 20)}] * 150)
    assert "a column of one batch" in run(program, tmp_path / "d", MALLOC_ARENA_MAX="1")


def our_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return [name for name in names if name.startswith("shmstream")]


def test_threads_last_only_as_long_as_a_pass(packed):
    gc.collect()
    wait_until(lambda: not our_threads())
    loader = StreamingDataLoader(StreamingDataset(packed), 10)
    abandoned = iter(loader)
    assert not our_threads()
    next(abandoned)
    wait_until(our_threads)
    del abandoned
    wait_until(lambda: not our_threads())
    # A trainer that knows the length never asks for the end.
    counted = iter(loader)
    for _ in range(len(loader)):
        next(counted)
    wait_until(lambda: not our_threads())


def test_a_fork_in_mid_pass_harms_neither_side(packed):
    dataset = StreamingDataset(packed)
    opened = iter(StreamingDataLoader(dataset, 40))
    kept = next(opened)
    parent_is_done, tell_child = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.read(parent_is_done, 1)
            assert batch_ids([kept]) == [list(range(40))]
            with pytest.raises(UsageError, match="iter"):
                next(opened)
            del opened, kept
            assert ids(StreamingDataLoader(dataset, 40)) == list(range(4000))
            status = 0
        finally:
            os._exit(status)
    kept["x"].zero_()
    del kept
    rest = ids(opened)
    os.write(tell_child, b"!")
    assert (rest, os.waitpid(child, 0)[1]) == (list(range(40, 4000)), 0)


def test_threads_may_share_a_dataset(packed):
    dataset = StreamingDataset(packed, shuffle=True, shm_limit="1mb")
    results = []

    def read():
        by_index = [dataset[number]["id"] for number in range(0, 4000, 97)]
        results.append((by_index, sorted(ids(StreamingDataLoader(dataset, 32)))))

    threads = [threading.Thread(target=read) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [(list(range(0, 4000, 97)), list(range(4000)))] * 4


def test_a_given_generator_spares_the_global_one(plain):
    dataset, before = StreamingDataset(plain, transform=dict), torch.get_rng_state()
    assert len(list(StreamingDataLoader(dataset, 8, generator=torch.Generator()))) == 13
    assert torch.get_rng_state().equal(before)
