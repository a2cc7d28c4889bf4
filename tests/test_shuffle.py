"""How well the order mixes, and what it costs at scale."""

import functools
import itertools
import json

import numpy as np
import pytest
from servers import backdate
from support import batch_ids, ids, rank_loaders, shuffled_mixture, write_huge, write_numbered

from shmstream import StreamingDataLoader, StreamingDataset


def sample_ids(loader):
    return (batch["_id"].numpy() for batch in loader)


def distinct(batches, per_group):
    return np.mean([len(set(batch // per_group)) for batch in batches])


def uniform(groups, batch_size):
    return groups * (1 - (1 - 1 / groups) ** batch_size)


@pytest.mark.parametrize("classes", [100, 1000])
def test_sorted_classes_mix_throughout_the_epoch(tmp_path, classes):
    dataset = StreamingDataset(write_huge(tmp_path / "d", 64, 1000), shuffle=True, sample_info=True)
    batches = list(sample_ids(StreamingDataLoader(dataset, 64)))
    for part in (batches[:50], batches[475:525], batches[-50:]):
        assert distinct(part, 64_000 // classes) >= 0.9 * uniform(classes, 64)


@pytest.mark.parametrize(("algo", "least"), [("py1e", 7), ("naive", 0.99 * uniform(2000, 32))])
def test_a_ranks_own_batches_draw_on_many_shards(tmp_path, algo, least):
    directory = write_huge(tmp_path / "d", 2000, 256)
    make = functools.partial(
        StreamingDataset, directory, shuffle=True, shuffle_algo=algo, sample_info=True
    )
    for loader in rank_loaders(make, 16, 32)[::5]:
        batches = list(sample_ids(loader))
        for part in (batches[:50], batches[475:525], batches[-50:]):
            assert distinct(part, 256) >= least


def test_three_sorted_streams_mix_alike_throughout(tmp_path):
    directories = [write_huge(tmp_path / str(n), 200 * n, 100) for n in (1, 2, 3)]
    loaded = list(StreamingDataLoader(shuffled_mixture(directories, sample_info=True), 60))
    for part in (loaded[:100], loaded[950:1050], loaded[-100:]):
        assert all(batch["_stream"].bincount().tolist() == [10, 20, 30] for batch in part)
        assert distinct(sample_ids(part), 100) > 48


def test_thirty_streams_need_the_shards_of_two(tmp_path):
    def most_open_shards(streams):
        directory = write_huge(tmp_path / str(streams), 30_000 // streams, 4)
        loader = StreamingDataLoader(shuffled_mixture([directory] * streams, sample_info=True), 100)
        shards = np.concatenate(list(sample_ids(itertools.islice(loader, 400)))) // 4
        firsts = np.unique(shards, return_index=True)[1]
        lasts = len(shards) - np.unique(shards[::-1], return_index=True)[1]
        return max(((firsts <= at) & (at < lasts)).sum() for at in range(0, 30_000, 500))

    assert most_open_shards(30) <= 1.3 * most_open_shards(2)


def test_seeds_reproduce_and_differ(plain):
    def epochs(seed):
        loader = StreamingDataLoader(StreamingDataset(plain, shuffle=True, shuffle_seed=seed), 10)
        return [str(batch_ids(loader)) for _ in range(3)]

    assert epochs(1) == epochs(1)
    assert len({*epochs(1), *epochs(2)}) == 6


MEASURING = """
    import itertools, json, resource, sys
    from torch.utils.data import DataLoader
    from shmstream import StreamingDataLoader, StreamingDataset
    from support import bytes_read

    def private_mb(_=None):
        status = dict(line.split(":") for line in open("/proc/self/smaps_rollup").readlines()[1:])
        return int(status["Anonymous"].split()[0]) / 1024
"""


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """10 billion samples in 200,000 shards."""
    return write_huge(tmp_path_factory.mktemp("huge") / "d", 200_000)


def test_ten_billion_samples(run, huge):
    program = """
    before, read = private_mb(), bytes_read()
    dataset = StreamingDataset(sys.argv[1], shuffle=True, sample_info=True, rank=3, world_size=4)
    assert len(dataset) == 2_500_000_000 and dataset[2**33 + 7]["n"] == (2**33 + 7) % 50_000 % 256
    loader = StreamingDataLoader(dataset, 64).skip(30_000_000)
    opened = iter(loader)
    next(opened)
    state = loader.state_dict()
    expected = next(opened)
    assert state["sample_in_epoch"] > 2**32
    assert (expected["n"] == expected["_id"] % 50_000 % 256).all()
    loader.load_state_dict(state)
    assert next(iter(loader))["_id"].equal(expected["_id"])
    print(json.dumps([private_mb() - before, bytes_read() - read]))
    """
    megabytes, read = json.loads(run(MEASURING + program, huge))
    assert megabytes < 100
    assert read < 1.1 * (huge / "index.json").stat().st_size


def test_four_ranks_fetch_the_index_of_a_billion_samples_once(store, bucket):
    backdate(write_huge(bucket / "d", 24_000))
    loaders = rank_loaders(functools.partial(StreamingDataset, "s3://bucket/d", shuffle=True), 4, 8)
    assert [len(next(iter(loader))["n"]) for loader in loaders] == [8] * 4
    assert loaders[0].dataset.size == 1_200_000_000
    sent = sum(request.sent for request in store.requests if request.path.endswith("index.json"))
    assert sent == (bucket / "d/index.json").stat().st_size


def test_workers_stay_small_and_flat(run, huge):
    program = """
    dataset = StreamingDataset(sys.argv[1], shuffle=True, shuffle_block_size=500)
    rank = private_mb()
    for workers in (1, 4):
        loader = DataLoader(dataset, 1000, num_workers=workers, collate_fn=private_mb)
        sizes = list(itertools.islice(loader, 300 * workers))
        assert max(sizes) - rank < 30 and max(sizes) - max(sizes[: 250 * workers]) < 2, sizes
    """
    run(MEASURING + program, huge)


def test_memory_levels_off_over_many_shards(run, tmp_path):
    directory = write_numbered(tmp_path / "d", 10_000, 20, width=256)
    program = """
    dataset = StreamingDataset(sys.argv[1], shuffle=True)
    loader = DataLoader(dataset, 100, num_workers=3, collate_fn=private_mb, persistent_workers=True)
    print(json.dumps([max(loader) for _ in range(3)]))
    """
    first, _, last = json.loads(run(MEASURING + program, directory))
    assert last - first < 3
    assert len(ids(StreamingDataLoader(StreamingDataset(directory), 100))) == 10_000
