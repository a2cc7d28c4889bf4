"""What the keywords of MosaicML Streaming and LitData mean here."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shmstream._columns._tokens import TokensLoader
from shmstream._util import _arguments
from shmstream.errors import ConfigError

# Those of LitData's loader that only tune its workers or profile them.
LOADER_TUNING = {
    "backend",
    "iceoryx2_zero_copy",
    "ipc_backend",
    "profile_batches",
    "profile_cprofile",
    "profile_dir",
    "profile_skip_batches",
    "shm_coalesce",
    "shm_coalesce_threshold_bytes",
}
# LitData's names for the dataset's arguments.
ALIASES = {
    "input_dir": "path",
    "seed": "shuffle_seed",
    "max_cache_size": "cache_limit",
    "drop_last": "tail",
    "allow_pickle": "allow_unsafe_types",
}
# Those of the dataset that only tune the peers' internals.
DATASET_TUNING = {
    "keep_zip",
    "predownload",
    "sampling_granularity",
    "partition_algo",
    "max_pre_download",
    "batch_decode",
    "item_shuffle_window",
    "window_direct_io",
}
# Subclasses written for MosaicML read these back from the dataset.
READ_BACK = (
    "keep_zip",
    "predownload",
    "sampling_granularity",
    "partition_algo",
    "replication",
    "cache_limit",
    "allow_unsafe_types",
)
_REFUSED_BY_DATASET = (
    "stream_name",
    "stream_config",
    "serializers",
    "encryption",
    "index_path",
    "force_override_state_dict",
)
_REMEDIES = {
    "stream_name": "pass streams= a list of Stream",
    "stream_config": "pass streams= a list of Stream",
    "serializers": "pass decode=False, and decode the bytes in a transform",
    "encryption": "encrypt the bucket or the disk instead",
    "index_path": "the index is beside the data, or is built and kept in the cache",
    "force_override_state_dict": "a checkpoint resumes on any ranks, but only on its own data",
    "queue": "pass inputs=",
    "reader": "read the files in fn",
    "batch_size": "make each input a list",
    "key_fn": "samples are found by their ids",
    "num_nodes": "write a directory on each node, and call merge_index",
    "machine": "run it on that machine",
}


def refuse(**keywords: Any) -> None:
    """For those whose meaning cannot be honoured, if they are set."""
    for name, value in keywords.items():
        if value:
            raise ConfigError(f"shmstream has no {name}=: {_REMEDIES[name]}")


def own_arguments(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `StreamingDataset`, with the peers' put under shmstream's names."""
    refuse(**{name: given[name] and given[name] != defaults[name] for name in _REFUSED_BY_DATASET})
    own: dict[str, Any] = dict(given, drop_last="drop" if given["drop_last"] else None)
    own["allow_pickle"] = given["allow_pickle"] or None
    for alias, name in ALIASES.items():
        if own[alias] is not None:
            if own[name] not in (defaults[name], own[alias]):
                raise ConfigError(f"{name}= and {alias}= say the same thing: pass one of them")
            own[name] = own[alias]
    is_local_a_cache = own["path"] is not None or own["remote"] is not None
    if is_local_a_cache and len({own["local"], own["cache_dir"]} - {None}) > 1:
        raise ConfigError("local= and cache_dir= say the same thing: pass one of them")
    # LitData's way of asking for a mounted directory to be copied to the cache.
    if isinstance(own["path"], str) and own["path"].startswith("local:"):
        own["path"] = own["path"].removeprefix("local:")
        own["local"] = own["local"] or own["cache_dir"]
    if own["session_options"]:
        own["storage_options"] = {**own["session_options"], **(own["storage_options"] or {})}
    if own["subsample"] != 1:
        if own["epoch_size"] is not None:
            raise ConfigError("epoch_size= and subsample= say the same thing: pass one of them")
        own["sampling_method"] = "fixed"
    own["cache_limit"] = _arguments.byte_count("cache_limit", own["cache_limit"], 0)
    return own


def tokens(item_loader: Any) -> TokensLoader | None:
    """It may be one of LitData's own."""
    kind = type(item_loader).__name__
    if item_loader is None or kind in ("PyTreeLoader", "ParquetLoader"):
        return None
    if kind != "TokensLoader":
        raise ConfigError(
            f"item_loader must be a TokensLoader, not {_arguments.shown(item_loader)}"
        )
    is_ours = isinstance(item_loader, TokensLoader)
    return item_loader if is_ours else TokensLoader(item_loader._block_size)


def transform(steps: Any) -> Callable[[Any], Any] | None:
    """One function, or a list of them."""
    if callable(steps):
        return steps  # type: ignore[no-any-return]
    listed = list(steps) if isinstance(steps, list | tuple) else [steps] * (steps is not None)
    if not all(map(callable, listed)):
        raise ConfigError(f"transform must be callable, not {_arguments.shown(steps)}")
    return functools.partial(_in_turn, listed) if len(listed) > 1 else next(iter(listed), None)


def _in_turn(steps: Sequence[Callable[[Any], Any]], sample: Any) -> Any:
    for step in steps:
        sample = step(sample)
    return sample


def subsampled(counts: list[int], subsample: float) -> list[int]:
    share = _arguments.weight("subsample", subsample)
    shares = [math.floor(count * share) for count in counts]
    if not any(shares):
        raise ConfigError(f"subsample={subsample} leaves none of the {sum(counts)} samples")
    return shares
