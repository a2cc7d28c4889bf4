"""LitData's chunks and arguments, against LitData."""

import io
import json
from unittest import mock

import litdata
import numpy as np
import PIL.Image
import pytest
import torch
from litdata.streaming.writer import BinaryWriter
from servers import backdate, cached
from support import assert_same, check_reads_as, ids, picture

from shmstream import (
    CombinedStreamingDataset,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
)
from shmstream.errors import ConfigError, CorruptDataError, ShmStreamError

COMPRESSIONS = [{}] + [
    {"compression": "zstd", "compression_level": n} for n in ("chunk", "batch", "sample")
]


def chunks(directory, samples, chunk_size=4, **options):
    directory.mkdir(exist_ok=True)
    writer = BinaryWriter(str(directory), chunk_size=chunk_size, **options)
    for number, sample in enumerate(samples):
        writer[number] = sample
    writer.done()
    writer.merge()
    return directory


def check(directory, loaders=(None, None), **options):
    """Before and after LitData, which replaces the chunks that it decompresses."""
    found = list(StreamingDataset(directory, item_loader=loaders[0], **options))
    expected = list(
        litdata.StreamingDataset(str(directory), item_loader=loaders[1], allow_pickle=True)
    )
    assert_same(found, expected)
    return check_reads_as(expected, directory, item_loader=loaders[0], **options)


def edit_index(directory, change):
    index = json.loads((directory / "index.json").read_text())
    change(index)
    (directory / "index.json").write_text(json.dumps(index))


def mixed(n):
    return {
        "id": n,
        "plain": {"x": n / 3, "ok": n > 4, "text": "é" * n, "bytes": b"\1" * 9000},
        "arrays": (np.full((2, 3), n, np.float16), np.arange(3) > n, np.ones((1, 2), np.complex64)),
        "tensors": [torch.full((2, 3), n), torch.tensor(n / 2), torch.arange(3, dtype=torch.uint8)],
    }


@pytest.mark.parametrize("options", COMPRESSIONS, ids=str)
def test_nested_samples(tmp_path, options):
    check(chunks(tmp_path / "d", map(mixed, range(10)), **options, compression_batch_size=3))


@pytest.mark.parametrize(
    "make", [int, lambda n: (str(n), np.arange(n + 1)), lambda n: torch.ones(2, n + 1)]
)
def test_samples_that_are_not_dicts(tmp_path, make):
    check(chunks(tmp_path / "d", map(make, range(10))))


def test_images_lists_and_pickles(tmp_path):
    def sample(n):
        (path := tmp_path / f"{n}.jpg").write_bytes(picture(n, mode="L" if n == 3 else "RGB"))
        pixels = PIL.Image.open(io.BytesIO(picture(n))).convert("RGB")
        frames = [PIL.Image.open(path)] * 2
        return {"jpeg": PIL.Image.open(path), "pil": pixels, "frames": frames, "label": np.int8(n)}

    directory = chunks(tmp_path / "d", map(sample, range(6)))
    with pytest.raises(ConfigError, match="allow_unsafe_types"):
        StreamingDataset(directory)
    check(directory, allow_unsafe_types=True)


def row(n):
    lists = {"ids": list(range(n + 1)), "words": ["a"] * (n + 1), "spans": [{"at": n, "what": "x"}]}
    return {"text": str(n), "label": n, "meta": {"x": 0.5, "ok": True}, **lists}


@pytest.mark.parametrize("options", COMPRESSIONS[:2], ids=str)
def test_arrow_footers(tmp_path, options):
    rows = [row(n) | ({"late": b"x"} if n == 599 else {}) for n in range(600)]
    directory = chunks(tmp_path / "d", rows, 300, **options)
    assert (directory / "chunk-0-0.bin").read_bytes().endswith(b"LDARW01\0")
    check(directory)
    check_reads_as([{"label": n} for n in range(600)], directory, columns=["label"])


def test_the_same_rows_from_a_writer_without_pyarrow(tmp_path):
    with mock.patch("litdata.streaming.writer.is_arrow_footer_type", return_value=False):
        check(chunks(tmp_path / "d", map(row, range(9))))


@pytest.mark.parametrize("options", COMPRESSIONS[:2], ids=str)
@pytest.mark.parametrize("arange", [torch.arange, lambda n: np.arange(n, dtype=np.uint16)])
def test_token_chunks(tmp_path, options, arange):
    documents = [arange(50 + n) for n in range(12)]
    directory = chunks(
        tmp_path / "d", documents, 200, item_loader=litdata.TokensLoader(), **options
    )
    dataset = check(directory, (TokensLoader(block_size=16), litdata.TokensLoader(block_size=16)))
    assert len(StreamingDataset(directory, item_loader=litdata.TokensLoader(16))) == len(dataset)
    with pytest.raises(ConfigError, match="TokensLoader"):
        StreamingDataset(directory)


