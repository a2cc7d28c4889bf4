"""How many samples each stream gives to an epoch."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from fractions import Fraction
from typing import Any

from shmstream._reader._stream import Stream
from shmstream._util import _arguments
from shmstream.errors import ConfigError

# The length of an endless epoch. At a million samples a second it lasts for a century.
ENDLESS = 2**52
_SUFFIXES = "kmbt"


def apportion(total: int, weights: Sequence[int | Fraction]) -> list[int]:
    """By largest remainders, so each is within one of its share. Checkpoints depend on this."""
    whole = sum(weights) or 1
    shares = [divmod(total * weight, whole) for weight in weights]
    counts = [int(count) for count, _ in shares]
    by_remainder = sorted(range(len(shares)), key=lambda n: -shares[n][1])
    for n in by_remainder[: total - sum(counts) if any(weights) else 0]:
        counts[n] += 1
    return counts


def are_same_shares(some: Sequence[int], others: Sequence[int]) -> bool:
    """Whether both may be the same weights, rounded to whole samples."""
    total, other_total = sum(some), sum(others)
    return all(
        bool(a) == bool(b) and abs(a * other_total - b * total) < total + other_total
        for a, b in zip(some, others, strict=True)
    )


def parse_weights(weights: Any, count: int, of_what: str) -> list[Fraction]:
    """A list with one for each of so many streams or datasets."""
    # Arrays and tensors are no sequences.
    listed = weights.tolist() if hasattr(weights, "tolist") else weights
    if isinstance(listed, str | bytes | Mapping | Set) or not isinstance(listed, Iterable):
        raise ConfigError(f"weights must be a list of numbers, not {_arguments.shown(weights)}")
    shares = [_arguments.weight("a weight", weight) for weight in listed]
    if len(shares) != count:
        raise ConfigError(f"there are {len(shares)} weights for {count} {of_what}")
    return shares


def in_order_of(names: Sequence[str | None], weights: Mapping[str, Any]) -> list[Any]:
    """Weights by the streams' names, as a list."""
    if None in names or len(set(names)) < len(names):
        raise ConfigError(
            f"weights by name need a different Stream(name=) on every stream, but the names are "
            f"{_arguments.shown(list(names))}: name them, or pass a list"
        )
    if unknown := [name for name in weights if name not in names]:
        raise ConfigError(
            f"no stream is named {_arguments.shown(unknown[0])}: the names are "
            f"{_arguments.shown(list(names))}"
        )
    if missing := [name for name in names if name not in weights]:
        raise ConfigError(f"{missing[0]!r} has no weight: give every stream one, which may be 0")
    return [weights[name] for name in names if name is not None]


def weighting_of(streams: Sequence[Stream], epoch_size: int | None) -> str:
    """See `Settings.built_weighting`."""
    if epoch_size is not None or streams[0].proportion is not None:
        return "shares"
    return "none" if all(stream._stated_weight() is None for stream in streams) else "counts"


def parse_epoch_size(value: Any) -> int | None:
    if value == math.inf:
        return ENDLESS
    if isinstance(value, str):
        if not (
            match := re.fullmatch(rf"(\d+(?:\.\d+)?)\s*([{_SUFFIXES}]?)", value.strip().lower())
        ):
            raise ConfigError(
                "epoch_size must be a count such as '500k' or '1.5b', "
                f"not {_arguments.shown(value)}"
            )
        value = int(Fraction(match[1]) * 1000 ** (_SUFFIXES.index(match[2]) + 1 if match[2] else 0))
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return _arguments.optional_integer("epoch_size", value, 1, ENDLESS - 1)


def count_samples(
    streams: Sequence[Stream], names: Sequence[str], sizes: Sequence[int], epoch_size: int | None
) -> list[int]:
    has_proportion = [stream.proportion is not None for stream in streams]
    if any(has_proportion) != all(has_proportion):
        raise ConfigError(
            f"give all streams a proportion, or none: {names[has_proportion.index(False)]} has none"
        )
    is_absolute = any(s.repeat is not None or s.choose is not None for s in streams)
    if is_absolute and epoch_size not in (None, ENDLESS):
        raise ConfigError("repeat= and choose= decide the epoch's size: omit epoch_size")
    weights = []
    for stream, name, size in zip(streams, names, sizes, strict=True):
        stated = stream._stated_weight()
        if size == 0 and (stated or not any(sizes)):
            remedy = ", but it has a weight" if stated else ""
            raise ConfigError(f"{name} lists no samples{remedy}")
        weight = size if stated is None else stated
        weights.append(weight if stream.repeat is None else math.floor(weight * size))
        if stated and not weights[-1]:
            raise ConfigError(f"repeat={stream.repeat} leaves nothing of the {size} in {name}")
    total = epoch_size or int(sum(weights) if is_absolute else sum(sizes))
    if total >= ENDLESS and epoch_size is None:
        raise ConfigError(f"an epoch of {total} samples is too long: use epoch_size=math.inf")
    return share_out(total, weights, names)


def share_out(total: int, weights: Sequence[int | Fraction], names: Sequence[str]) -> list[int]:
    """Like `apportion`, but refuses to leave out a stream that has weight."""
    if not any(weights):
        raise ConfigError("the streams' weights are all zero")
    counts = apportion(total, weights)
    for name, weight, count in zip(names, weights, counts, strict=True):
        if weight and not count:
            raise ConfigError(
                f"{name} would get none of an epoch's {total} samples: raise its weight or "
                "epoch_size, or give it a weight of 0"
            )
    return counts
