"""Each argument of the writers takes effect or raises."""

import functools

import numpy as np
import pytest
import torch
from support import mixture

from shmstream import (
    CombinedStreamingDataset,
    MDSWriter,
    StreamingDataset,
    TokensLoader,
    merge_index,
    optimize,
)
from shmstream.cli import main
from shmstream.errors import ConfigError

SECRET = "https://user:dummy-secret@127.0.0.1/d"


def written_ids(inputs, out, **options):
    optimize(lambda sample: sample["id"], inputs, out, num_workers=0, verbose=False, **options)
    return list(StreamingDataset(out))


class Filtered(StreamingDataset):
    def __iter__(self):
        return (sample for sample in super().__iter__() if sample["id"] % 2)


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda paths: mixture(paths, "proportion", [9, 1]), "weights"),
        (lambda paths: mixture(paths, "repeat", [2, 1]), "weights"),
        (lambda paths: CombinedStreamingDataset(map(StreamingDataset, paths), 0, [9, 1]), "weig"),
        (lambda paths: StreamingDataset(paths[0], epoch_size=7).subset(range(50)), "epoch_size"),
        (lambda paths: StreamingDataset(paths[0], epoch_size=np.inf), "epoch_size"),
        (lambda paths: StreamingDataset(paths[0], subsample=0.5), "subsample"),
        (lambda paths: StreamingDataset(paths[0], pack=4), "pack"),
        (lambda paths: StreamingDataset(paths[0], max_tokens=8), "max_tokens"),
        (lambda paths: StreamingDataset(paths[0], shuffle=True), "shuffle"),
        (lambda paths: Filtered(paths[0]), "__iter__"),
    ],
)
def test_optimize_refuses_a_dataset_whose_passes_differ_from_its_ids(
    sources, tmp_path, make, setting
):
    with pytest.raises(ConfigError, match=f"{setting}.*would have no effect"):
        written_ids(make(sources[2:]), tmp_path / "d")
    assert not (tmp_path / "d").exists()


def test_optimize_takes_subsets_streams_and_iterable_datasets(sources, tmp_path):
    class Counting(torch.utils.data.IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter([{"id": 5}, {"id": 6}])

    both = mixture(sources[2:])
    assert written_ids(both, tmp_path / "a") == [*range(2000, 2090), *range(3000, 3061)]
    assert written_ids(both.subset([3, 91]), tmp_path / "b") == [2003, 3001]
    assert written_ids(Counting(), tmp_path / "c") == [5, 6]
    assert written_ids(both, tmp_path / "d", fast_dev_run=2) == [2000, 2001]
    assert len(written_ids(both, tmp_path / "e", fast_dev_run=True)) == 10


def test_with_a_tokens_loader_chunk_size_counts_tokens(tmp_path):
    def documents(_):
        yield from map(np.arange, [4, 4, 4, 30, 1])

    optimize(documents, [0], tmp_path / "d", item_loader=TokensLoader(), chunk_size=10)
    assert StreamingDataset(tmp_path / "d").samples_per_shard.tolist() == [2, 1, 1, 1]


writer = functools.partial(MDSWriter, out="d", columns={"id": "int"})
optimizer = functools.partial(optimize, fn=int, inputs=[1], output_dir="d")


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (writer, {"storage_options": {"key": SECRET}}, "storage_options is for a URL"),
        (writer, {"out": "s3://bucket/d", "keep_local": True}, "keep_local needs a directory"),
        (writer, {"out": {"url": SECRET}}, "not dict"),
        (writer, {"out": (SECRET, SECRET), "keep_local": True}, "a directory and a URL"),
        (writer, {"columns": SECRET}, "columns must be a dict"),
        (writer, {"hashes": SECRET}, "not str"),
        (writer, {"compression": True}, "not bool"),
        (writer, {"retry": -1}, "^retry"),
        (optimizer, {"fn": SECRET}, "fn must be callable"),
        (optimizer, {"inputs": SECRET}, "not str"),
        (optimizer, {"output_dir": ("d", SECRET)}, "not tuple"),
        (optimizer, {"storage_options": {"key": SECRET}}, "storage_options is for a URL"),
        (optimizer, {"chunk_bytes": 0}, "chunk_bytes"),
        (optimizer, {"start_method": "thread"}, "start_method"),
        (optimizer, {"item_loader": TokensLoader(8)}, "block_size"),
        (optimizer, {"version": "1"}, "goes with use_checkpoint"),
        (functools.partial(merge_index, [("a", SECRET)]), {"out": "d"}, "not tuple"),
        (StreamingDataset.from_generator, {"fn": [SECRET], "name": "a"}, "takes a function"),
    ],
)
def test_an_argument_that_cannot_take_effect(tmp_path, monkeypatch, call, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message) as refusal:
        call(**options)
    assert "dummy-secret" not in str(refusal.value)
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize("option", [("--seed", "1"), ("--dtype", "uint16")], ids=str)
def test_an_option_of_convert_that_cannot_take_effect(plain, tmp_path, option):
    with pytest.raises(SystemExit, match=option[0]):
        main(["convert", str(plain), str(tmp_path / "d"), *option])
