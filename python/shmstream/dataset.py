"""The dataset."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

from torch.utils.data import IterableDataset, get_worker_info

from shmstream import _accelerate, _arguments, _dataloader, _native, _slurm
from shmstream._arguments import PathLike
from shmstream._identity import explicit_ranks
from shmstream._passes import Passes, Start
from shmstream._plan import Plan
from shmstream._shards import Shards
from shmstream.errors import ConfigError, UsageError
from shmstream.stream import Stream

_SHUFFLE_ALGOS = ("py1e", "py1br", "py1s", "py2s", "naive")
_MAX_LANES = 2**16
_MAX_U64 = 2**64 - 1


class StreamingDataset(IterableDataset[Any]):
    """MDS shards as an `IterableDataset` that splits itself among ranks and workers.

    Subclasses may override `get_item` or `__getitem__`; every way of reading goes through them.

    Args:
        path: The dataset's directory.
        streams: Several sources, in place of `path`.
        remote: MosaicML's name for `path`.
        local: The same, if there is no `remote`.
        split: A subdirectory of the source.
        batch_size: Samples per rank and step. By default, the enclosing loader's.
        shuffle: Whether each epoch has its own random order.
        shuffle_seed: Must be the same on every rank.
        shuffle_algo: "naive" is one global permutation. MosaicML's other names mean the default.
        shuffle_block_size: Samples in a lane's shuffle window. By default, eight shards' worth.
        num_canonical_nodes: The number of lanes that are read side by side.
        tail: "pad" repeats fewer than `world_size` samples so that ranks are equal, "drop" cuts to
            whole global batches, and "exact" gives every sample once, even if ranks then differ.
        columns: The columns to read, in this order. By default, all.
        transform: Applied to each sample by `__getitem__`.
        rank: With `world_size`, in place of the process group's or the launcher's.
        world_size: See `rank`.
        job_id: Processes with the same id share decoded shards. By default, the launcher's job.
        shm_limit: The most shared memory for the job's decoded shards, in bytes or as "8gb".
        cache_limit: The most local disk for decoded shards beyond that.
        validate_hash: A hash in the index to check every shard against, even uncompressed ones.
        allow_unsafe_types: Whether to unpickle `pkl` columns, which can run any code.
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        streams: Sequence[Stream] | None = None,
        remote: PathLike | None = None,
        local: PathLike | None = None,
        split: str | None = None,
        batch_size: int | None = None,
        shuffle: bool = False,
        shuffle_seed: int = 9176,
        shuffle_algo: str = "py1e",
        shuffle_block_size: int | None = None,
        num_canonical_nodes: int | None = None,
        tail: str = "pad",
        columns: Sequence[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        job_id: str | None = None,
        shm_limit: int | str | None = None,
        cache_limit: int | str | None = None,
        validate_hash: str | None = None,
        allow_unsafe_types: bool = False,
    ) -> None:
        self.streams = _streams(path, streams, remote, local)
        self.batch_size = _arguments.optional_integer("batch_size", batch_size, 1)
        self.shuffle = shuffle
        self.shuffle_seed = _arguments.integer("shuffle_seed", shuffle_seed, 0, _MAX_U64)
        self.shuffle_algo = _arguments.choice("shuffle_algo", shuffle_algo, _SHUFFLE_ALGOS)
        self.shuffle_block_size = _arguments.optional_integer(
            "shuffle_block_size", shuffle_block_size, 1, _MAX_U64
        )
        self.num_canonical_nodes = _arguments.optional_integer(
            "num_canonical_nodes", num_canonical_nodes, 1, _MAX_LANES
        )
        self.tail = _arguments.choice("tail", tail, ("pad", "drop", "exact"))
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform must be callable, not {transform!r}")
        # Private, because subclasses written for MosaicML apply a `transform` of their own.
        self.__transform = transform
        shards = Shards(
            [stream._directory(split) for stream in self.streams],
            _columns(columns),
            validate_hash,
            allow_unsafe_types,
            _arguments.byte_count("shm_limit", shm_limit, 0),
            _arguments.byte_count("cache_limit", cache_limit, 0),
        )
        self.num_samples: int = shards.reader.samples
        job_id = None if job_id is None else str(job_id)
        self._passes = Passes(shards, explicit_ranks(rank, world_size), job_id)
        # Here, because such a job hangs before it reads any data.
        if mismatch := _slurm.gpu_mismatch():
            warnings.warn(mismatch, stacklevel=2)

    @property
    def size(self) -> int:
        """The number of samples on all ranks together."""
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, each pass is the next epoch."""
        self._passes.set_epoch(_arguments.integer("epoch", epoch, 0, 2**63))

    def __len__(self) -> int:
        """The number of samples that this rank reads in an epoch."""
        loader = _dataloader.measuring_loader()
        return self._rank_len(self._batch_size(None if loader is None else loader.batch_size))

    def get_item(self, sample_id: int) -> Any:
        """The stored sample with this id. Ids count through all shards, unshuffled."""
        return self._passes.joined_reader().get(sample_id)

    def __getitem__(self, at: Any) -> Any:
        """One sample, transformed. A slice, list or array of ids gives a list."""
        if not isinstance(at, int):
            if isinstance(at, slice):
                at = range(*at.indices(self.num_samples))
            if isinstance(at, Iterable) and not isinstance(at, str) and getattr(at, "ndim", 1) > 0:
                # Not `self[...]`: an override would see each sample, and then the list.
                return [StreamingDataset.__getitem__(self, each) for each in at]
            at = operator.index(at)
        sample = self.get_item(at)
        return sample if self.__transform is None else self.__transform(sample)

    def __iter__(self) -> Iterator[Any]:
        try:
            if self._overrides("__getitem__") or self._overrides("get_item"):
                return _Mapped(self.__getitem__, self._read(_native.Reader.read_ids))
            samples = self._read(_native.Reader.read_samples)
            return samples if self.__transform is None else _Mapped(self.__transform, samples)
        except Exception as error:
            if get_worker_info() is None:
                raise
            # Raising here would kill a persistent worker, and lose the message.
            return _Failing(error)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(StreamingDataset, name)

    def _runs_python_per_sample(self) -> bool:
        hooks = ("__getitem__", "get_item", "__iter__")
        return self.__transform is not None or any(map(self._overrides, hooks))

    def _rank_len(self, batch_size: int, of_last_rank: bool = False) -> int:
        rank, world_size, _ = self._passes.ranks(is_reading=False)
        rank = world_size - 1 if of_last_rank else rank
        return self._passes.shards.reader.rank_len(self.tail, rank, world_size, batch_size)

    def _batch_size(self, of_loader: int | None) -> int:
        if of_loader is not None and self.batch_size not in (None, of_loader):
            raise ConfigError(
                f"the dataset has batch_size={self.batch_size} but its loader has "
                f"batch_size={of_loader}: make them equal, or omit the dataset's"
            )
        return of_loader or self.batch_size or 1

    def _read(
        self,
        read: Callable[[_native.Reader, Plan], _native.Pass],
        loader: _dataloader.Loader | None = None,
    ) -> _native.Pass:
        """Starts this process's part of the next pass."""
        start = self._passes.begin()
        _accelerate.check_not_split_again(start.ranks.world_size)
        plan = self._plan(start, loader or start.loader)
        opened = read(self._passes.shards.join(start.job), plan)
        self._passes.watch(opened, start.epoch)
        return opened

    def _plan(self, start: Start, loader: _dataloader.Loader | None) -> Plan:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if workers > 1 and loader is None and self.batch_size is None:
            raise ConfigError("a dataset that is built inside a worker needs batch_size=")
        if self.shuffle and not start.is_epoch_known:
            raise UsageError(
                "this dataset's epochs cannot be counted, because the DataLoader's dataset is not "
                "an IterableDataset with it in an attribute: call set_epoch() before each pass"
            )
        batch_size = self._batch_size(None if loader is None else loader.batch_size)
        is_unbatched = loader is not None and loader.batch_size is None and loader.dataset is self
        shuffle = "global" if self.shuffle_algo == "naive" else "windows"
        lanes = min(max(16, -(-start.ranks.world_size // 8)), _MAX_LANES) if self.shuffle else 1
        turn_len = 1 if is_unbatched and not self._overrides("__iter__") else batch_size
        turns = -(-self._rank_len(batch_size) // turn_len) if start.rounds else 0
        return Plan(
            shuffle=shuffle if self.shuffle else "off",
            block_size=self.shuffle_block_size,
            seed=self.shuffle_seed,
            epoch=start.epoch,
            lanes=self.num_canonical_nodes or lanes,
            tail=self.tail,
            batch_size=batch_size,
            # Workers go on taking turns where the last round ended, so none runs ahead or idle.
            worker=(worker - start.rounds * turns) % workers,
            workers=workers,
            turn_len=turn_len,
            **start.ranks._asdict(),
        )


def _streams(
    path: PathLike | None,
    streams: Sequence[Stream] | None,
    remote: PathLike | None,
    local: PathLike | None,
) -> list[Stream]:
    if streams is None:
        if path is not None and remote is not None:
            raise ConfigError("pass a path or remote=, not both")
        if path is not None:
            remote = _arguments.local_path("the path", path)
        return [Stream(remote=remote, local=local)]
    if path is not None or remote is not None or local is not None:
        raise ConfigError("pass streams=, or a path, remote= or local=, not both")
    if not streams or not all(isinstance(stream, Stream) for stream in streams):
        raise ConfigError(f"streams must be a list of at least one Stream, not {streams!r}")
    return list(streams)


def _columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"columns must be a list of at least one name, not {columns!r}")
    return list(dict.fromkeys(names))


class _Mapped:
    """Like `map`, except that a `StopIteration` from the function cannot end the epoch early."""

    def __init__(self, function: Callable[[Any], Any], items: Iterator[Any]) -> None:
        self._function = function
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = next(self._items)
        try:
            return self._function(item)
        except StopIteration as error:
            raise UsageError("the transform or __getitem__ raised StopIteration") from error


class _Failing:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> NoReturn:
        raise self._error