def test_older_releases(tmp_path):
    tensors = [torch.full((2, 3), n, dtype=torch.int32) for n in range(4)]
    chunk = chunks(tmp_path / "d", tensors) / "chunk-0-0.bin"
    header = np.array([16, 2, 2, 3], ">u4")
    assert header.tobytes() in chunk.read_bytes()
    chunk.write_bytes(chunk.read_bytes().replace(header.tobytes(), header.astype("<u4").tobytes()))

    def age(index):
        index["chunks"][0]["chunk_bytes"] -= 24
        index["config"] = {key: index["config"][key] for key in ("data_format", "data_spec")}

    edit_index(tmp_path / "d", age)
    check_reads_as(tensors, tmp_path / "d")


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"encryption": {"algorithm": "fernet"}}, "encrypted"),
        ({"item_loader": "TemporalArrayLoader"}, "TemporalArrayLoader chunks"),
        ({"data_format": ["video:mp4"]}, "serializer 'video:mp4'"),
        (
            {"data_spec": '[1, {"type": "collections.defaultdict", "children_spec": []}]'},
            "defaultdict",
        ),
    ],
)
def test_refusals(tmp_path, config, problem):
    edit_index(chunks(tmp_path / "d", [b"x"]), lambda index: index["config"].update(config))
    with pytest.raises(ConfigError, match=problem):
        StreamingDataset(tmp_path / "d")


@pytest.mark.parametrize("options", [*COMPRESSIONS, None], ids=str)
def test_damage_anywhere_is_an_error_of_ours(tmp_path, options):
    samples = (
        map(row, range(4)) if options is None else ({"x": np.ones((2, n + 1))} for n in range(4))
    )
    (chunk,) = chunks(tmp_path / "d", samples, **options or {}).glob("*.bin")
    content, failures = chunk.read_bytes(), 0
    for at in range(0, len(content), len(content) // 80 + 1):
        chunk.write_bytes(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])
        try:
            list(StreamingDataset(tmp_path / "d"))
        except ShmStreamError:
            failures += 1
    assert failures > 5
    edit_index(tmp_path / "d", lambda index: index["chunks"][0].update(filename="../x.bin"))
    with pytest.raises(CorruptDataError, match="leads outside"):
        StreamingDataset(tmp_path / "d")


def numbered(directory):
    return chunks(directory, ({"id": n, "x": np.arange(n, n + 3)} for n in range(50)))


def test_a_script_for_litdata(tmp_path, store, bucket):
    bucket.mkdir(parents=True)
    backdate(numbered(bucket / "d"))
    options = {"cache_dir": tmp_path / "own", "max_cache_size": "1GB", "max_pre_download": 4}
    steps = [lambda s: s | {"id": -s["id"]}, lambda s: s | {"id": abs(s["id"])}]
    dataset = StreamingDataset(
        input_dir="s3://bucket/d", seed=3, drop_last=True, transform=steps, **options
    )
    loader = StreamingDataLoader(
        dataset, batch_size=8, shuffle=True, backend="thread", profile_batches=False
    )
    same = StreamingDataset(bucket / "d", shuffle=True, shuffle_seed=3, tail="drop")
    assert ids(loader) == ids(StreamingDataLoader(same, 8))
    assert len(loader) == 6
    assert len(cached(tmp_path / "own")) > 10
    for name in ("serializers", "encryption", "index_path", "force_override_state_dict"):
        with pytest.raises(ConfigError, match=f"has no {name}="):
            StreamingDataset(bucket / "d", **{name: "set"})
    with pytest.raises(ConfigError, match="same thing"):
        StreamingDataset(bucket / "d", seed=1, shuffle_seed=2)


def test_subsample_and_a_transform_method(tmp_path):
    class Negated(StreamingDataset):
        def transform(self, sample):
            return -sample["id"]

    plain = StreamingDataset(numbered(tmp_path / "e"), allow_pickle=True)
    plain.transform = len
    assert set(plain) == {2}
    dataset = Negated(numbered(tmp_path / "d"), shuffle=True, subsample=0.3)
    first, second = list(dataset), list(dataset)
    assert (len(set(first)), len(dataset)) == (15, 15)
    assert first != second
    assert sorted(first) == sorted(second)
    assert min(first) < 0
    assert sorted(Negated(tmp_path / "d", subsample=2)) == sorted([*range(-49, 1)] * 2)


def test_streams_of_different_nesting_mix_as_datasets(tmp_path):
    paths = chunks(tmp_path / "a", [(1, "a")]), chunks(tmp_path / "b", [2])
    with pytest.raises(ConfigError, match="CombinedStreamingDataset"):
        StreamingDataset(streams=[Stream(local=path) for path in paths])
    assert set(CombinedStreamingDataset(list(map(StreamingDataset, paths)))) == {(1, "a"), 2}
