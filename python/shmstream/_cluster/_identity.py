"""Which rank this process is, and which processes share its memory."""

from typing import Any, NamedTuple, Self

import torch.distributed as dist

from shmstream._cluster import _cpus, _launchers
from shmstream._cluster._launchers import Job
from shmstream._util._arguments import integer, shown
from shmstream.errors import ConfigError


class Ranks(NamedTuple):
    # Among those that read different samples.
    rank: int
    world_size: int
    # These two count replicas too.
    local_ranks: int
    everyone: int
    # Where the rank was found.
    evidence: str
    # How many of this rank's batches make a step, when it reads for the others.
    merged: int = 1
    # Its share of the node's CPUs, and the threads that the user chose. Known only for reading.
    cpus: int = 1
    threads: int | None = None

    @property
    def distinct_local_ranks(self) -> int:
        """How many on this node are known to read different samples."""
        stated = _launchers.stated_local_ranks(self.everyone)
        return max(stated * self.world_size // self.everyone, 1)


class Identity(NamedTuple):
    """What the dataset was told about its rank and job. The rest is found when it is needed."""

    explicit: tuple[int, int] | None = None
    # The members of the data-parallel group, by their rank in the default group.
    members: list[int] | None = None
    replication: int = 1
    job_id: str | None = None

    @classmethod
    def of(
        cls,
        rank: int | None,
        world_size: int | None,
        process_group: Any,
        replication: int | None,
        job_id: str | None,
    ) -> Self:
        explicit, members = None, None
        if (rank is None) != (world_size is None):
            raise ConfigError("pass both rank and world_size, or neither")
        if rank is not None and process_group is not None:
            raise ConfigError("pass process_group, or rank and world_size, not both")
        if rank is not None:
            world_size = integer("world_size", world_size, 1)
            explicit = integer("rank", rank, 0, world_size - 1), world_size
        elif process_group is not None:
            members = _members(process_group)
            explicit = members.index(dist.get_rank()), len(members)
        replication = 1 if replication is None else integer("replication", replication, 1)
        identity = cls(explicit, members, replication, None if job_id is None else str(job_id))
        if explicit is not None:
            identity._check_replication(explicit[1])
        return identity

    def ranks(self, is_reading: bool, merged: int | None) -> Ranks:
        """From the arguments, else the process group, else the launcher's variables."""
        ranks = self._find_ranks(is_reading) if merged is None else self._for_all_ranks(merged)
        if not is_reading:
            return ranks
        cpus = _cpus.find_share(ranks.local_ranks, ranks.everyone).cpus
        return ranks._replace(cpus=cpus, threads=_cpus.chosen_threads())

    def _for_all_ranks(self, merged: int) -> Ranks:
        """Of a rank that reads that many batches for each step, and hands them out."""
        if self.explicit not in (None, (0, 1)) or self.replication > 1:
            raise ConfigError(
                "Accelerate splits this dataset among the ranks itself: remove rank= and "
                "world_size=, process_group= and replication="
            )
        return Ranks(0, 1, 1, 1, f"Accelerate hands out its batches to {merged} ranks", merged)

    def _find_ranks(self, is_reading: bool) -> Ranks:
        group = _from_group()
        if found := self.explicit or group:
            rank, size = found
            evidence = "the dataset's arguments" if self.explicit else "the process group"
        else:
            rank, size, evidence = _launchers.find_rank(is_reading)
        everyone = group[1] if group and self.members else size
        # Before Lightning has started its ranks, a length is that of a single process.
        if is_reading or size > 1:
            self._check_replication(size)
        local_ranks = _launchers.count_local_ranks(everyone)
        return Ranks(
            rank // self.replication, -(-size // self.replication), local_ranks, everyone, evidence
        )

    def job(self) -> Job:
        return _launchers.named_job(self.job_id) or self.launched_job()

    def launched_job(self) -> Job:
        group = _from_group()
        return _launchers.find_launched_job(None if group is None else group[1])

    def neighbours(self) -> tuple[int, list[int]] | None:
        """This process and some that read with it, by the launcher's numbers, if known."""
        try:
            me, everyone = _from_group() or _launchers.find_rank(is_reading=False)[:2]
        except ConfigError:
            return None
        if not self.members and self.explicit not in (None, (me, everyone)):
            return None
        members = self.members or range(everyone)
        rank = self.explicit[0] if self.explicit else me
        distances = (1, -1, self.replication, -self.replication)
        others = {members[(rank + distance) % len(members)] for distance in distances} - {me}
        return (me, sorted(others)) if others else None

    def _check_replication(self, world_size: int) -> None:
        if world_size % self.replication:
            raise ConfigError(
                f"replication={self.replication} does not divide the world size, {world_size}"
            )


def _members(group: Any) -> list[int]:
    if isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise ConfigError(
                f"process_group has the dimensions {group.mesh_dim_names or group.ndim}: "
                'pass the data-parallel one, as in mesh["dp"]'
            )
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            "process_group must be a ProcessGroup that holds this rank, or one dimension of a "
            f"DeviceMesh, not {shown(group)}"
        )
    return dist.get_process_group_ranks(group)


def _from_group() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None
