"""The promises under random combinations of features. Whatever is not drawn has its default."""

import functools
import gzip
import io
import itertools
import json
import math
import os
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from support import write
from torch.utils.data import DataLoader

from shmstream import (
    CombinedStreamingDataset,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
    train_test_split,
)

EXAMPLES = 3000 if os.environ.get("SOAK") else 60
# Each stream's documents in each of its files.
FILES = [[5, 61, 23], [40, 1]]
GLOBAL_BATCH = 12
ENDLESS_STEPS = 9


def document(number):
    """Every token is unique and names its document, so packed rows can be checked too."""
    return np.arange(1 + number * 7 % 11) + 100 * number + 1


def as_mds(path, files, **options):
    samples = ({"npy": tokens} for tokens in itertools.chain(*files))
    write(path, {"npy": "ndarray:int64"}, samples, size_limit=1500, **options)


def as_parquet(path, files):
    for number, documents in enumerate(files):
        pq.write_table(pa.table({"npy": documents}), path / f"{number}.parquet", row_group_size=9)


def as_json_lines(path, files):
    for number, documents in enumerate(files):
        text = "".join(json.dumps({"npy": tokens.tolist()}) + "\n" for tokens in documents)
        (path / f"{number}.jsonl.gz").write_bytes(gzip.compress(text.encode()))


def as_tar(path, files):
    for number, documents in enumerate(files):
        with tarfile.open(path / f"{number}.tar", "w") as archive:
            for tokens in documents:
                np.save(file := io.BytesIO(), tokens)
                member = tarfile.TarInfo(f"{tokens[0]}.npy")
                member.size = file.tell()
                archive.addfile(member, io.BytesIO(file.getvalue()))


