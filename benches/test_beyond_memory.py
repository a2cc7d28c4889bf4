"""About 8 GB of data under a memory limit, from a cold page cache."""

import itertools
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from contenders import Contender, contenders, native
from memory_limit import drop_from_page_cache, enter, memory_limit
from object_store import serving
from runner import count_samples
from workloads import BLOBS, DATA, DOCUMENTS, SEQUENCE_LEN, TOKENS

SECONDS = float(os.environ.get("SHMSTREAM_BENCH_SECONDS", 20))
MIB = 1 << 20
LIMIT_MIB = 2048
LARGE_TOKENS = replace(TOKENS, samples=1_000_000)
LARGE_BLOBS = replace(BLOBS, samples=75_000)
LARGE_DOCUMENTS = replace(DOCUMENTS, samples=3_000_000)
SAMPLE_BYTES = {"tokens": 4 * SEQUENCE_LEN, "documents": 4 * SEQUENCE_LEN, "blobs": 110_000}


def _ours(mode, layout, make=native, **options):
    return Contender("shmstream", mode, layout, partial(make, **options))


def _split(workload, path):
    from shmstream import StreamingDataLoader, train_test_split

    train, _ = train_test_split(native(workload, path).dataset, [0.95, 0.05])
    return StreamingDataLoader(train, workload.batch_size)


def _peers(workload, layout):
    found = contenders(workload)
    return [each for each in found if each.library == "litdata" and each.layout == layout]


def _read(contender, workload, source, group, environment, barrier):
    """The samples per second, and the bytes that the process and its workers read from disk."""
    os.environ.update(environment)
    enter(group)
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    __import__(contender.library).StreamingDataset  # noqa: B018
    barrier.wait()
    before, started, samples = _disk_bytes(), time.perf_counter(), 0
    loader = contender.make_loader(workload, source)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        samples += count_samples(batch)
        if (seconds := time.perf_counter() - started) > SECONDS:
            return samples, seconds, _disk_bytes() - before
    raise AssertionError


def _disk_bytes():
    """Of this process, and of its workers whether they have ended or not."""
    pids = ["self", *(child.pid for child in multiprocessing.active_children())]
    fields = (Path(f"/proc/{pid}/io").read_text().split() for pid in pids)
    return sum(int(each[each.index("read_bytes:") + 1]) for each in fields)


def _measure(contender, workload, source, cache, limit_mib=LIMIT_MIB, ranks=1, environment=()):
    drop_from_page_cache(workload.directory(contender.layout))
    drop_from_page_cache(Path(cache))
    environment = dict(environment, SHMSTREAM_CACHE_DIR=cache, SHMSTREAM_JOB_ID=str(time.time()))
    context = multiprocessing.get_context("spawn")
    with (
        memory_limit(limit_mib * MIB) as group,
        context.Manager() as manager,
        ProcessPoolExecutor(ranks, context) as pool,
    ):
        barrier, jobs = manager.Barrier(ranks), []
        for rank in range(ranks):
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            own = environment | {name: str(value) for name, value in own.items() if ranks > 1}
            jobs.append(pool.submit(_read, contender, workload, source, group, own, barrier))
        samples, seconds, read = zip(*(job.result() for job in jobs), strict=True)
    rate = sum(samples) / max(seconds)
    return rate, sum(read) / (sum(samples) * SAMPLE_BYTES[workload.name])


@pytest.fixture
def cache():
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as directory:
        yield directory


@pytest.fixture
def note(report, rates):
    def note(title, contender, rate, read):
        rates.setdefault(title, {})[contender.title] = rate
        report(f"{title:32} {contender.title:36} {rate:9,.0f} samples/s, reading {read:.2f}x")

    return note


CASES = [
    *[(LARGE_TOKENS, each) for each in _peers(TOKENS, "litdata-tokens")],
    (LARGE_TOKENS, _ours("native", "mds-own")),
    (LARGE_TOKENS, _ours("split", "mds-own", _split)),
    (LARGE_TOKENS, _ours("first-version", "mds-own", order_version=1)),
    (LARGE_TOKENS, _ours("file-hashes", "mds-hashed")),
    (LARGE_TOKENS, _ours("parquet", "parquet-large")),
    *[(LARGE_BLOBS, each) for each in _peers(BLOBS, "litdata-arrow")],
    (LARGE_BLOBS, _ours("native", "mds-own")),
    (LARGE_DOCUMENTS, _ours("packed", "mds-own", pack=SEQUENCE_LEN)),
]


@pytest.mark.parametrize(
    ("workload", "contender"), CASES, ids=[f"{w.name}:{c.title}" for w, c in CASES]
)
def test_under_the_limit(note, cache, workload, contender):
    source = str(workload.directory(contender.layout))
    note(f"{workload.name}-beyond-memory", contender, *_measure(contender, workload, source, cache))


@pytest.mark.parametrize(
    ("limit_mib", "ranks"), [(4096, 1), (1024, 1), (640, 1), (448, 1), (2048, 2), (2048, 4)]
)
def test_other_limits_and_ranks(note, cache, limit_mib, ranks):
    ours = _ours("native", "mds-own")
    source = str(LARGE_TOKENS.directory(ours.layout))
    figures = _measure(ours, LARGE_TOKENS, source, cache, limit_mib, ranks)
    note(f"tokens-in-{limit_mib}-mib-{ranks}-ranks", ours, *figures)


def test_downloaded_shards_in_the_cache(note, cache):
    ours = _ours("cached", "mds-own", cache_limit="12gb")
    source = f"s3://{LARGE_TOKENS.directory(ours.layout).name}"
    with serving(DATA, 0) as environment:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (environment | {"SHMSTREAM_CACHE_DIR": cache}).items():
                patch.setenv(name, value)
            assert sum(map(count_samples, ours.make_loader(LARGE_TOKENS, source))) > 0
        os.sync()
        figures = _measure(ours, LARGE_TOKENS, source, cache, environment=environment)
    note("tokens-beyond-memory", ours, *figures)
