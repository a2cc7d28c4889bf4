"""Which rank this process is, and which processes share its memory."""

import os
import secrets
from pathlib import PurePath
from typing import NamedTuple

import torch.distributed as dist

from shmstream._arguments import integer
from shmstream.errors import ConfigError

_PRIVATE_TOKEN = secrets.token_hex(16)


class Ranks(NamedTuple):
    rank: int
    world_size: int
    # Only divides CPUs and memory, so a guess will do.
    local_ranks: int


class Job(NamedTuple):
    """A wrong guess about who forms a job costs memory, never correctness."""

    label: str
    token: str


def explicit_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ConfigError("pass both rank and world_size, or neither")
    world_size = integer("world_size", world_size, 1)
    return integer("rank", rank, 0, world_size - 1), world_size


def resolve_ranks(explicit: tuple[int, int] | None) -> Ranks:
    """From the arguments, else the process group, else torchrun's variables."""
    rank, world_size = explicit or _from_group() or _from_variables()
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    guess = int(local_ranks) if local_ranks.isdecimal() else min(world_size, 8)
    return Ranks(rank, world_size, min(max(guess, 1), world_size))


def _from_group() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def _from_variables() -> tuple[int, int]:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    found = {name: value for name in names if (value := os.environ.get(name))}
    if "RANK" in found and "WORLD_SIZE" in found:
        world_size = _number("WORLD_SIZE", found, 1, 2**31 - 1)
        return _number("RANK", found, 0, world_size - 1), world_size
    if found and found.get("WORLD_SIZE") != "1":
        seen = ", ".join(f"{name}={value}" for name, value in found.items())
        missing = " and ".join(name for name in names[:2] if name not in found)
        raise ConfigError(
            f"cannot tell this process's rank: the environment has {seen} but not {missing}. "
            "Initialise the process group first, or pass rank= and world_size= to the dataset."
        )
    return 0, 1


def _number(name: str, found: dict[str, str], least: int, most: int) -> int:
    text = found[name].strip()
    return integer(f"the variable {name}", int(text) if text.isdecimal() else text, least, most)


def resolve_job(job_id: str | None) -> Job:
    """Needs no rank, so that indexing works before a launcher has finished setting up."""
    if job_id := job_id or os.environ.get("SHMSTREAM_JOB_ID"):
        return Job(job_id, job_id)
    # <random directory of the agent>/<attempt>/<local rank>/error.json
    attempt = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if attempt.name.startswith("attempt_"):
        return Job("torchrun", str(attempt))
    group = _from_group()
    is_one_of_several = group[1] > 1 if group else os.environ.get("WORLD_SIZE", "1") != "1"
    if not is_one_of_several:
        return Job("process", _PRIVATE_TOKEN)
    # Containers can share /dev/shm while their ports and process ids repeat.
    if port := os.environ.get("MASTER_PORT"):
        endpoint = f"{os.environ.get('MASTER_ADDR')}:{port}"
        return Job(f"port{port}", f"{endpoint} {os.readlink('/proc/self/ns/net')}")
    return Job(f"parent{os.getppid()}", os.readlink("/proc/self/ns/pid"))
