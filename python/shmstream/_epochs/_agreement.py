"""Notices ranks that split different orders among them, and would silently miss data.

Now and then a rank posts what it has read, and looks at what its neighbours have posted. It waits
for no one, and what is missing or unreadable proves nothing. Datasets are matched by the code that
built them, so one that only some ranks build has no counterpart.
"""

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
from shmstream._epochs._posts import Pair, Pass, Post, conflict
from shmstream._integrations import _torch_groups
from shmstream._native import Reader
from shmstream.errors import DisagreementError, IntegrationError

# A rank may not know these, and they are then not compared.
_CONTENT = "the fingerprint of the content"
_SURVEYED = "the hash of the files"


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
    def clocks(self) -> dict[tuple[int, ...], int]:
        """For the members of each of this rank's process groups, its operations there so far."""


class _GroupBoard:
    """The default process group's store, which reaches other nodes."""

    def __init__(self) -> None:
        self.may_be_stale = bool(os.environ.get("TORCHELASTIC_RUN_ID"))

    def post(self, key: str, text: str) -> None:
        _torch_groups.default_store().set(f"shmstream/{key}", text)

    def read(self, key: str) -> str | None:
        store, key = _torch_groups.default_store(), f"shmstream/{key}"
        return store.get(key).decode() if store.check([key]) else None

    def clocks(self) -> dict[tuple[int, ...], int]:
        return _torch_groups.operation_counts()


class _JobBoard(NamedTuple):
    """The job's directory."""

    reader: Reader
    may_be_stale: bool = False

    def post(self, key: str, text: str) -> None:
        self.reader.post_note(int(key, 16), text)

    def read(self, key: str) -> str | None:
        return self.reader.read_note(int(key, 16))

    def clocks(self) -> dict[tuple[int, ...], int]:
        return {}


class _Site:
    """What this process has posted about the datasets that one piece of code builds."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.post = Post.first(settings)
        # Each neighbour's first post, which may be from before an elastic restart.
        self.first_seen: dict[int, str | None] = {}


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
    return _Checker(board, sites, _digest(name), me, others, active, passed_over).check


class _Checker:
    """Of one pass."""

    def __init__(
        self,
        board: _Board,
        sites: dict[str, _Site],
        key: str,
        me: int,
        neighbours: list[int],
        active: ActivePass,
        passed_over: list[ActivePass],
    ) -> None:
        self._board, self._sites, self._key = board, sites, key
        self._me, self._neighbours = me, neighbours
        self._settings, self._description = _settings(active), _describe(active)
        self._passed_over = [_describe(each) for each in passed_over]
        self._pass: Pass | None = None
        self._has_moved = False
        self._at_first_step: dict[int, Pair] = {}

    def check(self, step: int) -> None:
        try:
            problem = self._find_problem(step)
        except IntegrationError:
            raise
        # The store's host may have finished, the group may be gone, and a post may be damaged.
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            return
        if problem:
            del self._sites[self._key]
            raise DisagreementError(
                f"{problem}. Together they would miss some samples and repeat others. Give every "
                "rank the same data, settings and checkpoint, and call set_epoch() before each "
                "pass if only some ranks look at the data in between."
            )

    def _find_problem(self, step: int) -> str | None:
        board, me, clocks = self._board, self._me, self._board.clocks()
        site = self._sites.get(self._key) or self._sites.setdefault(
            self._key, _Site(self._settings)
        )
        site.post = own = self._next_post(site.post, step, clocks)
        board.post(_digest([self._key, me]), json.dumps(own))
        # If collectives run on subgroups, the next rank by number may be in none of this one's.
        fellows = {group[(group.index(me) + 1) % len(group)] for group in clocks if me in group}
        for other in sorted({*self._neighbours, *fellows} - {me}):
            text = board.read(_digest([self._key, other]))
            is_doubtful = board.may_be_stale and text == site.first_seen.setdefault(other, text)
            now = Pair(
                own, Post.parse(text) if text and not is_doubtful else Post.first(own.settings)
            )
            if problem := conflict(now, self._at_first_step.setdefault(other, now)):
                return f"ranks {me} and {other} disagree about a dataset: {problem}"
        return None

    def _next_post(self, post: Post, step: int, by_members: dict[tuple[int, ...], int]) -> Post:
        clocks = {_digest(members): count for members, count in by_members.items()}
        begun = self._pass or Pass(self._description, post.serial, clocks, clocks)
        self._pass = begun._replace(end=clocks)
        post = post.noting(self._pass)
        if step == 1:
            return post
        had_moved, self._has_moved = self._has_moved, bool(self._pass.moved_groups(begun.begin))
        return post.having_read(self._description, self._has_moved - had_moved, self._passed_over)


def _settings(active: ActivePass) -> dict[str, Any]:
    at, prints = active.start.position, active.order.selected.identities
    contents, surveys = [each["content"] for each in prints], [each["survey"] for each in prints]
    return {
        "the number of samples": sum(each["samples"] for each in prints),
        "the fingerprint of the index": _digest(
            [(each["index"], each["subset"]) for each in prints]
        ),
        _CONTENT: _digest(contents) if all(contents) else None,
        _SURVEYED: _digest(surveys) if all(surveys) else None,
        "order_version": at.version,
        "shuffle_seed": at.seed if at.is_shuffled else None,
        "num_canonical_nodes": at.lanes,
        "tail": active.order.layout.tail,
        "the digest of the weights and shuffle settings": _digest(
            [at.counts, at.later_shapes, at.batching, at.is_fixed, at.is_chained, at.numbers]
        ),
    }


def _describe(active: ActivePass) -> str:
    at, order = active.start.position, active.order
    settings = _settings(active) | {_CONTENT: None, _SURVEYED: None}
    return (
        f"{f'epoch {at.epoch}' if order.depends_on_epoch else 'an epoch'} from sample "
        f"{at.sample_in_epoch} in batches of {order.layout.batch_size} "
        f"(shuffle_seed {settings['shuffle_seed']}, data and settings "
        f"{_digest(settings)[:6]})"
    )