FORMATS = {
    "mds": as_mds,
    "zstd": functools.partial(as_mds, compression="zstd"),
    "parquet": as_parquet,
    "jsonl": as_json_lines,
    "tar": as_tar,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for (name, save), (stream, sizes) in itertools.product(FORMATS.items(), enumerate(FILES)):
        documents = map(document, itertools.count(1000 * stream))
        (root / f"{name}{stream}").mkdir()
        save(root / f"{name}{stream}", [list(itertools.islice(documents, n)) for n in sizes])
    return root


def unchanged(sample):
    return sample


def build(root, case, **ranks):
    options = {"columns": ["npy"], "ragged": "pad"} | case["options"] | ranks
    paths = [root / f"{name}{stream}" for stream, name in enumerate(case["formats"])]
    weights = case["weights"] and case["weights"][: len(paths)]
    if case["is_combined"]:
        parts = [StreamingDataset(path, **options) for path in paths]
        dataset = CombinedStreamingDataset(parts, weights=weights)
    else:
        shares = zip(paths, weights or [None] * len(paths), strict=True)
        streams = [Stream(local=path, proportion=share) for path, share in shares]
        dataset = StreamingDataset(streams=streams, **options)
    if case["subset"] == "split":
        return train_test_split(dataset, [0.7, 0.3])[0]
    return dataset if case["subset"] is None else dataset.subset(case["subset"])


def loaders_of(root, case, topology, state=None):
    world_size, kind, workers = topology
    loaders = []
    for rank in range(world_size):
        dataset = build(root, case, rank=rank, world_size=world_size)
        size, collate = GLOBAL_BATCH // world_size, dataset.collate
        loaders.append(kind(dataset, size, num_workers=workers, collate_fn=collate))
        if state is not None:
            holder(loaders[-1]).load_state_dict(json.loads(json.dumps(state)))
    return loaders


def holder(loader):
    return loader if isinstance(loader, StreamingDataLoader) else loader.dataset


def rows_of(batch):
    rows = zip(batch["npy"].tolist(), batch["npy_lengths"].tolist(), strict=True)
    return [tuple(row[:length]) for row, length in rows]


def read(loaders, steps=None):
    """The rows of each step, from all ranks together."""
    ranks = [list(map(rows_of, itertools.islice(loader, steps))) for loader in loaders]
    if loaders[0].dataset.tail != "exact":
        assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    return [sorted(sum(step, [])) for step in itertools.zip_longest(*ranks, fillvalue=[])]


OPTIONS = {
    "shuffle": st.just(True),
    "pack": st.sampled_from([5, 16]),
    "tail": st.sampled_from(["drop", "exact"]),
    "epoch_size": st.sampled_from([50, 300, math.inf]),
    "transform": st.just(unchanged),
}
CASES = st.fixed_dictionaries(
    {
        # A tar's arrays have no stated type, so they share a batch only with each other.
        "formats": st.lists(st.sampled_from(list(FORMATS)), min_size=1, max_size=2).filter(
            lambda names: names.count("tar") in (0, len(names))
        ),
        "is_combined": st.booleans(),
        "weights": st.sampled_from([None, [1, 1], [0.8, 0.2]]),
        "subset": st.sampled_from([None, "split", slice(3, None, 2), [*range(80, 10, -1)]]),
        "options": st.fixed_dictionaries({}, optional=OPTIONS),
    }
)
TOPOLOGIES = st.tuples(
    st.sampled_from([1, 2, 3]),
    st.sampled_from([StreamingDataLoader, DataLoader]),
    st.sampled_from([0, 0, 1, 2]),
)


@seed(int(os.environ.get("SEED", 0)))
@settings(max_examples=EXAMPLES)
@given(CASES, TOPOLOGIES, TOPOLOGIES, st.integers(0, 30))
def test_any_combination_keeps_the_promises(root, case, before, after, stop):
    options = case["options"]
    is_endless = options.get("epoch_size") == math.inf
    # A mixture of datasets says that it refuses these.
    assume(not (case["is_combined"] and (is_endless or options.keys() >= {"pack", "transform"})))
    (alone,) = loaders_of(root, case, (1, StreamingDataLoader, 0))
    steps = ENDLESS_STEPS if is_endless else None
    epochs = [read([alone], steps), read([alone], steps)]
    assume(epochs[0])
    check_content(alone, case, sum(epochs[0], []))

    stop %= len(epochs[0])
    saving = loaders_of(root, case, before)
    seen = read(saving, stop)
    states = [holder(loader).state_dict() for loader in saving]
    assert states == states[:1] * len(states)
    resumed = loaders_of(root, case, after, states[-1])
    seen += read(resumed, steps and steps - stop)
    later = read(resumed, steps)
    if is_endless and stop == ENDLESS_STEPS - 1 and after[1] is StreamingDataLoader:
        # That one batch was a look, which is free.
        epochs[1] = [epochs[0][-1], *epochs[1][:-1]]
    for found, expected in [(seen, epochs[0]), (later, epochs[1])]:
        assert found[:-1] == expected[:-1]
        # Only padding may be added, in the last step.
        assert set(found[-1]) == set(expected[-1])
        assert 0 <= len(found[-1]) - len(expected[-1]) < (1 if "tail" in options else after[0])
    assert is_endless or len(alone) == len(resumed[0]) == len(later)


def check_content(loader, case, rows):
    """The tokens are the dataset's own, and none is repeated before its stream is used up."""
    stored = [loader.dataset[n]["npy"].tolist() for n in range(loader.dataset.size)]
    assert all(tokens == document(tokens[0] // 100).tolist() for tokens in stored)
    assert "pack" in case["options"] or set(rows) <= set(map(tuple, stored))
    counts, tokens = Counter(itertools.chain(*rows)), set(itertools.chain(*stored))
    assert counts.keys() <= tokens
    for _, of_stream in itertools.groupby(sorted(tokens), lambda token: token // 100_000):
        times = [counts[token] for token in of_stream]
        assert max(times) - min(times) <= 1
    options = case["options"]
    if not (case["weights"] or "epoch_size" in options or options.get("tail") == "drop"):
        assert counts == Counter(tokens)
