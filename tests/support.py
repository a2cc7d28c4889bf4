"""Helpers for the tests, and for the programs that they start."""

import functools
import gc
import io
import itertools
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from shmstream import MDSWriter, Stream, StreamingDataLoader, StreamingDataset, _native, merge_index
from shmstream.errors import CollateError

FIXTURES = Path(__file__).parent / "fixtures"
SOURCE_SIZES = [400, 150, 90, 61]


def write(directory, columns, samples, **options):
    with MDSWriter(out=directory, columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return directory


def write_numbered(directory, count, per_shard, width=4, first=0, **options):
    """Sample `n` is `{"id": n, "x": [n, n + 1, ...]}`, so any value can be checked.

    `per_shard` is the samples in each shard, or a list of that for every shard.
    """
    columns = {"id": "int", "x": f"ndarray:int32:{width}"}
    sizes = per_shard if isinstance(per_shard, list) else [per_shard] * -(-count // per_shard)
    numbers = iter(range(first, first + count))
    for part, size in enumerate(sizes):
        taken = itertools.islice(numbers, size)
        samples = ({"id": n, "x": np.arange(n, n + width, dtype=np.int32)} for n in taken)
        write(directory / str(part), columns, samples, size_limit=None, **options)
    merge_index(directory)
    return directory


def batch_ids(loader):
    """The ids in each batch, after checking that every sample is whole."""
    batches = []
    for batch in loader:
        ids, x = batch["id"].numpy(), batch["x"].numpy()
        assert (x == ids[:, None] + np.arange(x.shape[1])).all()
        batches.append(ids.tolist())
    return batches


def ids(loader):
    return [number for batch in batch_ids(loader) for number in batch]


def read(source, batch_size=8, **options):
    """The ids of an epoch."""
    return ids(StreamingDataLoader(StreamingDataset(source, **options), batch_size))


def mixture(directories, key=None, weights=None, **options):
    weighted = [{key: weight} for weight in weights] if key else [{}] * len(directories)
    streams = [
        Stream(local=path, **weight) for path, weight in zip(directories, weighted, strict=True)
    ]
    return StreamingDataset(streams=streams, **options)


# The helpers keep the product's defaults, so a test that wants a shuffle says so.
read_shuffled = functools.partial(read, shuffle=True)
shuffled_mixture = functools.partial(mixture, shuffle=True)


def by_source(seen):
    """How many of the ids are from each directory of the `sources` fixture."""
    found = Counter(number // 1000 for number in seen)
    return [found[source] for source in range(len(SOURCE_SIZES))]


def check_no_early_repeats(seen):
    """Each of the `sources` is used up before any of its samples comes again."""
    for source, size in enumerate(SOURCE_SIZES):
        drawn = [number for number in seen if number // 1000 == source]
        for start in range(0, len(drawn), size):
            assert len(set(drawn[start : start + size])) == len(drawn[start : start + size])


def rank_loaders(make, world_size, batch_size, state=None, **options):
    """Every rank's loader over `make(rank=, world_size=)`, in this process."""
    datasets = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
    loaders = [StreamingDataLoader(dataset, batch_size, **options) for dataset in datasets]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def global_batches(loaders, steps=None):
    """The sorted ids of each step. The ranks must have equally many."""
    ranks = [batch_ids(itertools.islice(loader, steps)) for loader in loaders]
    return [sorted(itertools.chain(*step)) for step in zip(*ranks, strict=True)]


def assert_same(found, expected):
    """Equal in types, structure and values."""
    assert type(found) is type(expected)
    if isinstance(found, dict):
        assert found.keys() == expected.keys()
        assert_same([found[key] for key in expected], list(expected.values()))
    elif isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(found, "getbands"):
        assert (found.mode, found.size, found.tobytes()) == (
            expected.mode,
            expected.size,
            expected.tobytes(),
        )
    elif hasattr(found, "dtype"):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
    else:
        assert found == expected


def check_reads_as(expected, source, **options):
    """By iteration and by id, and in native batches that are what `collate` makes of samples."""
    dataset = StreamingDataset(source, **options)
    assert_same(list(dataset), expected)
    assert_same([dataset[n] for n in (len(expected) - 1, 0)], [expected[-1], expected[0]])
    try:
        batch = dataset.collate(expected[:7])
    except CollateError:
        with pytest.raises(CollateError):
            next(iter(StreamingDataLoader(dataset, 7)))
    else:
        assert_same(next(iter(StreamingDataLoader(dataset, 7))), batch)
    return dataset


def picture(seed, size=(24, 16), mode="RGB", format="JPEG", **options):
    """The bytes of an image file."""
    import PIL.Image

    pixels = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    image = PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BICUBIC).convert(mode)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def check_complete(ranks, count):
    """The ranks' ids are equally many, and together all of them."""
    assert {len(seen) for seen in ranks} == {-(-count // len(ranks))}
    assert {number for seen in ranks for number in seen} == set(range(count))


def check_training(report, world_size, epochs=2):
    """Of `training.py` on the `uneven` fixture."""
    result = json.loads(report)
    assert len(result["ranks"]) == world_size
    orders = list(zip(*result["ranks"], strict=True))
    assert len(set(map(str, orders))) == epochs
    for epoch in orders:
        check_complete(epoch, 557)
    assert result["decodes"] == 3


def reports(directory, world_size=2):
    return [json.loads((directory / f"rank{n}.json").read_text()) for n in range(world_size)]


def check_fit(directory, world_size=2):
    """Of `fitting.py` on the `data` fixture."""
    ranks = reports(directory, world_size)
    assert len({rank["early_len"] for rank in ranks}) == 1
    assert ranks[0]["train0"] != ranks[0]["train1"]
    for epoch in range(2):
        check_complete([rank[f"train{epoch}"] for rank in ranks], 101)
        check_complete([rank[f"val{epoch}"] for rank in ranks], 37)


def write_huge(directory, shards, per_shard=50_000):
    """An index of many shards that are all one file, of one-byte samples."""
    write(directory, {"n": "uint8"}, ({"n": n % 256} for n in range(per_shard)), size_limit=None)
    edit_index(directory, lambda entries: entries.extend(entries * (shards - 1)))
    return directory


def edit_index(directory, change):
    path = directory / "index.json"
    index = json.loads(path.read_text())
    change(index["shards"])
    path.write_text(json.dumps(index))


def regions():
    return _native.scan_jobs(remove_dead=False)["regions"]


def decodes():
    return sum(region["decodes"] for region in regions())


def bytes_read():
    # A worker of an earlier test adds its count when it is collected.
    gc.collect()
    return int(Path("/proc/self/io").read_text().split()[1])


def leftovers(*roots):
    return [path for root in roots if root.exists() for path in root.rglob("*")]


def command(*arguments):
    """Runs `shmstream`, which must succeed, and returns what it printed."""
    script = Path(sys.executable).with_name("shmstream")
    return subprocess.run(
        [script, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def after_mounting(arguments):
    """A command prefix that mounts something in a namespace of its own."""
    script = f'mount {arguments} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot mount this file system")
    return prefix


def wait_until(condition, pause=0.001):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result
