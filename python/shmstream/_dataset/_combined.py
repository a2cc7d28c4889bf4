"""LitData's way of stating a mixture."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from shmstream._columns._column_options import PLAIN, Request
from shmstream._columns._images import as_tensors
from shmstream._dataset._bad_samples import Limit
from shmstream._dataset._dataset import StreamingDataset
from shmstream._dataset._opening import Contents
from shmstream._dataset._view import View
from shmstream._epochs._core import Core
from shmstream._integrations import _peers
from shmstream._integrations._consumer import Consumer
from shmstream._order._settings import Settings
from shmstream._order._weights import apportion, parse_weights, share_out
from shmstream._reader._selection import SelectedSamples
from shmstream._reader._shards import Shards
from shmstream._util import _arguments, _subclasses
from shmstream.errors import ConfigError, UsageError

_BATCHING_METHODS = {"stratified": "random", "per_stream": "device_per_stream"}
_SHARED_SETTINGS = (
    "batch_size",
    "shuffle",
    "shuffle_algo",
    "shuffle_block_size",
    "num_canonical_nodes",
    "order_version",
    "sampling_method",
    "tail",
)
_SHARED_OPTIONS = ("sample_info", "shm_limit", "cache_limit")


class CombinedStreamingDataset(View):
    """One dataset with the streams of several, which must have the same settings.

    Each keeps its columns, transform, overrides and `max_bad_samples`.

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
        method = _BATCHING_METHODS[
            _arguments.choice("batching_method", batching_method, _BATCHING_METHODS)
        ]
        if other := {dataset.batching_method for dataset in datasets} - {"random", method}:
            raise ConfigError(
                f"a dataset has batching_method={min(other)!r}, but only the mixture's counts: "
                "leave it out, and assign mixture.batching_method"
            )
        # It is never "none", because LitData interleaves datasets even if they are not shuffled.
        weighting = "counts" if weights is None else "shares"
        counts = _counts(datasets, weights, iterate_over_all)
        settings = dataclasses.replace(
            datasets[0]._core.settings.built_with(counts, weighting),
            shuffle_seed=_arguments.integer("seed", seed, 0, _arguments.MAX_SEED),
            batching_method=method,
        )
        super().__init__(_Joined(datasets, settings))

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = name in ("datasets", "weights", "iterate_over_all")
        if is_argument and not _subclasses.attributes_of(self).has(name):
            raise ConfigError(f"{name} is fixed when a mixture is built: build another")
        super().__setattr__(name, value)


class _Joined(StreamingDataset):
    """All the stored samples of the datasets' streams, each read as its own dataset would."""

    def __init__(self, datasets: list[StreamingDataset], settings: Settings) -> None:
        contents = [dataset._describe_contents() for dataset in datasets]
        selections = [each.selected for each in contents]
        self._parts = parts = _Parts([dataset._unwrapped() for dataset in datasets])
        first = selections[0].shards
        self._are_alike = all(
            getattr(selected.shards, name) == getattr(first, name)
            for selected in selections
            for name in ("columns", "structure", "keeps_encoded")
        )
        if not (is_native := self._is_native()):
            _check_not_grouped(first)
        shards = dataclasses.replace(
            first,
            locations=[where for selected in selections for where in selected.shards.locations],
            stamps=[stamp for selected in selections for stamp in selected.shards.reader.stamps],
            columns=first.columns if is_native else [],
            column_options=first.column_options if is_native else PLAIN,
            structure=first.structure if is_native else None,
            allow_unsafe_types=any(selected.shards.allow_unsafe_types for selected in selections),
        )
        self._are_alike = is_native
        subset_steps = [steps for selected in selections for steps in selected.subset_steps]
        lengths = [each for selected in selections for each in selected.lengths]
        names = [name for selected in selections for name in selected.given_names]
        selected = SelectedSamples(shards, subset_steps, lengths, names)
        # For each dataset, the weights among its own streams.
        self._inner_counts = [each.settings.counts for each in contents]
        limits = [
            Limit(start + limit.first_id, limit.samples)
            for start, each in zip(parts.starts, contents, strict=False)
            for limit in each.limits
        ]
        streams = tuple(stream for each in contents for stream in each.streams)
        self.num_samples = parts.starts[-1]
        self._set_contents(Contents(streams, selected, settings, contents[0].identity, limits))

    def get_item(self, sample_id: int, retry: int = 0) -> Any:
        if self._bad_samples is None and self._is_native():
            return super().get_item(sample_id)
        part = bisect.bisect_right(self._parts.starts, sample_id) - 1
        dataset = self._parts.datasets[part]
        sample = dataset[sample_id - self._parts.starts[part]]
        images = dataset._core.selected.shards.column_options.images
        if images and isinstance(sample, dict) and self._runs_users_code():
            sample = as_tensors(images, sample)
        # The part numbers its samples and streams from 0.
        if self._core.selected.shards.sample_info and isinstance(sample, dict) and "_id" in sample:
            earlier = sum(len(dataset.streams) for dataset in self._parts.datasets[:part])
            sample |= {"_id": sample_id} | {
                k: sample[k] + earlier for k in sample.keys() & {"_stream"}
            }
        return sample

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        for dataset in self._parts.datasets:
            if dataset._overrides("set_epoch"):
                dataset.set_epoch(epoch)

    def _weights_of_streams(self, weights: Sequence[float]) -> list[Fraction]:
        """As in the constructor, a list has one weight for each dataset."""
        shares = parse_weights(weights, len(self._inner_counts), "datasets")
        sizes, of_streams = iter(self._core.selected.item_counts), []
        for number, (share, inner) in enumerate(zip(shares, self._inner_counts, strict=True)):
            # A subset of the mixture may have nothing of some streams.
            counts = [count if next(sizes) else 0 for count in inner]
            if share and not any(counts):
                raise ConfigError(f"dataset {number} has no samples here, but it has a weight")
            of_streams += [share * count / (sum(counts) or 1) for count in counts]
        return of_streams

    def _refused_state(self, consumer: Consumer, num_samples: int | None) -> dict[str, Any] | None:
        for number, dataset in enumerate(self._parts.datasets):
            if dataset._overrides("state_dict") and dataset._overrides("load_state_dict"):
                raise UsageError(
                    f"dataset {number} has a state of its own, which a mixture's would leave out: "
                    "use one such dataset with streams="
                )
        return super()._refused_state(consumer, num_samples)

    def _is_native(self) -> bool:
        """It is asked anew each time, because a part may be assigned a transform or images."""
        return self._are_alike and self._parts.are_plain()

    def _overrides(self, name: str) -> bool:
        if name == "set_epoch":
            return any(dataset._overrides(name) for dataset in self._parts.datasets)
        return name == "get_item" and not self._is_native()

    def _read(self, *arguments: Any) -> Any:
        if not self._is_native():
            _check_not_grouped(self._core.selected.shards)
        return super()._read(*arguments)

    def _shard_readers(self) -> list[Shards]:
        return [shards for part in self._parts.datasets for shards in part._shard_readers()]

    def _column_request(self) -> Request:
        return functools.reduce(
            Request.joined, (part._column_request() for part in self._parts.datasets)
        )

    def _use_images(self, images: Any) -> None:
        raise ConfigError("a mixture has no images of its own: assign those of its datasets")

    def _assigned_values(self) -> list[Any]:
        parts = self._parts.datasets
        return [
            *super()._assigned_values(),
            *(each for part in parts for each in part._assigned_values()),
        ]

    @property
    def _has_images(self) -> bool:
        return any(dataset._has_images for dataset in self._parts.datasets)


