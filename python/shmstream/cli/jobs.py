"""`shmstream status` and `shmstream clean`."""

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from shmstream import _native

if TYPE_CHECKING:
    from shmstream._native import RegionReport, Survey


def status(arguments: argparse.Namespace) -> int:
    survey = _native.survey(remove_dead=False)
    jobs = _by_job(survey["regions"])
    return _finish(arguments, survey, {"jobs": jobs}, _table(jobs) or ["No jobs."])


def clean(arguments: argparse.Namespace) -> int:
    survey = _native.survey(remove_dead=not arguments.dry_run)
    regions = survey["regions"]
    removed = _by_job(
        [r for r in regions if (not r["live"] if arguments.dry_run else r["removed"])]
    )
    live = _by_job([region for region in regions if region["live"]])
    freed = sum(job["bytes"] for job in removed)
    summary = (
        f"{'Would remove' if arguments.dry_run else 'Removed'} {_count(removed, 'dead job')} "
        f"({_size(freed)}), leaving {_count(live, 'live job')}."
    )
    result = {"dry_run": arguments.dry_run, "removed": removed, "bytes": freed, "live": live}
    return _finish(arguments, survey, result, [*_table(removed), summary])


def _by_job(regions: "list[RegionReport]") -> list[dict[str, Any]]:
    """A job has one region in shared memory, and may have another on disk."""
    parts: dict[str, list[RegionReport]] = {}
    for region in regions:
        parts.setdefault(region["job"], []).append(region)
    return [
        {
            "job": job,
            "live": any(region["live"] for region in own),
            "bytes": sum(region["bytes"] for region in own),
            "decodes": sum(region["decodes"] for region in own),
            "regions": [{"path": region["path"], "bytes": region["bytes"]} for region in own],
        }
        for job, own in sorted(parts.items())
    ]


def _finish(
    arguments: argparse.Namespace, survey: "Survey", result: dict[str, Any], lines: list[str]
) -> int:
    if arguments.json:
        print(json.dumps(result | {"foreign": survey["foreign"], "failures": survey["failures"]}))
    else:
        print(*lines, *(f"Not yours, left alone: {path}" for path in survey["foreign"]), sep="\n")
        for failure in survey["failures"]:
            print(f"shmstream: {failure['path']}: {failure['error']}", file=sys.stderr)
    return 1 if survey["failures"] else 0


def _table(jobs: list[dict[str, Any]]) -> list[str]:
    rows = [("JOB", "STATE", "SIZE", "PATH")] if jobs else []
    for job in jobs:
        state = "live" if job["live"] else "dead"
        rows += [(job["job"], state, _size(r["bytes"]), r["path"]) for r in job["regions"]]
    width = max((len(row[0]) for row in rows), default=0)
    return [f"{job:{width}}  {state:5}  {size:>10}  {path}" for job, state, size, path in rows]


def _count(jobs: list[dict[str, Any]], noun: str) -> str:
    return f"{len(jobs)} {noun}{'' if len(jobs) == 1 else 's'}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
