"""Damage is an exception that names the file, never a wrong sample, a short epoch or a signal."""

import gzip
import itertools
import json
import os
import random
import shutil
import signal
import struct

import pytest
import samples
from support import FIXTURES, bytes_read, edit_index, ids, write, write_numbered
from torch.utils.data import DataLoader

from shmstream import ShmStreamError, StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError, CorruptDataError, StorageError, UsageError

READERS = {
    "index": lambda dataset: dataset[:],
    "samples": list,
    "native": lambda dataset: list(StreamingDataLoader(dataset, 10)),
    "workers": lambda dataset: list(DataLoader(dataset, 10, num_workers=2)),
}


@pytest.fixture
def data(tmp_path):
    return write_numbered(tmp_path / "data", 30, 10)


def overwrite(path, at, content):
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_SET if at >= 0 else os.SEEK_END)
        file.write(content)


def test_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere/index\.json") as raised:
        StreamingDataset(tmp_path / "nowhere")
    assert isinstance(raised.value, ShmStreamError)


@pytest.mark.parametrize(
    "text",
    [b"", b"{", b"[]", b"\xff\xfe", b'{"version": 2}', b'{"version": 3, "shards": []}']
    + [b'{"version": 2, "shards": [%s]}' % entry for entry in (b"1", b"{}", b"[" * 10**6)],
    ids=range(9),
)
def test_a_damaged_index(tmp_path, text):
    (tmp_path / "index.json").write_bytes(text)
    with pytest.raises(CorruptDataError, match=r"index\.json"):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"samples": -1}, "shard 1"),
        ({"samples": 2**31}, "cannot fit"),
        ({"raw_data": {"basename": "a", "bytes": 2**60}}, "4 GiB"),
        ({"raw_data": {"basename": "../a", "bytes": 999}}, "outside"),
        ({"raw_data": {"basename": "/etc/passwd", "bytes": 999}}, "outside"),
        ({"column_names": ["id"]}, "differ in number"),
        ({"column_names": ["id", "id"]}, "two columns"),
        ({"column_names": None}, "column_names"),
        ({"column_names": [], "column_encodings": [], "column_sizes": []}, "no columns"),
        ({"column_sizes": [8, 15]}, "does not fit"),
        ({"column_encodings": ["int", "ndarray:int32:99999999999,99999999999"]}, "impossible"),
        ({"column_encodings": ["int", "hologram"]}, "unknown encoding"),
        ({"compression": "lzma", "zip_data": {"basename": "a", "bytes": 1}}, "unknown compression"),
        ({"format": "csv"}, "no newline"),
        ({"format": "orc"}, "orc"),
    ],
    ids=str,
)
def test_an_impossible_entry(data, change, complaint):
    edit_index(data, lambda shards: shards[1].update(change))
    with pytest.raises((ConfigError, CorruptDataError), match=complaint):
        StreamingDataset(data)


def test_an_index_that_is_empty_or_too_large(tmp_path):
    write(tmp_path / "d", {"id": "int"}, [])
    with pytest.raises(ConfigError, match="no samples"):
        StreamingDataset(tmp_path / "d")
    os.truncate(tmp_path / "d/index.json", 1 << 40)
    with pytest.raises(ConfigError, match="2 GiB"):
        StreamingDataset(tmp_path / "d")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("damage", "kind", "complaint"),
    [
        (os.unlink, FileNotFoundError, "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), StorageError, "not a regular file"),
        (lambda path: os.truncate(path, 300), CorruptDataError, "it has 300 bytes"),
        (lambda path: overwrite(path, 0, b"\x09"), CorruptDataError, "holds 9 samples"),
        (lambda path: overwrite(path, 4, b"\xff" * 4), CorruptDataError, "impossible"),
        (lambda path: overwrite(path, 4, b"\x40\0\0\0"), CorruptDataError, "columns need"),
    ],
    ids=["missing", "pipe", "truncated", "count", "offset", "length"],
)
def test_a_damaged_shard(tmp_path, reader, damage, kind, complaint):
    data = write_numbered(tmp_path / "data", 30, 10, hashes=[])
    damage(data / "1/shard.00000.mds")
    pattern = rf"sample 10 \(number 0 in its shard\).*1/shard\.00000\.mds.*{complaint}"
    with pytest.raises(kind, match=pattern):
        READERS[reader](StreamingDataset(data))


