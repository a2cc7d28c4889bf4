"""Everything that relies on the private parts of `torch.distributed`."""

import contextlib
from typing import Any

import torch.distributed as dist

from shmstream._integrations._private import relying_on


def default_store() -> Any:
    """The store of the default process group, which reaches other nodes."""
    with relying_on("torch"):
        return dist.distributed_c10d._get_default_store()


def operation_counts() -> dict[tuple[int, ...], int]:
    """For the members of each group that holds this rank, the operations that it has made there.

    Members count their collectives alike. gloo also counts `send` and `recv`, which may differ.
    """
    counts: dict[tuple[int, ...], int] = {}
    with relying_on("torch"):
        groups: dict[Any, dict[int, int]] = dist.distributed_c10d._world.pg_group_ranks
        for group, ranks in list(groups.items()):
            # Not every backend counts. For a group without this rank, there is only a number.
            with contextlib.suppress(RuntimeError):
                if isinstance(group, dist.ProcessGroup):
                    count = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
                    counts[tuple(ranks)] = counts.get(tuple(ranks), 0) + int(count)
    return counts
