"""`optimize` and `shmstream convert`."""

import datetime
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import FIXTURES, assert_same, check_reads_as, picture, wait_until

from shmstream import StreamingDataLoader, StreamingDataset, TokensLoader, merge_index, optimize
from shmstream.cli import main
from shmstream.errors import (
    ConfigError,
    CorruptDataError,
    OutputExistsError,
    SampleError,
    WorkerError,
)


def sample(n):
    plain = {"x": n / 2, "ok": n > 3, "words": ["a"] * n, "nothing": None}
    return {"id": n, "plain": plain, "pair": (torch.full((2,), n), [np.arange(3), b"x"])}


@pytest.mark.parametrize(("workers", "start_method"), [(0, None), (3, None), (2, "spawn")])
def test_samples_come_back_as_they_were_and_in_order(tmp_path, workers, start_method):
    options = {"num_workers": workers, "start_method": start_method, "compression": "zstd"}
    optimize(fn=sample, inputs=list(range(50)), output_dir=tmp_path / "d", chunk_size=3, **options)
    dataset = check_reads_as(list(map(sample, range(50))), tmp_path / "d")
    assert dataset.samples_per_shard.max() == 3


def test_a_map_style_dataset_of_images(tmp_path):
    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, n):
            return PIL.Image.open(io.BytesIO(picture(n))), n

    optimize(lambda pair: pair, Pictures(), tmp_path / "d", chunk_bytes="64MB")
    check_reads_as([Pictures()[n] for n in range(5)], tmp_path / "d")


def test_the_first_sample_decides_for_every_worker_and_nothing_changes(tmp_path):
    def fn(n):
        image = (
            PIL.Image.open(io.BytesIO(picture(n))) if n % 2 else PIL.Image.new("RGBA", (2, 2), n)
        )
        return None if n < 3 else {"image": image, "note": "x" * n if n > 3 else None}

    optimize(fn, range(8), tmp_path / "d", num_workers=2)
    for found, n in zip(StreamingDataset(tmp_path / "d"), range(3, 8), strict=True):
        assert (found["image"].tobytes(), found["note"]) == (
            fn(n)["image"].tobytes(),
            fn(n)["note"],
        )
    with pytest.raises(SampleError, match="cannot be JSON"):
        optimize(lambda n: {"x": np.ones(1) if n else None}, range(2), tmp_path / "e")


def test_unfinished_work_is_never_taken_for_other_work(tmp_path):
    def fn(n):
        return 1 // (n - 5)

    with pytest.raises(ZeroDivisionError):
        optimize(fn, range(9), out := tmp_path / "all/d", num_workers=1, use_checkpoint=True)
    with pytest.raises(CorruptDataError, match="unfinished"):
        merge_index(tmp_path / "all")
    optimize(fn, range(6, 15), out, use_checkpoint=True, mode="overwrite")
    assert list(StreamingDataset(out)) == list(map(fn, range(6, 15)))

    def intrude(_):
        with pytest.raises(OutputExistsError, match="another writer"):
            optimize(int, range(2), out, mode="append")
        return 7

    optimize(intrude, range(2), out, mode="append", num_workers=2)
    assert list(StreamingDataset(out))[9:] == [7, 7]


def test_generators_and_tokens(tmp_path):
    def documents(n):
        yield from torch.arange(100 * n, 100 * n + 100).split(30) if n < 7 else [None]

    optimize(documents, range(9), tmp_path / "d", item_loader=TokensLoader(), chunk_size=2049)
    dataset = StreamingDataset(tmp_path / "d", item_loader=TokensLoader(block_size=64))
    assert_same(list(dataset), list(torch.arange(640).reshape(10, 64)))
    assert_same(list(StreamingDataLoader(dataset, 10)), [torch.arange(640).reshape(10, 64)])


def test_nothing_is_overwritten_unasked(tmp_path):
    optimize(int, range(9), out := tmp_path / "d")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(OutputExistsError, match="mode='append'"):
        optimize(int, range(3), out)
    with pytest.raises(ConfigError, match="unknown compression"):
        optimize(int, range(3), out, mode="overwrite", compression="zip")
    optimize(int, range(9, 12), out, mode="append")
    assert list(StreamingDataset(out)) == list(range(12))
    optimize(str, range(2), out, mode="overwrite")
    assert (list(StreamingDataset(out)), (out / "notes.txt").read_text()) == (["0", "1"], "mine")
    assert len(list(out.rglob("*.mds"))) == 2


