"""What the keywords of MosaicML Streaming and LitData mean here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from shmstream import _arguments
from shmstream._arguments import PathLike
from shmstream.errors import ConfigError
from shmstream.tokens import TokensLoader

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


def either(name: str, value: Any, default: Any, alias: str, other: Any) -> Any:
    """The value of a keyword that has two names."""
    if other is not None and value not in (default, other):
        raise ConfigError(f"{name}= and {alias}= say the same thing: pass one of them")
    return value if other is None else other


def input_dir(path: PathLike | None, cache_dir: PathLike | None) -> tuple[Any, PathLike | None]:
    """The source, and where to cache it. LitData reads a mounted one in place."""
    if isinstance(path, str) and path.startswith("local:"):
        return path.removeprefix("local:"), cache_dir
    return path, cache_dir if isinstance(path, str) and _arguments.scheme(path) else None


def tokens(item_loader: Any) -> TokensLoader | None:
    """It may be one of LitData's own."""
    kind = type(item_loader).__name__
    if item_loader is None or kind in ("PyTreeLoader", "ParquetLoader"):
        return None
    if kind != "TokensLoader":
        raise ConfigError(f"item_loader must be a TokensLoader, not {item_loader!r}")
    is_ours = isinstance(item_loader, TokensLoader)
    return item_loader if is_ours else TokensLoader(item_loader._block_size)


def transform(steps: Any) -> Callable[[Any], Any] | None:
    """One function, or a list of them."""
    listed = list(steps) if isinstance(steps, list | tuple) else [steps] * (steps is not None)
    if not all(map(callable, listed)):
        raise ConfigError(f"transform must be callable, not {steps!r}")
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
