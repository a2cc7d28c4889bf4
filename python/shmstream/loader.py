"""The loader."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, default_collate

from shmstream import _arguments, _dataloader
from shmstream.dataset import StreamingDataset
from shmstream.errors import ConfigError

_MAX_PREFETCH = 4096


class StreamingDataLoader:
    """Gives the same batches as `DataLoader`, and takes its arguments.

    Rust threads assemble the batches, and `num_workers` is not used, unless Python code must run
    for each sample: a `transform`, an override in a subclass, or a `collate_fn`. Then a
    `DataLoader` with these arguments does the work.

    A pass takes its epoch at its first batch, and counts as that epoch from its second. A bare
    `iter()` or a look at one batch therefore changes nothing.

    Args:
        dataset: What to read.
        batch_size: By default the dataset's, or else 1. `None` gives single samples.
        prefetch_factor: How many batches to keep ready. By default it suits their size.
        options: The other arguments of `DataLoader`.
    """

    def __init__(
        self,
        dataset: StreamingDataset,
        batch_size: int | None = ...,  # type: ignore[assignment]
        shuffle: bool | None = None,
        sampler: None = None,
        batch_sampler: None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        prefetch_factor: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, StreamingDataset):
            raise ConfigError(
                f"StreamingDataLoader reads a StreamingDataset, not {type(dataset).__name__}: "
                "use torch's DataLoader for a wrapped dataset"
            )
        if (shuffle and not dataset.shuffle) or sampler is not None or batch_sampler is not None:
            raise ConfigError(
                "the dataset decides the order: pass shuffle=True to it, and no sampler"
            )
        if batch_size is ...:  # type: ignore[comparison-overlap]
            batch_size = dataset.batch_size or 1
        self.dataset = dataset
        self.batch_size = _arguments.optional_integer("batch_size", batch_size, 1)
        self.num_workers = _arguments.integer("num_workers", num_workers, 0)
        self.collate_fn = collate_fn
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self.prefetch_factor = _arguments.optional_integer(
            "prefetch_factor", prefetch_factor, 1, _MAX_PREFETCH
        )
        dataset._batch_size(self.batch_size)
        try:
            self._stock = DataLoader(
                dataset,
                self.batch_size,
                num_workers=self.num_workers,
                collate_fn=collate_fn,
                pin_memory=pin_memory,
                drop_last=drop_last,
                prefetch_factor=self.prefetch_factor if num_workers else None,
                **options,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from error

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        return len(self._stock)

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def _start(self) -> Iterator[Any]:
        if (
            self.batch_size is None
            or self.collate_fn not in (None, default_collate)
            or self.dataset._runs_python_per_sample()
        ):
            return iter(self._stock)
        batches = self.dataset._read(
            lambda reader, plan: reader.read_batches(plan, self.drop_last, self.prefetch_factor),
            _dataloader.Loader(self.dataset, self.batch_size),
        )
        if self.pin_memory and torch.cuda.is_available():
            return map(_dataloader.pin_memory, batches)
        return batches


class _Pass:
    def __init__(self, loader: StreamingDataLoader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None
        self._epoch = 0
        self._is_counted = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            return self._first()
        if not self._is_counted:
            self._count()
        return next(self._batches)

    def _first(self) -> Any:
        passes = self._loader.dataset._passes
        self._epoch = passes.upcoming
        try:
            self._batches = self._loader._start()
            return next(self._batches)
        finally:
            passes.upcoming = self._epoch
            # A loop that counts its steps would never ask for a second batch.
            if self._batches is not None and len(self._loader) <= 1:
                self._count()

    def _count(self) -> None:
        self._is_counted = True
        passes = self._loader.dataset._passes
        if passes.upcoming == self._epoch:
            passes.upcoming += 1
