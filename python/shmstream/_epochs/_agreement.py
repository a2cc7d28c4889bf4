"""Notices ranks that split different orders among them, and would silently miss data.

Now and then a rank posts what it has read, and looks at what its neighbours have posted. It waits
for no one, and what is missing or unreadable proves nothing. Datasets are matched by the code that
built them, so one that only some ranks build has no counterpart.
"""

import contextlib
import hashlib
import json
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from shmstream._cluster._identity import Identity
from shmstream._epochs._active_pass import ActivePass
from shmstream._native import Reader
from shmstream.errors import DisagreementError

_KEPT_PASSES = 32


def site() -> str:
    """Names the calls that are building a dataset."""
    frames = traceback.walk_stack(sys._getframe(1))
    return _digest([(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames])


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


class _Board(Protocol):
    @property
    def may_be_stale(self) -> bool:
        """Whether it can hold posts from before an elastic restart."""

    def post(self, key: str, text: str) -> None: ...
    def read(self, key: str) -> str | None: ...
    def clock(self) -> int:
        """The number of collectives so far, which is the same on every rank at the same step."""


class _GroupBoard:
    """The default process group's store, which reaches other nodes."""

    def __init__(self) -> None:
        self.may_be_stale = bool(os.environ.get("TORCHELASTIC_RUN_ID"))

    def post(self, key: str, text: str) -> None:
        dist.distributed_c10d._get_default_store().set(f"shmstream/{key}", text)

    def read(self, key: str) -> str | None:
        store, key = dist.distributed_c10d._get_default_store(), f"shmstream/{key}"
        return store.get(key).decode() if store.check([key]) else None

    def clock(self) -> int:
        group: Any = dist.group.WORLD
        # Not every backend counts.
        with contextlib.suppress(RuntimeError):
            return int(group._get_sequence_number_for_group())
        return 0


class _JobBoard(NamedTuple):
    """The job's directory."""

    reader: Reader
    may_be_stale: bool = False

    def post(self, key: str, text: str) -> None:
        self.reader.post_note(int(key, 16), text)

    def read(self, key: str) -> str | None:
        return self.reader.read_note(int(key, 16))

    def clock(self) -> int:
        return 0


class _Pass(NamedTuple):
    description: str
    # The clock at its first step, and at its latest check.
    begin: int
    end: int

    def overlaps(self, other: "_Pass") -> bool:
        return max(self.begin, other.begin) < min(self.end, other.end)


class _Post(NamedTuple):
    serial: int
    # Of the first dataset that was built at the site.
    settings: dict[str, Any]
    # Those of more than one step, and the clock up to which some have been forgotten.
    passes: list[_Pass]
    forgotten_until: int
    # Passes that used up their epoch without being read, before one that was read.
    passed_over: list[str]

    @classmethod
    def parse(cls, text: str) -> "_Post":
        post = cls(*json.loads(text))
        return post._replace(passes=[_Pass(*each) for each in post.passes])

    def shares(self, other: _Pass) -> bool:
        return other.begin < self.forgotten_until or any(
            own.description == other.description and own.overlaps(other) for own in self.passes
        )

    def misses(self, other: "_Post") -> str | None:
        missed = set(self.passed_over) - {each.description for each in self.passes}
        return next((each.description for each in other.passes if each.description in missed), None)

    def conflict(self, other: "_Post") -> str | None:
        for name, value in self.settings.items():
            if None not in (value, other.settings[name]) and value != other.settings[name]:
                return f"{name} is {value} here, and {other.settings[name]} there"
        for own in self.passes:
            for theirs in other.passes:
                if own.overlaps(theirs) and not other.shares(own) and not self.shares(theirs):
                    return f"it reads {own.description} here, and {theirs.description} there"
        if missed := self.misses(other) or other.misses(self):
            return f"one of them reads {missed}, which the other used up with a peek"
        return None


class _Site:
    """What this process has posted about the datasets that one piece of code builds."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.post = _Post(0, settings, [], 0, [])
        self.first_seen: dict[int, str | None] = {}

    def note(self, current: _Pass | None, passed_over: list[str]) -> None:
        post = self.post._replace(serial=self.post.serial + 1)
        if current is not None:
            passes = [*(each for each in post.passes if each[:2] != current[:2]), current]
            forgotten = [post.forgotten_until, *(each.end for each in passes[:-_KEPT_PASSES])]
            post = post._replace(
                passes=passes[-_KEPT_PASSES:],
                forgotten_until=max(forgotten),
                passed_over=passed_over or post.passed_over,
            )
        self.post = post


_OF_GROUP: "weakref.WeakKeyDictionary[Any, dict[str, _Site]]" = weakref.WeakKeyDictionary()
_OF_JOB: dict[str, _Site] = {}


def checker(
    identity: Identity, built_at: str, active: ActivePass, passed_over: list[ActivePass]
) -> Callable[[int], None] | None:
    """A function to call with the pass's step now and then, if this rank can see any other."""
    ranks = active.order.layout.ranks
    if ranks.everyone == 1 or (neighbours := identity.neighbours()) is None:
        return None
    me, others = neighbours
    name: list[object] = [
        built_at,
        active.order.settings.shuffle,
        ranks.world_size,
        identity.members,
    ]
    board: _Board
    if dist.is_available() and dist.is_initialized():
        board, sites = _GroupBoard(), _OF_GROUP.setdefault(dist.group.WORLD, {})
    elif identity.job().is_certain:
        # A launcher may run a script several times over, and nothing keeps its ranks together.
        board, sites, name = (
            _JobBoard(active.order.selected.shards.reader),
            _OF_JOB,
            [*name, sys.argv],
        )
    else:
        return None
    key, begin, settings, description = _digest(name), None, _settings(active), _describe(active)
    unread = [_describe(each) for each in passed_over]

    def find_conflict(step: int) -> str | None:
        nonlocal begin
        begin = board.clock() if begin is None else begin
        site = sites.get(key) or sites.setdefault(key, _Site(settings))
        current = _Pass(description, begin, board.clock()) if step > 1 else None
        site.note(current, unread)
        board.post(_digest([key, me]), json.dumps(site.post))
        for other in others:
            text = board.read(_digest([key, other]))
            is_doubtful = board.may_be_stale and text == site.first_seen.setdefault(other, text)
            if text and not is_doubtful and (conflict := site.post.conflict(_Post.parse(text))):
                return f"ranks {me} and {other} disagree about a dataset: {conflict}"
        return None

    def check(step: int) -> None:
        conflict = None
        # The store's host may have finished, and the group may be gone.
        with contextlib.suppress(RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            conflict = find_conflict(step)
        if conflict:
            del sites[key]
            raise DisagreementError(
                f"{conflict}. Together they would miss some samples and repeat others. Give every "
                "rank the same data, settings and checkpoint, and call set_epoch() before each "
                "pass if only some ranks look at the data in between."
            )

    return check


def _settings(active: ActivePass) -> dict[str, Any]:
    at, prints = active.start.position, active.order.selected.fingerprints
    contents = [each["content"] for each in prints]
    return {
        "the number of samples": sum(each["samples"] for each in prints),
        "the fingerprint of the index": _digest(
            [(each["index"], each["subset"]) for each in prints]
        ),
        "the fingerprint of the content": _digest(contents) if all(contents) else None,
        "shuffle_seed": at.seed if at.is_shuffled else None,
        "num_canonical_nodes": at.lanes,
        "tail": active.order.layout.tail,
        "the digest of the weights and shuffle settings": _digest(
            [at.counts, at.later_shapes, at.batching, at.is_fixed]
        ),
    }


def _describe(active: ActivePass) -> str:
    at, order = active.start.position, active.order
    settings = _settings(active) | {"the fingerprint of the content": None}
    return (
        f"{f'epoch {at.epoch}' if order.depends_on_epoch else 'an epoch'} from sample "
        f"{at.sample_in_epoch} in batches of {order.layout.batch_size} "
        f"(shuffle_seed {settings['shuffle_seed']}, data and settings "
        f"{_digest(settings)[:6]})"
    )
