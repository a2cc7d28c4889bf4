"""Parts of a dataset, without rewriting its shards."""

import copy
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from shmstream._dataset._dataset import StreamingDataset
from shmstream._dataset._view import View
from shmstream._order._weights import ENDLESS, apportion
from shmstream._reader._selection import SubsetStep
from shmstream._util import _arguments
from shmstream.errors import ConfigError, SampleIndexError


def train_test_split(
    streaming_dataset: StreamingDataset,
    splits: Sequence[float],
    seed: int = 42,
    shuffle: bool = True,
) -> list[StreamingDataset]:
    """Disjoint parts of a dataset, each with that fraction of every stream.

    They depend only on the data and these arguments. Fractions that sum to 1 leave nothing out.

    Args:
        streaming_dataset: What to split. The parts have its settings.
        splits: The fractions.
        seed: Chooses the samples.
        shuffle: Whether each part is a random share of every shard, or else a range.
    """
    fractions = [_arguments.weight("a split", split) for split in splits]
    # Three thirds and 1 - 0.7 are not exact.
    rest = Fraction(0) if math.isclose(sum(fractions), 1) else 1 - sum(fractions)
    if not fractions or rest < 0:
        raise ConfigError(
            f"splits must be fractions that sum to at most 1, not {_arguments.shown(splits)}"
        )
    seed = _arguments.integer("seed", seed, 0, _arguments.MAX_SEED)

    def subset_step(size: int, part: int) -> SubsetStep:
        sizes = apportion(size, [*fractions, rest])
        if shuffle:
            return SubsetStep("part", (seed, sizes, part))
        return SubsetStep("strided", (sum(sizes[:part]), sum(sizes[: part + 1]), 1))

    sizes = streaming_dataset._core.selected.sizes
    parts = range(len(fractions))
    return [
        Subset(streaming_dataset, [subset_step(size, part) for size in sizes]) for part in parts
    ]


def select(dataset: StreamingDataset, ids: Any) -> StreamingDataset:
    bounds = list(itertools.accumulate(dataset._core.selected.sizes, initial=0))
    if isinstance(ids, slice):
        ids = range(*ids.indices(bounds[-1]))
    if isinstance(ids, range) and ids and ids.step > 0 and 0 <= ids[0] <= ids[-1] < bounds[-1]:
        return Subset(dataset, [_strided(ids, *pair) for pair in itertools.pairwise(bounds)])
    ids = np.asarray(ids)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise ConfigError(
            "a subset takes a range, a slice or a list of at least one integer, not "
            f"{ids.dtype} values of shape {ids.shape}"
        )
    if (outside := ids[(ids < 0) | (ids >= bounds[-1])]).size:
        raise SampleIndexError(f"there is no sample {outside[0]}: the dataset has {bounds[-1]}")
    ids = ids.astype(np.int64)
    places = (
        ids[(ids >= start) & (ids < end)] - start for start, end in itertools.pairwise(bounds)
    )
    return Subset(dataset, [SubsetStep("listed", (each.astype(np.uint64),)) for each in places])


def _strided(ids: range, start: int, end: int) -> SubsetStep:
    inside = range(ids.start, min(ids.stop, end), ids.step)[
        len(range(ids.start, start, ids.step)) :
    ]
    first, last = (inside[0] - start, inside[-1] - start) if inside else (0, -1)
    return SubsetStep("strided", (first, last + 1, min(ids.step, ENDLESS)))


class Subset(View):
    """Some of a dataset's samples, with the settings that the dataset has now."""

    def __init__(self, dataset: StreamingDataset, subset_steps: Sequence[SubsetStep]) -> None:
        wide = dataset._describe_contents()
        selected = wide.selected.subset(subset_steps)
        streams = zip(
            wide.settings.counts, selected.item_counts, wide.selected.item_counts, strict=True
        )
        if wide.settings.is_endless:
            counts = apportion(ENDLESS, [count if size else 0 for count, size, _ in streams])
        else:
            counts = [-(-count * size // (wide_size or 1)) for count, size, wide_size in streams]
        if not any(counts):
            raise ConfigError(f"this part of the dataset's {dataset.num_samples} samples is empty")
        settings = wide.settings.built_with(counts, wide.settings.weighting)
        whole = copy.copy(dataset._unwrapped())
        whole._set_contents(wide._replace(selected=selected, settings=settings))
        super().__init__(whole)
