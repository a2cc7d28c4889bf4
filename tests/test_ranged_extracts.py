"""A cache that is too small for a window fetches only each phase's samples from a server."""

import random

import pytest
from servers import backdate, cached
from support import write

from shmstream import StreamingDataLoader, StreamingDataset, errors

pytestmark = pytest.mark.filterwarnings("ignore:the cache may take")

SHARDS, PER_SHARD, SAMPLE_BYTES = 8, 8, 100_000
OPTIONS = {"shuffle": True, "num_canonical_nodes": 1, "shuffle_block_size": SHARDS * PER_SHARD}
SAMPLES = [
    {"id": n, "data": random.Random(n).randbytes(SAMPLE_BYTES)} for n in range(SHARDS * PER_SHARD)
]


def write_shards(root, samples):
    options = {"size_limit": PER_SHARD * SAMPLE_BYTES + 1000, "exist_ok": True}
    return backdate(write(root, {"id": "int", "data": "bytes"}, samples, **options))


@pytest.fixture
def served(tmp_path, serve):
    return serve(write_shards(tmp_path / "www", SAMPLES))


def read_in_phases(server):
    dataset = StreamingDataset(server.url, cache_limit="3mb", **OPTIONS)
    batches = StreamingDataLoader(dataset, 2)
    pairs = [pair for b in batches for pair in zip(b["id"].tolist(), b["data"], strict=True)]
    assert sorted(pairs) == [(sample["id"], sample["data"]) for sample in SAMPLES]


def test_an_epoch_downloads_the_data_about_once(served):
    read_in_phases(served)
    assert max(request.sent for request in served.shard_reads()) < PER_SHARD * SAMPLE_BYTES
    assert served.shard_bytes() < 1.3 * len(SAMPLES) * SAMPLE_BYTES


def test_a_range_that_arrives_damaged_is_fetched_again(served):
    damaged = set()

    def damage_once(request, answer):
        if len(answer.body) >= SAMPLE_BYTES and request.path not in damaged:
            damaged.add(request.path)
            answer.flip()

    served.meddle = damage_once
    read_in_phases(served)
    assert len(damaged) == SHARDS


def test_a_shard_of_another_dataset_is_refused(served):
    """It has the right size and time, and is sound in itself."""
    names = [f"shard.{n:05}.mds" for n in (0, 1)]
    (served.source / names[0]).write_bytes((served.source / names[1]).read_bytes())
    backdate(served.source)
    with pytest.raises(errors.CorruptDataError, match=f"{names[0]}.* its checksum"):
        read_in_phases(served)


def test_a_cache_that_others_fill_leaves_private_extracts_of_each_phase(served, cache_dir):
    """A pass over an earlier dataset at the same URL holds more than the limit."""
    write_shards(served.source, [{"id": 0, "data": bytes(4 << 20)}] * 8)
    batches = iter(StreamingDataLoader(StreamingDataset(served.url), 1, prefetch_factor=1))
    next(batches)
    write_shards(served.source, SAMPLES)
    read_in_phases(served)
    sizes = [path.stat().st_size for path in cached(cache_dir)]
    assert not [size for size in sizes if SAMPLE_BYTES < size < 4 << 20]


def test_a_server_without_ranges_sends_whole_shards(served):
    def refuse_ranges(request, answer):
        answer.headers.pop("accept-ranges", None)

    served.meddle = refuse_ranges
    read_in_phases(served)
    assert not [request for request in served.shard_reads() if "range" in request.headers]
