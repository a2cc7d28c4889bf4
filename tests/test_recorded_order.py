"""Stored checkpoints depend on the order, so a failure here is never fixed by recording again.

`python tests/test_recorded_order.py` records only the cases of the latest version that have no
record yet.
"""

import itertools
import json
import math
import tempfile
from pathlib import Path

import pytest
from support import batch_ids, shuffled_mixture, write_numbered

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


def recorded(version):
    return json.loads(RECORDS[version].read_text()) if RECORDS[version].exists() else {}


@pytest.mark.parametrize(("version", "name"), [(n, name) for n in RECORDS for name in recorded(n)])
def test_the_order_is_as_recorded(recorded_sources, version, name):
    expected = recorded(version)[name]
    assert read_on(recorded_sources, CASES[name], expected["state"]) == expected["later"]
    found = record(recorded_sources, CASES[name], version)
    assert (found["first"], found["later"]) == (expected["first"], expected["later"])
    # A state may have been recorded in an older form. Loading it must give today's.
    resumed = loader(recorded_sources, **CASES[name])
    resumed.load_state_dict(expected["state"])
    assert resumed.state_dict() == found["state"]


if __name__ == "__main__":
    latest = max(RECORDS)
    with tempfile.TemporaryDirectory() as scratch:
        written = write_sources(Path(scratch))
        records = {name: record(written, case, latest) for name, case in CASES.items()}
    records |= recorded(latest)
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in records.items())
    RECORDS[latest].write_text("{\n" + ",\n".join(lines) + "\n}\n")
