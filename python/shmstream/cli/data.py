"""`shmstream inspect` and `shmstream verify`."""

import argparse
import json
import os
import reprlib
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shmstream import _launchers, _native
from shmstream.cli import text
from shmstream.errors import ConfigError, CorruptDataError, NotFoundError

# Each holds a whole shard.
_MAX_THREADS = 8


def inspect(arguments: argparse.Namespace) -> int:
    reader = _open(arguments.source, [])
    sizes = reader.shard_sizes(0)
    report: dict[str, Any] = {
        "format": "mds",
        "samples": sum(samples for samples, _ in sizes),
        "shards": len(sizes),
        "bytes": sum(size for _, size in sizes),
        "stored_bytes": sum(reader.stored_file(shard)[1] for shard in range(len(sizes))),
        "schemas": list(map(dict, reader.schemas())),
    }
    lines = [
        f"MDS, {text.count(report['samples'], 'sample')} in {text.count(len(sizes), 'shard')}, "
        f"{text.size(report['bytes'])} ({text.size(report['stored_bytes'])} as stored)"
    ]
    for schema in report["schemas"]:
        lines += ["Columns:", *(f"  {name!r}: {encoding}" for name, encoding in schema.items())]
    if arguments.sample is not None:
        sample = _open(arguments.source, _without_pickles(report["schemas"])).get(
            arguments.sample, False
        )
        report["sample"] = {name: _summary(value) for name, value in sample.items()}
        lines += [f"Sample {arguments.sample}:"]
        lines += [f"  {name!r}: {value}" for name, value in report["sample"].items()]
    print(json.dumps(report) if arguments.json else "\n".join(lines))
    return 0


def verify(arguments: argparse.Namespace) -> int:
    reader = _open(arguments.source, [])
    count = len(reader.shard_sizes(0))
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
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
    try:
        for done, (shard, found) in enumerate(
            zip(shards, threads.map(problem, shards), strict=True), 1
        ):
            if found:
                damaged.append(
                    {"shard": shard, "file": reader.stored_file(shard)[0], "error": found}
                )
            if sys.stderr.isatty():
                print(f"{done}/{len(shards)} shards", end="\r", file=sys.stderr)
    finally:
        threads.shutdown(cancel_futures=True)
    unhashed = sum(not reader.stored_file(shard)[2] for shard in shards)
    lines = [f"Shard {each['shard']}: {each['error']}" for each in damaged]
    lines.append(f"{len(damaged)} of {text.count(len(shards), 'shard')} damaged.")
    if unhashed:
        lines.append(f"The index has no hash for {unhashed}, so a changed value would not show.")
    report = {"shards": len(shards), "without_hash": unhashed, "damaged": damaged}
    print(json.dumps(report) if arguments.json else "\n".join(lines))
    return 1 if damaged else 0


def _open(source: str, columns: list[str] | None) -> _native.Reader:
    # They import torch, which the other commands do without.
    from shmstream._location import parse
    from shmstream._shards import Shards

    return Shards.plain(parse("the source", source), columns).join(_launchers.private_job())


def _without_pickles(schemas: list[dict[str, str]]) -> list[str] | None:
    pickled = {name for schema in schemas for name, kind in schema.items() if kind == "pkl"}
    if not pickled:
        return None
    return [name for name in schemas[0] if name not in pickled and all(name in s for s in schemas)]


def _summary(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"{value.dtype} {list(value.shape)} {reprlib.repr(value.ravel()[:7].tolist())}"
    return reprlib.repr(value)
