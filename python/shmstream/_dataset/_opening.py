"""From the constructor's arguments to what a dataset reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shmstream._cluster._identity import Identity
from shmstream._columns._column_options import ColumnOptions, type_name
from shmstream._columns._tokens import TokensLoader
from shmstream._dataset._bad_samples import Limit
from shmstream._integrations import _peers
from shmstream._order import _settings, _weights
from shmstream._order._settings import Settings
from shmstream._reader._lengths import find_lengths
from shmstream._reader._selection import SelectedSamples
from shmstream._reader._shards import Shards
from shmstream._reader._stream import Stream, StreamDefaults, streams_of
from shmstream._storage._files import Files
from shmstream._util import _arguments
from shmstream.errors import ConfigError


class Contents(NamedTuple):
    """All that sets a dataset, a subset or a mixture apart, other than its Python code."""

    streams: tuple[Stream, ...]
    selected: SelectedSamples
    settings: Settings
    identity: Identity
    limits: list[Limit]


def open_contents(
    given: Mapping[str, Any], runs_python: bool, reads_by_id: bool, keeps_encoded: bool
) -> Contents:
    """`runs_python` and `reads_by_id` say what the dataset's transform and overrides need."""

    def values(*names: str) -> list[Any]:
        return [given[name] for name in names]

    streams = streams_of(*values("path", "streams", "remote", "local"))
    stated = _settings.checked({name: given[name] for name in _settings.CHECKS})
    epoch_size = _weights.parse_epoch_size(given["epoch_size"])
    identity = Identity.of(*values("rank", "world_size", "process_group", "replication", "job_id"))
    limit = _arguments.integer("max_bad_samples", given["max_bad_samples"], 0, _weights.ENDLESS)
    column_options = ColumnOptions.of(
        *values("ragged", "dtypes", "pack", "max_tokens", "length_column", "images")
    )
    tokens = _peers.tokens(given["item_loader"]) or TokensLoader()
    files = Files(
        format=given["format"],
        block_size=tokens.block_size,
        dtype=None if tokens.dtype is None else type_name(tokens.dtype),
        decodes=bool(given["decode"]),
        validate_hash=given["validate_hash"],
        is_tolerant=limit > 0,
    )
    cache_dir = given["cache_dir"] and _arguments.local_path("cache_dir", given["cache_dir"])
    defaults = StreamDefaults(
        *values("split", "storage_options", "download_retry", "download_timeout")
    )
    shards = Shards(
        [stream._locate(defaults, files, cache_dir or None) for stream in streams],
        _arguments.columns(given["columns"]),
        given["allow_unsafe_types"],
        bool(given["sample_info"]),
        _arguments.byte_count("shm_limit", given["shm_limit"], 0),
        given["cache_limit"],
        column_options,
        streams[0]._structure,
        keeps_encoded=keeps_encoded or not given["decode"],
    )
    if files.dtype and "tokens" not in map(shards.reader.format, range(len(streams))):
        raise ConfigError("a TokensLoader's dtype, or --dtype, is for token files only: omit it")
    if not (runs_python or limit):
        shards.request.check_all_stored()
    lengths = []
    if (grouping := shards.request.grouping) is not None:
        if reads_by_id or limit:
            raise ConfigError(
                "pack and max_tokens need every stored sample as it is, so they rule out "
                "max_bad_samples and an override of get_item or __getitem__: use a transform"
            )
        lengths = [find_lengths(shards, n, grouping.column) for n in range(len(streams))]
    names = [stream._name for stream in streams]
    selected = SelectedSamples(shards, [[] for _ in streams], lengths, names)
    counts = _weights.count_samples(streams, selected.names, selected.item_counts, epoch_size)
    counts = _peers.subsampled(counts, given["subsample"])
    weighting = _weights.weighting_of(streams, epoch_size)
    settings = Settings(
        **stated,
        is_batched=column_options.max_tokens is not None,
        built_weighting="counts" if weighting == "none" and given["subsample"] != 1 else weighting,
        built_counts=counts,
        set_weights=None,
        counts=counts,
    )
    for stream in streams:
        stream._freeze()
    return Contents(tuple(streams), selected, settings, identity, [Limit(0, limit)])
