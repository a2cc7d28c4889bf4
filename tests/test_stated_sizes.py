"""No size that a file states is allocated before it is checked, and honest large files are read."""

import gzip
import io
import struct
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import check_reads_as, picture, write
from test_litdata import chunks
from test_token_files import TOKENS, write_megatron
from test_webdataset import tarred

from shmstream import Resize, StreamingDataset
from shmstream._storage import _lengths_record
from shmstream.errors import CorruptDataError

# 2^30 - 1 in Thrift, and 2^31 - 2 as a plain varint.
LARGE = b"\xfe\xff\xff\xff\x07"
DELTAS = {"a": "DELTA_BYTE_ARRAY", "b": "DELTA_LENGTH_BYTE_ARRAY"}


def edit_page(path, old, new, skipped=0):
    """Keeps the file's length, at the cost of the last bytes of its one column."""
    content, column = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0)
    end = 4 + column.total_compressed_size
    *before, after = content[:end].split(old, skipped + 1)
    edited = old.join(before) + new + after
    path.write_bytes(edited[:end] + content[end:])


@pytest.mark.parametrize("values", [[1, 2], ["a", "b"]])
def test_a_parquet_dictionary_count(tmp_path, values):
    pq.write_table(pa.table({"a": values}), path := tmp_path / "a.parquet", compression="none")
    content = path.read_bytes()
    path.write_bytes(content.replace(b"\x4c\x15\x04", b"\x4c\x15\x7e", 1))
    with pytest.raises(CorruptDataError, match="impossible count"):
        StreamingDataset(path)[0]


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "brotli", "lz4"])
def test_a_parquet_page_size(tmp_path, compression):
    pq.write_table(pa.table({"a": [1, 2]}), path := tmp_path / "a.parquet", compression=compression)
    edit_page(path, b"\x15\x04\x15\x20", b"\x15\x04\x15" + LARGE)
    with pytest.raises(CorruptDataError, match="impossible 1073741823 bytes"):
        StreamingDataset(path)[0]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(("column", "skipped"), [("a", 0), ("a", 1), ("b", 0)])
def test_the_count_of_parquet_lengths(tmp_path, version, column, skipped):
    path = tmp_path / "a.parquet"
    options = {"use_dictionary": False, "compression": "none", "data_page_version": version}
    table = pa.table({column: ["first", None, "fine", "and the last"]})
    pq.write_table(table, path, column_encoding={column: DELTAS[column]}, **options)
    # Blocks of 128 numbers in 4 miniblocks, and then the count.
    edit_page(path, b"\x80\x01\x04\x03", b"\x80\x01\x04" + LARGE, skipped)
    with pytest.raises(CorruptDataError, match="impossible count"):
        StreamingDataset(path)[0]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("count", [1, 2, 33, 129, 130, 3000])
def test_honest_parquet_lengths(tmp_path, version, count):
    texts = [f"{n // 7}" * (n % 40) if n % 9 else None for n in range(count)]
    table = pa.table({"a": pa.array(texts, pa.string()), "b": [[text, "x"] for text in texts]})
    encodings = {"a": DELTAS["a"], "b.list.element": DELTAS["b"]}
    options = {"use_dictionary": False, "data_page_version": version, "data_page_size": 4096}
    pq.write_table(table, tmp_path / "a.parquet", column_encoding=encodings, **options)
    check_reads_as(table.to_pylist(), tmp_path / "a.parquet")


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "lz4"])
def test_a_large_parquet_page_that_compresses_best(tmp_path, compression):
    table = pa.table({"a": [bytes(20 << 20)]})
    pq.write_table(table, tmp_path / "a.parquet", compression=compression)
    assert StreamingDataset(tmp_path / "a.parquet")[0]["a"] == bytes(20 << 20)


@pytest.mark.parametrize(
    "kind", [tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE]
)
def test_a_tar_members_headers(tmp_path, kind):
    header = tarfile.TarInfo("long")
    header.type, header.size = kind, 4 << 20
    rest = tarred(tmp_path / "rest", [("0.cls", b"1")]).read_bytes()
    content = header.tobuf(tarfile.GNU_FORMAT) + b"a" * header.size + rest
    (tmp_path / "a.tgz").write_bytes(gzip.compress(content, 1))
    with pytest.raises(CorruptDataError, match="limit of 1 MiB"):
        StreamingDataset(tmp_path / "a.tgz")


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return file.getvalue()


