"""The checksums that the writer stores for single samples."""

import json
import random
import re
import struct

import pytest
import xxhash
from support import edit_index, write

from shmstream import StreamingDataset, cli, errors, optimize

SEED = "shmstream_samples"


def blobs(count=200, most=6000):
    rng = random.Random(0)
    return [{"data": rng.randbytes(rng.randrange(most))} for _ in range(count)]


def write_blobs(directory, samples, **options):
    return write(directory, {"data": "bytes"}, samples, **options)


def entries(directory):
    return [s["raw_data"] for s in json.loads((directory / "index.json").read_text())["shards"]]


def test_they_are_as_documented(tmp_path):
    def hash_of(*numbers):
        return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(numbers)}Q", *numbers))

    (entry,) = entries(write_blobs(tmp_path / "d", blobs()))
    shard = (tmp_path / "d" / entry["basename"]).read_bytes()
    words = struct.unpack_from("<402I", shard)
    hashes = [xxhash.xxh3_64_intdigest(shard[words[n] : words[n + 1]]) for n in range(1, 201)]
    seed = hash_of(*hashes)
    assert entry["hashes"] == {SEED: f"{seed:016x}", "xxh3_64": xxhash.xxh3_64_hexdigest(shard)}
    assert list(words[202:]) == [hash_of(seed, n, h) % 2**32 for n, h in enumerate(hashes)]
    assert cli.main(["verify", str(tmp_path / "d")]) == 0


@pytest.mark.parametrize(
    ("most", "options"), [(6000, {"hashes": ["xxh3_64"]}), (6000, {"compression": "gz"}), (150, {})]
)
def test_where_they_are_left_out(tmp_path, most, options):
    (entry,) = entries(write_blobs(tmp_path / "d", blobs(most=most), **options))
    assert list(entry["hashes"]) == ["xxh3_64"]


def test_the_size_limit_counts_them(tmp_path):
    """The samples' mean size is about the least that gets checksums, so only some shards do."""
    samples = blobs(3000, 193)
    found = entries(write_blobs(tmp_path / "d", samples, size_limit=3000))
    assert {SEED in entry["hashes"] for entry in found} == {True, False}
    assert max(path.stat().st_size for path in tmp_path.glob("d/*.mds")) <= 3000
    assert list(StreamingDataset(tmp_path / "d")) == samples


def blob(number):
    return {"data": bytes([number]) * 500}


def test_optimize_writes_them_also_when_it_appends(tmp_path):
    optimize(blob, range(4), tmp_path / "d", num_workers=1)
    optimize(blob, range(4, 8), tmp_path / "d", num_workers=1, mode="append")
    assert {SEED in entry["hashes"] for entry in entries(tmp_path / "d")} == {True}
    assert list(StreamingDataset(tmp_path / "d")) == [blob(n) for n in range(8)]


@pytest.mark.parametrize(("at", "sample"), [(-1, 199), (4 * 202 + 4 * 7, 7), (4 * 4, 2)])
def test_verify_finds_the_damaged_sample_by_them_alone(tmp_path, capsys, at, sample):
    directory = write_blobs(tmp_path / "d", blobs())
    edit_index(directory, lambda shards: shards[0]["raw_data"]["hashes"].pop("xxh3_64"))
    content = bytearray((path := directory / "shard.00000.mds").read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    assert cli.main(["verify", str(directory)]) == 1
    assert re.search(f"sample {sample} .*its checksum", "".join(capsys.readouterr()))


def test_a_malformed_seed_is_refused(tmp_path):
    directory = write_blobs(tmp_path / "d", blobs())
    edit_index(directory, lambda shards: shards[0]["raw_data"]["hashes"].update({SEED: "z"}))
    with pytest.raises(errors.CorruptDataError, match="hexadecimal"):
        StreamingDataset(directory)
