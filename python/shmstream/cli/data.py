"""`shmstream inspect`, `verify` and `convert`. They import torch, which the others do without."""

import argparse
import json
import os
import reprlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shmstream import _native
from shmstream._cluster import _cpus, _launchers
from shmstream._storage._files import FORMATS, Files
from shmstream._util._progress import Progress
from shmstream.cli import text
from shmstream.errors import ConfigError, CorruptDataError, NotFoundError

# Each holds a whole shard.
_MAX_THREADS = 8


def inspect(arguments: argparse.Namespace) -> int:
    reader = _open(arguments, [])
    sizes = reader.shard_sizes(0)
    report: dict[str, Any] = {
        "format": reader.format(0),
        "samples": sum(samples for samples, _ in sizes),
        "shards": len(sizes),
        "bytes": sum(size for _, size in sizes),
        "stored_bytes": sum(reader.stored_file(shard)[1] for shard in range(len(sizes))),
        "schemas": list(map(dict, reader.schemas())),
    }
    lines = [
        f"{FORMATS[report['format']].title}, {text.count(report['samples'], 'sample')} in "
        f"{text.count(len(sizes), 'shard')}, "
        f"{text.size(report['bytes'])} ({text.size(report['stored_bytes'])} as stored)"
    ]
    for schema in report["schemas"]:
        lines += ["Columns:", *(f"  {name!r}: {encoding}" for name, encoding in schema.items())]
    if classes := reader.classes(0):
        report["classes"] = classes
        lines.append(f"Classes: {len(classes)}, {reprlib.repr(classes)}")
    if arguments.sample is not None:
        columns = _without_pickles(report["schemas"])
        sample = _open(arguments, columns, keeps_encoded=False).get(arguments.sample, False)
        report["sample"] = {name: _summary(value) for name, value in sample.items()}
        lines += [f"Sample {arguments.sample}:"]
        lines += [f"  {name!r}: {value}" for name, value in report["sample"].items()]
    print(json.dumps(report) if arguments.json else text.joined(lines))
    return 0


def verify(arguments: argparse.Namespace) -> int:
    reader = _open(arguments, None)
    count = reader.shard_count(0)
    shards = arguments.shard or range(count)
    if outside := [shard for shard in shards if not 0 <= shard < count]:
        raise ConfigError(f"there is no shard {outside[0]}: the dataset has {count}")

    def problem(shard: int) -> str | None:
        try:
            reader.verify(shard)
        except (CorruptDataError, NotFoundError) as error:
            return str(error)
        return None

    damaged = []
    threads = ThreadPoolExecutor(min(_cpus.for_one_process(), _MAX_THREADS))
    try:
        with Progress("shmstream: shards") as progress:
            for done, found in enumerate(threads.map(problem, shards)):
                if found:
                    name = reader.stored_file(shards[done])[0]
                    damaged.append({"shard": shards[done], "file": name, "error": found})
                progress(done + 1, len(shards))
    finally:
        threads.shutdown(cancel_futures=True)
    unhashed = sum(not reader.stored_file(shard)[2] for shard in shards)
    lines = [f"Shard {each['shard']}: {each['error']}" for each in damaged]
    lines.append(f"{len(damaged)} of {text.count(len(shards), 'shard')} damaged.")
    if unhashed:
        lines.append(f"The index has no hash for {unhashed}, so a changed value would not show.")
    report = {"shards": len(shards), "without_hash": unhashed, "damaged": damaged}
    print(json.dumps(report) if arguments.json else text.joined(lines))
    return 1 if damaged else 0


def convert(arguments: argparse.Namespace) -> int:
    from shmstream._convert import _converting
    from shmstream._storage import _location

    dataset = _converting.EncodedDataset(
        **dataset_options(arguments),
        shuffle=arguments.shuffle,
        shuffle_seed=arguments.seed,
        rank=0,
        world_size=1,
        job_id=f"convert-{os.getpid()}",
    )
    options = {"compression": arguments.compression, "size_limit": arguments.shard_size}
    workers = arguments.workers or _cpus.for_one_process()
    out = _location.parse("the output", arguments.output)
    _converting.convert(dataset, out, options, workers, arguments.overwrite)
    report = {"samples": dataset.epoch_size, "output": str(out)}
    line = f"Wrote {text.count(int(dataset.epoch_size), 'sample')} to {out}."
    print(json.dumps(report) if arguments.json else text.joined([line]))
    return 0


def dataset_options(arguments: argparse.Namespace) -> dict[str, Any]:
    from shmstream._columns._tokens import TokensLoader

    return {
        "path": arguments.source,
        "split": arguments.split,
        "format": arguments.format,
        "columns": arguments.columns,
        "item_loader": TokensLoader(arguments.block_size, arguments.dtype),
    }


def _open(
    arguments: argparse.Namespace, columns: list[str] | None, keeps_encoded: bool = True
) -> _native.Reader:
    from shmstream._reader._shards import Shards
    from shmstream._storage._location import Location, parse

    files = Files(
        format=arguments.format,
        block_size=arguments.block_size,
        dtype=arguments.dtype,
        is_tolerant=True,
    )
    location = Location.of(parse("the source", arguments.source), None, arguments.split, files)
    return Shards.plain(location, columns, keeps_encoded).join(_launchers.private_job())


def _without_pickles(schemas: list[dict[str, str]]) -> list[str] | None:
    pickled = {
        name
        for schema in schemas
        for name, kind in schema.items()
        if kind.startswith(("pkl", "litdata:"))
    }
    if not pickled:
        return None
    return [name for name in schemas[0] if name not in pickled and all(name in s for s in schemas)]


def _summary(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"{value.dtype} {list(value.shape)} {reprlib.repr(value.ravel()[:7].tolist())}"
    return reprlib.repr(value)
