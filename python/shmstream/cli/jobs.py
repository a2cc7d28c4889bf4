"""`shmstream status` and `shmstream clean`."""

import argparse
import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING, Any

from shmstream import _native
from shmstream.cli import caches, mosaic_leftovers, text

if TYPE_CHECKING:
    from shmstream._native import RegionReport, Survey


def status(arguments: argparse.Namespace) -> int:
    survey = _native.survey(remove_dead=False)
    jobs = _by_job(survey["regions"])
    found, lines = caches.status(arguments, survey)
    result = {"jobs": jobs, "caches": found}
    return _finish(arguments, survey, result, [*(_table(jobs) or ["No jobs."]), *lines])


def clean(arguments: argparse.Namespace) -> int:
    if arguments.all_users and os.geteuid() != 0:
        sys.exit("shmstream: only root can use --all-users")
    survey = _native.survey(remove_dead=not arguments.dry_run)
    if arguments.all_users:
        _add_other_users(survey, remove_dead=not arguments.dry_run)
    regions = survey["regions"]
    removed = _by_job(
        [r for r in regions if (not r["live"] if arguments.dry_run else r["removed"])]
    )
    live = _by_job([region for region in regions if region["live"]])
    freed = sum(job["bytes"] for job in removed)
    verb = "Would remove" if arguments.dry_run else "Removed"
    lines = [
        *_table(removed),
        f"{verb} {text.count(len(removed), 'dead job')} ({text.size(freed)}), "
        f"leaving {text.count(len(live), 'live job')}.",
    ]
    result = {"dry_run": arguments.dry_run, "removed": removed, "bytes": freed, "live": live}
    result["caches"], cache_lines = caches.clean(arguments, survey)
    lines += cache_lines
    if arguments.mosaic:
        result["mosaic"] = files = _clean_mosaic(arguments, survey)
        lines += [*files, f"{verb} {text.count(len(files), 'file')} of MosaicML Streaming."]
    return _finish(arguments, survey, result, lines)


def _add_other_users(survey: "Survey", remove_dead: bool) -> None:
    """Acts as each directory's owner, so that nothing they put there can mislead root."""
    owners = {}
    for path in survey["foreign"]:
        with contextlib.suppress(FileNotFoundError):
            owners[path] = os.lstat(path).st_uid
    survey["foreign"] = [path for path, owner in owners.items() if owner == 0]
    for owner in sorted(set(owners.values()) - {0}):
        os.seteuid(owner)
        try:
            theirs = _native.survey(remove_dead)
        finally:
            os.seteuid(0)
        survey["regions"] += theirs["regions"]
        survey["failures"] += theirs["failures"]
        survey["foreign"] += [path for path in theirs["foreign"] if owners.get(path) == owner]


def _clean_mosaic(arguments: argparse.Namespace, survey: "Survey") -> list[str]:
    cleaned = []
    for path in mosaic_leftovers.find_unused(any_owner=arguments.all_users):
        try:
            if not arguments.dry_run:
                path.unlink(missing_ok=True)
            cleaned.append(str(path))
        except OSError as error:
            survey["failures"].append({"path": str(path), "error": str(error)})
    return cleaned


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
        foreign = [f"Not yours, left alone: {path}" for path in survey["foreign"]]
        print(text.joined([*lines, *foreign]))
        for failure in survey["failures"]:
            line = f"shmstream: {failure['path']}: {failure['error']}"
            print(text.joined([line]), file=sys.stderr)
    return 1 if survey["failures"] else 0


def _table(jobs: list[dict[str, Any]]) -> list[str]:
    rows = [("JOB", "STATE", "SIZE", "PATH")] if jobs else []
    for job in jobs:
        state = "live" if job["live"] else "dead"
        rows += [(job["job"], state, text.size(r["bytes"]), r["path"]) for r in job["regions"]]
    width = max((len(row[0]) for row in rows), default=0)
    return [f"{job:{width}}  {state:5}  {size:>10}  {path}" for job, state, size, path in rows]
