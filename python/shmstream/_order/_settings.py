"""The settings that decide a dataset's order. Each is checked when it is given or assigned."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Self

from shmstream._order._position import BATCHING_METHODS, ORDER_VERSION
from shmstream._order._weights import ENDLESS, share_out
from shmstream._util import _arguments
from shmstream._util._arguments import MAX_LANES, MAX_SEED
from shmstream.errors import ConfigError

CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "batch_size": functools.partial(_arguments.optional_integer, least=1),
    "shuffle": lambda name, value: bool(_arguments.optional_flag(name, value)),
    "shuffle_seed": functools.partial(_arguments.integer, least=0, most=MAX_SEED),
    "shuffle_algo": functools.partial(
        _arguments.choice, choices=("py1e", "py1br", "py1s", "py2s", "naive")
    ),
    "shuffle_block_size": functools.partial(_arguments.optional_integer, least=1, most=2**64 - 1),
    "num_canonical_nodes": functools.partial(_arguments.optional_integer, least=1, most=MAX_LANES),
    "order_version": functools.partial(_arguments.integer, least=1, most=ORDER_VERSION),
    "sampling_method": functools.partial(_arguments.choice, choices=("balanced", "fixed")),
    "batching_method": functools.partial(_arguments.choice, choices=BATCHING_METHODS),
    "tail": functools.partial(_arguments.choice, choices=("pad", "drop", "exact")),
}
# Those that a checkpoint overrules for good, with their names in a `Position`.
KEPT = {"shuffle_seed": "seed", "num_canonical_nodes": "lanes", "order_version": "version"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """It never changes, so a pass that is open keeps the settings that it began with."""

    batch_size: int | None
    shuffle: bool
    shuffle_seed: int
    shuffle_algo: str
    shuffle_block_size: int | None
    num_canonical_nodes: int | None
    order_version: int
    sampling_method: str
    batching_method: str
    tail: str
    # Whether each of the dataset's items is a batch.
    is_batched: bool
    # What the constructor was told of the streams' parts in an epoch: "none", their "counts", or
    # their "shares" of it. And the samples that this gives each.
    built_weighting: str
    built_counts: list[int]
    # What `set_weights` has put in their place, as shares of `ENDLESS`.
    set_weights: list[int] | None
    # Each stream's samples in an epoch.
    counts: list[int]

    def __post_init__(self) -> None:
        if self.is_endless and self.sampling_method == "fixed":
            raise ConfigError(
                "an endless dataset has no epochs for sampling_method='fixed' to repeat"
            )

    def changed(self, **stated: Any) -> Self:
        return dataclasses.replace(self, **checked(stated))

    def built_with(self, counts: list[int], weighting: str) -> Self:
        """For a subset or a mixture, whose own weights these are."""
        return dataclasses.replace(
            self, built_weighting=weighting, built_counts=counts, set_weights=None, counts=counts
        )

    def with_weights(self, weights: Sequence[int | Fraction] | None, names: Sequence[str]) -> Self:
        """An epoch keeps its size. `None` brings the constructor's weights back."""
        if weights is None:
            return dataclasses.replace(self, set_weights=None, counts=self.built_counts)
        # The counts come from what a state keeps, so that a resume finds the same ones.
        shares = share_out(ENDLESS, weights, names)
        counts = share_out(sum(self.built_counts), shares, names)
        return dataclasses.replace(self, set_weights=shares, counts=counts)

    @property
    def weighting(self) -> str:
        return self.built_weighting if self.set_weights is None else "shares"

    @property
    def chains_streams(self) -> bool:
        """Whether nothing asks for the streams to be mixed, so that they come in stored order."""
        asks_to_mix = self.shuffle or self.weighting != "none" or self.batching_method != "random"
        return len(self.counts) > 1 and not asks_to_mix

    @property
    def is_endless(self) -> bool:
        return sum(self.counts) == ENDLESS

    @property
    def repeats_short_passes(self) -> bool:
        """Whether a pass that is cut short leaves the epoch as it is, as validation needs."""
        return not (self.shuffle or self.is_endless)

    def batch_size_under(self, of_loader: int | None) -> int:
        if self.is_batched:
            if of_loader is not None or self.batch_size is not None:
                raise ConfigError(
                    "with max_tokens the dataset makes its own batches: give it no batch_size, and "
                    "give a DataLoader batch_size=None"
                )
            return 1
        if of_loader is not None and self.batch_size not in (None, of_loader):
            raise ConfigError(
                f"the dataset has batch_size={self.batch_size} but its loader has "
                f"batch_size={of_loader}: make them equal, or omit the dataset's"
            )
        if self.batching_method != "random" and not (of_loader or self.batch_size):
            raise ConfigError(f"batching_method={self.batching_method!r} needs batch_size= here")
        return of_loader or self.batch_size or 1


def checked(stated: dict[str, Any]) -> dict[str, Any]:
    return {name: CHECKS[name](name, value) for name, value in stated.items()}
