"""How much is downloaded in an epoch, with default shuffle settings."""

import os
import tempfile
import threading
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader
from waits import in_new_process, time_ranks
from web_server import serving_http
from workloads import BLOBS, DATA, TOKENS, linked_copies

from shmstream import StreamingDataLoader, StreamingDataset

SHARD_BYTES = 1 << 20
SAMPLES_PER_SHARD = 127
TENTH_SHARDS = 240


def _loader(url, caches, workers, cache_limit):
    warnings.filterwarnings("ignore", "the cache may take|This DataLoader")
    if len(caches) > 1:
        os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"] = "0", "1"
    local = caches[int(os.environ["RANK"]) % len(caches)]
    dataset = StreamingDataset(url, local=local, shuffle=True, cache_limit=cache_limit)
    if workers:
        return DataLoader(dataset, 32, num_workers=workers, multiprocessing_context="fork")
    return StreamingDataLoader(dataset, 32)


def _disk_bytes(directory):
    """Of the files that are there both before and after they are measured."""
    sizes = {}
    for path in Path(directory).glob("*/*/*"):
        try:
            stat = path.stat()
            sizes[path] = min(stat.st_size, stat.st_blocks * 512)
        except FileNotFoundError:
            continue
    return sum(size for path, size in sizes.items() if path.exists())


@pytest.mark.parametrize(
    ("shards", "limit_shards", "nodes", "workers"),
    [
        *[(2400, TENTH_SHARDS // part, 1, workers) for part in (1, 3) for workers in (0, 2)],
        (256, None, 2, 0),
    ],
)
def test_downloads(report, shards, limit_shards, nodes, workers):
    workload = replace(TOKENS, samples=shards * SAMPLES_PER_SHARD)
    directory, limit = workload.directory("mds-1mb"), limit_shards and limit_shards * SHARD_BYTES
    peaks, done = [0], threading.Event()

    def watch():
        while not done.wait(0.5):
            peaks.append(_disk_bytes(scratch))

    with serving_http(DATA) as (url, sizes), tempfile.TemporaryDirectory(dir=DATA) as scratch:
        caches = [f"{scratch}/{node}" for node in range(nodes)]
        make = partial(_loader, f"{url}/{directory.name}", caches, workers, limit)
        threading.Thread(target=watch).start()
        try:
            time_ranks(make, nodes, step_seconds=0)
        finally:
            done.set()
        sent = sizes()
    ratio = sum(sent) / sum(path.stat().st_size for path in directory.iterdir())
    use = f"{limit_shards} shards, {max(peaks) / limit:.1%} used at most" if limit else "none"
    case = f"{shards} shards, {nodes} nodes, {workers} workers"
    report(f"{case}: {ratio:.2f}x in {len(sent)} requests, with limit {use}")


@pytest.mark.parametrize(("nodes", "cache_share"), [(1, 0.1), (32, None)])
def test_imagenet_downloads(report, nodes, cache_share):
    """ImageNet's shards and samples at a tenth of their bytes. Of many nodes, one is run."""
    shard = replace(BLOBS, name="thumbnails", samples=591, make_sample=_thumbnail)
    directory = linked_copies(shard, "mds-own", 2167)
    stored = sum(path.stat().st_size for path in directory.glob("*.mds"))
    with serving_http(DATA) as (url, sizes), tempfile.TemporaryDirectory(dir=DATA) as cache:
        options = {"local": cache, "cache_limit": cache_share and int(cache_share * stored)}
        options |= {"rank": 0, "world_size": nodes, "num_canonical_nodes": max(nodes, 16)}
        seconds = in_new_process(_read_epoch, f"{url}/{directory.name}", options)
        sent, requests = sum(sizes()), len(sizes())
    report(
        f"ImageNet, {nodes} nodes, a cache of {cache_share}: {nodes * sent / stored:.2f}x in "
        f"{nodes * requests} requests, at {sent / seconds / 1e6:.0f} MB/s"
    )


def _thumbnail(rng, number):
    return {"id": number, "data": rng.bytes(rng.integers(6000, 16_000))}


def _read_epoch(url, options):
    os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"] = "0", "1"
    started = time.perf_counter()
    for _ in StreamingDataLoader(StreamingDataset(url, shuffle=True, **options), 256):
        pass
    return time.perf_counter() - started


def test_waits_before_and_after_the_cache_fills(report):
    directory = replace(TOKENS, samples=2400 * SAMPLES_PER_SHARD).directory("mds-1mb")
    with serving_http(DATA) as (url, sizes), tempfile.TemporaryDirectory(dir=DATA) as cache:
        make = partial(_loader, f"{url}/{directory.name}", [cache], 0, 480 * SHARD_BYTES)
        (waits,) = time_ranks(make, step_seconds=0.003)
        sent = sum(sizes())
    before, after = (np.percentile(each, 99) for each in (waits[200:1000], waits[3000:]))
    ratio = sent / sum(path.stat().st_size for path in directory.iterdir())
    report(
        f"a cache of 20%: 99% of waits within {1000 * before:.2f} ms before it fills and "
        f"{1000 * after:.2f} ms after, with {ratio:.2f}x downloaded"
    )
