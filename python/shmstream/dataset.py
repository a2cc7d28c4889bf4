"""The dataset."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from shmstream import (
    _accelerate,
    _arguments,
    _checkpoint,
    _dataloader,
    _iterators,
    _lightning,
    _location,
    _native,
    _slurm,
    _weights,
)
from shmstream._arguments import MAX_EPOCH, MAX_LANES, MAX_SEED, PathLike
from shmstream._identity import Identity
from shmstream._order import Settings
from shmstream._passes import Passes
from shmstream._plan import Plan
from shmstream._position import BATCHING_METHODS
from shmstream._shards import Shards
from shmstream._source import Source
from shmstream.errors import ConfigError, EndlessError
from shmstream.stream import Stream

_SHUFFLE_ALGOS = ("py1e", "py1br", "py1s", "py2s", "naive")


def _setting(name: str) -> Any:
    """An attribute that the dataset's passes see too."""
    return property(
        lambda self: getattr(self._settings, name),
        lambda self, value: setattr(self._settings, name, value),
    )


class StreamingDataset(IterableDataset[Any]):
    """MDS shards as an `IterableDataset` that splits itself among ranks and workers.

    Subclasses may override `get_item` or `__getitem__`; every way of reading goes through them.

    Args:
        path: The dataset's directory or URL.
        streams: Several sources, in place of `path`.
        remote: MosaicML's name for `path`.
        local: Where to cache what is read from `remote`. Without a `remote`, the directory itself.
        split: A subdirectory of the source.
        epoch_size: Samples in an epoch on all ranks together, such as 5000 or "1.5b". `math.inf`
            never ends.
        sampling_method: With "balanced", a stream goes on in each epoch from where it stopped. With
            "fixed", every epoch has the same samples.
        batching_method: "random" keeps the weights over any run of samples, and "stratified" gives
            every global batch the same counts. "per_stream" takes each global batch from one
            stream, and "device_per_stream" each rank's batch.
        batch_size: Samples per rank and step. By default, the enclosing loader's.
        shuffle: Whether each epoch has its own random order.
        shuffle_seed: Must be the same on every rank.
        shuffle_algo: "naive" is one global permutation. MosaicML's other names mean the default.
        shuffle_block_size: Samples in a lane's shuffle window. By default, eight shards' worth.
        num_canonical_nodes: The number of lanes that are read side by side.
        tail: "pad" repeats fewer than `world_size` samples so that ranks are equal, "drop" cuts to
            whole global batches, and "exact" gives every sample once, even if ranks then differ.
        columns: The columns to read, in this order. By default, all.
        sample_info: Whether samples also have `_id`, `_stream` and `_is_padding`.
        transform: Applied to each sample by `__getitem__`.
        rank: With `world_size`, in place of the process group's or the launcher's.
        world_size: See `rank`.
        process_group: The ranks that read different samples, as a `ProcessGroup` or one dimension
            of a `DeviceMesh`. By default, all.
        replication: This many consecutive ranks get the same batches.
        job_id: Processes with the same id share decoded shards. By default, the launcher's job.
        shm_limit: The most shared memory for the job's decoded shards, in bytes or as "8gb".
        cache_limit: The most local disk for downloaded shards, or else for decoded ones beyond that.
        storage_options: Credentials and settings for a URL, in place of the environment's.
        download_retry: A failing request is tried five times for each of these.
        download_timeout: The seconds of silence after which a request has failed.
        validate_hash: A hash in the index to check every shard against, even uncompressed ones.
        allow_unsafe_types: Whether to unpickle `pkl` columns, which can run any code.
    """

    batch_size: int | None = _setting("batch_size")
    shuffle: bool = _setting("shuffle")
    shuffle_seed: int = _setting("shuffle_seed")
    shuffle_algo: str = _setting("shuffle_algo")
    shuffle_block_size: int | None = _setting("shuffle_block_size")
    num_canonical_nodes: int | None = _setting("num_canonical_nodes")
    sampling_method: str = _setting("sampling_method")
    batching_method: str = _setting("batching_method")
    tail: str = _setting("tail")
    # Private, because subclasses written for MosaicML apply a `transform` of their own.
    __transform: Callable[[Any], Any] | None = None

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        streams: Sequence[Stream] | None = None,
        remote: PathLike | None = None,
        local: PathLike | None = None,
        split: str | None = None,
        epoch_size: float | str | None = None,
        sampling_method: str = "balanced",
        batching_method: str = "random",
        batch_size: int | None = None,
        shuffle: bool = False,
        shuffle_seed: int = 9176,
        shuffle_algo: str = "py1e",
        shuffle_block_size: int | None = None,
        num_canonical_nodes: int | None = None,
        tail: str = "pad",
        columns: Sequence[str] | None = None,
        sample_info: bool = False,
        transform: Callable[[Any], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        replication: int | None = None,
        job_id: str | None = None,
        shm_limit: int | str | None = None,
        cache_limit: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        download_retry: int = 2,
        download_timeout: float = 60,
        validate_hash: str | None = None,
        allow_unsafe_types: bool = False,
    ) -> None:
        self.streams = _streams(path, streams, remote, local)
        self.batch_size = _arguments.optional_integer("batch_size", batch_size, 1)
        self.shuffle = shuffle
        self.shuffle_seed = _arguments.integer("shuffle_seed", shuffle_seed, 0, MAX_SEED)
        self.shuffle_algo = _arguments.choice("shuffle_algo", shuffle_algo, _SHUFFLE_ALGOS)
        self.shuffle_block_size = _arguments.optional_integer(
            "shuffle_block_size", shuffle_block_size, 1, 2**64 - 1
        )
        self.num_canonical_nodes = _arguments.optional_integer(
            "num_canonical_nodes", num_canonical_nodes, 1, MAX_LANES
        )
        self.tail = _arguments.choice("tail", tail, ("pad", "drop", "exact"))
        self.sampling_method = _arguments.choice(
            "sampling_method", sampling_method, ("balanced", "fixed")
        )
        self.batching_method = _arguments.choice(
            "batching_method", batching_method, BATCHING_METHODS
        )
        epoch_size = _weights.parse_epoch_size(epoch_size)
        if epoch_size == _weights.ENDLESS and sampling_method == "fixed":
            raise ConfigError(
                "an endless dataset has no epochs for sampling_method='fixed' to repeat"
            )
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform must be callable, not {transform!r}")
        self.__transform = transform
        shards = Shards(
            [
                stream._locate(split, storage_options, download_retry, download_timeout)
                for stream in self.streams
            ],
            _columns(columns),
            validate_hash,
            allow_unsafe_types,
            bool(sample_info),
            _arguments.byte_count("shm_limit", shm_limit, 0),
            _arguments.byte_count("cache_limit", cache_limit, 0),
        )
        source = Source(shards, [[] for _ in self.streams])
        self.num_samples: int = sum(source.sizes)
        self._settings.counts = _weights.count_samples(
            self.streams, source.names, source.sizes, epoch_size
        )
        identity = Identity.of(rank, world_size, process_group, replication, job_id)
        self._passes = Passes(source, self._settings, identity)
        # Here, because such a job hangs before it reads any data.
        if mismatch := _slurm.gpu_mismatch():
            warnings.warn(mismatch, stacklevel=2)

    # Made on first use, because a subclass may set an attribute before it calls `__init__`.
    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings()

    @property
    def size(self) -> int:
        """The number of stored samples."""
        return self.num_samples

    @property
    def epoch_size(self) -> float:
        """The number of samples in an epoch, on all ranks together."""
        return math.inf if self._settings.is_endless else sum(self._settings.counts)

    @property
    def next_epoch(self) -> int:
        """The epoch of the next pass."""
        return self._passes.upcoming.epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, each pass is the next epoch."""
        self._passes.set_epoch(_arguments.integer("epoch", epoch, 0, MAX_EPOCH))

    def state_dict(
        self, num_samples: int | None = None, from_beginning: bool = False
    ) -> dict[str, Any]:
        """Where the training loop is, as plain data that is the same on every rank.

        Args:
            num_samples: What all ranks together have taken, if the caller counts that itself.
            from_beginning: Whether that count began with the epoch, and not with this pass.
        """
        if num_samples is None:
            return self._state(None)
        num_samples = _arguments.integer("num_samples", num_samples, 0, _weights.ENDLESS)
        return _checkpoint.encode(
            self._passes.place_after(num_samples, from_beginning), self._passes.source
        )

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Makes the next pass go on from that state, on any ranks, workers and batch size."""
        self._passes.load(obj)

    def skip(self, num_samples: int) -> Self:
        """Makes the next pass start this many samples later, of all ranks together. Reads none."""
        self._passes.skip(
            samples=_arguments.integer("num_samples", num_samples, 0, _weights.ENDLESS)
        )
        return self

    def subset(self, ids: Any) -> "StreamingDataset":
        """The samples in a range, a slice, or a list or array of ids, with the same settings."""
        from shmstream.subset import select

        return select(self, ids)

    def __len__(self) -> int:
        """The number of samples that this rank reads in a whole epoch."""
        if self._settings.is_endless:
            raise EndlessError("an endless dataset has no length")
        order = self._passes.order(_dataloader.measuring_loader(), is_reading=False)
        return order.layout.rank_len(order.start_of(0).length, order.layout.ranks.rank)

    def __bool__(self) -> bool:
        return True

    def get_item(self, sample_id: int) -> Any:
        """The stored sample with this id. Ids count through all shards, unshuffled."""
        return self._passes.joined_reader().get(sample_id, _iterators.IS_PADDING.get())

    def __getitem__(self, at: Any) -> Any:
        """One sample, transformed. A slice, list or array of ids gives a list."""
        if not isinstance(at, int):
            if isinstance(at, slice):
                at = range(*at.indices(self.num_samples))
            if isinstance(at, Iterable) and not isinstance(at, str) and getattr(at, "ndim", 1) > 0:
                # Not `self[...]`: an override would see each sample, and then the list.
                return [StreamingDataset.__getitem__(self, each) for each in at]
            at = operator.index(at)
        return self._transformed(at)

    def _transformed(self, sample_id: int) -> Any:
        sample = self.get_item(sample_id)
        return sample if self.__transform is None else self.__transform(sample)

    def __iter__(self) -> Iterator[Any]:
        try:
            if self._overrides("__getitem__") or self._overrides("get_item"):
                return _iterators.fetched(self.__getitem__, self._read(_native.Reader.read_ids))
            samples = self._read(_native.Reader.read_samples)
            return (
                samples
                if self.__transform is None
                else _iterators.Mapped(self.__transform, samples)
            )
        except Exception as error:
            # Raising here would kill a persistent worker, or make Lightning hide the message.
            if get_worker_info() is None and _lightning.training() is None:
                raise
            return _iterators.Failing(error)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(StreamingDataset, name)

    def _runs_python_per_sample(self) -> bool:
        hooks = ("__getitem__", "get_item", "__iter__")
        return self.__transform is not None or any(map(self._overrides, hooks))

    def _state(self, loader: _dataloader.Loader | None) -> dict[str, Any]:
        reading = self._passes.current()
        if reading is not None and reading.blindness and _lightning.is_saving():
            return _checkpoint.encode_refusal(reading.blindness)
        return _checkpoint.encode(self._passes.place(loader), self._passes.source)

    def _read(
        self,
        read: Callable[[_native.Reader, Plan], _native.Pass],
        loader: _dataloader.Loader | None = None,
    ) -> _native.Pass:
        """Starts this process's part of the next pass."""
        passes = self._passes
        reading = passes.begin(loader)
        _accelerate.check_not_split_again(reading.order.layout.ranks.world_size)
        opened = read(passes.source.shards.join(passes.job()), reading.plan())
        opened.follow(reading.tally, reading.on_due)
        passes.watch(opened, reading)
        return opened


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
            _location.parse("the path", path)
            remote = path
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
