"""Data that is larger than the memory limit: what is read from disk, and that checks still hold."""

import os
import resource
import shutil
import time

import numpy as np
import pytest
from memory_limit import drop_from_page_cache, enter, memory_limit
from support import edit_index, ids, write

from shmstream import StreamingDataLoader, StreamingDataset, errors, train_test_split

pytest_plugins = ["launches"]

LIMIT_BYTES = 96 << 20
WIDTH, SHARDS = 2048, 32
# With two lanes this is what sixteen are under a limit of eight times the size.
OPTIONS = {"shuffle": True, "num_canonical_nodes": 2, "sample_info": True}


def write_copies(directory, columns, samples, **options):
    """One shard of about 8 MB under many names. Links would share their pages."""
    write(directory, columns, samples, size_limit=None, **options)
    names = [f"copy.{number}.mds" for number in range(SHARDS)]
    for name in names:
        shutil.copy(directory / "shard.00000.mds", directory / name)

    def rename(entries):
        first = entries.pop()
        entries += [first | {"raw_data": first["raw_data"] | {"basename": n}} for n in names]

    edit_index(directory, rename)
    # A file that may be newer than its dataset is hashed before it is read at all.
    time.sleep(0.05)
    return directory


def write_rows(directory, **options):
    rows = ({"id": n, "x": np.arange(n, n + WIDTH, dtype=np.int32)} for n in range(1000))
    return write_copies(directory, {"id": "int", "x": f"ndarray:int32:{WIDTH}"}, rows, **options)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    directory = write_rows(tmp_path_factory.mktemp("rows"))
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path / "d"
    shutil.rmtree(tmp_path / "d")


@pytest.fixture
def under_limit(launch):
    def run(function, directory, *arguments):
        drop_from_page_cache(directory)
        with memory_limit(LIMIT_BYTES) as group:
            return launch(measuring, group, function, directory, *arguments).result()

    return run


def measuring(group, function, directory, *arguments):
    """The result or the error, and what was read from disk as a multiple of the dataset."""
    enter(group)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    try:
        result = function(directory, *arguments)
    except errors.CorruptDataError as error:
        result = str(error)
    read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    return result, read / (SHARDS * os.path.getsize(directory / "copy.0.mds"))


class ById(StreamingDataset):
    def get_item(self, sample_id):
        return super().get_item(sample_id)


def read_epoch(directory, kind="native", options=None):
    dataset = (ById if kind == "by id" else StreamingDataset)(directory, **OPTIONS, **options or {})
    if kind == "split":
        dataset = train_test_split(dataset, [0.95])[0]
    seen = []
    for batch in StreamingDataLoader(dataset, 32):
        assert ids([batch]) == (batch["_id"] % 1000).tolist()
        seen += batch["_id"].tolist()
    return seen


@pytest.mark.parametrize(
    ("kind", "options", "most"),
    [
        ("native", {}, 1.3),
        ("by id", {}, 1.3),
        ("split", {}, 1.4),
        # A sample of two pages lies in three.
        ("native", {"order_version": 1}, 1.6),
        ("native", {"sampling_method": "fixed", "epoch_size": 16_000}, 0.9),
        ("native", {"shuffle_algo": "naive"}, 1.6),
    ],
)
def test_little_more_is_read_than_is_delivered(rows, under_limit, kind, options, most):
    seen, read = under_limit(read_epoch, rows, kind, options)
    assert seen == read_epoch(rows, kind, options)
    assert 0.9 * len(seen) / (1000 * SHARDS) < read < most


def count_tokens(directory):
    dataset = StreamingDataset(directory, shuffle=True, num_canonical_nodes=2, pack=WIDTH)
    return sum(int((batch["x"] > 0).sum()) for batch in StreamingDataLoader(dataset, 32))


def test_packing_reads_little_more_than_its_documents(scratch, under_limit):
    lengths = np.random.default_rng(0).integers(1, 1400, 3000)
    documents = ({"x": np.ones(length, np.int32)} for length in lengths)
    write_copies(scratch, {"x": "ndarray:int32"}, documents)
    tokens, read = under_limit(count_tokens, scratch)
    assert tokens == SHARDS * lengths.sum()
    assert 0.9 < read < 1.4


@pytest.mark.parametrize("hashes", [None, ["xxh64"]], ids=["checksums", "hash"])
def test_damage_is_found(scratch, under_limit, hashes):
    write_rows(scratch, hashes=hashes)
    with (scratch / "copy.7.mds").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x01")
    time.sleep(0.05)
    problem, read = under_limit(count_samples, scratch)
    assert "copy.7.mds" in problem
    assert ("hash is" if hashes else "sample 7999 ") in problem
    assert read < 2.3


def count_samples(directory):
    loader = StreamingDataLoader(StreamingDataset(directory, **OPTIONS), 32)
    return sum(len(batch["id"]) for batch in loader)
