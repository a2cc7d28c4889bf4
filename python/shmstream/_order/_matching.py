"""Which of a checkpoint's streams each stream of a dataset is."""

import collections
from collections.abc import Callable, Hashable, Sequence

from shmstream._reader._selection import SelectedSamples, StreamIdentity
from shmstream.errors import CheckpointError

_AFRESH = "To start afresh, do not load it."


def match_streams(
    selected: SelectedSamples, saved: Sequence[StreamIdentity], removed: Sequence[StreamIdentity]
) -> list[int | None]:
    """For each stream, its index in `saved` and `removed` as one list, or None if it is new.

    `removed` are those that earlier resumes left out. Streams that are alike match in their order.
    """
    ours, theirs = selected.identities, [*saved, *removed]
    matches: list[int | None] = [None] * len(ours)

    def match_by(key: Callable[[StreamIdentity], Hashable]) -> None:
        """Pairs what is left, if it has the same data and the same key."""
        taken, candidates = set(matches), collections.defaultdict(list)
        for index, other in enumerate(theirs):
            if index not in taken:
                candidates[key(other), other["index"]].append(index)
        for stream, own in enumerate(ours):
            if matches[stream] is None:
                alike = candidates[key(own), own["index"]]
                found = next((n for n in alike if not _difference(own, theirs[n], "")), None)
                if found is not None:
                    matches[stream] = found
                    alike.remove(found)

    def unmatched() -> tuple[list[int], list[int]]:
        new = [stream for stream, match in enumerate(matches) if match is None]
        return new, sorted(set(range(len(theirs))) - set(matches))

    match_by(lambda identity: identity["name"])
    new, gone = unmatched()
    by_name = {theirs[index]["name"]: theirs[index] for index in gone}
    for stream in new:
        if (name := ours[stream]["name"]) is not None and name in by_name:
            difference = _difference(ours[stream], by_name[name], selected.names[stream])
            raise CheckpointError(
                f"the checkpoint's stream {name!r} is of other data: {difference}. To read this "
                f"data from its start as a new stream, give it another name. {_AFRESH}"
            )
    # A stream may have been given a name, or another one.
    match_by(lambda _: None)
    new, gone = unmatched()
    unnamed = [stream for stream in new if ours[stream]["name"] is None]
    if unnamed and gone and gone[0] < len(saved):
        stream, name = unnamed[0], selected.names[unnamed[0]]
        # It is most likely the one that was in its place.
        other = saved[stream if stream in gone and stream < len(saved) else gone[0]]
        raise CheckpointError(
            f"the checkpoint is of other data: {_difference(ours[stream], other, name)}. If that "
            "is a new stream, which replaces one of the checkpoint's and is to be read from its "
            f"start, give it a name, as in streams=[Stream(path, name='new')]. {_AFRESH}"
        )
    return matches


def _difference(own: StreamIdentity, other: StreamIdentity, name: str) -> str | None:
    """How the checkpoint's data differs from that of the stream with this name."""
    if own["samples"] != other["samples"]:
        return f"it has {other['samples']} samples where {name} has {own['samples']}"
    if own["index"] != other["index"]:
        return f"its shards' sizes, hashes or columns are not those of {name}"
    digests = [(own["content"], other["content"]), (own["survey"], other["survey"])]
    if any(a and b and a != b for a, b in digests):
        return f"its shards' content is not that of {name}"
    if own["subset"] != other["subset"]:
        return f"it is another subset of {name}, or has another pack or max_tokens"
    return None
