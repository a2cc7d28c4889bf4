"""The `shmstream` command. Only the commands that read data import torch and numpy."""

import argparse
import sys
from collections.abc import Sequence

from shmstream import __version__
from shmstream.cli import caches, data, doctor, jobs
from shmstream.errors import ShmStreamError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shmstream", description="Tools for jobs and datasets.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON")
        return command

    status = add("status", "List your jobs, live or dead, and your caches, with their bytes.")
    status.set_defaults(run=jobs.status)
    clean = add("clean", "Remove what your dead jobs left behind. Safe at any moment.")
    clean.add_argument("--dry-run", action="store_true", help="only show what would be removed")
    clean.add_argument("--all-users", action="store_true", help="as root, clean for every user")
    clean.add_argument(
        "--mosaic", action="store_true", help="also remove MosaicML Streaming's unused files"
    )
    clean.add_argument("--cache", action="store_true", help="also remove unused downloads")
    clean.add_argument(
        "--older-than", type=caches.age, metavar="AGE", help="those last used before, say, 7d ago"
    )
    clean.add_argument(
        "--max-size", type=caches.size, metavar="SIZE", help="the oldest, down to, say, 50gb"
    )
    for command in (status, clean):
        command.add_argument("--local", metavar="DIR", help="take the cache of this local=")
    clean.set_defaults(run=jobs.clean)
    summary = "Show this process's rank, job and room, and flag known traps."
    add("doctor", summary).set_defaults(run=doctor.doctor)

    inspect = add("inspect", "Show a dataset's format, size and columns.")
    inspect.add_argument("--sample", type=int, metavar="ID", help="also show this sample")
    inspect.set_defaults(run=data.inspect)
    verify = add("verify", "Check every shard against the index and its hashes.")
    verify.add_argument("--shard", type=int, nargs="+", metavar="N", help="only these, from 0")
    verify.set_defaults(run=data.verify)
    for command in (inspect, verify):
        command.add_argument("source", help="a directory or URL")

    arguments = parser.parse_args(argv)
    try:
        exit_status: int = arguments.run(arguments)
    except ShmStreamError as error:
        sys.exit(f"shmstream: {error}")
    return exit_status
