"""What a process's environment says about its rank and its job. Needs no torch.

Variables are inherited, so an outer launcher's are still there under an inner one. Each answer
comes from one family, the innermost, and families are never mixed.
"""

import os
import secrets
from pathlib import PurePath
from typing import NamedTuple

from shmstream._cluster import _slurm
from shmstream._util._variables import count, number
from shmstream.errors import ConfigError

_PRIVATE_TOKEN = secrets.token_hex(16)
_REMEDY = "Initialise the process group first, or pass rank= and world_size= to the dataset."


class Job(NamedTuple):
    """A wrong guess about who forms a job costs memory, never correctness."""

    label: str
    token: str
    # Whether a launcher vouches that these processes are one run.
    is_certain: bool = False


class Finding(NamedTuple):
    rank: int
    world_size: int
    evidence: str


def _show(*names: str) -> str:
    return ", ".join(f"{name}={os.environ[name]}" for name in names if os.environ.get(name))


def _has(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


def _unclear(evidence: str, problem: str) -> ConfigError:
    return ConfigError(f"cannot tell this process's rank from {evidence}: {problem}. {_REMEDY}")


def _pair(rank_name: str, size_name: str) -> Finding | None:
    evidence = _show(rank_name, size_name)
    if not evidence:
        return None
    if not _has(rank_name, size_name):
        raise _unclear(evidence, f"{size_name if _has(rank_name) else rank_name} is missing")
    world_size = number(size_name, 1)
    return Finding(number(rank_name, 0, world_size - 1), world_size, evidence)


def _from_mpi() -> Finding | None:
    # srun can set the PMI variables too, but only MPI's own launcher sets a local rank.
    is_pmi = _has("MPI_LOCALRANKID") or not _slurm.is_step()
    return _pair("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") or (
        _pair("PMI_RANK", "PMI_SIZE") if is_pmi else None
    )


def _from_slurm() -> Finding | None:
    return _pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if _slurm.is_step() else None


def _check_standard(found: Finding) -> None:
    """torchrun, DeepSpeed, Ray Train, Composer and the like."""
    if count("LOCAL_RANK") > found.rank or count("LOCAL_WORLD_SIZE") > found.world_size:
        evidence = _show("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        raise _unclear(evidence, "they contradict each other")
    if not _has("LOCAL_RANK"):
        if count("PET_NPROC_PER_NODE") > 1:
            evidence = _show("RANK", "WORLD_SIZE", "PET_NPROC_PER_NODE")
            raise _unclear(evidence, "RANK counts pods, and torchrun has not been run")
        # As when a batch script exports RANK=$SLURM_PROCID before srun.
        outer = _from_mpi() or _from_slurm()
        if outer and outer.world_size == found.world_size and outer.rank != found.rank:
            raise _unclear(f"{found.evidence}, {outer.evidence}", "they contradict each other")


def _from_lightning() -> Finding:
    is_first_node = _has("LOCAL_RANK", "WORLD_SIZE") and number("NODE_RANK", 0) == 0
    if is_first_node and (found := _pair("LOCAL_RANK", "WORLD_SIZE")):
        return found
    raise _unclear(_show("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"), "RANK is missing")


def _check_alone() -> None:
    hosts = os.environ.get("SM_HOSTS", "")
    several = [name for name in ("LOCAL_WORLD_SIZE", "PET_NNODES") if count(name) > 1]
    several += ["SM_HOSTS"] if "," in hosts else []
    if several:
        raise _unclear(_show(*several), "there are several processes, but RANK is missing")


def find_rank(is_reading: bool) -> Finding:
    """The rank when there is no process group. For a length, all ranks must answer alike."""
    if _has("RANK") and (found := _pair("RANK", "WORLD_SIZE")):
        _check_standard(found)
        return found
    if _has("NODE_RANK") and (_has("LOCAL_RANK") or _has("WORLD_SIZE")):
        if is_reading:
            return _from_lightning()
        # Until its group exists, Lightning's first process has no variables, unlike its children.
        return _from_slurm() or Finding(0, 1, "no process group yet")
    if found := _from_mpi():
        return found
    found = _from_slurm()
    if found and found.world_size > 1:
        if is_reading:
            raise ConfigError(
                f"Slurm's tasks ({found.evidence}) may be one job or separate runs. For one job, "
                "initialise the process group first, or pass rank= and world_size= to the dataset. "
                "For separate runs, pass rank=0, world_size=1."
            )
        return found
    if (evidence := _show("LOCAL_RANK", "WORLD_SIZE")) and count("WORLD_SIZE") != 1:
        raise _unclear(evidence, "RANK is missing")
    _check_alone()
    return found or Finding(0, 1, "no launcher")


def count_local_ranks(world_size: int) -> int:
    """Only divides CPUs and memory, so a guess will do."""
    return stated_local_ranks(world_size) or min(8, world_size)


def stated_local_ranks(world_size: int) -> int:
    """0 if the launcher does not say."""
    names = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    stated = next(filter(None, map(count, names)), 0)
    if not stated and count("SLURM_STEP_NUM_TASKS") == world_size:
        stated = _slurm.tasks_on_node() or 0
    return min(stated, world_size)


def is_under_torchrun() -> bool:
    return _has("TORCHELASTIC_RUN_ID")


def is_under_mpi() -> bool:
    return _has("OMPI_COMM_WORLD_LOCAL_RANK") or _has("MPI_LOCALRANKID")


def find_local_rank() -> int:
    """Its place among the node's ranks. It chooses a GPU, never any data."""
    names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]
    names += ["SLURM_LOCALID"] if _slurm.is_step() else []
    return next((count(name) for name in names if _has(name)), 0)


def find_job() -> Job:
    return named_job(None) or find_launched_job(None)


def named_job(job_id: str | None) -> Job | None:
    job_id = job_id or os.environ.get("SHMSTREAM_JOB_ID")
    return Job(job_id, job_id) if job_id else None


def find_launched_job(group_size: int | None) -> Job:
    """Needs no rank, so that indexing works before a launcher has finished setting up."""
    # <random directory of the agent>/<attempt>/<local rank>/error.json
    attempt = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if attempt.name.startswith("attempt_"):
        return Job("torchrun", str(attempt), is_certain=True)
    is_standard = (group_size or count("WORLD_SIZE")) > 1
    # Containers can share /dev/shm while their ports and process ids repeat.
    if is_standard and _has("MASTER_PORT"):
        endpoint = _show("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
        return Job(f"port{os.environ['MASTER_PORT']}", endpoint + os.readlink("/proc/self/ns/net"))
    if count("OMPI_COMM_WORLD_SIZE") > 1 and _has("PMIX_NAMESPACE"):
        return Job("mpi", os.environ["PMIX_NAMESPACE"], is_certain=True)
    if _slurm.is_step() and count("SLURM_STEP_NUM_TASKS") > 1:
        step = _show("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
        return Job(f"slurm{os.environ.get('SLURM_JOB_ID', '')}", step, is_certain=True)
    if is_standard or count("OMPI_COMM_WORLD_SIZE") > 1 or count("PMI_SIZE") > 1:
        return Job(f"parent{os.getppid()}", os.readlink("/proc/self/ns/pid"))
    return private_job()


def private_job() -> Job:
    """This process and its workers."""
    return Job("process", _PRIVATE_TOKEN)
