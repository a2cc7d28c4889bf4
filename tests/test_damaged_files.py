"""A damaged file raises. It never passes for a shorter one, or for other values."""

import bz2
import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import picture
from test_webdataset import tarred

from shmstream import Resize, StreamingDataset
from shmstream.cli import main
from shmstream.errors import CorruptDataError

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "br": lambda content: pa.compress(content, "brotli", asbytes=True),
}
MEMBERS = [(f"{n}.cls", b"%d" % n) for n in range(100)]


def flipped(content, at):
    content = bytearray(content)
    content[at] ^= 1
    return bytes(content)


def numbered(kind, directory):
    """The content of a file of 100 samples."""
    if kind == "tar":
        return tarred(directory / "whole", MEMBERS).read_bytes()
    return "".join(json.dumps({"cls": n}) + "\n" for n in range(100)).encode()


def numbers(source, **options):
    return [sample["cls"] for sample in StreamingDataset(source, **options)]


@pytest.mark.parametrize("kind", ["jsonl", "tar"])
@pytest.mark.parametrize("codec", PACKERS)
def test_a_compressed_file_that_cannot_be_read_raises(tmp_path, kind, codec):
    content = numbered(kind, tmp_path)
    whole, path = PACKERS[codec](content), tmp_path / f"a.{kind}.{codec}"
    damaged = [b"", bytes(len(whole)), bytes(16) + whole[16:], whole + b"rest", whole + bytes(9)]
    damaged += [whole[:end] for end in (1, 5, len(whole) // 2, -8, -1)]
    # The others have no checksum here.
    damaged += [flipped(whole, -5)] * (codec in ("gz", "bz2"))
    for each in damaged:
        path.write_bytes(each)
        for options in ({}, {"max_bad_samples": 1000}):
            with pytest.raises(CorruptDataError, match=path.name):
                StreamingDataset(path, **options)
        with pytest.raises(SystemExit, match=path.name):
            main(["verify", str(path)])

    path.write_bytes(PACKERS[codec](content[:700]) + PACKERS[codec](content[700:]))
    if codec == "br":
        with pytest.raises(CorruptDataError, match="more after its end"):
            StreamingDataset(path)
    else:
        assert numbers(path) == list(range(100))


@pytest.mark.parametrize("codec", PACKERS)
def test_a_compressed_file_may_hold_no_lines(tmp_path, codec):
    (tmp_path / "d").mkdir()
    (tmp_path / f"d/0.jsonl.{codec}").write_bytes(PACKERS[codec](b""))
    (tmp_path / "d/1.jsonl").write_text('{"cls": 7}')
    assert numbers(tmp_path / "d") == [7]


@pytest.mark.parametrize("content", [b"", gzip.compress(b"text", mtime=0)[:-3]])
def test_a_compressed_member_that_cannot_be_read_raises(tmp_path, content):
    with pytest.raises(CorruptDataError, match=r"member 0\.txt\.gz"):
        StreamingDataset(tarred(tmp_path / "a.tar", [("0.txt.gz", content)]))[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("start", "end"),
    [(0, 1024), (0, 10240), (1024, 2048), (8192, 12288), (8192, 20480), (101376, None), (0, None)],
)
def test_a_hole_in_a_tar_raises(tmp_path, serve, pack, start, end):
    content = bytearray(numbered("tar", tmp_path))
    content[start:end] = bytes(len(content[start:end]))
    (tmp_path / "a.tar").write_bytes(pack(content))
    for source in (tmp_path / "a.tar", f"{serve(tmp_path).url}/a.tar"):
        with pytest.raises(CorruptDataError, match=f"a.tar: .*a hole: bytes {start} to"):
            StreamingDataset(source, max_bad_samples=100)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_long_name_that_was_zeroed_raises(tmp_path, format):
    content = tarred(tmp_path / "a.tar", [("k" * 200 + ".cls", b"1")], format).read_bytes()
    (tmp_path / "a.tar").write_bytes(content[:512] + bytes(512) + content[1024:])
    with pytest.raises(CorruptDataError, match="headers at byte 0 are damaged"):
        StreamingDataset(tmp_path / "a.tar")


@pytest.mark.parametrize("record_bytes", [512, 10240, 2**16, 2**20])
def test_any_writers_padding_is_no_hole(tmp_path, record_bytes):
    content = numbered("tar", tmp_path)[: 101 * 1024]
    (tmp_path / "a.tar").write_bytes(content + bytes(-len(content) % record_bytes))
    assert numbers(tmp_path / "a.tar") == list(range(100))


def test_a_shard_may_begin_between_joined_archives(tmp_path):
    first = tarred(tmp_path / "first", [("a.bin", bytes(2**25)), ("a.cls", b"-1")]).read_bytes()
    (tmp_path / "a.tar").write_bytes(first + numbered("tar", tmp_path))
    assert StreamingDataset(tmp_path / "a.tar").samples_per_shard.tolist() == [1, 100]
    assert numbers(tmp_path / "a.tar", columns=["cls"]) == list(range(-1, 100))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_parquet_page_checksums_are_checked(tmp_path, version, use_dictionary):
    path = tmp_path / "a.parquet"
    options = {"data_page_version": version, "use_dictionary": use_dictionary}
    table = pa.table({"cls": range(1000)})
    pq.write_table(table, path, write_page_checksum=True, compression="none", **options)
    assert numbers(path) == list(range(1000))
    content = path.read_bytes()
    path.write_bytes(flipped(content, content.index((500).to_bytes(8, "little")) + 2))
    with pytest.raises(CorruptDataError, match=r"a.parquet: rows 0 to 999 .*checksum"):
        numbers(path)
    assert main(["verify", str(path)]) != 0
    with pytest.raises(SystemExit, match="checksum"):
        main(["convert", str(path), str(tmp_path / "out"), "--workers", "1"])
    assert not (tmp_path / "out/index.json").exists()


def test_a_row_group_whose_count_is_lost_raises(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"cls": range(50)}), path, row_group_size=37)
    # The last field that holds 13 is the second group's count.
    before, _, after = path.read_bytes().rpartition(b"\x16\x1a")
    path.write_bytes(before + b"\x16\x00" + after)
    with pytest.raises(CorruptDataError, match="counts of rows"):
        StreamingDataset(path)


@pytest.mark.parametrize("options", [{}, {"images": {"png": Resize(8)}}])
def test_png_checksums_are_checked(tmp_path, options):
    content = picture(0, format="PNG")
    path = tarred(tmp_path / "a.tar", [("0.png", flipped(content, content.index(b"IEND") - 5))])
    with pytest.raises(CorruptDataError, match=r"checksum|CRC"):
        StreamingDataset(path, **options)[0]


def test_npz_checksums_are_checked(tmp_path):
    np.savez(file := io.BytesIO(), a=np.frombuffer(b"values", np.uint8))
    path = tarred(tmp_path / "a.tar", [("0.npz", file.getvalue().replace(b"values", b"valves"))])
    with pytest.raises(CorruptDataError, match="CRC"):
        StreamingDataset(path)[0]
