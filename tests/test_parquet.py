"""Parquet, against pyarrow and Hugging Face's `datasets`."""

import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from servers import backdate
from support import assert_same, check_reads_as, picture

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import CollateError, ConfigError, CorruptDataError, ShmStreamError

NOON = dt.datetime(2020, 2, 29, 12, 30, 1, 2000)
VALUES = {
    pa.bool_(): [True, False],
    pa.int8(): [-128, 127],
    pa.uint32(): [0, 2**32 - 1],
    pa.int64(): [-(2**63), 5],
    pa.uint64(): [2**64 - 1, 1],
    pa.float16(): [np.float16(1.5), np.float16(-2)],
    pa.float32(): [0.1, float("inf")],
    pa.float64(): [0.1, -0.0],
    pa.string(): ["", "é" * 5000],
    pa.large_string(): ["a", "b"],
    pa.string_view(): ["short", "longer than twelve bytes"],
    pa.binary(): [b"", b"\xff" * 20000],
    pa.binary(2): [b"ab", b"cd"],
    pa.dictionary(pa.int8(), pa.string()): ["x", "y"],
    pa.null(): [None, None],
    pa.date32(): [dt.date(1969, 7, 20), NOON.date()],
    pa.date64(): [dt.date(1969, 7, 20), NOON.date()],
    pa.time32("ms"): [NOON.time(), dt.time()],
    pa.time64("us"): [NOON.time(), dt.time()],
    pa.timestamp("ms"): [NOON, dt.datetime(1900, 1, 1)],
    pa.timestamp("us", "Europe/Paris"): [NOON, NOON],
    pa.timestamp("ms", "-03:30"): [NOON, NOON],
    pa.duration("s"): [dt.timedelta(days=-3), dt.timedelta()],
    pa.decimal128(30, 4): [Decimal("-12345678901234567890123456.7890"), Decimal("0.0001")],
    pa.list_(pa.string()): [[], ["a", None]],
    pa.list_(pa.list_(pa.int32())): [[[1], [], None], [[2, 3]]],
    pa.map_(pa.string(), pa.int32()): [[("a", 1), ("b", None)], []],
    pa.struct({"a": pa.int32(), "b": pa.struct({"c": pa.string()})}): [
        {"a": 1, "b": {"c": "x"}},
        {},
    ],
}


