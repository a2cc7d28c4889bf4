"""How many samples each stream gives to an epoch."""

import math
import re
from collections.abc import Sequence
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
