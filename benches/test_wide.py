"""Every way of reading, on shapes that nothing was tuned on, against the faster peer.

Each rate is of about a second, from `iter()`, once the files are in the page cache.
"""

import itertools
import multiprocessing
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from waits import in_new_process
from workloads import DATA, WORKLOADS, Workload

SECONDS = 0.7


def _wide(rng, number):
    return {"id": number} | {f"c{n:03}": float(rng.random()) for n in range(100)}


def _volume(rng, number):
    return {"id": number, "x": rng.integers(256, size=(4, 1024, 1024), dtype=np.uint8)}


def _article(rng, number):
    return {"id": number, "text": "é" + rng.bytes(rng.integers(100, 5000)).hex()}


def _odd(rng, number):
    return {"id": number, "x": rng.random((7, 13, 3)).astype(np.float16)}


SHAPES = [
    Workload("one-integer", 300_000, 0, {"id": "int"}, lambda _, number: {"id": number}),
    Workload(
        "100-columns", 20_000, 0, {"id": "int"} | {f"c{n:03}": "float64" for n in range(100)}, _wide
    ),
    Workload("odd-array", 100_000, 0, {"id": "int", "x": "ndarray:float16"}, _odd),
    Workload("articles", 40_000, 0, {"id": "int", "text": "str"}, _article),
    Workload("4-mb", 128, 0, {"id": "int", "x": "ndarray:uint8:4,1024,1024"}, _volume),
]


def _rate(make):
    """In a process of its own, because the peers leave threads running."""
    context = multiprocessing.get_context("fork")
    result = context.Value("d")

    def measure():
        batches = make()
        list(itertools.islice(batches, 2))
        getattr(getattr(batches, "dataset", None), "reset_state_dict", lambda: None)()
        started, samples = time.perf_counter(), 0
        for batch in batches:
            samples += len(batch["id"]) if torch.is_tensor(batch["id"]) else 1
            result.value = samples / (seconds := time.perf_counter() - started)
            if seconds > SECONDS:
                break

    (process := context.Process(target=measure)).start()
    process.join()
    assert result.value > 0
    return result.value


def _line(shape, way, ours, peers):
    best = max(peers, key=peers.get)
    return f"{shape.name:12} {way:24} {ours:12,.0f}/s {ours / peers[best]:7.1f}x {best}"


def _datasets(shape, batch_size=None):
    import litdata
    import streaming

    import shmstream

    path, chunks = (str(shape.directory(layout)) for layout in ("mds", "litdata"))
    return (
        partial(shmstream.StreamingDataset, path, shuffle=True),
        partial(litdata.StreamingDataset, chunks, shuffle=True),
        partial(streaming.StreamingDataset, local=path, shuffle=True, batch_size=batch_size),
    )


@pytest.mark.parametrize("size", [1, 64, 4096])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_loaders(report, shape, size):
    from litdata import StreamingDataLoader as LitLoader

    from shmstream import StreamingDataLoader

    if shape.name == "4-mb":
        size = {64: 8, 4096: 32}.get(size, 1)
    ours, lit, mosaic = _datasets(shape, size)
    peers = {
        "litdata": _rate(lambda: LitLoader(lit(), batch_size=size)),
        "mosaic": _rate(lambda: DataLoader(mosaic(), size)),
    }
    report(_line(shape, f"native, {size}", _rate(lambda: StreamingDataLoader(ours(), size)), peers))
    report(_line(shape, f"stock, {size}", _rate(lambda: DataLoader(ours(), size)), peers))
    options = {"batch_size": size, "num_workers": 2, "persistent_workers": True}
    peers = {"litdata": _rate(lambda: LitLoader(lit(transform=dict), ipc_backend="shm", **options))}
    rate = _rate(lambda: StreamingDataLoader(ours(transform=dict), **options))
    report(_line(shape, f"2 workers, {size}", rate, peers))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_indexing(report, shape):
    ids = np.random.default_rng(0).integers(shape.samples, size=10**6).tolist()
    ours, lit, mosaic = (
        _rate(lambda make=make: map(make().__getitem__, ids)) for make in _datasets(shape)
    )
    report(_line(shape, "indexing", ours, {"litdata": lit, "mosaic": mosaic}))


def _epoch(directory, options):
    from shmstream import StreamingDataLoader, StreamingDataset

    started = time.perf_counter()
    loader = StreamingDataLoader(StreamingDataset(directory, shuffle=True, **options), 256)
    assert sum(1 for _ in loader) == len(loader)
    seconds = time.perf_counter() - started
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["RssAnon"].split()[0]) / 1024


@pytest.mark.parametrize(
    "workload",
    [
        each
        for each in WORKLOADS
        if each.format and each.name in ("rows", "images") and not each.compression
    ],
    ids=lambda each: each.title,
)
def test_ten_times_the_size(report, workload, monkeypatch):
    """The larger dataset is ten sets of links to the files, which are read as if they differed."""
    figures, options = [], {"decode": not workload.has_images}
    for copies in (1, 10):
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            monkeypatch.setenv("SHMSTREAM_CACHE_DIR", f"{scratch}/cache")
            for copy in range(copies):
                shutil.copytree(
                    workload.directory(workload.format),
                    f"{scratch}/d/{copy}",
                    copy_function=os.link,
                )
            seconds, megabytes = in_new_process(_epoch, f"{scratch}/d", options)
            figures.append(f"{seconds:.2f} s, {megabytes:.0f} MB private")
    report(f"a first epoch of {workload.title}: {figures[0]}; ten times as large: {figures[1]}")
