"""Reads one state out of a checkpoint of `torch.distributed.checkpoint`."""

from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import StorageReader

from shmstream._util._arguments import PathLike, shown
from shmstream.errors import CheckpointError


def state_from_dcp(checkpoint: PathLike | StorageReader, key: str) -> dict[str, Any]:
    """The state that `dcp.save` stored under `key`, with the keys that it had then.

    `dcp.load` looks for the keys of today's state, which one of shmstream 0.1 does not have. This
    reads nothing else of the checkpoint. Like `dcp.load`, it unpickles, and all ranks must call it.

    Args:
        checkpoint: Its directory, or a `StorageReader` for it.
        key: The loader's or the dataset's. Nested keys are joined by dots, as in "app.loader".
    """
    reader = checkpoint if isinstance(checkpoint, StorageReader) else FileSystemReader(checkpoint)
    metadata = reader.read_metadata()
    leaves = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype)
        if isinstance(stored, TensorStorageMetadata)
        else None
        for name, stored in metadata.state_dict_metadata.items()
        if name.startswith(f"{key}.")
    }
    if not leaves:
        found = sorted({name.partition(".")[0] for name in metadata.state_dict_metadata})
        raise CheckpointError(
            f"the checkpoint has no state under {shown(key)}: its keys begin with {found[:9]}"
        )
    load(leaves, storage_reader=reader)
    state: dict[Any, Any] = {}
    for name, value in leaves.items():
        *parents, last = _below(key, metadata.planner_data[name])
        branch = state
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    restored: dict[str, Any] = _with_lists(state)
    return restored


def _below(key: str, path: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """A part of the path may itself have dots."""
    return next(path[n:] for n in range(len(path)) if ".".join(map(str, path[:n])) == key)


def _with_lists(value: Any) -> Any:
    """In a path, only the index of a list is an integer."""
    if not isinstance(value, dict):
        return value
    if value and all(isinstance(index, int) for index in value):
        return [_with_lists(value.get(index, {})) for index in range(max(value) + 1)]
    return {name: _with_lists(part) for name, part in value.items()}