def test_a_failed_pass_keeps_failing(data):
    os.truncate(data / "1/shard.00000.mds", 300)
    batches = iter(StreamingDataLoader(StreamingDataset(data), 10))
    assert ids([next(batches)]) == list(range(10))
    for _ in range(3):
        with pytest.raises(CorruptDataError):
            next(batches)


def test_an_override_may_skip_a_damaged_shard(data):
    class Tolerant(StreamingDataset):
        def get_item(self, sample_id):
            try:
                return super().get_item(sample_id)["id"]
            except CorruptDataError:
                return None

    os.truncate(data / "1/shard.00000.mds", 300)
    assert list(Tolerant(data)) == [*range(10), *[None] * 10, *range(20, 30)]


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("str", b"\xff"),
        ("json", b"{"),
        ("json", b"[" * 10**6),
        ("str_int", b"x"),
        ("png", b"not an image"),
        ("pil", struct.pack("<III", 2**30, 2**30, 3) + b"RGB"),
        ("list[png]", struct.pack("<II", 0, 2**32 - 1)),
        ("ndarray", b""),
        ("ndarray", b"\x07\x04\x01\x00"),
        ("ndarray:int8", b"\x0b" + struct.pack("<QQ", 2**63, 2) + b"x"),
        ("ndarray:int8", b"\x0b" + struct.pack("<QQ", 2**63, 0)),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("reader", ["index", "native"])
def test_a_value_that_does_not_decode(tmp_path, encoding, stored, reader):
    write(tmp_path / "d", {"value": encoding}, [{"value": stored}] * 2)
    with pytest.raises(CorruptDataError, match=r"sample 0 .*shard\.00000\.mds"):
        READERS[reader](StreamingDataset(tmp_path / "d"))


@pytest.mark.parametrize("name", ["br", "bz2", "gz", "snappy", "zstd"])
def test_any_flipped_byte_in_a_compressed_shard_is_found(tmp_path, name):
    directory = shutil.copytree(FIXTURES / name, tmp_path / "d")
    path = directory / f"shard.00000.mds.{name}"
    original = path.read_bytes()
    for at in range(0, len(original), 13):
        path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
        with pytest.raises(CorruptDataError, match=path.name):
            StreamingDataset(directory)[0]


def test_validate_hash_checks_uncompressed_shards(data):
    overwrite(data / "2/shard.00000.mds", -1, b"\x7f")
    with pytest.raises(CorruptDataError, match=r"2/shard.*xxh3_64 hash"):
        list(StreamingDataset(data, validate_hash="xxh3_64"))
    with pytest.raises(ConfigError, match="lists no sha1"):
        StreamingDataset(data, validate_hash="sha1")


@pytest.mark.parametrize(
    ("name", "content", "declared", "complaint"),
    [
        ("gz", gzip.compress(bytes(1 << 24)), 1000, "more than the 1000 bytes"),
        ("gz", gzip.compress(b"short"), 2**32 - 1, "less than"),
        ("snappy", b"\xff\xff\xff\xff\x0f", 2**32 - 1, "impossible size"),
    ],
    ids=["bomb", "short", "snappy"],
)
@pytest.mark.parametrize("limit", [None, 0])
def test_declared_sizes_are_not_believed(data, name, content, declared, complaint, limit):
    (data / "packed").write_bytes(content)
    entry = {
        "compression": name,
        "zip_data": {"basename": "packed", "bytes": len(content)},
        "raw_data": {"basename": "absent", "bytes": declared},
    }
    edit_index(data, lambda shards: shards[0].update(entry))
    with pytest.raises(CorruptDataError, match=complaint):
        StreamingDataset(data, shm_limit=limit, cache_limit=limit)[0]


