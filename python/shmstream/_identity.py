"""Which rank this process is, and which processes share its memory."""

from typing import NamedTuple

import torch.distributed as dist

from shmstream import _accelerate, _launchers
from shmstream._arguments import integer
from shmstream._launchers import Job
from shmstream.errors import ConfigError


class Ranks(NamedTuple):
    rank: int
    world_size: int
    local_ranks: int


def explicit_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ConfigError("pass both rank and world_size, or neither")
    world_size = integer("world_size", world_size, 1)
    return integer("rank", rank, 0, world_size - 1), world_size


def resolve_ranks(explicit: tuple[int, int] | None, is_reading: bool) -> Ranks:
    """From the arguments, else the process group, else the launcher's variables."""
    if _accelerate.is_dispatching(explicit):
        return Ranks(0, 1, 1)
    rank, world_size = explicit or _from_group() or _launchers.find_rank(is_reading)[:2]
    return Ranks(rank, world_size, _launchers.count_local_ranks(world_size))


def resolve_job(job_id: str | None) -> Job:
    group = _from_group()
    return _launchers.find_job(job_id, None if group is None else group[1])


def _from_group() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None
