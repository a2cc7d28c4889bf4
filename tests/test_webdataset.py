"""Tar files, against `webdataset`."""

import gzip
import io
import tarfile

import numpy as np
import pytest
import webdataset
from support import check_reads_as, picture

from shmstream import StreamingDataset
from shmstream.errors import ConfigError, CorruptDataError


def theirs(pattern, *decoding):
    dataset = webdataset.WebDataset(str(pattern), shardshuffle=False)
    samples = dataset.decode(*decoding) if decoding else dataset
    return [{k: v for k, v in sample.items() if k != "__local_path__"} for sample in samples]


def tarred(path, members, format=tarfile.GNU_FORMAT):
    with tarfile.open(path, "w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.type, info.size = (
                (tarfile.DIRTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
            )
            tar.addfile(info, io.BytesIO(content or b""))
    return path


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_what_its_writer_wrote(tmp_path, ending):
    with webdataset.ShardWriter(f"{tmp_path}/part-%02d.{ending}", maxcount=4, verbose=0) as writer:
        for n in range(10):
            array = np.arange(6, dtype=np.float32).reshape(2, 3)
            sample = {"__key__": f"{'long/' * 30}é{n}", "jpg": picture(n), "cls": n, "txt": "é" * n}
            sample |= {
                "seg.png": picture(n, mode="L", format="PNG"),
                "npy": array.T if n % 2 else array > 2,
            }
            sample |= {
                "json": {"n": [n, None]},
                "mp": [n],
                "npz": {"a": array},
                "other": b"\1" * 9000,
            }
            writer.write(sample | ({"extra.txt.gz": "x"} if n == 8 else {}))
    pattern = f"{tmp_path}/part-{{00..02}}.{ending}"
    check_reads_as(theirs(pattern, "pil"), pattern)
    check_reads_as(theirs(pattern), tmp_path / "part-*", decode=False)
    chosen = [{"cls": sample["cls"], "txt": sample["txt"]} for sample in theirs(pattern, "pil")]
    check_reads_as(chosen, pattern, columns=["cls", "txt"])


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_what_tar_wrote(tmp_path, format):
    deep = "./" + "d" * 90 + "/" + "e" * 40
    members = [("./", None), ("LICENSE", b"x"), ("__meta__/a.txt", b"x"), (f"{deep}.TXT", b"a")]
    members += [(f"{deep}.cls", b"3\r\n"), ("v1.0/b.txt", b""), ("v1.0/b.cls", b"4")]
    expected = theirs(tarred(tmp_path / "a.tar", members, format), "pil")
    members.insert(6, ("v1.0/._b.cls", b"\0\5"))
    path = tarred(tmp_path / "a.tar", members, format)
    check_reads_as(expected, path)
    content = path.read_bytes()
    path.write_bytes(gzip.compress(content))
    check_reads_as(expected, path)
    path.write_bytes(content * 2)
    check_reads_as(expected * 2, path)


def test_a_large_file_is_cut_between_samples(tmp_path):
    members = [(f"{'k' * 120}{n}.{end}", bytes([n]) * 2**20) for n in range(20) for end in "ab"]
    path = tarred(tmp_path / "a.tar", members, tarfile.PAX_FORMAT)
    assert check_reads_as(theirs(path), path).samples_per_shard.tolist() == [16, 4]


def test_bad_members_are_named_and_can_be_skipped(tmp_path):
    members = [
        ("0.cls", b"0"),
        ("1.cls", b"one"),
        ("2.cls", b"2"),
        ("2.CLS", b"2"),
        ("3.json", b"{"),
    ]
    dataset = StreamingDataset(tarred(tmp_path / "a.tar", members), max_bad_samples=3)
    for n, problem in enumerate(
        ["1.cls: it is not an integer", "2.cls: it comes twice", "3.json: EOF"], 1
    ):
        with pytest.raises(CorruptDataError, match=f"a.tar: member {problem}"):
            dataset[n]
    assert [sample["cls"] for sample in dataset] == [0] * 4


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_is_refused(tmp_path, pack):
    content = tarred(tmp_path / "a.tar", [("0.bin", bytes(range(256)) * 40)]).read_bytes()
    for damaged in (
        pack(content[:5000]),
        pack(content[: 512 + 10240]),
        pack(b"not a tar file" * 99),
        pack(content)[:300],
    ):
        (tmp_path / "a.tar").write_bytes(damaged)
        with pytest.raises(CorruptDataError, match=r"a.tar: it is not a whole tar file"):
            StreamingDataset(tmp_path)


def test_pickles_need_permission(tmp_path):
    path = tarred(tmp_path / "a.tar", [("0.pyd", b"K\7.")])
    with pytest.raises(ConfigError, match="allow_unsafe_types"):
        StreamingDataset(path)
    assert StreamingDataset(path, allow_unsafe_types=True)[0]["pyd"] == 7
