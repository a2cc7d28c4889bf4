"""Time and memory from building a dataset to its first batch, with the library already imported."""

import statistics
import time
from pathlib import Path

import pytest
from waits import in_new_process
from workloads import Workload, linked_copies

SHARD = Workload("ids", 100_000, 256, {"id": "int"}, lambda _, number: {"id": number})
ROUNDS = 5


def _private_megabytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def _first_batch(library, path, state):
    module = __import__(library)
    dataset_class, loader_class = module.StreamingDataset, module.StreamingDataLoader
    megabytes, started = _private_megabytes(), time.perf_counter()
    loader = loader_class(dataset_class(path, shuffle=True), batch_size=SHARD.batch_size)
    if state is not None:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    seconds, megabytes = time.perf_counter() - started, _private_megabytes() - megabytes
    if state is not None:
        return seconds, megabytes, state
    if library == "shmstream":
        return seconds, megabytes, loader.skip(len(loader) // 2).state_dict()
    # LitData cannot skip, but its state is a count.
    return (
        seconds,
        megabytes,
        loader.state_dict() | {"num_samples_yielded": len(loader) // 2 * SHARD.batch_size},
    )


@pytest.mark.parametrize("shards", [1000, 100_000], ids=["1e8", "1e10"])
def test_startup(report, shards):
    medians = {}
    for library, layout in [("shmstream", "mds"), ("litdata", "litdata")]:
        path = str(linked_copies(SHARD, layout, shards))
        state = in_new_process(_first_batch, library, path, None)[2]
        for case, loaded in [("start", None), ("resume", state)]:
            runs = [in_new_process(_first_batch, library, path, loaded)[:2] for _ in range(ROUNDS)]
            medians[library, case] = [statistics.median(each) for each in zip(*runs, strict=True)]
    for (library, case), (seconds, megabytes) in medians.items():
        samples = shards * SHARD.samples
        report(f"{samples:.0e} samples, {case:6} {library:9} {seconds:6.3f} s {megabytes:6.1f} MB")
