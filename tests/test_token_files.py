"""Megatron's files, flat files and `.npy`, against NumPy."""

import struct

import numpy as np
import pytest
from support import check_reads_as

from shmstream import StreamingDataLoader, StreamingDataset, TokensLoader
from shmstream.errors import ConfigError, CorruptDataError

TOKENS = np.arange(1003, dtype=np.uint16)


def samples(arrays):
    return [{"tokens": array} for array in arrays]


def write_megatron(prefix, documents):
    lengths, code = (
        np.array(list(map(len, documents)), np.int32),
        {2: 8, 4: 4}[documents[0].itemsize],
    )
    offsets = (np.cumsum(lengths) - lengths) * documents[0].itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    tables = [lengths, offsets.astype(np.int64), np.arange(len(lengths) + 1)]
    prefix.with_suffix(".idx").write_bytes(b"".join([header, *tables]))
    np.concatenate(documents).tofile(prefix.with_suffix(".bin"))


@pytest.mark.parametrize("name", ["", "web", "web.bin", "web.idx", "*"])
def test_megatron(tmp_path, name):
    (root := tmp_path / "d").mkdir()
    write_megatron(root / "web", documents := np.split(TOKENS, [5, 5, 700]))
    if name == "web":
        (root / "web/cache").mkdir(parents=True)
    check_reads_as(samples(documents), root / name)
    check_reads_as(
        samples(TOKENS[:1000].reshape(-1, 100)), root / name, item_loader=TokensLoader(100)
    )


def test_large_megatron_data_is_packed_from_its_index(tmp_path):
    tokens = np.arange(9_000_000, dtype=np.int32)
    write_megatron(tmp_path / "web", np.split(tokens, range(777, len(tokens), 3001)))
    dataset = StreamingDataset(tmp_path / "web", pack=1000)
    rows = [
        row[:n]
        for b in StreamingDataLoader(dataset, 999)
        for row, n in zip(b["tokens"], b["tokens_lengths"], strict=True)
    ]
    assert dataset.num_shards == 2
    assert (np.concatenate(rows) == tokens).all()


def test_flat_files(tmp_path):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(TOKENS)
    TOKENS.tofile(tmp_path / "train.bin")
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + TOKENS.tobytes())
    np.save(tmp_path / "run.npy", TOKENS)
    expected = samples(TOKENS[:999].reshape(-1, 9))
    check_reads_as(expected, tmp_path, split="train", item_loader=TokensLoader(9, np.uint16))
    check_reads_as(expected * 2, tmp_path / "{llmc.bin,run.npy}", item_loader=TokensLoader(9))


def test_rows_of_an_array_are_mapped_in_several_shards(tmp_path):
    rows = np.arange(17_000_000, dtype=np.int32).reshape(-1, 10, 100)
    np.save(tmp_path / "a.npy", rows)
    dataset = StreamingDataset(
        tmp_path / "a.npy", shuffle=True, sample_info=True, dtypes={"tokens": "int64"}
    )
    assert dataset.num_shards == 2
    for batch in StreamingDataLoader(dataset, 1000):
        assert (batch["tokens"].numpy() == rows[batch["_id"]]).all()


def test_nothing_is_guessed(tmp_path):
    TOKENS.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", TOKENS)
    np.save(tmp_path / "c.npy", np.ones((3, 4)).T)
    np.save(tmp_path / "d.npy", np.ones((3, 4)))
    np.save(tmp_path / "e.npy", np.ones((3, 5)))
    write_megatron(tmp_path / "cut", [TOKENS])
    (tmp_path / "cut.bin").write_bytes(b"\0" * 10)
    for name, loader, problem in [
        ("a.bin", TokensLoader(9), "what type its tokens have"),
        ("a.bin", TokensLoader(9, "int32"), "2006 bytes of int32, and should have 2008"),
        ("b.npy", None, "one run of tokens"),
        ("b.npy", TokensLoader(9, "int32"), "holds uint16, not int32"),
        ("c.npy", None, "C order"),
        ("[de].npy", None, "the files before it"),
        ("cut", None, "10 bytes of uint16, and should have 2006"),
    ]:
        with pytest.raises((ConfigError, CorruptDataError), match=problem):
            StreamingDataset(tmp_path / name, item_loader=loader)