def test_random_damage_gives_our_errors_or_nothing(tmp_path):
    directory = shutil.copytree(FIXTURES / "encodings", tmp_path / "d")
    path = directory / "shard.00000.mds"
    edit_index(directory, lambda shards: shards[0]["raw_data"].update(hashes={}))
    original = path.read_bytes()
    columns = sorted(set(samples.COLUMNS) - {"pkl"})
    chance = random.Random(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(original)
        for _ in range(4):
            damaged[chance.randrange(chance.choice([40, 18_000]))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            list(StreamingDataset(directory, columns=columns))
        except CorruptDataError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("cut", [1, 5000, 2_000_000])
@pytest.mark.parametrize("mode", ["native", "workers", "blobs"])
def test_a_shard_truncated_while_it_is_read(tmp_path, cut, mode):
    encoding = "bytes" if mode == "blobs" else "ndarray:uint8:8192"
    write(tmp_path / "d", {"x": encoding}, [{"x": b"\x01" * 8192}] * 4000)
    dataset = StreamingDataset(tmp_path / "d")
    kind = DataLoader if mode == "workers" else StreamingDataLoader
    batches = iter(kind(dataset, 10, num_workers=2))
    seen = list(itertools.islice(batches, 2))
    path = tmp_path / "d/shard.00000.mds"
    os.truncate(path, path.stat().st_size - cut)
    with pytest.raises(CorruptDataError, match=r"sample \d+ .*shard\.00000\.mds.*truncated"):
        seen.extend(batches)
    assert all(bytes(value) == b"\x01" * 8192 for value in seen[-1]["x"])


def test_the_guard_survives_faulthandler_and_passes_on_other_bus_errors(start, data):
    program = """
        import faulthandler, mmap, os, sys
        from shmstream import StreamingDataset

        dataset = StreamingDataset(sys.argv[1])
        dataset[0]
        faulthandler.enable()
        os.truncate(sys.argv[1] + "/0/shard.00000.mds", 0)
        try:
            dataset[1]
        except ValueError:
            print("raised", flush=True)
        with open(sys.argv[1] + "/index.json", "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            mapping[0]
    """
    process = start(program, data)
    assert process.communicate()[0] == "raised\n"
    assert process.returncode == -signal.SIGBUS


def test_a_dataset_that_was_rewritten_is_not_mixed_with_its_old_self(tmp_path):
    def fill(first):
        numbers = ({"id": number} for number in range(first, first + 5))
        shutil.rmtree(tmp_path / "d", ignore_errors=True)
        write(tmp_path / "d", {"id": "int"}, numbers, compression="zstd")

    fill(0)
    old = StreamingDataset(tmp_path / "d")
    assert old[0] == {"id": 0}
    fill(0)
    assert len(list(old)) == 5
    fill(100)
    assert StreamingDataset(tmp_path / "d")[0] == {"id": 100}
    with pytest.raises(UsageError, match="has changed"):
        list(old)


def test_shards_replaced_under_an_identical_index_are_not_stale(tmp_path):
    def fill(number):
        shutil.rmtree(tmp_path / "d", ignore_errors=True)
        write(tmp_path / "d", {"id": "int"}, [{"id": number}], hashes=[])

    fill(1)
    dataset = StreamingDataset(tmp_path / "d")
    assert list(dataset) == [{"id": 1}]
    fill(2)
    with pytest.raises(ShmStreamError):
        list(dataset)
    assert list(StreamingDataset(tmp_path / "d")) == [{"id": 2}]


def test_a_bad_compressed_shard_is_decoded_only_once(tmp_path):
    directory = write_numbered(tmp_path / "d", 500, 500, width=256, compression="snappy")
    path = directory / "0/shard.00000.mds.snappy"
    overwrite(path, -1, b"\x7f")
    dataset, before = StreamingDataset(directory), bytes_read()
    for number in range(50):
        with pytest.raises(CorruptDataError, match=f"sample {number} "):
            dataset[number]
    assert bytes_read() - before < 2 * path.stat().st_size


def test_sources_are_never_written_to(tmp_path):
    def snapshot():
        return json.dumps([(str(p), p.stat().st_ctime_ns) for p in sorted(tmp_path.glob("d/**/*"))])

    directory = write_numbered(tmp_path / "d", 50, 10, compression="zstd")
    before = snapshot()
    for read in READERS.values():
        assert read(StreamingDataset(local=directory, shuffle=True, shm_limit=0))
    assert snapshot() == before
