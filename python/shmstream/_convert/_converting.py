"""Any source as MDS. Images and other encoded values are copied, not encoded again."""

import datetime
import functools
import itertools
import json
import os
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from shmstream import _native
from shmstream._columns import _codecs
from shmstream._convert._part_workers import Part
from shmstream._convert._parts import PartWriter, Work, write_in_parts
from shmstream._dataset import _sameness
from shmstream._dataset._dataset import StreamingDataset
from shmstream._integrations._consumer import Consumer
from shmstream._storage._location import Url
from shmstream._util._progress import Progress
from shmstream._writing._writer import MDSWriter
from shmstream.errors import ConfigError, SampleError

_PART_BYTES = 1 << 29
_LEAST_PART_BYTES = 1 << 24
_SAMPLES_PER_COUNT = 256
_STORED_AS = {"float": "float64", "bool": "json", "any": "json"}
_FIT_JSON = ("int", "float64", "str", "json")


class EncodedDataset(StreamingDataset):
    """Gives images, pickles and the like as their stored bytes."""

    _keeps_encoded = True


def convert(
    dataset: EncodedDataset, out: Path | Url, options: dict[str, Any], workers: int, overwrite: bool
) -> None:
    """`options` are the writer's."""
    shards = dataset._core.selected.shards
    root, place = (
        os.path.realpath(p) if isinstance(p, Path) else str(p)
        for p in (shards.locations[0].root, out)
    )
    if f"{root}/".startswith(f"{place}/"):
        raise ConfigError(f"{out} holds the source: choose another directory")
    if dataset.shuffle_seed and not dataset.shuffle:
        raise ConfigError("--seed goes with --shuffle")
    MDSWriter._check_options(**options)
    shards.check_before_use()
    columns, extra = _columns(shards.reader.schemas(), shards.request.columns)
    if shards.structure is not None:
        extra["structure"] = shards.structure.root
    size = sum(size for _, size in shards.reader.shard_sizes(0))
    parts = max(size // _PART_BYTES, min(size // _LEAST_PART_BYTES, 2 * workers))
    identity = [
        _sameness.stored_data(dataset),
        columns,
        options,
        dataset.shuffle,
        dataset.shuffle_seed,
    ]
    write = functools.partial(_write_part, dataset, columns, extra, options)
    work = Work(write, int(dataset.epoch_size), parts, identity, dataset)
    with Progress("shmstream: samples") as progress:
        mode = "overwrite" if overwrite else None
        write_in_parts(work, out, mode, "pass --overwrite", workers, "fork", progress)


def _columns(
    schemas: list[list[tuple[str, str]]], chosen: list[str] | None
) -> tuple[dict[str, str], dict[str, Any]]:
    """Each column's MDS encoding, and the index's record of the encodings that MDS lacks."""
    found: dict[str, set[str]] = {}
    for name, encoding in itertools.chain.from_iterable(schemas):
        if chosen is None or name in chosen:
            found.setdefault(name, set()).add(_STORED_AS.get(encoding, encoding))
    columns, own = {}, {}
    for name, encodings in found.items():
        if len(encodings) > 1 and not encodings.issubset(_FIT_JSON):
            raise ConfigError(f"column {name!r} is both {' and '.join(sorted(encodings))}")
        columns[name] = encoding = encodings.pop() if len(encodings) == 1 else "json"
        if not _codecs.is_of_mds(encoding):
            own[name] = encoding
            columns[name] = "jpeg" if _native.is_image_encoding(encoding) else "bytes"
    return columns, {"encodings": own} if own else {}


def _write_part(
    dataset: EncodedDataset,
    columns: Mapping[str, str],
    extra: dict[str, Any],
    options: dict[str, Any],
    part: Part,
) -> None:
    """MDS has no null, so a column that turns out to have one makes the part start again."""
    items, place, count, _ = part
    # An MDS source gives its JSON columns as bytes, which are copied as they are.
    is_decoded = dataset._core.selected.shards.reader.format(0) != "mds"
    columns, dumped = (
        dict(columns),
        {n for n, kind in columns.items() if kind == "json" and is_decoded},
    )
    while True:
        dataset.set_epoch(0)
        opened = dataset.skip(items.start)._read(_native.Reader.read_samples, Consumer())
        try:
            with PartWriter(columns=columns, out=place, exist_ok=True, **options) as writer:
                writer._extra = extra
                for done, sample in enumerate(itertools.islice(opened, len(items))):
                    for name in dumped:
                        sample[name] = _dump(name, sample.get(name))
                    writer.write(sample)
                    if not done % _SAMPLES_PER_COUNT:
                        count(done)
            return count(len(items))
        except SampleError as error:
            if error.column in dumped or columns.get(error.column or "") not in _FIT_JSON:
                raise SampleError(
                    f"MDS cannot hold column {error.column!r} of sample {opened.last_id(None)} "
                    f"({error.__cause__ or error}): leave it out with --columns"
                ) from None
            columns[str(error.column)] = "json"
            dumped.add(str(error.column))
        finally:
            del opened


def _dump(column: str, value: Any) -> bytes:
    try:
        return _ENCODER.encode(value).encode()
    except TypeError as error:
        raise SampleError(str(error), column=column) from None


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal | datetime.timedelta | np.datetime64 | np.timedelta64):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"JSON cannot hold {type(value).__name__}")


_ENCODER = json.JSONEncoder(default=_as_json)
