"""Everything that decides which samples one process reads in one pass, as the core takes it."""

from typing import NamedTuple

from shmstream._native import Selection


class StreamPlan(NamedTuple):
    selection: Selection
    number: int
    weight: int
    round_len: int
    round: int
    offset: int
    shape: list[int]
    later_shape: list[int]
    # Goes into the random choices for its images.
    salt: int


class OrderPlan(NamedTuple):
    version: int
    streams: list[StreamPlan]
    is_shuffled: bool
    seed: int
    lanes: int
    turn_len: int
    is_chained: bool
    start: int
    end: int


class Plan(NamedTuple):
    order: OrderPlan
    # The next epoch's, whose first shards are made ready near the end.
    following: OrderPlan | None
    tail: str
    rank: int
    world_size: int
    local_ranks: int
    distinct_local_ranks: int
    threads: int
    batch_size: int
    worker: int
    workers: int
    # The rank's samples go to its workers in turns of this many.
    turn_len: int
    skipped: int
