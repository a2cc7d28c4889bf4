"""`shmstream inspect` and `shmstream verify`."""

import pytest
from servers import cached
from support import FIXTURES, command, edit_index, write_numbered

from shmstream.cli import main


def test_inspect(packed, report):
    text = command("inspect", packed, "--sample", "-1")
    assert "4000 samples in 40 shards" in text
    assert "'x': int32 [256] [3999, 4000, " in text
    _, found = report("inspect", packed)
    assert found["schemas"] == [{"id": "int", "x": "ndarray:int32:256"}]
    assert found["stored_bytes"] == sum(path.stat().st_size for path in packed.rglob("*.zstd"))


def test_inspect_never_unpickles(report):
    _, found = report("inspect", FIXTURES / "encodings", "--sample", 0)
    assert found["schemas"][0].keys() - found["sample"].keys() == {"pkl"}


@pytest.mark.parametrize("is_remote", [False, True])
def test_verify_names_every_damaged_shard(upload, bucket, cache_dir, report, is_remote):
    url = upload(100, 20)
    source = url if is_remote else bucket / "d"
    assert report("verify", source) == (0, {"shards": 5, "without_hash": 0, "damaged": []})
    assert len(cached(cache_dir)) == is_remote
    flipped, cut, missing = (bucket / f"d/{n}/shard.00000.mds" for n in (1, 2, 3))
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"!")
    cut.write_bytes(cut.read_bytes()[:-1])
    missing.unlink()
    edit_index(bucket / "d", lambda shards: shards[4].update(samples=21))
    status, found = report("verify", source)
    causes = ["hash is", "bytes, but the index says", "cannot open", "holds 20 samples"]
    assert status == 1
    for number, (each, cause) in enumerate(zip(found["damaged"], causes, strict=True), 1):
        assert (each["shard"], each["file"]) == (number, f"{number}/shard.00000.mds")
        assert cause in each["error"]
    assert [report("verify", source, "--shard", n)[0] for n in (0, 2)] == [0, 1]


def test_without_hashes_verify_finds_a_broken_sample(tmp_path, report):
    shard = write_numbered(tmp_path, 40, 20, hashes=[]) / "1/shard.00000.mds"
    with shard.open("r+b") as file:
        file.seek(4 + 4 * 6)
        file.write(b"\xff" * 4)
    _, found = report("verify", tmp_path)
    assert found["without_hash"] == 2
    assert "sample 25 (number 5 in its shard)" in found["damaged"][0]["error"]


def test_mistakes_get_one_line(plain, tmp_path):
    for arguments, message in [
        (["verify", tmp_path], "cannot open .*index.json"),
        (["verify", plain, "--shard", 21], "no shard 21"),
        (["inspect", plain, "--sample", 103], "no sample 103"),
    ]:
        with pytest.raises(SystemExit, match=f"shmstream: .*{message}"):
            main(list(map(str, arguments)))
