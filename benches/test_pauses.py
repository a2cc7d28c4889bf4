"""Pauses at the boundaries of shards and epochs, and the memory of many streams."""

import itertools
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from waits import Waits, in_new_process, time_ranks, time_steps
from workloads import ROWS, TOKENS, Workload

EPOCHS = 5
LARGE = Workload(
    "large",
    160,
    4,
    {"id": "int", "data": "bytes"},
    lambda rng, n: {"id": n, "data": rng.bytes(4 << 20)},
)


def _loader(path, batch_size, workers=0, **options):
    from shmstream import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(path, shuffle=True, **options)
    return StreamingDataLoader(dataset, batch_size, num_workers=workers)


@pytest.mark.parametrize(
    ("workload", "options"),
    [
        (TOKENS, {}),
        (replace(TOKENS, compression="zstd"), {}),
        # Half of the data fits, so shards are decoded all through every epoch.
        (
            replace(TOKENS, compression="zstd", is_cold=True),
            {
                "shm_limit": "700mb",
                "cache_limit": 0,
                "num_canonical_nodes": 1,
                "shuffle_block_size": 16_000,
            },
        ),
    ],
    ids=["plain", "zstd", "zstd-evicting"],
)
def test_boundaries(request, waits, report, workload, options):
    make = partial(_loader, workload.directory("mds"), 256, **options)
    (each,) = time_ranks(make, epochs=EPOCHS)
    name = request.node.callspec.id
    waits[f"{EPOCHS} epochs, {name}"] = Waits.of([each])
    report(f"longest turnover, {name}: {1000 * max(each[:: len(each) // EPOCHS][1:]):.2f} ms")


@pytest.mark.parametrize("samples", [20_480, 2_000_000])
def test_turnover_of_tiny_samples(report, samples):
    loader = _loader(ROWS.directory("mds"), 2048, epoch_size=samples)
    each = time_steps(loader, epochs=EPOCHS, step_seconds=0.001)
    report(
        f"turnover of epochs of {samples} rows: {1000 * np.median(each[:: len(loader)][1:]):.2f} ms"
    )


def _slow_decode(sample):
    time.sleep(0.1)
    return sample


def test_large_samples_that_decode_slowly(waits):
    loader = _loader(LARGE.directory("mds"), LARGE.batch_size, 4, transform=_slow_decode)
    waits["4 MB samples, 100 ms each, 4 workers"] = Waits.of([time_steps(loader, step_seconds=0.1)])


def _most_pinned_megabytes(directories, streams):
    from shmstream import Stream, StreamingDataLoader, StreamingDataset

    listed = [Stream(local=path) for path in directories[:streams]]
    loader, most = StreamingDataLoader(StreamingDataset(streams=listed, shuffle=True), 256), 0
    for _ in itertools.islice(loader, 300):
        with open("/proc/self/maps") as maps:
            spans = [
                line.split()[0].split("-")
                for line in maps
                if "/shmstream-" in line and " r--s " in line
            ]
        most = max(most, sum(int(end, 16) - int(start, 16) for start, end in spans))
    return most / 2**20


def test_many_streams(report, tmp_path):
    from shmstream import MDSWriter

    columns, rng = {"tokens": "ndarray:int32:256"}, np.random.default_rng(0)
    with MDSWriter(
        out=tmp_path / "data", columns=columns, compression="zstd", size_limit=1 << 17
    ) as out:
        for _ in range(128_000):
            out.write({"tokens": rng.integers(50_000, size=256, dtype=np.int32)})
    # Shards are told apart by their path.
    directories = [tmp_path / str(number) for number in range(30)]
    for directory in directories:
        directory.symlink_to(tmp_path / "data")
    for streams in (1, 2, 30):
        megabytes = in_new_process(_most_pinned_megabytes, directories, streams)
        report(f"most decoded data in use, streams of 128 kB shards: {streams}: {megabytes:.1f} MB")
