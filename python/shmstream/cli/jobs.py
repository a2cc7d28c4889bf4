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
    from shmstream._native import JobsReport, RegionReport


def status(arguments: argparse.Namespace) -> int:
    jobs_report = _native.scan_jobs(remove_dead=False)
    jobs = _by_job(jobs_report["regions"])
    found, lines = caches.status(arguments, jobs_report)
    result = {"jobs": jobs, "caches": found}
    return _finish(arguments, jobs_report, result, [*(_table(jobs) or ["No jobs."]), *lines])


def clean(arguments: argparse.Namespace) -> int:
    if arguments.all_users and os.geteuid() != 0:
        sys.exit("shmstream: only root can use --all-users")
    jobs_report = _native.scan_jobs(remove_dead=not arguments.dry_run)
    if arguments.all_users:
        _add_other_users(jobs_report, remove_dead=not arguments.dry_run)
    regions = jobs_report["regions"]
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
    result["caches"], cache_lines = caches.clean(arguments, jobs_report)
    lines += cache_lines
    if arguments.mosaic:
        result["mosaic"] = files = _clean_mosaic(arguments, jobs_report)
        lines += [*files, f"{verb} {text.count(len(files), 'file')} of MosaicML Streaming."]
    return _finish(arguments, jobs_report, result, lines)


def _add_other_users(jobs_report: "JobsReport", remove_dead: bool) -> None:
    """Acts as each directory's owner, so that nothing they put there can mislead root."""
    owners = {}
    for path in jobs_report["foreign"]:
        with contextlib.suppress(FileNotFoundError):
            owners[path] = os.lstat(path).st_uid
    jobs_report["foreign"] = [path for path, owner in owners.items() if owner == 0]
    for owner in sorted(set(owners.values()) - {0}):
        os.seteuid(owner)
        try:
            theirs = _native.scan_jobs(remove_dead)
        finally:
            os.seteuid(0)
        jobs_report["regions"] += theirs["regions"]
        jobs_report["failures"] += theirs["failures"]
        jobs_report["foreign"] += [path for path in theirs["foreign"] if owners.get(path) == owner]


def _clean_mosaic(arguments: argparse.Namespace, jobs_report: "JobsReport") -> list[str]:
    cleaned = []
    for path in mosaic_leftovers.find_unused(any_owner=arguments.all_users):
        try:
            if not arguments.dry_run:
                path.unlink(missing_ok=True)
            cleaned.append(str(path))
        except OSError as error:
            jobs_report["failures"].append({"path": str(path), "error": str(error)})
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
    arguments: argparse.Namespace,
    jobs_report: "JobsReport",
    result: dict[str, Any],
    lines: list[str],
) -> int:
    if arguments.json:
        print(
            json.dumps(
                result | {"foreign": jobs_report["foreign"], "failures": jobs_report["failures"]}
            )
        )
    else:
        foreign = [f"Not yours, left alone: {path}" for path in jobs_report["foreign"]]
        print(text.joined([*lines, *foreign]))
        for failure in jobs_report["failures"]:
            line = f"shmstream: {failure['path']}: {failure['error']}"
            print(text.joined([line]), file=sys.stderr)
    return 1 if jobs_report["failures"] else 0


def _table(jobs: list[dict[str, Any]]) -> list[str]:
    rows = [("JOB", "STATE", "SIZE", "PATH")] if jobs else []
    for job in jobs:
        state = "live" if job["live"] else "dead"
        rows += [(job["job"], state, text.size(r["bytes"]), r["path"]) for r in job["regions"]]
    width = max((len(row[0]) for row in rows), default=0)
    return [f"{job:{width}}  {state:5}  {size:>10}  {path}" for job, state, size, path in rows]
