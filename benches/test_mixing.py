"""How many classes a rank's batch has, on data of ImageNet's size that is sorted by class."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from workloads import BLOBS, linked_copies

from shmstream import StreamingDataLoader, StreamingDataset

SHARDS, SHARD_LEN, CLASS_LEN, BATCH_SIZE = 2167, 591, 1281, 256
SHARD = replace(BLOBS, name="photo-sized", samples=SHARD_LEN)
ORDERS = {"default": {}, "first": {"order_version": 1}, "uniform": {"shuffle_algo": "naive"}}


def _linked_files(layout):
    """Links to one file of a shard's samples. The writers make eight."""
    single = replace(SHARD, samples=8 * SHARD_LEN).directory(layout)
    first, path = min(single.iterdir()), single.with_name(f"{single.name}-x{SHARDS}")
    path.mkdir(exist_ok=True)
    for link in (path / f"{number:04}{first.suffix}" for number in range(SHARDS)):
        if not link.exists():
            link.hardlink_to(first)
    return path


def _classes(directory, world_size, rank, **options):
    ranks = {"rank": rank, "world_size": world_size}
    dataset = StreamingDataset(
        directory, shuffle=True, sample_info=True, columns=["id"], **ranks, **options
    )
    batches = itertools.islice(StreamingDataLoader(dataset, BATCH_SIZE), 12)
    return np.mean([len((batch["_id"] // CLASS_LEN).unique()) for batch in batches])


@pytest.mark.parametrize("layout", ["mds-whole", "parquet", "webdataset"])
def test_classes_in_a_ranks_batch(report, layout):
    is_mds = layout.startswith("mds")
    directory = linked_copies(SHARD, layout, SHARDS) if is_mds else _linked_files(layout)
    for name in ORDERS if is_mds else ["default"]:
        found = [
            np.mean([_classes(directory, ranks, r, **ORDERS[name]) for r in (0, ranks - 1)])
            for ranks in (8, 64, 256)
        ]
        report(f"{layout:10} {name:8} classes on 8, 64 and 256 ranks: {np.round(found)}")