def written(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_every_type_is_as_in_pyarrow(tmp_path, compression):
    columns = {str(kind): pa.array([*pair, None] * 3, kind) for kind, pair in VALUES.items()}
    path = written(tmp_path / "a.parquet", columns, compression=compression, row_group_size=4)
    check_reads_as(pq.read_table(path).to_pylist(), path)


def test_each_column_makes_the_batch_that_its_samples_would(tmp_path):
    columns = {str(n): pa.array(pair * 4, kind) for n, (kind, pair) in enumerate(VALUES.items())}
    path = written(tmp_path / "a.parquet", columns)
    for name in set(columns) - {"4"}:
        check_reads_as(pq.read_table(path, columns=[name]).to_pylist(), path, columns=[name])


def test_nanoseconds_are_not_lost(tmp_path):
    path = written(tmp_path / "a.parquet", {"t": pa.array([1000, 1001], pa.timestamp("ns"))})
    expected = [dt.datetime(1970, 1, 1, microsecond=1), np.datetime64(1001, "ns")]
    assert [sample["t"] for sample in StreamingDataset(path)] == expected


def test_lists_of_numbers_are_arrays(tmp_path):
    columns = {
        "ids": pa.array([[1, 2, 3], [], [4]], pa.list_(pa.int32())),
        "grid": pa.array(
            [[[n, 1.5]] * 3 for n in range(3)], pa.list_(pa.list_(pa.float32(), 2), 3)
        ),
        "holes": pa.array([[1], None, [2, None]], pa.large_list(pa.uint16())),
    }
    path = written(tmp_path / "a.parquet", columns)
    samples = list(StreamingDataset(path, dtypes={"holes": "int64"}))
    assert_same([s["ids"] for s in samples], list(columns["ids"].to_numpy(zero_copy_only=False)))
    assert_same(samples[2]["grid"], np.array([[2, 1.5]] * 3, np.float32))
    assert_same([s["holes"] for s in samples], [np.array([1]), None, [2, None]])
    dataset = StreamingDataset(path, columns=["ids", "grid"], ragged="pad")
    (batch,) = StreamingDataLoader(dataset, 3)
    assert batch["ids"].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    assert (batch["grid"].shape, batch["grid"].dtype) == ((3, 3, 2), torch.float32)
    assert next(iter(StreamingDataset(path, columns=["ids"], pack=4)))["ids"].tolist() == [
        1,
        2,
        3,
        4,
    ]
    with pytest.raises(CollateError, match="'holes', which has nulls"):
        list(StreamingDataLoader(StreamingDataset(path, columns=["holes"]), 3))


def test_a_hugging_face_dataset(tmp_path):
    import datasets
    import PIL.Image

    turned = PIL.Image.Exif()
    turned[274] = 6
    features = {
        "image": datasets.Image(),
        "grey": datasets.Image(mode="L"),
        "raw": datasets.Image(decode=False),
        "frames": datasets.List(datasets.Image()),
        "label": datasets.ClassLabel(names=["a", "b"]),
    }
    for split, count in [("train", 9), ("test", 2)]:
        files = [
            {"bytes": picture(n, exif=turned if n % 2 else b""), "path": None} for n in range(count)
        ]
        columns = dict.fromkeys(["image", "grey", "raw"], files)
        columns |= {
            "frames": [[file] * 2 for file in files],
            "label": [n % 2 for n in range(count)],
        }
        (tmp_path / "d/data").mkdir(parents=True, exist_ok=True)
        table = datasets.Dataset.from_dict(columns, datasets.Features(features))
        table.to_parquet(tmp_path / f"d/data/{split}-00000-of-00001.parquet")
    (tmp_path / "d/README.md").write_text("A dataset.")
    (tmp_path / "d/figure.png").write_bytes(picture(0, format="PNG"))
    theirs = datasets.load_dataset(str(tmp_path / "d"), streaming=True, cache_dir=tmp_path / "hf")
    for split in ("train", "test"):
        check_reads_as(list(theirs[split]), tmp_path / "d", split=split)
    assert (
        StreamingDataset(tmp_path / "d", split="test", decode=False)[0]["image"]
        == files[0]["bytes"]
    )
    with pytest.raises(ConfigError, match=r'the splits ."test", "train".'):
        StreamingDataset(tmp_path / "d")
    assert len(StreamingDataset(tmp_path / "d/**")) == 11


def test_only_the_chosen_columns_are_fetched(tmp_path, serve):
    heavy = [random.Random(n).randbytes(100_000) for n in range(400)]
    written(tmp_path / "d/a.parquet", {"id": range(400), "heavy": heavy}, row_group_size=50)
    server = serve(backdate(tmp_path / "d"))
    dataset = StreamingDataset(f"{server.url}/a.parquet", columns=["id"])
    assert [sample["id"] for sample in dataset] == list(range(400))
    assert dataset.num_shards == 2
    assert sum(request.sent for request in server.requests) < 500_000
    assert StreamingDataset(f"{server.url}/a.parquet")[399]["heavy"] == heavy[399]


def test_shards_are_cut_by_their_decoded_size(tmp_path):
    path = written(
        tmp_path / "a.parquet",
        {"prompt": ["x" * 2**20] * 48},
        row_group_size=8,
        dictionary_pagesize_limit=2**22,
    )
    assert StreamingDataset(path).samples_per_shard.tolist() == [32, 16]


def test_a_bad_value_is_named_by_file_and_row(tmp_path):
    images = [{"bytes": picture(0), "path": None}] * 5 + [{"bytes": b"no", "path": None}]
    table = pa.table({"image": images})
    metadata = {"huggingface": '{"info": {"features": {"image": {"_type": "Image"}}}}'}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    with pytest.raises(CorruptDataError, match=r'a.parquet: row 5: column "image" does not decode'):
        list(StreamingDataset(tmp_path))


def test_damage_anywhere_is_an_error_of_ours(tmp_path):
    columns = {"id": range(50), "ids": [[n] * n for n in range(50)], "text": ["abc"] * 50}
    content = written(tmp_path / "a.parquet", columns, compression="none").read_bytes()
    rng, failures = random.Random(0), 0
    for number in range(300):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.randrange(256)
        (path := tmp_path / f"{number}.parquet").write_bytes(
            damaged[: -number if number < 9 else None]
        )
        try:
            list(StreamingDataset(path))
        except ShmStreamError:
            failures += 1
    assert failures > 50


@pytest.mark.parametrize("depth", [130, 20_000])
def test_deep_nesting_is_refused(tmp_path, depth):
    # Thrift by hand, because pyarrow cannot write it: groups of one child, and then an INT32.
    group, leaf = b"\x35\x00\x18\x01g\x15\x02\x00", b"\x15\x02\x25\x00\x18\x01n\x00"
    count = depth + 1
    length = bytes([count & 127 | 128, count >> 7 & 127 | 128, count >> 14])
    footer = b"\x15\x02\x19\xfc" + length + group * depth + leaf + b"\x16\x00\x19\x0c\x00"
    (tmp_path / "a.parquet").write_bytes(
        b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"
    )
    with pytest.raises(ShmStreamError, match="nested deeper than the limit of 64"):
        StreamingDataset(tmp_path)