def test_numpy_headers(tmp_path):
    header = {"descr": ">f8", "fortran_order": False, "shape": (2**44,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    members = [("0.npy", file.getvalue()), ("1.npz", zipped(a=file.getvalue()))]
    dataset = StreamingDataset(tarred(tmp_path / "a.tar", members))
    for number in range(2):
        with pytest.raises(CorruptDataError, match="cannot fit in 0 bytes"):
            dataset[number]


def test_lengths_that_are_larger_than_their_file_are_not_read():
    arrays = {"shards": [(10**5, 10**6)], "columns": ["a"], "0": np.ones(10**5, np.uint8)}
    for save, names in [(np.savez, ["a"]), (np.savez_compressed, [])]:
        save(file := io.BytesIO(), **arrays)
        assert (
            list(_lengths_record.Record.decode(file.getvalue(), arrays["shards"]).columns) == names
        )


def test_pixels_with_many_empty_rows(tmp_path):
    root = write(tmp_path / "d", {"a": "pil"}, [{"a": struct.pack("<III", 0, 2**30, 1) + b"L"}])
    with pytest.raises(CorruptDataError, match="cannot fit"):
        StreamingDataset(root)[0]


def test_long_images_are_resized_in_little_memory(tmp_path, run):
    (root := tmp_path / "d").mkdir()
    for name, size in [("a", (2**22, 1)), ("b", (1, 2**22)), ("c", (2**22 + 1, 1))]:
        PIL.Image.new("1", size, 1).save(root / f"{name}.png")
    program = """
        import sys, mutating, pytest, torch, shmstream
        dataset = shmstream.StreamingDataset(sys.argv[1], images={"image": shmstream.Resize(224)})
        mutating.limit_memory()
        print(int(dataset[0]["image"].min()), int(dataset[1]["image"].min()))
        with pytest.raises(shmstream.errors.CorruptDataError, match="4194304 on a side"):
            dataset[2]
    """
    assert min(map(int, run(program, root).split())) >= 254


def test_a_long_image_is_resized_as_by_pillow(tmp_path):
    content = picture(0, (40_000, 5), format="PNG")
    path = tarred(tmp_path / "a.tar", [("0.png", content)])
    found = np.asarray(StreamingDataset(path, images={"png": Resize(224)})[0]["png"])
    expected = PIL.Image.open(io.BytesIO(content)).resize((224, 224), PIL.Image.Resampling.BILINEAR)
    assert np.abs(found.transpose(1, 2, 0).astype(int) - np.asarray(expected)).max() <= 1


def _parquet(root, **options):
    columns = {"a": ["x", "xy", None], "b": ["", "z", "z"], "list": [[1, 2], [], None]}
    columns["fixed"] = pa.array([b"ab", None, b"cd"], pa.binary(2))
    options |= {"write_statistics": False, "store_schema": False}
    pq.write_table(pa.table(columns), root / "a.parquet", **options)
    return root / "a.parquet"


def _megatron(root):
    write_megatron(root / "a", np.split(TOKENS, [5, 700]))
    return root / "a.idx"


def _image(root, format):
    (root / "a.png").write_bytes(picture(0, (8, 8), format=format))
    return root / "a.png"


def _chunk(root, samples, **options):
    return min(chunks(root, samples, **options).glob("chunk*"))


MUTATED = {
    "parquet": _parquet,
    "deltas": lambda root: _parquet(
        root, column_encoding=DELTAS, use_dictionary=False, compression="none"
    ),
    "megatron": _megatron,
    "frames": lambda root: _chunk(
        root, [TOKENS[:9]] * 3, compression="zstd", compression_level="batch"
    ),
    "footer": lambda root: _chunk(root, [{"a": "x", "b": [1]}] * 3),
    "bmp": lambda root: _image(root, "BMP"),
    "webp": lambda root: _image(root, "WEBP"),
}


def test_no_mutation_ends_the_process(tmp_path):
    command = [sys.executable, Path(__file__).with_name("mutating.py")]
    for name, make in MUTATED.items():
        (tmp_path / name).mkdir()
        command.append(make(tmp_path / name))
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert [int(refused) > 0 for refused in done.stdout.split()] == [True] * len(MUTATED)
