"""A place as a state dict, and back. A state is untrusted, and every release must read old ones."""

from collections.abc import Iterator, Mapping
from typing import Any

from shmstream._order._position import BATCHING_METHODS, Position, ReaderOffset, ResumePoint
from shmstream._order._weights import ENDLESS
from shmstream._reader._selection import Fingerprint, SelectedSamples
from shmstream._util._arguments import MAX_COUNT, MAX_EPOCH, MAX_LANES, MAX_SEED, choice, integer
from shmstream.errors import CheckpointError, ConfigError

_KEY = "shmstream"
_VERSION = 1
_PEERS = {"MosaicML Streaming": "sample_in_epoch", "LitData": "num_samples_yielded"}


def encode(point: ResumePoint, selected: SelectedSamples) -> dict[str, Any]:
    at = point.position
    columns = selected.fingerprints, at.counts, at.rest, at.draws, at.shapes, at.later_shapes
    streams = [
        {**data, "count": count, "rest": rest, "draws": draws, "shapes": [*shape, *later_shape]}
        for data, count, rest, draws, shape, later_shape in zip(*columns, strict=True)
    ]
    # The names of the first four are MosaicML's.
    return {
        _KEY: _VERSION,
        "epoch": at.epoch,
        "sample_in_epoch": at.sample_in_epoch,
        "shuffle_seed": at.seed,
        "num_canonical_nodes": at.lanes,
        "is_epoch_over": point.is_epoch_over,
        "shuffle": at.is_shuffled,
        "sampling_method": "fixed" if at.is_fixed else "balanced",
        "batching_method": at.batching,
        "schedule": {"start": at.earlier, "length": at.length, "block": at.block},
        "streams": streams,
        "within": None if point.reader_offset is None else point.reader_offset._asdict(),
    }


def encode_refusal(reason: str) -> dict[str, Any]:
    """For a trainer that saves whether or not its user means to resume."""
    return {_KEY: _VERSION, "refusal": reason}


def decode(state: Any, selected: SelectedSamples, is_shuffled: bool) -> ResumePoint:
    _check_ours(state)
    try:
        others: list[Fingerprint] = state["streams"]
        if difference := selected.difference(others):
            raise CheckpointError(
                f"the checkpoint is of other data: {difference}. To start afresh, do not load it."
            )
        point = _parse(state, selected.item_counts)
    except (ConfigError, KeyError, TypeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"the checkpoint is damaged: {problem}") from error
    if point.position.is_shuffled != is_shuffled:
        raise CheckpointError(
            f"the checkpoint was saved with shuffle={point.position.is_shuffled}: resume with that"
        )
    return point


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
    if state[_KEY] != _VERSION:
        raise CheckpointError(
            f"the checkpoint has version {state[_KEY]!r}, and this release reads {_VERSION}"
        )
    if "refusal" in state:
        raise CheckpointError(f"the checkpoint holds no position, because {state['refusal']}")


def _peer_epoch(state: Mapping[str, Any]) -> int | str:
    # LitData counts from 1, and MosaicML says -1 before the first pass.
    epoch, first = (state["epoch"], 0) if "epoch" in state else (state.get("current_epoch"), 1)
    return max(epoch - first, 0) if isinstance(epoch, int) else "n"


def _parse(state: Mapping[str, Any], sizes: list[int]) -> ResumePoint:
    streams, schedule = state["streams"], state["schedule"]

    def counts(key: str) -> list[int]:
        pairs = zip(streams, sizes, strict=True)
        numbers = [integer(key, stream[key], 0, ENDLESS if size else 0) for stream, size in pairs]
        integer(f"the sum of {key}", sum(numbers), 0, ENDLESS)
        return numbers

    def shapes(first: int) -> list[list[int]]:
        lists = [dict(enumerate(stream["shapes"])) for stream in streams]
        return [
            [integer("lanes", s[first], 1, MAX_LANES), integer("window", s[first + 1], 1, 2**63)]
            for s in lists
        ]

    start = integer("start", schedule["start"], 0, ENDLESS)
    length = integer("length", schedule["length"], 0, ENDLESS)
    batching = choice("batching_method", state["batching_method"], BATCHING_METHODS)
    sampling = choice("sampling_method", state["sampling_method"], ("balanced", "fixed"))
    at = Position(
        epoch=integer("epoch", state["epoch"], 0, MAX_EPOCH),
        earlier=start,
        length=length,
        offset=integer("sample_in_epoch", state["sample_in_epoch"], start, start + length) - start,
        is_shuffled=bool(state["shuffle"]),
        seed=integer("shuffle_seed", state["shuffle_seed"], 0, MAX_SEED),
        lanes=integer("num_canonical_nodes", state["num_canonical_nodes"], 1, MAX_LANES),
        is_fixed=sampling == "fixed",
        batching=batching,
        block=integer("block", schedule["block"], 1, 1 if batching == "random" else ENDLESS),
        counts=counts("count"),
        rest=counts("rest"),
        draws=[integer("draws", stream["draws"], 0, 2**128) for stream in streams],
        shapes=shapes(0),
        later_shapes=shapes(2),
    )
    integer("length", length, 0, at.longest())
    return ResumePoint(at, _parse_reader_offset(state["within"]), bool(state["is_epoch_over"]))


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
