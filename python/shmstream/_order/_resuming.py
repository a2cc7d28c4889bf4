"""Carries a checkpoint over to a dataset whose streams or weights may be others."""

from collections.abc import Sequence
from typing import NamedTuple

from shmstream._order._checkpoint import Saved
from shmstream._order._matching import match_streams
from shmstream._order._position import (
    PINNED,
    Position,
    ResumePoint,
    StreamPlace,
    cycle_start,
)
from shmstream._order._settings import Settings
from shmstream._order._weights import are_same_shares
from shmstream._reader._selection import SelectedSamples, StreamIdentity
from shmstream.errors import CheckpointError, ConfigError

# That of a stream that has begun no cycle. Its first schedule gives it a real one.
_NO_SHAPE = [1, 1, 1, 1, 1]


class Resumed(NamedTuple):
    point: ResumePoint
    # Those of `set_weights` that are still in force.
    weights: list[int] | None
    # The indexes of the dataset's new streams, and how many of the checkpoint's it lacks.
    added: list[int]
    dropped: int


def resume(saved: Saved, selected: SelectedSamples, settings: Settings) -> Resumed:
    point, at, known = saved.point, saved.point.position, len(saved.identities)
    removed = [place["identity"] for place in at.removed]
    matches = match_streams(selected, saved.identities, removed)
    if at.is_shuffled != settings.shuffle:
        raise CheckpointError(
            f"the checkpoint was saved with shuffle={at.is_shuffled}: resume with that"
        )
    if matches != list(range(known)):
        if point.reader_offset is not None and at.left:
            raise CheckpointError(PINNED)
        moved = _rearranged(at, saved.identities, matches, selected, settings)
        # All that was left of the epoch may have been in streams that are gone.
        is_over = point.is_epoch_over or bool(at.left and not moved.left)
        point, at = point._replace(position=moved, is_epoch_over=is_over), moved
    set_weights = _by_stream(saved.set_weights or [], matches)
    streams = zip(selected.item_counts, at.counts, at.rest, set_weights, strict=True)
    if any(any(parts) and not size for size, *parts in streams):
        raise CheckpointError("the checkpoint is damaged: it reads from an empty stream")
    # If the constructor states other weights than it did then, those are the user's latest word.
    built = _by_stream(saved.built_counts or [], matches)
    is_built_alike = are_same_shares(built, settings.built_counts)
    weights = set_weights if is_built_alike and any(set_weights) else None
    try:
        counts = settings.with_weights(weights, selected.names).counts
    except ConfigError as error:
        raise CheckpointError(f"with the checkpoint's weights, {error}") from error
    if is_built_alike and saved.do_weights_wait:
        point = point._replace(position=at._replace(later_counts=counts))
    added = [stream for stream, match in enumerate(matches) if match is None]
    return Resumed(point, weights, added, len(set(range(known)) - set(matches)))


def _rearranged(
    at: Position,
    identities: Sequence[StreamIdentity],
    matches: Sequence[int | None],
    selected: SelectedSamples,
    settings: Settings,
) -> Position:
    """The same place among the dataset's streams, as a schedule that `Order.adapt` completes."""
    known = [*at.places(identities), *at.removed]
    free_number = max(place["number"] for place in known) + 1
    places = []
    for stream, match in enumerate(matches):
        if match is None:
            place = _unread(selected.identities[stream], free_number)
            free_number += 1
        else:
            place = known[match]
        if match is None or match >= len(identities):
            place = _joining(place, at, settings.counts[stream], settings.weighting == "shares")
        places.append(place)
    rest = [place["rest"] if at.left else 0 for place in places]
    kept = set(matches)
    return at._replace(
        earlier=at.sample_in_epoch,
        length=sum(rest),
        offset=0,
        batching="random",
        block=1,
        is_chained=False,
        numbers=[place["number"] for place in places],
        counts=[place["count"] for place in places],
        rest=rest,
        draws=[place["draws"] for place in places],
        shapes=[
            _current_shape(place, size, at.is_fixed)
            for place, size in zip(places, selected.item_counts, strict=True)
        ],
        later_shapes=[place["later_shape"] for place in places],
        removed=[place for index, place in enumerate(known) if index not in kept],
    )


def _unread(identity: StreamIdentity, number: int) -> StreamPlace:
    return StreamPlace(
        identity=identity,
        number=number,
        epoch=-1,
        count=0,
        rest=0,
        first_draw=0,
        draws=0,
        shape=_NO_SHAPE,
        later_shape=_NO_SHAPE,
    )


def _joining(place: StreamPlace, at: Position, count: int, is_share: bool) -> StreamPlace:
    """The part in the rest of the epoch of a stream that is new, or is back."""
    if is_share:
        # As if it had had no weight, which makes `adapt` share the rest of the epoch out anew.
        return place | {"count": 0, "rest": count}
    if place["epoch"] == at.epoch:
        return place
    # It gives all of its samples for the epoch, so that every epoch has each of them once.
    place = place | {"count": count, "rest": count}
    if at.is_fixed:
        draws = at.epoch * count
        return place | {"first_draw": draws, "draws": draws, "shape": place["later_shape"]}
    return place


def _current_shape(place: StreamPlace, size: int, is_fixed: bool) -> list[int]:
    round_len = place["count"] if is_fixed else size
    first, current = (
        cycle_start(n, round_len, size) for n in (place["first_draw"], place["draws"])
    )
    return place["shape"] if first == current else place["later_shape"]


def _by_stream(values: Sequence[int], matches: Sequence[int | None]) -> list[int]:
    """From one for each of the checkpoint's streams to one for each of the dataset's."""
    return [values[n] if n is not None and n < len(values) else 0 for n in matches]
