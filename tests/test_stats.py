"""`loader.stats()` and `shmstream bench`. A stage is made the limit by a margin, not by a race."""

import json
import pickle
import time
from pathlib import Path

import pytest
from support import command, leftovers, picture, write

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream._loader._stats import memory_bytes


def slowly(value):
    time.sleep(0.02)
    return value


def test_counts(plain):
    loader = StreamingDataLoader(StreamingDataset(plain), 50)
    assert (loader.stats()["batches"], loader.stats()["limit"]) == (0, None)
    for _ in range(2):
        list(loader)
        stats = json.loads(json.dumps(loader.stats()))
        assert (stats["native"], stats["why_not_native"], stats["batches"], stats["samples"]) == (
            True,
            None,
            3,
            103,
        )
        assert stats["samples_per_second"] * stats["seconds"] == pytest.approx(53)
        assert stats["gb_per_second"] * stats["seconds"] * 1e9 == pytest.approx(53 * 24)
        assert 0 < stats["median_wait_ms"] <= stats["p99_wait_ms"]
        assert min(stats["first_batch_seconds"], stats["memory_bytes"], stats["cpu_cores"]) > 0
    assert pickle.loads(pickle.dumps(loader)).stats()["batches"] == 0


@pytest.mark.parametrize("rollup", [None, "0-f ---p 0 00:00 0 [rollup]\nPss: 4 kB\n"])
def test_memory_is_found_without_the_kernels_sums(tmp_path, rollup):
    """As under gVisor, and on old kernels."""
    (tmp_path / "smaps").write_bytes(Path("/proc/self/smaps").read_bytes())
    expected = memory_bytes(Path("/proc/self"))
    if rollup:
        (tmp_path / "smaps_rollup").write_text(rollup)
    assert memory_bytes(tmp_path) == pytest.approx(expected, rel=0.1)


class Overriding(StreamingDataset):
    def __getitem__(self, at):
        return super().__getitem__(at)


def test_it_says_why_batches_are_not_native(plain):
    for dataset, options, reason in [
        (StreamingDataset(plain, transform=dict), {}, "has a transform"),
        (StreamingDataset(plain, max_bad_samples=1), {}, "max_bad_samples"),
        (Overriding(plain).subset(range(9)), {}, "overrides __getitem__"),
        (StreamingDataset(plain), {"collate_fn": list}, "collate_fn"),
        (StreamingDataset(plain), {"batch_size": None}, "batch_size is None"),
    ]:
        list(loader := StreamingDataLoader(dataset, **options))
        assert (loader.stats()["native"], loader.stats()["samples"]) == (False, len(dataset))
        assert reason in loader.stats()["why_not_native"]


@pytest.mark.parametrize(("workers", "limit"), [(0, "python"), (1, "workers")])
def test_slow_python_is_the_limit(plain, workers, limit):
    list(
        loader := StreamingDataLoader(
            StreamingDataset(plain), 8, num_workers=workers, batch_transform=slowly
        )
    )
    assert loader.stats()["limit"] == limit
    assert loader.stats()["gb_per_second"] > 0


def test_a_slow_store_is_the_limit(upload, store):
    store.meddle = lambda request, _: time.sleep(0.5 * ("/9/" in request.path))
    list(loader := StreamingDataLoader(StreamingDataset(upload(200, 20)), 8))
    assert loader.stats()["limit"] == "shards"


def test_a_slow_step_is_the_limit(plain, report):
    _, found = report("bench", plain, "--step-ms", 1500, "--seconds", 0.1)
    assert (found["total"]["limit"], found["ranks"][0]["batches"]) == ("step", 2)


def test_bench_decodes_images_and_shows_a_table(tmp_path):
    path = write(tmp_path / "d", {"photo": "jpeg"}, [{"photo": picture(0, (500, 375))}] * 9)
    title, header, rank, node, limit = command("bench", path, "--seconds", "0.5").splitlines()
    assert "1 rank" in title
    assert header.split()[:3] == ["rank", "samples/s", "GB/s"]
    assert rank.split()[1:] == node.split()[1:]
    assert "decoding images" in limit


def test_bench_on_generated_data_under_torchrun(run, shm_dir, cache_dir):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    program = "import sys, shmstream.cli; sys.exit(shmstream.cli.main())"
    found = json.loads(run(program, "bench", "--seconds", 0.3, "--json", launcher=launcher))
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1]
    assert (
        found["total"]["samples_per_second"]
        == sum(r["samples_per_second"] for r in found["ranks"])
        > 0
    )
    assert leftovers(shm_dir, cache_dir) == []
