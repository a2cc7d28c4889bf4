"""How files are cut into shards, which stored checkpoints depend on. Never record it again."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_token_files import write_megatron

from shmstream import StreamingDataLoader, StreamingDataset, TokensLoader

RECORDED = Path(__file__).with_name("recorded-shards-v1.json")
SIZES = [n * 7919 % 100_000 for n in range(800)]


def _jsonl(root):
    (root / "a.jsonl").write_text("".join(json.dumps({"t": "x" * n}) + "\n" for n in SIZES))


def _parquet(root):
    texts = [f"{n}" * (n // 5) for n in SIZES]
    options = {"row_group_size": 100, "use_dictionary": False, "compression": "none"}
    pq.write_table(pa.table({"t": texts}), root / "a.parquet", **options)


def _webdataset(root):
    with tarfile.open(root / "a.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, size in enumerate(SIZES):
            (info := tarfile.TarInfo(f"{number}.bin")).size = size
            tar.addfile(info, io.BytesIO(bytes(size)))


def _megatron(root):
    write_megatron(root / "a", [np.zeros(n, np.uint16) for n in SIZES])


def _files(root):
    for number, size in enumerate(SIZES[:300]):
        (root / str(number % 3)).mkdir(exist_ok=True)
        (root / f"{number % 3}/{number}").write_bytes(bytes(size * (number % 3)))


CASES = {
    "jsonl": (_jsonl, {}),
    "parquet": (_parquet, {}),
    "webdataset": (_webdataset, {}),
    "megatron": (_megatron, {}),
    "blocks": (_megatron, {"item_loader": TokensLoader(1000)}),
    "files": (_files, {"format": "files"}),
}


def observe(root, name):
    write, options = CASES[name]
    write(root)
    dataset = StreamingDataset(
        root,
        shuffle=True,
        order_version=1,
        sample_info=True,
        transform=lambda s: s["_id"],
        **options,
    )
    first = next(iter(StreamingDataLoader(dataset, 12))).tolist()
    found = {"shards": dataset.samples_per_shard.tolist(), "first": first}
    # pyarrow's bytes may change with its version.
    if name == "parquet":
        return found
    # In the form of the state's first version.
    (stream,) = json.loads(dataset.state_dict()["streams"])
    kept = ("samples", "index", "content", "subset", "count", "rest", "draws")
    shapes = [*stream["shape"][:2], *stream["later_shape"][:2]]
    return found | {"streams": [{key: stream[key] for key in kept} | {"shapes": shapes}]}


@pytest.mark.parametrize("name", CASES)
def test_shards_and_fingerprints_are_as_recorded(tmp_path, name):
    (tmp_path / "d").mkdir()
    assert observe(tmp_path / "d", name) == json.loads(RECORDED.read_text())[name]
