"""Data that is sorted by class: how varied a rank's batches are, and what that costs."""

import itertools
import math
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import Answer, backdate, stored_bytes
from support import edit_index, write

from shmstream import StreamingDataLoader, StreamingDataset, train_test_split

# ImageNet's shards and classes. A uniform shuffle gives a batch of 256 about 226 classes.
SHARDS, SHARD_LEN, CLASS_LEN = 2167, 591, 1281


def write_mds(directory, shards=SHARDS, shard_len=SHARD_LEN, sample_bytes=1000, **options):
    samples = ({"i": i, "data": bytes(sample_bytes)} for i in range(shard_len))
    write(directory, {"i": "int", "data": "bytes"}, samples, size_limit=None, **options)
    edit_index(directory, lambda entries: entries.extend(entries * (shards - 1)))
    return directory


def link_copies(path):
    for number in range(1, SHARDS):
        path.with_stem(f"{number:04}").hardlink_to(path)
    return path.parent


def write_parquet(directory):
    directory.mkdir()
    pq.write_table(pa.table({"i": range(SHARD_LEN)}), directory / "0000.parquet")
    return link_copies(directory / "0000.parquet")


def write_tar(directory):
    directory.mkdir()
    with tarfile.open(directory / "0000.tar", "w") as archive:
        for number in range(SHARD_LEN):
            archive.addfile(tarfile.TarInfo(f"{number}.bin"))
    return link_copies(directory / "0000.tar")


def classes_in_batches(directory, rank, world_size, class_len=CLASS_LEN):
    options = {"rank": rank, "world_size": world_size, "shuffle": True, "sample_info": True}
    batches = StreamingDataLoader(StreamingDataset(directory, **options), 256)
    return [(batch["_id"] // class_len).unique() for batch in itertools.islice(batches, 12)]


@pytest.mark.parametrize("write_sorted", [write_mds, write_parquet, write_tar])
def test_a_ranks_batch_has_half_the_classes_of_a_uniform_shuffle(tmp_path, write_sorted):
    directory = write_sorted(tmp_path / "d")
    for world_size in (8, 64, 256):
        batches = classes_in_batches(directory, world_size - 1, world_size)
        assert np.mean([len(classes) for classes in batches]) >= 113


def test_a_few_global_batches_have_every_class(tmp_path):
    directory = write_mds(tmp_path / "d")
    batches = [each for rank in range(8) for each in classes_in_batches(directory, rank, 8)]
    assert len(np.unique(np.concatenate(batches))) == 1000


@pytest.mark.parametrize(("shards", "shard_len"), [(220, 591), (237, 5400), (20, 6400)])
def test_a_rank_sees_more_than_its_own_few_shards(tmp_path, shards, shard_len):
    directory = write_mds(tmp_path / "d", shards, shard_len, sample_bytes=2500)
    classes = shards * shard_len / CLASS_LEN
    uniform = classes * (1 - (1 - 1 / classes) ** 256)
    assert np.mean([len(each) for each in classes_in_batches(directory, 5, 64)]) >= uniform / 2


def read_ids(source, **options):
    dataset = StreamingDataset(source, shuffle=True, sample_info=True, **options)
    return [i for batch in StreamingDataLoader(dataset, 32) for i in batch["_id"].tolist()]


def upload_large(bucket, **options):
    """Eight shards of 16 MB."""
    samples = ({"data": bytes([n % 251]) * 32_000} for n in range(4000))
    backdate(write(bucket / "d", {"data": "bytes"}, samples, size_limit=16_010_000, **options))
    return "s3://bucket/d"


def test_nodes_that_share_shards_download_only_their_own_ranges(store, bucket, tmp_path):
    remote, options = upload_large(bucket), {"num_canonical_nodes": 4, "world_size": 2}
    nodes = [read_ids(remote, rank=n, local=tmp_path / str(n), **options) for n in range(2)]
    assert nodes == [read_ids(bucket / "d", rank=n, **options) for n in range(2)]
    assert [len({i // 500 for i in seen}) for seen in nodes] == [8, 8]
    assert store.shard_bytes() <= 1.1 * stored_bytes(bucket)


def test_a_cache_of_half_of_the_window_downloads_it_once(store, bucket, caplog):
    seen = read_ids(upload_large(bucket), num_canonical_nodes=1, cache_limit="65mb")
    assert seen == read_ids(bucket / "d", num_canonical_nodes=1)
    assert store.shard_bytes() <= 1.1 * stored_bytes(bucket)
    assert "no room" not in caplog.text


def test_an_endless_pass_that_fits_the_cache_keeps_whole_shards(store, bucket):
    options = {"num_canonical_nodes": 4, "rank": 0, "world_size": 2, "epoch_size": math.inf}
    dataset = StreamingDataset(upload_large(bucket), shuffle=True, **options)
    assert len(list(itertools.islice(dataset, 6000))) == 6000
    assert store.shard_bytes() <= 1.1 * stored_bytes(bucket)


def test_shards_with_only_a_hash_are_read_by_range_once_it_is_checked(store, bucket):
    url = upload_large(bucket, hashes=["xxh64"])
    options = {"num_canonical_nodes": 1, "cache_limit": "65mb", "sample_info": True}
    loader = StreamingDataLoader(StreamingDataset(url, shuffle=True, **options), 32)

    def downloads_of_an_epoch():
        store.requests.clear()
        for batch in loader:
            assert [data[-1] for data in batch["data"]] == (batch["_id"] % 251).tolist()
        return store.shard_bytes() / stored_bytes(bucket)

    assert downloads_of_an_epoch() < 2.1
    assert downloads_of_an_epoch() < 1.1

    def damage_one(request, answer):
        if request.is_shard_read and 100_000 < len(answer.body) < 1_000_000 and not damaged:
            damaged.append(request)
            return Answer(answer.status, bytes(b ^ 1 for b in answer.body), answer.headers)

    damaged, store.meddle = [], damage_one
    assert downloads_of_an_epoch() > 1.1
    assert damaged


def test_parts_of_a_part_are_the_same_samples_shuffled_or_not(tmp_path):
    directory = write_mds(tmp_path / "d", 4, 500)
    rest = train_test_split(StreamingDataset(directory, sample_info=True), [0.9])[0]
    for part in [*train_test_split(rest, [0.8, 0.2]), rest.subset(range(100, 700))]:
        stored = sorted(sample["_id"] for sample in part)
        part.shuffle = True
        assert sorted(sample["_id"] for sample in part) == stored
