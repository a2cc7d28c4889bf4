"""The dataset."""

import copy
import inspect
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from shmstream._cluster import _slurm
from shmstream._columns._images import ImageChoice, as_tensors
from shmstream._columns._ragged import Pack, Ragged
from shmstream._columns._tokens import TokensLoader
from shmstream._dataset import _iterators
from shmstream._dataset._bad_samples import BadSamples, Limit
from shmstream._dataset._opening import Contents, open_contents
from shmstream._dataset._reading import Reading
from shmstream._epochs import (
    _handover,  # noqa: F401 (it registers the hooks that tell workers about a pass)
    _seeking,
)
from shmstream._epochs._core import Core
from shmstream._integrations import _callers, _peers
from shmstream._integrations._consumer import Consumer
from shmstream._order import _checkpoint, _weights
from shmstream._order._position import ORDER_VERSION
from shmstream._reader._stream import Stream
from shmstream._util import _arguments, _subclasses
from shmstream._util._arguments import MAX_EPOCH, PathLike
from shmstream.errors import ConfigError, EndlessError, NoLengthError, UsageError

_DECLARE = "If it yields one item for each sample, set iter_is_one_to_one = True in its class"


class _Setting:
    """An attribute that is a setting of the order. A subclass may assign it before `__init__`."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: "StreamingDataset | None", _owner: type) -> Any:
        if dataset is None:
            return self
        if not hasattr(dataset, "_core"):
            return vars(dataset).get(self._name)
        return getattr(dataset._core.settings, self._name)

    def __set__(self, dataset: "StreamingDataset", value: Any) -> None:
        if hasattr(dataset, "_core"):
            dataset._core.change(dataset._core.settings.changed(**{self._name: value}))
        else:
            vars(dataset)[self._name] = value


class StreamingDataset(Reading, IterableDataset[Any]):
    """Stored samples as an `IterableDataset` that splits itself among ranks and workers.

    Subclasses may override `get_item` or `__getitem__`; every way of reading goes through them.

    `transform`, `images` and the settings of the order can be assigned later, and count from the
    next pass. Assigning any other argument raises.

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
        shuffle_block_size: Samples in a lane's shuffle window. By default, eight shards' worth, or
            up to 65,536 if that is more.
        num_canonical_nodes: The number of lanes that are read side by side.
        order_version: 1 gives the order of shmstream 0.1. A checkpoint keeps the one that it has.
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
        validate_hash: A hash in the index to check every shard against before its first use.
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

    batch_size = _Setting()
    shuffle = _Setting()
    shuffle_seed = _Setting()
    shuffle_algo = _Setting()
    shuffle_block_size = _Setting()
    num_canonical_nodes = _Setting()
    order_version = _Setting()
    sampling_method = _Setting()
    batching_method = _Setting()
    tail = _Setting()

    streams: tuple[Stream, ...]
    num_samples: int
    transform: Any

    _keeps_encoded = False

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
        shuffle_seed: int = 9176,
        shuffle_algo: str = "py1e",
        shuffle_block_size: int | None = None,
        num_canonical_nodes: int | None = None,
        order_version: int = ORDER_VERSION,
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
        given = _peers.own_arguments(locals(), KEYWORDS)
        self._given_transform = _peers.transform(transform)
        if transform is not None and not _subclasses.applies_transform(self):
            vars(self)["transform"] = self._given_transform
        for name in _peers.READ_BACK:
            if not hasattr(type(self), name):
                vars(self).setdefault(name, given[name])
        vars(self)["_bad_samples"] = None
        needs = self._runs_users_code(), self._reads_by_id(), self._keeps_encoded
        self._set_contents(open_contents(given, *needs))
        vars(self)["num_samples"] = sum(self._core.selected.sizes)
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
        version: str | int | None = None,
        **options: Any,
    ) -> Self:
        """A dataset that one process of each node builds in memory for all of the job's others.

        Args:
            fn: Gives all of the samples: dicts, tuples or bare values of arrays, tensors, numbers,
                strings and bytes. Every sample must be like the first.
            name: Tells the job's datasets apart.
            persist: A directory to build it in instead, where later launches find it.
            version: Stands for `fn` and all that it reads. `persist` requires it where shmstream
                cannot tell by itself whether those are the same as before.
            options: The dataset's other arguments.
        """
        from shmstream._dataset._generated import build

        return cls(streams=[build(fn, name, persist, version, options)], **options)

    def __setattr__(self, name: str, value: Any) -> None:
        """Applies or refuses an argument's name, unless a subclass has its own use for it."""
        is_argument = name in _FIXED and "_core" in vars(self) and not hasattr(type(self), name)
        if is_argument and not _subclasses.attributes_of(self).has(name):
            if name != "images":
                own = _peers.ALIASES.get(name, name)
                remedy = "build another dataset" if own in _FIXED else f"assign {own}"
                raise ConfigError(f"{name} is fixed when a dataset is built: {remedy}")
            self._use_images(value)
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """With settings and a place of its own."""
        same = object.__new__(type(self))
        vars(same).update(vars(self), _core=copy.copy(self._core))
        return same

    @property
    def size(self) -> int:
        """The number of stored samples."""
        return self.num_samples

    @property
    def epoch_size(self) -> float:
        """The number of samples in an epoch, on all ranks together."""
        return math.inf if self._core.settings.is_endless else sum(self._core.settings.counts)

    @property
    def bad_samples(self) -> list[int]:
        """The ids that this rank has replaced so far, under `max_bad_samples`."""
        return self._bad_samples.ids if self._bad_samples else []

    @property
    def next_epoch(self) -> int:
        """The epoch of the next pass."""
        return self._core.cursor.next_pass.epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, each pass is the next epoch."""
        _seeking.set_epoch(
            self._core, _arguments.integer("epoch", epoch, 0, MAX_EPOCH), self._find_consumer()
        )

    def set_weights(self, weights: Sequence[float] | Mapping[str, float] | None) -> None:
        """Gives the streams other shares from the next pass. Each goes on from where it is.

        An epoch keeps its size, and a state keeps the weights. Call it on every rank.

        Args:
            weights: One for every stream, in a list or by `Stream(name=)`. They need not sum to 1.
                `None` brings the constructor's back.
        """
        selected = self._core.selected
        if weights is None:
            shares = None
        elif isinstance(weights, Mapping):
            listed = _weights.in_order_of(selected.given_names, weights)
            shares = _weights.parse_weights(listed, len(listed), "streams")
        else:
            shares = self._weights_of_streams(weights)
        self._core.set_weights(shares)

    def state_dict(
        self, num_samples: int | None = None, from_beginning: bool = False
    ) -> dict[str, Any]:
        """Where the training loop is, as plain data that is the same on every rank.

        Args:
            num_samples: What all ranks together have taken, if the caller counts that itself.
            from_beginning: Whether that count began with the epoch, and not with this pass.
        """
        consumer = self._find_consumer()
        if refusal := self._refused_state(consumer, num_samples):
            return refusal
        if num_samples is None:
            return _seeking.save(self._core, consumer)
        num_samples = _arguments.integer("num_samples", num_samples, 0, _weights.ENDLESS)
        return _seeking.save_after(self._core, num_samples, from_beginning)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Makes the next pass go on from that state, on any ranks, workers and batch size."""
        _seeking.load(self._core, obj, self._find_consumer())

    def skip(self, num_samples: int) -> Self:
        """Makes the next pass start this many samples later, of all ranks together. Reads none."""
        _seeking.skip(
            self._core, samples=_arguments.integer("num_samples", num_samples, 0, _weights.ENDLESS)
        )
        return self

    def subset(self, ids: Any) -> "StreamingDataset":
        """The samples in a range, a slice, or a list or array of ids, with the same settings."""
        from shmstream._dataset._subset import select

        return select(self, ids)

    def collate(self, samples: Sequence[Any]) -> Any:
        """A `collate_fn` for PyTorch's `DataLoader` that heeds `ragged` and `pack`."""
        return self._collated(samples)

    def __len__(self) -> int:
        """The number of samples that this rank reads in a whole epoch."""
        if self._core.settings.is_endless:
            raise EndlessError("an endless dataset has no length")
        if self._may_change_count() and not self._overrides("__len__"):
            raise NoLengthError(
                f"the dataset overrides __iter__, so its length is not known. {_DECLARE}."
            )
        order = self._core.order(self._find_consumer(), is_reading=False)
        return order.layout.rank_len(order.start_of(0).length, order.layout.ranks.rank)

    def __bool__(self) -> bool:
        return True

    def get_item(self, sample_id: int, retry: int = 0) -> Any:
        """The stored sample with this id. Ids count through all shards, unshuffled.

        `retry` is MosaicML's, and has no effect.
        """
        core, is_padding = self._core, _iterators.IS_PADDING.get()
        shards = core.selected.shards
        if images := shards.column_options.images:
            key = _iterators.KEY.get() or random.getrandbits(64)
            sample = core.joined_reader().get(sample_id, is_padding, key)
            sample = as_tensors(images, sample) if self._runs_users_code() else sample
        else:
            sample = core.joined_reader().get(sample_id, is_padding)
        return sample if (restore := shards.restore_sample) is None else restore(sample)

    def __getitem__(self, at: Any) -> Any:
        """One sample, transformed. A slice, list or array of ids gives a list."""
        if isinstance(at, int):
            return self._transformed(at)
        # Not through `self[...]`: an override would see each sample, and then the list.
        return _iterators.by_ids(self._transformed, at, self.num_samples)

    def __iter__(self) -> Iterator[Any]:
        consumer = self._find_consumer(is_reading=True)
        try:
            if self._core.settings.is_batched:
                return self._batches(consumer, None, None, None)
            return self._samples(consumer)
        except Exception as error:
            # Raising here would kill a persistent worker, or make Lightning hide the message.
            if get_worker_info() is None and consumer.trainer.fit is None:
                raise
            return _iterators.Failing(error)

    def _find_consumer(self, is_reading: bool = False) -> Consumer:
        """For the public methods, whose callers cannot say who they are."""
        return _callers.find_consumer(self._core, is_reading)

    def _set_contents(self, contents: Contents) -> None:
        """Makes these the dataset's samples and order, from epoch 0."""
        vars(self).update(
            streams=contents.streams,
            _core=Core(contents.selected, contents.settings, contents.identity),
            _bad_samples=BadSamples.allowing(contents.limits),
        )

    def _describe_contents(self) -> Contents:
        core = self._core
        limits = self._bad_samples.limits if self._bad_samples else [Limit(0, 0)]
        return Contents(self.streams, core.selected, core.settings, core.identity, [*limits])

    def _unwrapped(self) -> "StreamingDataset":
        """The dataset that goes by the original ids."""
        return self

    def _weights_of_streams(self, weights: Sequence[float]) -> list[Fraction]:
        return _weights.parse_weights(weights, len(self.streams), "streams")

    def _use_images(self, images: Any) -> None:
        self._core.selected = self._core.selected.with_images(images)

    def _assigned_values(self) -> list[Any]:
        """What can be assigned and is not sent to workers that are already running."""
        return [vars(self).get("transform"), self._core.selected]

    def _transformed(self, sample_id: int) -> Any:
        sample = self.get_item(sample_id)
        # With `pack`, the transform is one of rows.
        transform = self._find_transform()
        if transform is None or self._core.selected.shards.column_options.pack:
            return sample
        return transform(sample)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(StreamingDataset, name)

    def _refused_state(self, consumer: Consumer, num_samples: int | None) -> dict[str, Any] | None:
        """If an `__iter__` hides the place, raises, or gives a state that raises when loaded."""
        if (active := self._core.current()) is None:
            return None
        has_own_state = self._overrides("state_dict") and self._overrides("load_state_dict")
        is_between_passes = active.has_loop_ended or not active.tally.samples
        if not self._may_change_count() or has_own_state or (is_between_passes and not num_samples):
            return None
        reason = (
            f"the dataset overrides __iter__, which may hold samples back. {_DECLARE}. Otherwise "
            "override state_dict and load_state_dict, to add what it holds"
        )
        if consumer.trainer.saves_unasked:
            return _checkpoint.encode_refusal(reason)
        raise UsageError(f"the place in this pass is not known, because {reason}")


# Each argument's default.
KEYWORDS = {p.name: p.default for p in inspect.signature(StreamingDataset).parameters.values()}
_FIXED = {name for name in KEYWORDS if not hasattr(StreamingDataset, name)}
_FIXED = (_FIXED | {"num_samples"}) - {"transform", *_peers.DATASET_TUNING}


def state_of(
    dataset: StreamingDataset, num_samples: int | None = None, from_beginning: bool = False
) -> dict[str, Any]:
    """Calls `state_dict`. An override may take no arguments, or need MosaicML's two."""
    parameters = inspect.signature(dataset.state_dict).parameters.values()
    needs_them = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    if num_samples is None and not needs_them:
        return dataset.state_dict()
    return dataset.state_dict(num_samples, from_beginning)
