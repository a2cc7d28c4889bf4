"""The dataset."""

import functools
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from shmstream import (
    _accelerate,
    _arguments,
    _checkpoint,
    _collate,
    _dataloader,
    _iterators,
    _lightning,
    _native,
    _peers,
    _slurm,
    _weights,
)
from shmstream._arguments import MAX_EPOCH, MAX_LANES, MAX_SEED, PathLike
from shmstream._arrangement import Arrangement, Ragged, type_name
from shmstream._delivery import Delivery
from shmstream._files import Files
from shmstream._identity import Identity
from shmstream._inventory import Inventory
from shmstream._order import Settings
from shmstream._passes import Passes
from shmstream._plan import Plan
from shmstream._position import BATCHING_METHODS
from shmstream._shards import Shards
from shmstream._skipping import Skips
from shmstream._source import Source
from shmstream.errors import ConfigError, EndlessError
from shmstream.images import ImageChoice
from shmstream.lengths import find_lengths
from shmstream.ragged import Pack
from shmstream.stream import Stream, streams_of
from shmstream.tokens import TokensLoader

OVERRIDABLE = ("__iter__", "__getitem__", "get_item")
_DEFAULT_SEED = 9176
_SHUFFLE_ALGOS = ("py1e", "py1br", "py1s", "py2s", "naive")


def _setting(name: str) -> Any:
    """An attribute that the dataset's passes see too."""
    return property(
        lambda self: getattr(self._settings, name),
        lambda self, value: setattr(self._settings, name, value),
    )


