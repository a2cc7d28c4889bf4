"""Names from data cannot act on a terminal, in what the commands print or in a traceback."""

import contextlib
import io
import os
import pickle
import tarfile
import traceback

import pytest
from servers import Answer
from support import edit_index, write

from shmstream import StreamingDataset, errors
from shmstream.cli import main

UNSAFE = "\x1b\x07\r\x9b\u202e\u2066"
NAME = f"größe{UNSAFE}\nforged"


def check_safe(text):
    assert set(UNSAFE).isdisjoint(text)
    assert "\nforged" not in text
    assert "größe" in text


@pytest.fixture(params=["file", "shard", "member", "column"])
def source(request, tmp_path):
    path = tmp_path / "d"
    if request.param == "file":
        path.mkdir()
        (path / f"{NAME}.parquet").write_text("damaged")
    elif request.param == "member":
        with tarfile.open(path := tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            (member := tarfile.TarInfo(f"{NAME}.cls")).size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    else:
        write(path, {"id": "int"}, [{"id": 0}])
        if request.param == "shard":
            edit_index(path, lambda shards: shards[0]["raw_data"].update(basename=NAME))
        else:
            changes = {"column_names": [NAME], "column_encodings": [NAME]}
            edit_index(path, lambda shards: shards[0].update(changes))
    return path


def test_a_traceback(source):
    with pytest.raises(errors.ShmStreamError) as raised:
        list(StreamingDataset(source))
    check_safe("".join(traceback.format_exception(raised.value)))


def test_the_commands(source, capsys):
    printed = ""
    for words in (["inspect", "--sample", "0"], ["inspect"], ["verify"]):
        try:
            main([*words, str(source)])
        except SystemExit as error:
            printed += str(error)
        printed += "".join(capsys.readouterr())
    check_safe(printed)


def test_a_name_that_the_terminal_cannot_encode(tmp_path, plain):
    out = tmp_path / os.fsdecode("größe\x1b".encode())
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as output:
        main(["convert", str(plain), str(out), "--workers", "1"])
    output.seek(0)
    assert r"gr\xf6\xdfe\x1b" in output.read()


def test_what_doctor_prints(monkeypatch, capsys):
    monkeypatch.setenv("SHMSTREAM_CACHE_DIR", f"/tmp/größe{UNSAFE}")
    main(["doctor"])
    check_safe(capsys.readouterr().out)


def test_a_name_in_a_stores_listing(store):
    entry = "<Key>d/größe\x9b\u202e.parquet</Key><Size>9</Size>"
    entry += "<LastModified>2020-01-01T00:00:00Z</LastModified>"
    listing = f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>"
    store.meddle = lambda request, _: Answer(200, listing.encode()) if "?" in request.url else None
    with pytest.raises(errors.ShmStreamError) as raised:
        StreamingDataset("s3://bucket/d")
    check_safe(str(raised.value))


@pytest.mark.parametrize("kind", [k for k in vars(errors).values() if isinstance(k, type)])
def test_every_error_and_its_notes(kind):
    error = kind("日本語\u3000a\udcff\x1b\nsecond line")
    error.add_note("\x1b")
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (str(each), each.__notes__) == ("日本語\u3000a\\udcff\\x1b\nsecond line", ["\\x1b"])
