"""The `shmstream` command. Only the commands that read data import torch and numpy."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from shmstream import __version__, _text
from shmstream._storage._files import FORMATS
from shmstream._util._arguments import shown, shown_text
from shmstream.cli import bench, caches, data, doctor, jobs
from shmstream.cli.text import EscapingOutput
from shmstream.errors import ShmStreamError


class _Parser(argparse.ArgumentParser):
    """argparse quotes the words that it refuses. This one leaves out their secrets."""

    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._words = sys.argv[1:] if args is None else list(args)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        for word in sorted(self._words, key=len, reverse=True):
            # An option's value may be in the same word.
            for part in filter(None, (word, word.partition("=")[2])):
                message = message.replace(repr(part), shown(part)).replace(part, shown_text(part))
        super().error(_text.escaped_line(message))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="shmstream", description="Tools for jobs and datasets.")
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
    convert = add("convert", "Write any source as MDS. Run it again to go on after a stop.")
    measure = add("bench", "Measure how fast this node reads a dataset, alone or under a launcher.")
    for command in (inspect, verify, convert, measure):
        command.add_argument(
            "source",
            nargs="?" if command is measure else None,
            help="a directory, file, glob or brace pattern, or its URL",
        )
        command.add_argument("--split", help="a subdirectory, or a word in the files' names")
        command.add_argument("--format", choices=FORMATS, help="by default it is recognised")
        command.add_argument("--block-size", type=_positive, metavar="N", help="tokens in a sample")
        command.add_argument("--dtype", help="of a flat token file, such as uint16")
    convert.add_argument("output", help="an empty or missing directory, or a URL")
    for command in (convert, measure):
        command.add_argument("--columns", nargs="+", metavar="NAME", help="only these")
    convert.add_argument("--shuffle", action="store_true", help="write in a shuffled order")
    convert.add_argument("--seed", type=int, default=0, help="of that order")
    convert.add_argument("--compression", help="such as zstd, or zstd:7")
    convert.add_argument("--shard-size", default="64mb", metavar="SIZE", help="default: 64mb")
    convert.add_argument("--workers", type=_positive, metavar="N", help="default: one for each CPU")
    convert.add_argument("--overwrite", action="store_true", help="replace a dataset there")
    convert.set_defaults(run=data.convert)
    measure.add_argument("--device", help="such as cuda, to include the copy")
    measure.add_argument(
        "--step-ms", type=_duration, default=0, metavar="MS", help="a pause per batch"
    )
    measure.add_argument("--seconds", type=_duration, default=10, help="default: 10")
    measure.add_argument(
        "--batch-size", type=_positive, default=32, metavar="N", help="default: 32"
    )
    measure.add_argument(
        "--crop", type=int, default=224, metavar="N", help="of images; 0 leaves them files"
    )
    measure.set_defaults(run=bench.bench)

    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        # The values of unknown options stay out, as in `--token VALUE`.
        options = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unrecognized arguments: {' '.join(options or unknown[:1])}")
    try:
        with contextlib.redirect_stdout(sys.stdout and EscapingOutput(sys.stdout)):
            exit_status: int = arguments.run(arguments)
    except ShmStreamError as error:
        sys.exit(f"shmstream: {error}")
    except KeyboardInterrupt:
        return 130
    return exit_status


def _duration(text: str) -> float:
    if not 0 <= float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{shown(text)} is not a length of time")
    return float(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{shown(text)} is not a positive number")
    return int(text)
