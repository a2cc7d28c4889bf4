"""How a loader makes batches, in a form that can be sent to its workers."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_convert

from shmstream._dataset import _iterators
from shmstream._dataset._dataset import StreamingDataset
from shmstream._dataset._reading import OVERRIDABLE
from shmstream._integrations._consumer import Call, Consumer


class Recipe(NamedTuple):
    """How a rank, or each of its workers, makes batches."""

    consumer: Consumer
    collate_fn: Callable[[Any], Any] | None
    batch_transform: Callable[[Any], Any] | None
    depth: int | None
    generator: torch.Generator | None

    @property
    def why_not_native(self) -> str | None:
        dataset = self.consumer.dataset
        if self.consumer.batch_size is None and not dataset._core.settings.is_batched:
            return "batch_size is None"
        if self.collate_fn is not None:
            return "the loader has a collate_fn"
        if not dataset._runs_python_per_sample():
            return None
        if dataset._bad_samples:
            return "max_bad_samples reads samples one by one"
        overrides = filter(dataset._overrides, OVERRIDABLE)
        return next(
            (f"the dataset overrides {name}" for name in overrides), "the dataset has a transform"
        )

    def batches(self) -> Iterator[Any]:
        batches = self._collated()
        transform = self.batch_transform
        return batches if transform is None else _iterators.Mapped(transform, batches)

    def _collated(self) -> Iterator[Any]:
        dataset: StreamingDataset = self.consumer.dataset
        size, is_batched = self.consumer.batch_size, dataset._core.settings.is_batched
        if self.why_not_native is None or (is_batched and not dataset._overrides("__iter__")):
            return dataset._batches(self.consumer, self.collate_fn, self.depth, None)
        if torch.utils.data.get_worker_info() is None:
            # As DataLoader does, so that a random transform gives the same batches under both.
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        if dataset._overrides("__iter__"):
            items = Call(self.consumer).run(iter, dataset)
        else:
            items = dataset._samples(self.consumer)
        lists = items if size is None else _iterators.chunked(items, size, self.consumer.drop_last)
        if dataset._overrides("__iter__"):
            # It may begin a pass of the dataset in any batch.
            calls = (Call(self.consumer, number) for number in itertools.count())
            lists = map(Call.run, calls, itertools.repeat(next), itertools.repeat(lists))
        collate_fn = self.collate_fn or (default_convert if size is None else dataset._collated)
        return _iterators.Mapped(collate_fn, lists)