def test_failures_name_their_input_and_a_checkpoint_goes_on(tmp_path):
    def fn(n):
        (tmp_path / f"ran-{n}").touch()
        return {"id": 1 // (n - 30) * 0 + n if (tmp_path / "broken").exists() else n}

    (tmp_path / "broken").touch()
    options = {"num_workers": 2, "use_checkpoint": True, "version": "1"}
    with pytest.raises(ZeroDivisionError, match="for input 30"):
        optimize(fn, range(40), tmp_path / "d", **options)
    for path in [tmp_path / "broken", *tmp_path.glob("ran-*")]:
        path.unlink()
    optimize(fn, range(40), tmp_path / "d", **options)
    assert [s["id"] for s in StreamingDataset(tmp_path / "d")] == list(range(40))
    assert len(list(tmp_path.glob("ran-*"))) < 20
    with pytest.raises(SampleError, match="input 1 is not like the dataset's first"):
        optimize(lambda n: [0, "a"][n % 2], range(99), tmp_path / "e", num_workers=1)
    with pytest.raises(WorkerError, match="status -9"):
        optimize(
            lambda _: os.kill(os.getpid(), signal.SIGKILL), range(9), tmp_path / "f", num_workers=2
        )


def test_convert_keeps_every_encoding(tmp_path, report):
    assert report("convert", FIXTURES / "encodings", tmp_path / "d")[0] == 0
    original, copy = (
        StreamingDataset(p, decode=False) for p in (FIXTURES / "encodings", tmp_path / "d")
    )
    assert repr(list(copy)) == repr(list(original))


def test_convert_copies_images_and_keeps_how_they_decode(tmp_path, report):
    for n in range(6):
        (tmp_path / f"d/{n % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"d/{n % 2}/{n}.png").write_bytes(picture(n, mode="L", format="PNG"))
    report("convert", tmp_path / "d", tmp_path / "out", "--compression", "zstd")
    for decode in (True, False):
        check_reads_as(
            list(StreamingDataset(tmp_path / "d", decode=decode)), tmp_path / "out", decode=decode
        )
    for output, problem in [("out", "--overwrite"), ("", "holds the source")]:
        with pytest.raises(SystemExit, match=problem):
            main(["convert", str(tmp_path / "d"), str(tmp_path / output)])
    report(
        "convert",
        tmp_path / "d",
        tmp_path / "out",
        "--overwrite",
        "--columns",
        "label",
        "--shuffle",
    )
    labels = [sample["label"] for sample in StreamingDataset(tmp_path / "out")]
    assert labels != sorted(labels) == [0, 0, 0, 1, 1, 1]


def test_convert_keeps_nulls_or_says_that_it_cannot(tmp_path, report):
    columns = {"n": [1, None], "ok": [True, False], "meta": [{"a": ["x"]}, None], "x": [0.5, 1.5]}
    more = {"day": [datetime.date(2020, 1, 2)] * 2, "data": [b"x", None]}
    pq.write_table(pa.table(columns | more), source := tmp_path / "a.parquet")
    with pytest.raises(SystemExit, match=r"column 'data' of sample 1 .*--columns"):
        main(["convert", str(source), str(tmp_path / "bad")])
    report("convert", source, tmp_path / "d", "--columns", *columns, "day")
    assert list(StreamingDataset(tmp_path / "d")) == [
        row | {"day": "2020-01-02"} for row in pa.table(columns).to_pylist()
    ]


def test_convert_goes_on_after_a_kill(tmp_path, report):
    lines = (json.dumps({"id": n, "text": "x" * 200}) + "\n" for n in range(300_000))
    (source := tmp_path / "a.jsonl").write_text("".join(lines))
    arguments = ["convert", source, out := tmp_path / "d", "--shuffle", "--workers", "2"]
    with subprocess.Popen([Path(sys.executable).with_name("shmstream"), *arguments]) as process:
        first = wait_until(lambda: next(out.glob("*/index.json"), None))
        process.kill()
    written = first.stat().st_mtime_ns
    assert not (out / "index.json").exists()
    assert report(*arguments) == (0, {"samples": 300_000, "output": str(out)})
    found = [sample["id"] for sample in StreamingDataset(out, columns=["id"])]
    assert found == [
        s["id"] for s in StreamingDataset(source, columns=["id"], shuffle=True, shuffle_seed=0)
    ]
    assert first.stat().st_mtime_ns == written
    assert report("verify", out)[0] == 0
