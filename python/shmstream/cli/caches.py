"""The cache's part in `shmstream status` and `shmstream clean`."""

import argparse
import re
import sys
from typing import TYPE_CHECKING, Any

from shmstream import _native
from shmstream._util import _arguments
from shmstream.cli import text
from shmstream.errors import ConfigError

if TYPE_CHECKING:
    from shmstream._native import JobsReport

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def age(value: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", value)):
        raise argparse.ArgumentTypeError(
            f"{_arguments.shown(value)} is not an age such as 90m, 12h or 7d"
        )
    return int(float(match[1]) * _SECONDS[match[2]])


def size(value: str) -> int | None:
    try:
        return _arguments.byte_count("it", value, 0)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def status(arguments: argparse.Namespace, jobs_report: "JobsReport") -> tuple[list[Any], list[str]]:
    caches, failures = _native.scan_caches(arguments.local, None)
    jobs_report["failures"] += failures
    shown = [{"path": c["path"], "files": c["files"], "bytes": c["bytes"]} for c in caches]
    return shown, [f"Cache: {_amount(c['files'], c['bytes'])} in {c['path']}" for c in caches]


def clean(arguments: argparse.Namespace, jobs_report: "JobsReport") -> tuple[list[Any], list[str]]:
    """Without `--cache`, it removes only the downloads that dead jobs left unfinished."""
    older_than, max_size = arguments.older_than, arguments.max_size
    is_limited = (older_than, max_size) != (None, None)
    if is_limited and not arguments.cache:
        sys.exit("shmstream: --older-than and --max-size go with --cache")
    if arguments.cache and not is_limited:
        max_size = 0
    caches, failures = _native.scan_caches(
        arguments.local, (older_than, max_size, arguments.dry_run)
    )
    jobs_report["failures"] += failures
    verb = "Would remove" if arguments.dry_run else "Removed"
    lines = [
        f"{verb} {_amount(cache['removed_files'], cache['removed_bytes'])} from {cache['path']}, "
        f"leaving {_amount(cache['files'], cache['bytes'])}."
        for cache in caches
        if arguments.cache or cache["removed_files"]
    ]
    return caches, lines or ["No cache."] * arguments.cache


def _amount(files: int, total: int) -> str:
    return f"{text.count(files, 'file')} ({text.size(total)})"