def _check_not_grouped(shards: Shards) -> None:
    """For a mixture whose parts read their own samples."""
    if shards.request.grouping:
        raise ConfigError(
            "with pack or max_tokens, the datasets need the same columns and no transform or "
            "override: use batch_transform on the loader"
        )


class _Parts:
    """Not a list, so that a loader does not take the parts for datasets that it iterates."""

    def __init__(self, datasets: list[StreamingDataset]) -> None:
        self.datasets = datasets
        self.starts = list(itertools.accumulate((each.num_samples for each in datasets), initial=0))
        self._images = [each._core.selected.shards.column_options.images for each in datasets]

    def are_plain(self) -> bool:
        """Whether the core can give their samples, as they were when they were mixed."""
        return not any(
            each._runs_users_code() or each._core.selected.shards.column_options.images != images
            for each, images in zip(self.datasets, self._images, strict=True)
        )


def _check_alike(datasets: list[StreamingDataset]) -> None:
    if not datasets or not all(isinstance(dataset, StreamingDataset) for dataset in datasets):
        raise ConfigError(
            "datasets must be a list of at least one StreamingDataset, not "
            f"{_arguments.shown(datasets)}"
        )
    first = _shared(datasets[0]._core)
    for number, dataset in enumerate(datasets):
        if dataset._overrides("__iter__"):
            raise ConfigError(f"dataset {number} overrides __iter__, which a mixture would bypass")
        if dataset._core.settings.is_endless:
            raise ConfigError(f"dataset {number} is endless: give each one a size")
        for name, value in _shared(dataset._core).items():
            if value != first[name]:
                raise ConfigError(
                    f"the datasets need the same {name}, but dataset 0 has "
                    f"{_arguments.shown(first[name])} and dataset {number} has "
                    f"{_arguments.shown(value)}"
                )


def _shared(core: Core) -> dict[str, Any]:
    settings = {name: getattr(core.settings, name) for name in _SHARED_SETTINGS}
    options = {name: getattr(core.selected.shards, name) for name in _SHARED_OPTIONS}
    column_options = vars(core.selected.shards.column_options)
    return settings | options | column_options | {"ranks and job": tuple(core.identity)}


def _counts(
    datasets: list[StreamingDataset], weights: Sequence[float] | None, iterate_over_all: bool | None
) -> list[int]:
    if weights is None:
        return [count for dataset in datasets for count in dataset._core.settings.counts]
    if iterate_over_all:
        raise ConfigError(
            "with weights, not all of every dataset fits an epoch: omit iterate_over_all"
        )
    shares = parse_weights(weights, len(datasets), "datasets")
    sizes = [sum(dataset._core.settings.counts) for dataset in datasets]
    pairs = zip(sizes, shares, strict=True)
    total = min((size * sum(shares) // share for size, share in pairs if share), default=0)
    totals = share_out(total, shares, [f"dataset {number}" for number in range(len(datasets))])
    parts = zip(datasets, totals, strict=True)
    return [
        count for dataset, each in parts for count in apportion(each, dataset._core.settings.counts)
    ]
