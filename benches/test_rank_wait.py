"""The wait per step must not grow with the ranks on a node."""

from dataclasses import replace
from functools import partial

import pytest
from waits import Waits, time_ranks
from workloads import TOKENS

RANKS = [1, 2, 4, 8]
# The same for every case: one epoch of the largest job. Nothing is decoded beforehand.
STEPS = TOKENS.samples // TOKENS.batch_size // max(RANKS)


def _loader(path, batch_size):
    from shmstream import StreamingDataLoader, StreamingDataset

    return StreamingDataLoader(StreamingDataset(path, shuffle=True), batch_size=batch_size)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(
    "workload",
    [TOKENS, replace(TOKENS, compression="zstd", is_cold=True)],
    ids=lambda workload: workload.title,
)
def test_rank_wait(waits, workload, ranks):
    source = workload.directory("mds")
    for file in source.iterdir():
        file.read_bytes()
    by_rank = time_ranks(partial(_loader, source, workload.batch_size), ranks, steps=STEPS)
    assert [len(each) for each in by_rank] == [STEPS] * ranks
    waits[f"{workload.title}, ranks: {ranks}"] = Waits.of(by_rank)
