"""The `shmstream` command. It imports neither torch nor numpy."""

import argparse
from collections.abc import Sequence

from shmstream import __version__
from shmstream.cli import doctor, jobs


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shmstream", description="Tools for shmstream's jobs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON")
        return command

    add("status", "List your jobs, live or dead, with their bytes.").set_defaults(run=jobs.status)
    clean = add("clean", "Remove what your dead jobs left behind. Safe at any moment.")
    clean.add_argument("--dry-run", action="store_true", help="only show what would be removed")
    clean.add_argument("--all-users", action="store_true", help="as root, clean for every user")
    clean.add_argument(
        "--mosaic", action="store_true", help="also remove MosaicML Streaming's unused files"
    )
    clean.set_defaults(run=jobs.clean)
    summary = "Show this process's rank, job and room, and flag known traps."
    add("doctor", summary).set_defaults(run=doctor.doctor)

    arguments = parser.parse_args(argv)
    exit_status: int = arguments.run(arguments)
    return exit_status
