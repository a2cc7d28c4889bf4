"""Everything that decides which samples one process reads in one pass."""

from typing import NamedTuple


class Plan(NamedTuple):
    shuffle: str  # "off", "windows" or "global"
    block_size: int | None
    seed: int
    epoch: int
    lanes: int
    tail: str
    rank: int
    world_size: int
    local_ranks: int
    batch_size: int
    worker: int
    workers: int
    # The rank's samples go to its workers in turns of this many.
    turn_len: int
