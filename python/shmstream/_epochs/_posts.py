"""What a rank tells others of its passes, and whether two ranks' accounts contradict each other.

Ranks may be in different epochs at one moment, and one may read alone in between. Only passes
during which both make collectives in a group that they share must be the same.
"""

import json
from typing import Any, NamedTuple, Self

_KEPT_PASSES = 32

# For each process group, the operations that the rank has made in it.
Clocks = dict[str, int]


class Pass(NamedTuple):
    description: str
    # Tells it from the rank's other passes.
    number: int
    # At its first step, and at its latest check.
    begin: Clocks
    end: Clocks

    def moved_groups(self, since: Clocks) -> set[str]:
        return {group for group, count in self.end.items() if count > since.get(group, 0)}


class Post(NamedTuple):
    """About the datasets that one piece of code builds."""

    # It rises with each post, so that one from before an elastic restart can be told.
    serial: int
    # Of the first of those datasets.
    settings: dict[str, Any]
    # The pass that was checked last.
    latest: Pass | None
    # For each pass of more than one step, how often it has been read with collectives.
    times_read: dict[str, int]
    # How many have been dropped from that.
    forgotten: int
    # Passes that used up their epoch without being read, before one that was read.
    passed_over: list[str]

    @classmethod
    def first(cls, settings: dict[str, Any]) -> Self:
        return cls(0, settings, None, {}, 0, [])

    @classmethod
    def parse(cls, text: str) -> Self:
        post = cls(*json.loads(text))
        return post._replace(latest=post.latest and Pass(*post.latest))

    def noting(self, latest: Pass) -> Self:
        return self._replace(serial=self.serial + 1, latest=latest)

    def having_read(self, description: str, more_times: int, passed_over: list[str]) -> Self:
        times = dict(self.times_read)
        times[description] = times.pop(description, 0) + more_times
        return self._replace(
            times_read=dict(list(times.items())[-_KEPT_PASSES:]),
            forgotten=self.forgotten + (len(times) > _KEPT_PASSES),
            passed_over=passed_over or self.passed_over,
        )

    def _is_ahead_of(self, other: Self) -> bool:
        """Whether its latest pass is one that the other has not read, or not as often."""
        name = self.latest.description if self.latest else ""
        return self.times_read.get(name, 0) > other.times_read.get(name, 0)

    def _misses(self, other: Self) -> str | None:
        missed = set(self.passed_over) - self.times_read.keys()
        return next(
            (description for description in other.times_read if description in missed), None
        )


class Pair(NamedTuple):
    """This rank's post and a neighbour's, at one check."""

    own: Post
    other: Post


def conflict(now: Pair, at_first_step: Pair) -> str | None:
    own, other = now
    for name, value in own.settings.items():
        if None not in (value, other.settings[name]) and value != other.settings[name]:
            return f"{name} is {value} here, and {other.settings[name]} there"
    if own.latest and other.latest and _are_in_step(now, at_first_step):
        is_different = own.latest.description != other.latest.description
        if is_different and own._is_ahead_of(other) and other._is_ahead_of(own):
            return f"it reads {own.latest.description} here, and {other.latest.description} there"
    if missed := own._misses(other) or other._misses(own):
        return f"one of them reads {missed}, which the other used up with a peek"
    return None


def _are_in_step(now: Pair, then: Pair) -> bool:
    """Whether both latest passes have made operations in one group since this rank's first step.

    Each rank's counts are compared with its own earlier ones, because two ranks' may drift apart.
    """
    own, other, earlier = now.own.latest, now.other.latest, then.other.latest
    if not (own and other) or any(
        a.forgotten != b.forgotten for a, b in zip(now, then, strict=True)
    ):
        return False
    since = earlier.end if earlier and earlier.number == other.number else other.begin
    groups = own.moved_groups(own.begin) & other.moved_groups(since)
    # A late post may tell of operations from before this rank's pass.
    return any(other.end[group] > own.begin.get(group, 0) for group in groups)
