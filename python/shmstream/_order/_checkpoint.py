"""A place as a state dict, and back. A state is untrusted, and every release must read old ones.

`torch.distributed.checkpoint` loads only the keys that a fresh dataset's state has. So all states
have the same keys, and whatever varies in shape is JSON text.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shmstream._order._position import (
    BATCHING_METHODS,
    ORDER_VERSION,
    Position,
    ReaderOffset,
    ResumePoint,
    StreamPlace,
)
from shmstream._order._settings import Settings
from shmstream._order._weights import ENDLESS
from shmstream._reader._selection import SelectedSamples, StreamIdentity
from shmstream._util._arguments import MAX_COUNT, MAX_EPOCH, MAX_LANES, MAX_SEED, choice, integer
from shmstream.errors import CheckpointError, ConfigError

_KEY = "shmstream"
_VERSION = 2
_PEERS = {"MosaicML Streaming": "sample_in_epoch", "LitData": "num_samples_yielded"}
_MAX_DRAWS = 2**128
_SHAPE_LIMITS = {
    "lanes": MAX_LANES,
    "window": 2**63,
    "spread": MAX_LANES,
    "strands": 2**16,
    "strip": 2**32,
}


class Saved(NamedTuple):
    """What a state holds. Its lists go by its own streams, which may not be the dataset's."""

    point: ResumePoint
    identities: list[StreamIdentity]
    # After `set_weights`: its weights, and the counts that the constructor's had given.
    set_weights: list[int] | None = None
    built_counts: list[int] | None = None
    # Whether those weights were set during the saved pass, and so are for later ones.
    do_weights_wait: bool = False


def encode(point: ResumePoint, selected: SelectedSamples, settings: Settings) -> dict[str, Any]:
    """`settings` are those of the next pass."""
    at = point.position
    columns: dict[str, Sequence[object]] = {
        "number": at.numbers,
        "count": at.counts,
        "rest": at.rest,
        "draws": at.draws,
        "shape": at.shapes,
        "later_shape": at.later_shapes,
    }
    streams = [
        {**identity, **{key: column[n] for key, column in columns.items()}}
        for n, identity in enumerate(selected.identities)
    ]
    # A pass over an endless dataset is ended by the user, and a resume begins the next.
    wait = at.counts != settings.counts and not settings.is_endless
    weights = {"set": settings.set_weights, "built": settings.built_counts, "wait": wait}
    return _state(point, streams, weights if settings.set_weights or wait else None, "")


def encode_refusal(reason: str) -> dict[str, Any]:
    """For a trainer that saves whether or not its user means to resume."""
    return _state(ResumePoint(Position.blank(0)), [], None, reason)


def _state(point: ResumePoint, streams: object, weights: object, refusal: str) -> dict[str, Any]:
    at, offset = point.position, point.reader_offset
    schedule = {"start": at.earlier, "length": at.length, "block": at.block}
    # The names of the four after the version are MosaicML's.
    return {
        _KEY: _VERSION,
        "epoch": at.epoch,
        "sample_in_epoch": at.sample_in_epoch,
        "shuffle_seed": at.seed,
        "num_canonical_nodes": at.lanes,
        "order_version": at.version,
        "is_epoch_over": point.is_epoch_over,
        "shuffle": at.is_shuffled,
        "sampling_method": "fixed" if at.is_fixed else "balanced",
        "batching_method": at.batching,
        "schedule": schedule | {"is_chained": at.is_chained},
        "streams": _text(streams),
        "removed_streams": _text(at.removed),
        "weights": _text(weights),
        "within": _text(offset and offset._asdict()),
        "first_worker": point.first_worker,
        "refusal": refusal,
    }


