"""Stored checkpoints depend on the order, so a failure here is never fixed by recording again.

`python tests/test_recorded_order.py` records only the cases of the latest version that have no
record yet.
"""

import itertools
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import batch_ids, edit_index, shuffled_mixture, write, write_numbered

from shmstream import StreamingDataLoader, train_test_split

RECORDS = {n: Path(__file__).with_name(f"recorded-order-v{n}.json") for n in (1, 2)}
SHARDS = [[7, 30, 1, 12] * 12, [20] * 9, [33]]
MIXED = {"key": "proportion", "weights": [0.6, 0.3, 0.1], "epoch_size": 240}
CASES = {
    "default": {"streams": 1},
    "unshuffled": {"shuffle": False},
    "naive": {"streams": 1, "shuffle_algo": "naive", "shuffle_seed": 2**64 - 1},
    "windows": {"streams": 1, "num_canonical_nodes": 3, "shuffle_block_size": 17},
    "by size": {},
    "proportions": MIXED,
    "new weights": MIXED | {"resumed": {"weights": [1, 2, 3]}},
    "fixed": {"key": "repeat", "weights": [0.2, 1, 2.5], "sampling_method": "fixed"},
    "endless": MIXED | {"epoch_size": math.inf},
    "stratified": MIXED | {"batching_method": "stratified"},
    "per_stream": MIXED | {"batching_method": "per_stream"},
    "device_per_stream": MIXED | {"batching_method": "device_per_stream"},
    "split": {"narrow": lambda dataset: train_test_split(dataset, [0.3, 0.4])[1]},
    "subset": {
        "narrow": lambda dataset: dataset.subset(range(9, 800, 2)).subset([*range(300, 5, -1)])
    },
}
# Of data that is large enough for strands, and for lanes to share shards. Each has its shards.
LARGE_RECORDS = Path(__file__).with_name("recorded-strands-v2.json")
LARGE_CASES = {
    "many windows": (20_000, {}),
    "one window": (2500, {}),
    "shared shards": (200, {}),
    "many lanes": (2500, {"num_canonical_nodes": 96}),
    "few shards": (12, {}),
    "mixture": (2500, {"streams": 3, "key": "proportion", "weights": [90, 9, 1]}),
    "split": (200, {"narrow": lambda dataset: train_test_split(dataset, [0.9])[0]}),
    "packed": (200, {"pack": 2048}),
}


def write_sources(root):
    # Without hashes, so that the records do not depend on the writer's defaults.
    return [
        write_numbered(root / str(n), sum(sizes), sizes, first=1000 * n, hashes=[])
        for n, sizes in enumerate(SHARDS)
    ]


def loader(sources, streams=3, narrow=lambda dataset: dataset, resumed=None, **options):
    return StreamingDataLoader(
        narrow(shuffled_mixture(sources[:streams], rank=1, world_size=3, **options)), 4
    )


def read_on(sources, case, state):
    """Some batches of the state's epoch, and of later ones."""
    resumed = loader(sources, **case | case.get("resumed", {}))
    resumed.load_state_dict(state)
    return [batch_ids(itertools.islice(resumed.skip(steps), 3)) for steps in (0, 12, 1000)]


def record(sources, case, version):
    saving = loader(sources, **case, order_version=version)
    first = batch_ids(itertools.islice(saving, 2))
    state = saving.skip(70).state_dict()
    return {"first": first, "state": state, "later": read_on(sources, case, state)}


@pytest.fixture(scope="module")
def recorded_sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("version", RECORDS)
def test_the_order_is_as_recorded(recorded_sources, version, name):
    expected = json.loads(RECORDS[version].read_text())[name]
    assert read_on(recorded_sources, CASES[name], expected["state"]) == expected["later"]
    found = record(recorded_sources, CASES[name], version)
    assert (found["first"], found["later"]) == (expected["first"], expected["later"])
    # A state may have been recorded in an older form. Loading it must give today's.
    resumed = loader(recorded_sources, **CASES[name])
    resumed.load_state_dict(expected["state"])
    assert resumed.state_dict() == found["state"]


def record_large(root, name):
    shards, case = LARGE_CASES[name]
    documents = ({"x": np.full(1 + n * 37 % 4000, n, np.int32)} for n in range(500))
    write(root, {"x": "ndarray:int32"}, documents, size_limit=None, hashes=[])
    edit_index(root, lambda entries: entries.extend(entries * (shards - 1)))
    (root / "lengths.npz").unlink(missing_ok=True)
    options = {"streams": 1, "sample_info": True} | ({} if "pack" in case else {"ragged": "pad"})
    reading = loader([root] * 3, **options | case)
    steps = (0, len(reading) // 2, len(reading))
    batches = [next(iter(reading.skip(each))) for each in steps]
    return [[*batch["_id"].tolist(), int(batch["x"].sum())] for batch in batches]


@pytest.mark.parametrize("name", LARGE_CASES)
def test_the_order_of_large_data_is_as_recorded(tmp_path, name):
    assert record_large(tmp_path, name) == json.loads(LARGE_RECORDS.read_text())[name]


def add_records(path, records):
    records |= json.loads(path.read_text()) if path.exists() else {}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in records.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    latest = max(RECORDS)
    with tempfile.TemporaryDirectory() as scratch:
        written = write_sources(Path(scratch))
        records = {name: record(written, case, latest) for name, case in CASES.items()}
        large = {name: record_large(Path(scratch, name), name) for name in LARGE_CASES}
    add_records(RECORDS[latest], records)
    add_records(LARGE_RECORDS, large)
