"""Reading what MosaicML's writer wrote."""

import gzip
import json
import shutil

import numpy as np
import pytest
import samples
from support import FIXTURES, assert_same, edit_index, write
from torch.utils.data import DataLoader

from shmstream import StreamingDataLoader, StreamingDataset, merge_index
from shmstream.errors import ConfigError

DECODED = json.loads((FIXTURES / "decoded.json").read_text())


def test_every_encoding_decodes_as_in_mosaics_reader():
    dataset = StreamingDataset(FIXTURES / "encodings", allow_unsafe_types=True)
    assert samples.describe(list(dataset)) == DECODED
    assert samples.describe(dataset[:]) == DECODED
    assert list(dataset[0]) == sorted(samples.COLUMNS)


@pytest.mark.parametrize("compression", samples.COMPRESSIONS)
def test_every_compression(compression):
    dataset = StreamingDataset(FIXTURES / compression.replace(":", "-"))
    assert list(dataset) == samples.small_samples()


@pytest.mark.parametrize("name", samples.HASHES)
def test_every_hash(name):
    dataset = StreamingDataset(FIXTURES / "hashes", validate_hash=name)
    assert list(dataset) == samples.small_samples()


def test_an_empty_shard_is_skipped():
    assert list(StreamingDataset(FIXTURES / "tiny-limit")) == samples.small_samples()[:3]


def test_pickles_need_permission_unless_left_out():
    with pytest.raises(ConfigError, match=r"'pkl'.*allow_unsafe_types"):
        StreamingDataset(FIXTURES / "encodings")
    assert StreamingDataset(FIXTURES / "encodings", columns=["int"])[4] == {"int": 7}


@pytest.mark.parametrize("encoding", sorted(set(samples.COLUMNS) - {"uint64"}))
@pytest.mark.parametrize("batch_size", [1, 3])
def test_native_batches_are_what_default_collate_gives(encoding, batch_size):
    dataset = StreamingDataset(FIXTURES / "encodings", columns=[encoding], allow_unsafe_types=True)
    stock, native = iter(DataLoader(dataset, batch_size)), StreamingDataLoader(dataset, batch_size)
    try:
        expected = next(stock)[encoding]
    except (RuntimeError, TypeError):
        if batch_size == 1 and dataset[0][encoding] is None:
            assert next(iter(native))[encoding] == [None]
            return
        with pytest.raises((RuntimeError, TypeError), match="cannot make a batch of column"):
            next(iter(native))
    else:
        assert_same(next(iter(native))[encoding], expected)


def test_uint64_stacks_although_default_collate_may_overflow():
    dataset = StreamingDataset(FIXTURES / "encodings", columns=["uint64"])
    (batch,) = StreamingDataLoader(dataset, 5)
    assert batch["uint64"].tolist() == [0, 2**64 - 1, 0, 1, 7]


def test_shards_may_have_different_schemas(tmp_path):
    first = [{"a": 1, "x": np.ones(2, "int8")}] * 2
    second = [{"b": "two", "x": np.full(2, 0.5, "float32")}] * 2
    write(tmp_path / "d/0", {"a": "int", "x": "ndarray:int8:2"}, first)
    write(tmp_path / "d/1", {"b": "str", "x": "ndarray:float32"}, second)
    merge_index(tmp_path / "d")
    assert samples.describe(list(StreamingDataset(tmp_path / "d"))) == samples.describe(
        first + second
    )
    both = StreamingDataset(tmp_path / "d", columns=["x"])
    assert_same(next(iter(StreamingDataLoader(both, 4)))["x"], next(iter(DataLoader(both, 4)))["x"])
    with pytest.raises(RuntimeError, match="different columns"):
        list(StreamingDataLoader(StreamingDataset(tmp_path / "d"), 4))


def test_a_decompressed_mosaic_cache_is_read(tmp_path):
    directory = shutil.copytree(FIXTURES / "gz", tmp_path / "cache-of-mosaic")
    archive = directory / "shard.00000.mds.gz"
    archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()))
    archive.unlink()
    assert list(StreamingDataset(directory)) == samples.small_samples()


def test_a_stale_decompressed_file_does_not_hide_its_original(tmp_path):
    directory = shutil.copytree(FIXTURES / "gz", tmp_path / "synced")
    archive = directory / "shard.00000.mds.gz"
    archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()).replace(b"ab", b"zz"))
    assert list(StreamingDataset(directory)) == samples.small_samples()


def test_an_index_saved_by_an_editor_reads_the_same(tmp_path):
    directory = shutil.copytree(FIXTURES / "zstd", tmp_path / "edited")
    edit_index(directory, lambda shards: shards[0].update(comment="unknown key"))
    index = directory / "index.json"
    text = json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n") + "\r\n"
    index.write_bytes(text.encode("utf-8-sig"))
    assert list(StreamingDataset(directory)) == samples.small_samples()
