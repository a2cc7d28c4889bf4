"""Finds streaming datasets inside other datasets."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset

# How many objects to look at inside a DataLoader's dataset, in search of ours.
_SEARCH_LIMIT = 100_000


def find_datasets(dataset: object, cores: Iterable[object]) -> list[Any]:
    """The datasets with those cores that `dataset` is, or holds in datasets and containers.

    Other objects are not entered: a reference to a data module does not mean that its data is read.
    """
    wanted = set(map(id, cores))
    seen: set[int] = set()
    queue, found = [dataset], []
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        parts: Any = getattr(item, "__dict__", None) if isinstance(item, Dataset) else item
        if parts is not item and parts and id(parts.get("_core")) in wanted:
            found.append(item)
        if isinstance(parts, dict | list | tuple) and len(queue) + len(parts) <= _SEARCH_LIMIT:
            queue += parts.values() if isinstance(parts, dict) else parts
    return found