class StreamingDataset(Inventory, IterableDataset[Any]):
    """Stored samples as an `IterableDataset` that splits itself among ranks and workers.

    Subclasses may override `get_item` or `__getitem__`; every way of reading goes through them.

    Args:
        path: A directory, file, glob or brace pattern, or its URL.
        streams: Several sources, in place of `path`.
        remote: MosaicML's name for `path`.
        local: Where to cache what is read from `remote`. Without a `remote`, the directory itself.
        split: A subdirectory of the source, or else a word in its files' names.
        format: "mds", "litdata", "parquet", "webdataset", "jsonl", "tokens", "images" or "files".
            By default it is recognised.
        item_loader: A `TokensLoader` makes the samples blocks of tokens.
        decode: If false, images, pickles and the members of tar files come as bytes.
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
        transform: Applied to each sample by `__getitem__`. It may be a list.
        max_bad_samples: How many samples that are damaged, or that Python code fails on, this rank
            may replace with a repeat before it raises.
        images: For each column of image files, how the Rust threads make it an array of bytes.
        ragged: For each array column of varying length, or for all, how it makes a batch.
        dtypes: Wider integer types for columns, as in `{"tokens": "int64"}`.
        pack: Makes the samples rows of this many tokens, cut from the joined documents.
        max_tokens: Makes the items batches of similar lengths, with at most this many tokens.
        length_column: The array whose first axis those two count, if there are several.
        rank: With `world_size`, in place of the process group's or the launcher's.
        world_size: See `rank`.
        process_group: The ranks that read different samples, as a `ProcessGroup` or one dimension
            of a `DeviceMesh`. By default, all.
        replication: This many consecutive ranks get the same batches.
        job_id: Processes with the same id share decoded shards. By default, the launcher's job.
        shm_limit: The most shared memory for the job's decoded shards, in bytes or as "8gb".
        cache_limit: The most local disk for downloaded shards, or else for spilled ones.
        storage_options: Credentials and settings for a URL, in place of the environment's.
        download_retry: A failing request is tried five times for each of these.
        download_timeout: The seconds of silence after which a request has failed.
        validate_hash: A hash in the index to check every shard against, even uncompressed ones.
        allow_unsafe_types: Whether to unpickle `pkl` columns, which can run any code.
        input_dir: LitData's name for `path`.
        seed: LitData's name for `shuffle_seed`.
        cache_dir: LitData's name for `local`, when the source is a URL.
        max_cache_size: LitData's name for `cache_limit`.
        allow_pickle: LitData's name for `allow_unsafe_types`.
        session_options: Added to `storage_options`.
        drop_last: If true, `tail="drop"`.
        subsample: Every epoch is the same fraction of the data, or this many times all of it.

    The other keywords are those of MosaicML Streaming and LitData. The ones that only tune their
    internals have no effect, and the rest raise if they are set.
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
    __given_transform: Callable[[Any], Any] | None = None
    _skips: Skips | None = None
    _keeps_encoded = False
    _has_images = False

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        streams: Sequence[Stream] | None = None,
        remote: PathLike | None = None,
        local: PathLike | None = None,
        split: str | None = None,
        format: str | None = None,
        item_loader: TokensLoader | None = None,
        decode: bool = True,
        epoch_size: float | str | None = None,
        sampling_method: str = "balanced",
        batching_method: str = "random",
        batch_size: int | None = None,
        shuffle: bool = False,
        shuffle_seed: int = _DEFAULT_SEED,
        shuffle_algo: str = "py1e",
        shuffle_block_size: int | None = None,
        num_canonical_nodes: int | None = None,
        tail: str = "pad",
        columns: Sequence[str] | None = None,
        sample_info: bool = False,
        transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
        max_bad_samples: int = 0,
        images: Mapping[str, ImageChoice] | None = None,
        ragged: Mapping[str, Ragged | str] | Ragged | str | None = None,
        dtypes: Mapping[str, Any] | None = None,
        pack: Pack | int | None = None,
        max_tokens: int | None = None,
        length_column: str | None = None,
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
        # MosaicML Streaming's
        keep_zip: bool = False,
        predownload: int | None = None,
        sampling_granularity: int = 1,
        partition_algo: str = "relaxed",
        stream_name: str = "stream",
        stream_config: Mapping[str, Any] | None = None,
        # LitData's
        input_dir: PathLike | None = None,
        seed: int | None = None,
        cache_dir: PathLike | None = None,
        max_cache_size: int | str | None = None,
        session_options: Mapping[str, Any] | None = None,
        drop_last: bool | None = None,
        subsample: float = 1,
        allow_pickle: bool = False,
        max_pre_download: int = 2,
        batch_decode: Any = "auto",
        item_shuffle_window: Any = None,
        window_direct_io: bool = False,
        serializers: None = None,
        encryption: None = None,
        index_path: None = None,
        force_override_state_dict: bool = False,
    ) -> None:
        _peers.refuse(
            stream_name=stream_name != "stream",
            stream_config=stream_config,
            serializers=serializers,
            encryption=encryption,
            index_path=index_path,
            force_override_state_dict=force_override_state_dict,
        )
        path = _peers.either("path", path, None, "input_dir", input_dir)
        path, cache_dir = _peers.input_dir(path, cache_dir)
        local = _peers.either("local", local, None, "cache_dir", cache_dir)
        shuffle_seed = _peers.either("shuffle_seed", shuffle_seed, _DEFAULT_SEED, "seed", seed)
        cache_limit = _peers.either(
            "cache_limit", cache_limit, None, "max_cache_size", max_cache_size
        )
        tail = _peers.either("tail", tail, "pad", "drop_last", "drop" if drop_last else None)
        allow_unsafe_types = allow_unsafe_types or allow_pickle
        if session_options:
            storage_options = {**session_options, **(storage_options or {})}
        if subsample != 1:
            _peers.either("epoch_size", epoch_size, None, "subsample", subsample)
            sampling_method = "fixed"
        # Subclasses written for MosaicML read these back. One may also have its own.
        stated = {
            "keep_zip": keep_zip,
            "predownload": predownload,
            "sampling_granularity": sampling_granularity,
            "partition_algo": partition_algo,
            "replication": replication,
            "cache_limit": _arguments.byte_count("cache_limit", cache_limit, 0),
            "allow_unsafe_types": allow_unsafe_types,
        }
        vars(self).update(
            {k: v for k, v in stated.items() if k not in vars(self) and not hasattr(type(self), k)}
        )

        self.streams = streams_of(path, streams, remote, local)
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
        self.__given_transform = _peers.transform(transform)
        if _arguments.integer("max_bad_samples", max_bad_samples, 0, _weights.ENDLESS):
            self._skips = Skips(max_bad_samples)
        arrangement = Arrangement.of(ragged, dtypes, pack, max_tokens, length_column, images)
        self._has_images = bool(arrangement.images)
        self._settings.is_batched = max_tokens is not None
        tokens = _peers.tokens(item_loader) or TokensLoader()
        files = Files(
            format=format,
            block_size=tokens.block_size,
            dtype=None if tokens.dtype is None else type_name(tokens.dtype),
            decodes=bool(decode),
            validate_hash=validate_hash,
            is_tolerant=self._skips is not None,
        )
        shards = Shards(
            [
                stream._locate(split, storage_options, download_retry, download_timeout, files)
                for stream in self.streams
            ],
            _arguments.columns(columns),
            allow_unsafe_types,
            bool(sample_info),
            _arguments.byte_count("shm_limit", shm_limit, 0),
            _arguments.byte_count("cache_limit", cache_limit, 0),
            arrangement,
            self.streams[0]._structure,
            keeps_encoded=self._keeps_encoded or not decode,
        )
        if not self._runs_python_per_sample():
            shards.request.check_all_stored()
        lengths = []
        if (grouping := shards.request.grouping) is not None:
            if self._reads_by_id():
                raise ConfigError(
                    "pack and max_tokens need every stored sample as it is, so they rule out "
                    "max_bad_samples and an override of get_item or __getitem__: use a transform"
                )
            lengths = [find_lengths(shards, n, grouping.column) for n in range(len(self.streams))]
        source = Source(shards, [[] for _ in self.streams], lengths)
        self.num_samples: int = sum(source.sizes)
        counts = _weights.count_samples(self.streams, source.names, source.item_counts, epoch_size)
        self._settings.counts = _peers.subsampled(counts, subsample)
        identity = Identity.of(rank, world_size, process_group, replication, job_id)
        self._passes = Passes(source, self._settings, identity)
        # Here, because such a job hangs before it reads any data.
        if mismatch := _slurm.gpu_mismatch():
            warnings.warn(mismatch, stacklevel=2)

    @classmethod
    def from_generator(
        cls,
        fn: Callable[[], Iterable[Any]],
        *,
        name: str,
        persist: PathLike | None = None,
        **options: Any,
    ) -> Self:
        """A dataset that one process of each node builds in memory for all of the job's others.

        Args:
            fn: Gives all of the samples: dicts, tuples or bare values of arrays, tensors, numbers,
                strings and bytes. Every sample must be like the first.
            name: Tells the job's datasets apart.
            persist: A directory to build it in instead, where later launches find it.
            options: The dataset's other arguments.
        """
        from shmstream._building import build

        return cls(streams=[build(fn, name, persist, options)], **options)

    # Made on first use, because a subclass may set an attribute before it calls `__init__`.
    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings()

    @property
    def __transform(self) -> Callable[[Any], Any] | None:
        """LitData applies a subclass's own. One that overrides the reading may do that itself."""
        own = None if self.__given_transform else getattr(self, "transform", None)
        if not callable(own) or any(map(self._overrides, OVERRIDABLE)):
            return self.__given_transform
        return own  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of stored samples."""
        return self.num_samples

    @property
    def epoch_size(self) -> float:
        """The number of samples in an epoch, on all ranks together."""
        return math.inf if self._settings.is_endless else sum(self._settings.counts)

    @property
    def bad_samples(self) -> list[int]:
        """The ids that this rank has replaced so far, under `max_bad_samples`."""
        return self._skips.ids if self._skips else []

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

    def collate(self, samples: Sequence[Any]) -> Any:
        """A `collate_fn` for PyTorch's `DataLoader` that heeds `ragged` and `pack`."""
        return _collate.collate(samples, self._passes.source.shards.request)

    def __len__(self) -> int:
        """The number of samples that this rank reads in a whole epoch."""
        if self._settings.is_endless:
            raise EndlessError("an endless dataset has no length")
        order = self._passes.order(_dataloader.measuring_loader(), is_reading=False)
        return order.layout.rank_len(order.start_of(0).length, order.layout.ranks.rank)

    def __bool__(self) -> bool:
        return True

    def get_item(self, sample_id: int, retry: int = 0) -> Any:
        """The stored sample with this id. Ids count through all shards, unshuffled.

        `retry` is MosaicML's, and has no effect.
        """
        key = (_iterators.KEY.get() or random.getrandbits(64)) if self._has_images else 0
        sample = self._passes.joined_reader().get(sample_id, _iterators.IS_PADDING.get(), key)
        restore = self._passes.source.shards.restore_sample
        return sample if restore is None else restore(sample)

    def __getitem__(self, at: Any) -> Any:
        """One sample, transformed. A slice, list or array of ids gives a list."""
        if isinstance(at, int):
            return self._transformed(at)
        # Not through `self[...]`: an override would see each sample, and then the list.
        return _iterators.by_ids(self._transformed, at, self.num_samples)

    def _transformed(self, sample_id: int) -> Any:
        sample = self.get_item(sample_id)
        # With `pack`, the transform is one of rows.
        if (transform := self.__transform) is None or self._passes.source.shards.arrangement.pack:
            return sample
        return transform(sample)

    def __iter__(self) -> Iterator[Any]:
        try:
            return (
                self._batches(None, None, None, None)
                if self._settings.is_batched
                else self._samples()
            )
        except Exception as error:
            # Raising here would kill a persistent worker, or make Lightning hide the message.
            if get_worker_info() is None and _lightning.training() is None:
                raise
            return _iterators.Failing(error)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(StreamingDataset, name)

    def _reads_by_id(self) -> bool:
        return bool(self._skips) or self._overrides("__getitem__") or self._overrides("get_item")

    def _runs_python_per_sample(self) -> bool:
        return self.__transform is not None or self._reads_by_id() or self._overrides("__iter__")

    def _samples(self) -> Iterator[Any]:
        if self._reads_by_id():
            fetch, ids = _iterators.fetcher(self.__getitem__), self._read(_native.Reader.read_ids)
            fetch = _iterators.keyed(fetch, ids.last_key) if self._has_images else fetch
            return self._skips.fetched(fetch, ids) if self._skips else _iterators.Mapped(fetch, ids)
        opened = self._read(_native.Reader.read_samples)
        samples: Iterator[Any] = opened
        for step in self._steps():
            samples = _iterators.Mapped(step, samples, opened.last_id)
        return samples

    def _steps(self) -> list[Callable[[Any], Any]]:
        steps = self._passes.source.shards.restore_sample, self.__transform
        return [step for step in steps if step is not None]

    def _batches(
        self,
        loader: _dataloader.Loader | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        depth: int | None,
        delivery: Delivery | None,
    ) -> Iterator[Any]:
        """This process's batches of the next pass, as the core puts them together.

        A `delivery` is only for batches that no Python code touches.
        """
        drop_last = loader is not None and loader.drop_last
        if collate_fn is None and self.__transform is None:
            empty = delivery.empty if delivery else None
            opened = self._read(lambda r, p: r.read_batches(p, drop_last, depth, empty), loader)
            batches = delivery.of(opened) if delivery else opened
            restore = self._passes.source.shards.restore_batch
            return batches if restore is None else map(restore, batches)
        lists, steps = self._read(_native.Reader.read_lists, loader), self._steps()

        def finish(samples: list[Any]) -> Any:
            for step in steps:
                for row, sample in enumerate(samples):
                    try:
                        samples[row] = step(sample)
                    except Exception as error:
                        _iterators.blame(error, lists.last_id(row))
            return collate_fn(samples) if collate_fn else StreamingDataset.collate(self, samples)

        return _iterators.Mapped(finish, lists)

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
        reading.meter = opened.meter
        passes.watch(opened, reading)
        return opened