def _text(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def decode(state: Any) -> Saved:
    _check_ours(state)
    try:
        return _parse(_upgraded(state) if state[_KEY] == 1 else state)
    except (ConfigError, LookupError, TypeError, ValueError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"the checkpoint is damaged: {problem}") from error


def states_in(value: Any) -> Iterator[Mapping[str, Any]]:
    """Ours, within another library's state."""
    if isinstance(value, Mapping) and _KEY in value:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from states_in(part)


def _check_ours(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"a state is a dict from state_dict(), not {type(state).__name__}")
    if _KEY not in state:
        for peer, key in _PEERS.items():
            if key in state:
                raise CheckpointError(
                    f"this is a checkpoint of {peer}, whose order shmstream cannot continue. Leave "
                    f"the loader's state out, and call set_epoch({_peer_epoch(state)}) to restart "
                    "its epoch, or the number after to go on with the next."
                )
        raise CheckpointError(f"this is not a state of shmstream: its keys are {list(state)[:9]}")
    if state[_KEY] not in (1, _VERSION):
        raise CheckpointError(
            f"the checkpoint has version {state[_KEY]!r}, and this release reads 1 to {_VERSION}"
        )
    if state[_KEY] == 1 and "order_version" in state:
        raise CheckpointError(
            "this state is part old and part new, which is what allow_partial_load makes of a "
            "checkpoint of shmstream 0.1. Leave the loader out of dcp.load, and call "
            "loader.load_state_dict(shmstream.state_from_dcp(checkpoint, key))."
        )
    if state.get("refusal"):
        raise CheckpointError(f"the checkpoint holds no position, because {state['refusal']}")


def _peer_epoch(state: Mapping[str, Any]) -> int | str:
    # LitData counts from 1, and MosaicML says -1 before the first pass.
    epoch, first = (state["epoch"], 0) if "epoch" in state else (state.get("current_epoch"), 1)
    return max(epoch - first, 0) if isinstance(epoch, int) else "n"


def _upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of version 1, as version 2 would have saved it."""
    streams = [
        {
            **stream,
            "name": None,
            "survey": None,
            "number": number,
            "shape": [*stream["shapes"][:2], 1, 1, 1],
            "later_shape": [*stream["shapes"][2:], 1, 1, 1],
        }
        for number, stream in enumerate(state["streams"])
    ]
    return {
        **state,
        "order_version": 1,
        "schedule": {**state["schedule"], "is_chained": False},
        "streams": _text(streams),
        "removed_streams": _text([]),
        "weights": _text(None),
        "within": _text(state["within"]),
        "first_worker": 0,
    }


def _parse(state: Mapping[str, Any]) -> Saved:
    streams = json.loads(state["streams"])
    point = ResumePoint(
        _parse_position(state, streams),
        _parse_reader_offset(json.loads(state["within"])),
        bool(state["is_epoch_over"]),
        integer("first_worker", state["first_worker"], 0),
    )
    identities = [_parse_identity(stream) for stream in streams]
    if (weights := json.loads(state["weights"])) is None:
        return Saved(point, identities)
    built = _counts("built", weights["built"])
    set_weights = None if weights["set"] is None else _counts("set", weights["set"])
    if not len(set_weights or built) == len(built) == len(streams):
        raise ValueError("it has more or fewer weights than streams")
    return Saved(point, identities, set_weights, built, bool(weights["wait"]))


def _parse_position(state: Mapping[str, Any], streams: Sequence[Any]) -> Position:
    schedule = state["schedule"]
    integer("the number of streams", len(streams), 1)
    start = integer("start", schedule["start"], 0, ENDLESS)
    length = integer("length", schedule["length"], 0, ENDLESS)
    batching = choice("batching_method", state["batching_method"], BATCHING_METHODS)
    sampling = choice("sampling_method", state["sampling_method"], ("balanced", "fixed"))
    at = Position(
        epoch=integer("epoch", state["epoch"], 0, MAX_EPOCH),
        earlier=start,
        length=length,
        offset=integer("sample_in_epoch", state["sample_in_epoch"], start, start + length) - start,
        version=integer("order_version", state["order_version"], 1, ORDER_VERSION),
        is_shuffled=bool(state["shuffle"]),
        seed=integer("shuffle_seed", state["shuffle_seed"], 0, MAX_SEED),
        lanes=integer("num_canonical_nodes", state["num_canonical_nodes"], 1, MAX_LANES),
        is_fixed=sampling == "fixed",
        batching=batching,
        block=integer("block", schedule["block"], 1, 1 if batching == "random" else ENDLESS),
        is_chained=bool(schedule["is_chained"]) and batching == "random",
        numbers=[integer("number", stream["number"], 0) for stream in streams],
        counts=_counts("count", [stream["count"] for stream in streams]),
        rest=_counts("rest", [stream["rest"] for stream in streams]),
        draws=[integer("draws", stream["draws"], 0, _MAX_DRAWS) for stream in streams],
        shapes=[_parse_shape(stream["shape"]) for stream in streams],
        later_shapes=[_parse_shape(stream["later_shape"]) for stream in streams],
        removed=[_parse_place(place) for place in json.loads(state["removed_streams"])],
    )
    integer("length", length, 0, at.longest())
    return at


def _counts(name: str, values: Sequence[Any]) -> list[int]:
    counts = [integer(name, value, 0, ENDLESS) for value in values]
    integer(f"the sum of {name}", sum(counts), 0, ENDLESS)
    return counts


def _parse_shape(values: Sequence[Any]) -> list[int]:
    if len(values) != len(_SHAPE_LIMITS):
        raise ValueError(f"a shape has {len(values)} numbers")
    limits = zip(_SHAPE_LIMITS.items(), values, strict=True)
    lanes, _, spread, *_ = shape = [integer(name, value, 1, most) for (name, most), value in limits]
    if lanes % spread:
        raise ValueError(f"a spread of {spread} does not divide {lanes} lanes")
    return shape


def _parse_identity(fields: Mapping[str, Any]) -> StreamIdentity:
    def text(key: str) -> Any:
        if not isinstance(fields[key], str | None):
            raise TypeError(f"a stream's {key} is not text")
        return fields[key]

    return StreamIdentity(
        samples=integer("samples", fields["samples"], 0, 2**64),
        index=text("index"),
        content=text("content"),
        subset=text("subset"),
        survey=text("survey"),
        name=text("name"),
    )


def _parse_place(fields: Mapping[str, Any]) -> StreamPlace:
    return StreamPlace(
        identity=_parse_identity(fields["identity"]),
        number=integer("number", fields["number"], 0),
        epoch=integer("epoch", fields["epoch"], 0, MAX_EPOCH),
        count=integer("count", fields["count"], 0, ENDLESS),
        rest=integer("rest", fields["rest"], 0, ENDLESS),
        first_draw=integer("first_draw", fields["first_draw"], 0, _MAX_DRAWS),
        draws=integer("draws", fields["draws"], 0, _MAX_DRAWS),
        shape=_parse_shape(fields["shape"]),
        later_shape=_parse_shape(fields["later_shape"]),
    )


def _parse_reader_offset(fields: Mapping[str, Any] | None) -> ReaderOffset | None:
    if fields is None:
        return None
    least = {"worker": 0, "rounds": 0, "samples": 0}
    most = {"rounds": ENDLESS, "samples": ENDLESS}
    return ReaderOffset(
        *(
            integer(n, fields[n], least.get(n, 1), most.get(n, MAX_COUNT))
            for n in ReaderOffset._fields
        )
    )
