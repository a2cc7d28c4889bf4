"""Slurm's variables, and the mistakes that they show."""

import os
import re

from shmstream._util._variables import count

# Batch and interactive steps have ids from here up, which may also print as negative.
_FIRST_RESERVED_STEP = 0xFFFF_FFF0


def is_step() -> bool:
    """Whether `srun` started this process. A batch script has task variables too."""
    is_real = 0 <= count("SLURM_STEP_ID", otherwise=-1) < _FIRST_RESERVED_STEP
    return is_real and "SLURM_STEP_NUM_TASKS" in os.environ


def tasks_on_node() -> int | None:
    """From a list such as "2(x3),1"."""
    name = "SLURM_STEP_TASKS_PER_NODE" if is_step() else "SLURM_TASKS_PER_NODE"
    nodes_to_pass = count("SLURM_NODEID")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, "")):
        nodes_to_pass -= int(repeats or 1)
        if nodes_to_pass < 0:
            return int(tasks)
    return None


def binds_ranks(cpus: int, local_ranks: int, world_size: int) -> bool:
    """Whether each rank is a task, and the node's allocation has that many CPUs for every one."""
    return (
        count("SLURM_STEP_NUM_TASKS", otherwise=world_size) == world_size
        and count("SLURM_CPUS_ON_NODE") >= cpus * local_ranks
        and os.environ.get("SLURM_CPU_BIND_TYPE") != "none"
    )


def _has_inner_launcher() -> bool:
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
    return any(name in os.environ for name in names)


def gpu_mismatch() -> str | None:
    tasks, gpus = tasks_on_node(), count("SLURM_GPUS_ON_NODE")
    if _has_inner_launcher() or gpus < 2 or tasks in (None, gpus):
        return None
    return (
        f"Slurm runs {tasks} task(s) on this node for its {gpus} GPUs. A trainer that expects one "
        f"task per GPU, as Lightning does, will hang: use --ntasks-per-node={gpus} with srun, or "
        "start torchrun in each task."
    )


def missing_srun() -> str | None:
    tasks = count("SLURM_NTASKS")
    if is_step() or _has_inner_launcher() or tasks < 2:
        return None
    return (
        f"Slurm allocated {tasks} tasks, but this is the batch script's single process: "
        "put srun before the command."
    )
