"""Every way of reading, on shapes that nothing was tuned on, against the faster peer.

Each rate is of about a second, from `iter()`, once the files are in the page cache.
"""

import itertools
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from workloads import Workload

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


def _rate(batches):
    started, samples = time.perf_counter(), 0
    for batch in batches():
        samples += len(batch["id"]) if torch.is_tensor(batch["id"]) else 1
        if time.perf_counter() - started > SECONDS:
            break
    return samples / (time.perf_counter() - started)


def _line(shape, way, ours, peers):
    best = max(peers, key=peers.get)
    return f"{shape.name:12} {way:24} {ours:12,.0f}/s {ours / peers[best]:7.1f}x {best}"


def _datasets(shape, **options):
    import litdata
    import streaming

    import shmstream

    path = str(shape.directory("mds"))
    return (
        shmstream.StreamingDataset(path, shuffle=True),
        litdata.StreamingDataset(str(shape.directory("litdata")), shuffle=True),
        streaming.StreamingDataset(local=path, shuffle=True, **options),
    )


@pytest.mark.parametrize("batch_size", [1, 64, 4096])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_loaders(report, shape, batch_size):
    import litdata

    from shmstream import StreamingDataLoader, StreamingDataset

    if shape.name == "4-mb":
        batch_size = {64: 8, 4096: 64}.get(batch_size, 1)
    ours, lit, mosaic = _datasets(shape, batch_size=batch_size)

    def rate(loader):
        _rate(lambda: itertools.islice(loader, 2))
        getattr(loader.dataset, "reset_state_dict", lambda: None)()
        return _rate(lambda: loader)

    peers = {
        "litdata": rate(litdata.StreamingDataLoader(lit, batch_size=batch_size)),
        "mosaic": rate(DataLoader(mosaic, batch_size)),
    }
    report(
        _line(shape, f"native, {batch_size}", rate(StreamingDataLoader(ours, batch_size)), peers)
    )
    report(_line(shape, f"stock, {batch_size}", rate(DataLoader(ours, batch_size)), peers))
    workers = {"batch_size": batch_size, "num_workers": 2}
    lit = litdata.StreamingDataset(str(shape.directory("litdata")), shuffle=True, transform=dict)
    peers = {"litdata": rate(litdata.StreamingDataLoader(lit, ipc_backend="shm", **workers))}
    ours = StreamingDataset(shape.directory("mds"), shuffle=True, transform=dict)
    report(
        _line(shape, f"2 workers, {batch_size}", rate(StreamingDataLoader(ours, **workers)), peers)
    )


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_indexing(report, shape):
    ids = np.random.default_rng(0).integers(shape.samples, size=10**6).tolist()
    ours, lit, mosaic = (_rate(partial(map, each.__getitem__, ids)) for each in _datasets(shape))
    report(_line(shape, "indexing", ours, {"litdata": lit, "mosaic": mosaic}))
