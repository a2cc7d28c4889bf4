"""JSON Lines, against `json` and Hugging Face's `datasets`."""

import bz2
import gzip
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pyarrow as pa
import pytest
from support import assert_same, check_reads_as

from shmstream import StreamingDataLoader, StreamingDataset
from shmstream.errors import ConfigError, CorruptDataError

ROWS = [
    {"id": n, "text": f"é\n\u2028 {n}", "score": n / 4, "ok": n > 2, "meta": {"tags": ["a"] * n}}
    for n in range(9)
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
SAVED = {
    "a.jsonl": CLEAN,
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined-boms.ndjson": b"".join(b"\xef\xbb\xbf" + line for line in CLEAN.splitlines(True)),
    "crlf.JSONL": CLEAN.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"),
    "unended.json": CLEAN[:-1],
    "a.json.gz": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.zst": pa.compress(CLEAN, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (data := tmp_path / "d").mkdir()
    (data / name).write_bytes(SAVED[name])
    for litter in ("_SUCCESS", f"._{name}", f".{name}.crc", "README.md", "dataset_info.json"):
        (data / litter).write_bytes(b"\0\5")
    if not name.endswith((".gz", ".bz2", ".zst")):
        (data / f"empty-{name}").touch()
    check_reads_as(ROWS, data)


def test_absent_keys_and_nulls_are_as_in_datasets(tmp_path):
    import datasets

    rows = [{"a": 1, "b": "x", "c": 1}, {"c": 2.5, "b": None}, {"a": None, "d": {"e": True}}, {}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    theirs = datasets.load_dataset(
        "json", data_files=str(path), streaming=True, cache_dir=tmp_path / "hf"
    )
    check_reads_as(list(theirs["train"]), path)
    (batch,) = StreamingDataLoader(StreamingDataset(path, columns=["b"]), 4)
    assert batch == {"b": ["x", None, None, None]}


def test_lists_of_numbers_are_arrays_and_nothing_is_rounded(tmp_path):
    rows = [{"ids": [1, 2], "x": [1, 0.5], "f": 0.5}, {"ids": [], "x": [2**53 + 1], "f": 2**53 + 1}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arrays = [{"ids": np.array([1, 2]), "x": np.array([1, 0.5])}, {"ids": np.array([], np.int64)}]
    assert_same(list(StreamingDataset(path)), [a | b for a, b in zip(rows, arrays, strict=True)])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.lists(VALUES, min_size=1, max_size=5), st.booleans())
def test_any_value_is_as_in_json(tmp_path, values, is_ascii):
    lines = [json.dumps({"v": {"w": value}}, ensure_ascii=is_ascii) for value in values]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert repr(list(StreamingDataset(path))) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_a_large_file_is_cut_at_lines_and_errors_count_them_all(tmp_path, shift):
    first = b'{"id": 0}'.ljust(2**25 - 1 + shift) + b"\n"
    (path := tmp_path / "a.jsonl").write_bytes(
        first + b'{"id": 1}\n\n{"id": 2}\n{"id": 3,}\n{"id": 4}'
    )
    with pytest.raises(CorruptDataError, match=r"a.jsonl: line 5: trailing comma at byte 10"):
        StreamingDataset(path)
    dataset = StreamingDataset(path, max_bad_samples=1)
    assert dataset.samples_per_shard.tolist() == ([2, 3] if shift < 0 else [1, 4])
    assert {sample["id"] for sample in dataset} == {0, 1, 2, 4}
    assert dataset.bad_samples == [3]
    with pytest.raises(CorruptDataError, match=r"a.jsonl: line 5: "):
        dataset[3]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'{"a": 1}\n{"a": "\xff"}', "line 2: invalid unicode"),
        (b'{"a": 1}\n{"a": 2', "line 2: EOF"),
        (b'{"a": 1} {"a": 2}', "line 1: trailing characters"),
        (b'[\n  {"a": 1}\n]', "line 1: it is not an object"),
        (b'{"a": %s}' % (b"[" * 10**6), "line 1: it is nested deeper than the limit of 64"),
        (json.dumps(dict.fromkeys(range(5000))).encode(), "limit of 4096 different keys"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
    ],
    ids=range(7),
)
def test_malformed_files_are_refused(tmp_path, content, problem):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises((ConfigError, CorruptDataError), match=f"a.jsonl: .*{problem}"):
        StreamingDataset(tmp_path)


def test_compressed_files_that_cannot_be_read(tmp_path):
    for name, content, problem in [
        ("cut.jsonl.gz", gzip.compress(CLEAN)[:-20], "does not decompress"),
        ("endless.jsonl.gz", gzip.compress(b" " * 2**20) * 300, "limit of 256 MiB"),
        ("a.jsonl.xz", b"\xfd7zXZ", "xz"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises((ConfigError, CorruptDataError), match=f"{name}.*{problem}"):
            StreamingDataset(tmp_path / name)
