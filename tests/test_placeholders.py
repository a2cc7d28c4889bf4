"""What a failed download leaves under a data file's name is called what it is."""

import gzip

import litdata
import numpy as np
import pytest
from servers import backdate
from support import picture, write_numbered
from test_litdata import chunks
from test_token_files import TOKENS, write_megatron
from test_webdataset import tarred

from shmstream import StreamingDataset, TokensLoader
from shmstream.cli import main
from shmstream.errors import CorruptDataError

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 12345\n" % (b"a" * 64)
PAGE = b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html><body>%s</body></html>" % (b"Sign in. " * 4000)
XML = b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>AccessDenied</Code></Error>'
PLACEHOLDERS = {
    "a Git LFS pointer.*git lfs pull": POINTER,
    "an HTML page": PAGE,
    "an XML page": XML,
}
BLOCKS = {"item_loader": TokensLoader(16, dtype="uint16")}


def check_named(path, sources, **options):
    for description, content in PLACEHOLDERS.items():
        path.write_bytes(content)
        backdate(path.parent)
        for source in sources:
            with pytest.raises(CorruptDataError, match=f"{path.name}: it is {description}"):
                list(StreamingDataset(source, **options))


@pytest.mark.parametrize(
    "ending",
    ["parquet", "tar", "tgz", "tar.zst", "jsonl", "json.gz", "jsonl.br", "jsonl.bz2", "bin", "npy"],
)
def test_a_file_without_an_index(tmp_path, serve, ending):
    (root := tmp_path / "d").mkdir()
    options = BLOCKS if ending in ("bin", "npy") else {}
    sources = [root, f"{serve(root).url}/a.{ending}"]
    check_named(root / f"a.{ending}", sources, max_bad_samples=100, **options)
    with pytest.raises(SystemExit, match="not the data"):
        main(["verify", str(root)])


@pytest.mark.parametrize("name", ["web.bin", "web.idx"])
def test_either_of_megatrons_files(tmp_path, name):
    write_megatron(tmp_path / "web", np.split(TOKENS, [5, 700]))
    check_named(tmp_path / name, [tmp_path / "web"])


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("pattern", ["index.json", "0/shard*"])
def test_mds(tmp_path, serve, compression, pattern):
    root = write_numbered(tmp_path / "d", 8, 4, compression=compression)
    check_named(next(root.glob(pattern)), [root, serve(root).url])


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "compression_level": "chunk"}])
@pytest.mark.parametrize("kind", ["arrays", "rows", "tokens"])
def test_litdata(tmp_path, serve, kind, options):
    samples = [{"n": n} if kind == "rows" else TOKENS[:50] for n in range(4)]
    if kind == "tokens":
        options = options | {"item_loader": litdata.TokensLoader(), "chunk_size": 200}
    root = chunks(tmp_path / "d", samples, **options)
    reading = {"item_loader": TokensLoader(16)} if kind == "tokens" else {}
    check_named(min(root.glob("chunk*")), [root, serve(root).url], **reading)


@pytest.mark.parametrize("decode", [True, False])
def test_an_image_in_a_folder(tmp_path, decode):
    (root := tmp_path / "d").mkdir()
    (root / "a.jpg").write_bytes(picture(0))
    check_named(root / "b.jpg", [root], decode=decode)
    assert main(["verify", str(root)]) != 0


def test_a_page_that_a_server_sent_compressed(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(PAGE))
    with pytest.raises(CorruptDataError, match="an HTML page"):
        StreamingDataset(tmp_path / "a.jsonl.gz", max_bad_samples=100)


def test_pages_may_be_data(tmp_path):
    (root := tmp_path / "d").mkdir()
    for name, content in [("a.html", PAGE), ("b.xml", XML), ("c.html", POINTER)]:
        (root / name).write_bytes(content)
    files = StreamingDataset(root, format="files")
    assert [files[0]["data"], files[1]["data"]] == [PAGE, XML]
    with pytest.raises(CorruptDataError, match=r"c\.html: it is a Git LFS pointer"):
        files[2]
    assert StreamingDataset(tarred(tmp_path / "a.tar", [("0.html", PAGE)]))[0]["html"] == PAGE
