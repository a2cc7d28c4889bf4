"""Programs written for MosaicML Streaming, with only the import changed."""

import inspect
import json

import numpy as np
import pytest
import samples
from support import FIXTURES, ids, write
from torch.utils.data import DataLoader, DistributedSampler

import shmstream as streaming
from shmstream.base import MDSWriter
from shmstream.base.util import clean_stale_shared_memory, merge_index
from shmstream.errors import ConfigError, CorruptDataError

# Its constructor's, as of 0.13.
DEFAULTS = dict.fromkeys(["streams", "remote", "local", "split", "validate_hash", "epoch_size"])
DEFAULTS |= dict.fromkeys(["predownload", "cache_limit", "num_canonical_nodes", "batch_size"])
DEFAULTS |= dict.fromkeys(["shuffle_block_size", "replication", "stream_config"])
DEFAULTS |= dict.fromkeys(["keep_zip", "shuffle", "allow_unsafe_types"], False)
DEFAULTS |= {"download_retry": 2, "download_timeout": 60, "sampling_method": "balanced"}
DEFAULTS |= {"sampling_granularity": 1, "partition_algo": "relaxed", "shuffle_algo": "py1e"}
DEFAULTS |= {"shuffle_seed": 9176, "batching_method": "random", "stream_name": "stream"}


def test_every_keyword_is_declared():
    parameters = inspect.signature(streaming.StreamingDataset).parameters
    assert {name: parameters[name].default for name in DEFAULTS} == DEFAULTS


def test_a_subclass_like_llm_foundrys(tmp_path):
    for part in range(2):
        options = {"columns": {"tokens": "ndarray:int32"}, "progress_bar": True, "hashes": ["sha1"]}
        with MDSWriter(out=str(tmp_path / f"d/train/{part}"), **options) as writer:
            for n in range(6):
                writer.write({"tokens": np.full(4, 6 * part + n, np.int32)})
    merge_index(str(tmp_path / "d/train"), keep_local=True)

    class Text(streaming.StreamingDataset):
        def __init__(self, **options):
            self.classes = "mine"
            super().__init__(**DEFAULTS | options)

        def __getitem__(self, idx):
            return super().__getitem__(idx)["tokens"][:2]

        def get_item(self, sample_id, retry=7):
            return super().get_item(sample_id, retry)

        def state_dict(self, num_samples, from_beginning):
            return super().state_dict(num_samples=num_samples, from_beginning=from_beginning)

    config = {
        "local": str(tmp_path / "d"),
        "split": "train",
        "keep_zip": True,
        "validate_hash": "sha1",
    }
    dataset = Text(
        streams=[streaming.Stream(**config)], batch_size=4, predownload=32, cache_limit="1gb"
    )
    loader = DataLoader(dataset, batch_size=4, num_workers=2, persistent_workers=True)
    for _ in range(2):
        assert [n for batch in loader for n in batch[:, 0].tolist()] == list(range(12))
        clean_stale_shared_memory()
    assert dataset.state_dict(0, True).keys() >= {"epoch", "sample_in_epoch", "num_canonical_nodes"}
    facts = {"size": 12, "num_samples": 12, "num_shards": 2, "num_streams": 1, "classes": "mine"}
    facts |= {
        "predownload": 32,
        "cache_limit": 2**30,
        "partition_algo": "relaxed",
        "replication": None,
    }
    assert {name: getattr(dataset, name) for name in facts} == facts
    assert (dataset.samples_per_shard.tolist(), dataset.stream_per_shard.tolist()) == (
        [6, 6],
        [0, 0],
    )


def test_a_stream_checks_its_own_hash(tmp_path):
    shard = write(tmp_path / "d", {"n": "int"}, [{"n": 1}]) / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(CorruptDataError, match="hash is"):
        list(
            streaming.StreamingDataset(
                streams=[streaming.Stream(local=tmp_path / "d", validate_hash="xxh3_64")]
            )
        )


@pytest.mark.parametrize("options", [{"stream_name": "custom"}, {"stream_config": {"a": 1}}])
def test_what_cannot_be_honoured_raises(plain, options):
    with pytest.raises(ConfigError, match="streams="):
        streaming.StreamingDataset(local=plain, **options)


def test_local_dataset(plain, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    dataset = streaming.base.LocalDataset(local=plain.parent, split=plain.name)
    assert (len(dataset), dataset.size, dataset[np.int64(-1)]["id"]) == (103, 103, 102)
    assert [sample["id"] for sample in dataset[3:5]] == [3, 4]
    sampler = DistributedSampler(dataset, 2, 1)
    assert ids(DataLoader(dataset, 8, sampler=sampler, num_workers=2)) == list(sampler)


@pytest.mark.parametrize("name", ["json", "csv", "tsv", "xsv"])
def test_text_shards_read_as_in_mosaic(name, report):
    expected = json.loads((FIXTURES / "text/decoded.json").read_text())[name]
    assert (
        list(map(samples.describe, streaming.StreamingDataset(FIXTURES / "text" / name)))
        == expected
    )
    dataset = streaming.StreamingDataset(FIXTURES / "text" / name, columns=["x"])
    assert next(iter(streaming.StreamingDataLoader(dataset, 3)))["x"].tolist() == [0.5, -1e300, 3]
    assert report("verify", FIXTURES / "text" / name)[0] == 0
