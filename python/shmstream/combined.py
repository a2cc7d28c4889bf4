"""LitData's way of stating a mixture."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from shmstream import _arguments, _peers
from shmstream._arrangement import Arrangement
from shmstream._passes import Passes
from shmstream._shards import Shards
from shmstream._source import Source
from shmstream._weights import apportion, share_out
from shmstream.dataset import StreamingDataset
from shmstream.errors import ConfigError
from shmstream.subset import Subset

_BATCHING_METHODS = {"stratified": "random", "per_stream": "device_per_stream"}
_SHARED_SETTINGS = (
    "batch_size",
    "shuffle",
    "shuffle_algo",
    "shuffle_block_size",
    "num_canonical_nodes",
    "sampling_method",
    "tail",
)
_SHARED_OPTIONS = ("sample_info", "shm_limit", "cache_limit", "arrangement")


class CombinedStreamingDataset(Subset):
    """One dataset with the streams of several, which must have the same settings.

    Each keeps its columns, transform and overrides.

    Args:
        datasets: The sources. They may be subsets or mixtures.
        seed: The shuffle's seed, in place of the datasets'.
        weights: Each one's share of every batch. They need not sum to 1.
        iterate_over_all: Whether an epoch is all of every dataset, mixed by their sizes. Otherwise
            it ends when the first is used up, and the others go on from there in the next. By
            default, true unless there are weights.
        batching_method: "per_stream" takes each of a rank's batches from one stream.
    """

    def __init__(
        self,
        datasets: Sequence[StreamingDataset],
        seed: int = 42,
        weights: Sequence[float] | None = None,
        iterate_over_all: bool | None = None,
        batching_method: str = "stratified",
        force_override_state_dict: bool = False,
    ) -> None:
        _peers.refuse(force_override_state_dict=force_override_state_dict)
        datasets = list(datasets)
        _check_alike(datasets)
        method = _arguments.choice("batching_method", batching_method, _BATCHING_METHODS)
        settings = dataclasses.replace(
            datasets[0]._settings,
            shuffle_seed=_arguments.integer("seed", seed, 0, _arguments.MAX_SEED),
            batching_method=_BATCHING_METHODS[method],
            counts=_counts(datasets, weights, iterate_over_all),
        )
        whole = _Joined(datasets)
        self._become(whole, whole.source, settings, datasets[0]._passes.identity)


class _Joined(StreamingDataset):
    """All the stored samples of the datasets' streams, each read as its own dataset would."""

    def __init__(self, datasets: list[StreamingDataset]) -> None:
        sources = [dataset._passes.source for dataset in datasets]
        wholes = [each._whole if isinstance(each, Subset) else each for each in datasets]
        first = sources[0].shards
        is_native = all(
            getattr(source.shards, name) == getattr(first, name)
            for source in sources
            for name in ("columns", "structure", "keeps_encoded")
        )
        self._is_native = is_native and not any(each._runs_python_per_sample() for each in wholes)
        shards = dataclasses.replace(
            first,
            locations=[where for source in sources for where in source.shards.locations],
            stamps=[stamp for source in sources for stamp in source.shards.reader.stamps],
            columns=first.columns if self._is_native else [],
            arrangement=first.arrangement if self._is_native else _ragged_only(first),
            structure=first.structure if self._is_native else None,
            allow_unsafe_types=any(source.shards.allow_unsafe_types for source in sources),
        )
        narrowings = [steps for source in sources for steps in source.narrowings]
        self.source = Source(shards, narrowings, [n for source in sources for n in source.lengths])
        self._skips, self._has_images = datasets[0]._skips, datasets[0]._has_images
        self.streams = [stream for dataset in datasets for stream in dataset.streams]
        self._parts = _Parts(wholes)
        self.num_samples = self._parts.starts[-1]

    def get_item(self, sample_id: int, retry: int = 0) -> Any:
        if self._is_native:
            return super().get_item(sample_id)
        part = bisect.bisect_right(self._parts.starts, sample_id) - 1
        sample = self._parts.datasets[part][sample_id - self._parts.starts[part]]
        # The part numbers its samples and streams from 0.
        if self.source.shards.sample_info and isinstance(sample, dict) and "_id" in sample:
            earlier = sum(len(dataset.streams) for dataset in self._parts.datasets[:part])
            sample |= {"_id": sample_id} | {
                k: sample[k] + earlier for k in sample.keys() & {"_stream"}
            }
        return sample

    def _overrides(self, name: str) -> bool:
        return name == "get_item" and not self._is_native


def _ragged_only(shards: Shards) -> Arrangement:
    """For a mixture whose parts read their own samples."""
    if shards.request.grouping:
        raise ConfigError(
            "with pack or max_tokens, the datasets need the same columns and no transform or "
            "override: use batch_transform on the loader"
        )
    return Arrangement.of(shards.request.ragged, None, None, None, None)


class _Parts:
    """Not a list, so that a loader does not take the parts for datasets that it iterates."""

    def __init__(self, datasets: list[StreamingDataset]) -> None:
        self.datasets = datasets
        self.starts = list(itertools.accumulate((each.num_samples for each in datasets), initial=0))


def _check_alike(datasets: list[StreamingDataset]) -> None:
    if not datasets or not all(isinstance(dataset, StreamingDataset) for dataset in datasets):
        raise ConfigError(
            f"datasets must be a list of at least one StreamingDataset, not {datasets!r}"
        )
    first = _shared(datasets[0]._passes)
    for number, dataset in enumerate(datasets):
        if dataset._overrides("__iter__"):
            raise ConfigError(f"dataset {number} overrides __iter__, which a mixture would bypass")
        if dataset._settings.is_endless:
            raise ConfigError(f"dataset {number} is endless: give each one a size")
        for name, value in _shared(dataset._passes).items():
            if value != first[name]:
                raise ConfigError(
                    f"the datasets need the same {name}, but dataset 0 has {first[name]!r} and "
                    f"dataset {number} has {value!r}"
                )


def _shared(passes: Passes) -> dict[str, Any]:
    settings = {name: getattr(passes.settings, name) for name in _SHARED_SETTINGS}
    options = {name: getattr(passes.source.shards, name) for name in _SHARED_OPTIONS}
    return settings | options | {"ranks and job": passes.identity}


def _counts(
    datasets: list[StreamingDataset], weights: Sequence[float] | None, iterate_over_all: bool | None
) -> list[int]:
    if weights is None:
        return [count for dataset in datasets for count in dataset._settings.counts]
    if iterate_over_all:
        raise ConfigError(
            "with weights, not all of every dataset fits an epoch: omit iterate_over_all"
        )
    shares = [_arguments.weight("a weight", weight) for weight in weights]
    if len(shares) != len(datasets):
        raise ConfigError(f"there are {len(shares)} weights for {len(datasets)} datasets")
    sizes = [sum(dataset._settings.counts) for dataset in datasets]
    pairs = zip(sizes, shares, strict=True)
    total = min((size * sum(shares) // share for size, share in pairs if share), default=0)
    totals = share_out(total, shares, [f"dataset {number}" for number in range(len(datasets))])
    parts = zip(datasets, totals, strict=True)
    return [count for dataset, each in parts for count in apportion(each, dataset._settings.counts)]
