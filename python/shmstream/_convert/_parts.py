"""Writes one dataset as parts, in several processes, and can go on after an interruption."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from shmstream import _native
from shmstream._convert import _overlap, _part_workers
from shmstream._convert._part_workers import Part
from shmstream._storage._directory import storage_errors
from shmstream._storage._index_file import NAME, PART_NAME
from shmstream._storage._location import Url
from shmstream._util._progress import Progress
from shmstream._writing._merge import Root
from shmstream._writing._output import MAX_PARTS, Output, planned_parts
from shmstream._writing._writer import MDSWriter


class Work(NamedTuple):
    write: Callable[[Part], None]
    items: int
    parts: int
    # Plain data that tells this work from any other, or `None` if it is never to be resumed.
    identity: Any
    # What it reads: datasets, paths, and whatever holds those.
    inputs: Any


class PartWriter(MDSWriter):
    _is_part = True


def write_in_parts(
    work: Work,
    out: Path | Url,
    mode: str | None,
    remedy: str,
    workers: int,
    start_method: str,
    progress: Progress | None,
) -> None:
    """`mode` is "append" or "overwrite", and `remedy` says how the user chooses one."""
    with Output(out, None) as output:
        root = Root(output.directory)
        with storage_errors(f"write to {out}"):
            earlier = [PurePosixPath(NAME)] * (mode == "append" and NAME in output.names)
            # First, because it raises for an index that cannot be appended to.
            extras = [root.extra_of(index) for index in earlier]
            parts = _plan(output, work, mode, remedy)
            indexes = {part: PurePosixPath(part, NAME) for part in parts}
            finished = {part for part in parts if str(indexes[part]) in output.names}
            extras += [root.extra_of(indexes[part]) for part in parts if part in finished]
        extra = next((each for each in extras if each is not None), None)
        tasks = [
            (range(work.items * n // len(parts), work.items * (n + 1) // len(parts)), out / part)
            for n, part in enumerate(parts)
            if part not in finished
        ]
        done = work.items - sum(len(items) for items, _ in tasks)

        def report(more: int) -> None:
            if progress is not None:
                progress(done + more, work.items)

        _part_workers.run(work.write, tasks, extra, workers, start_method, report)
        with storage_errors(f"write the index in {out}"):
            # An earlier try may have got as far as the index.
            listed = {name.partition("/")[0] for name in output.listed if earlier}
            merged = root.merged(earlier + [indexes[part] for part in parts if part not in listed])
            # So that the parts without samples are deleted.
            output.parts.update(parts)
            output.names.update(map(str, indexes.values()))
            output.replace(*merged, appends=mode == "append")


def _plan(output: Output, work: Work, mode: str | None, remedy: str) -> list[str]:
    """The parts to write: those of the same work if it is unfinished, and otherwise new ones."""
    identity = json.dumps([work.items, work.identity, mode, _native.VERSION])
    goes_on = work.identity is not None and output.plan.get("identity") == identity
    if goes_on and mode is None:
        # Another dataset may have been put there meanwhile.
        listed = {name.partition("/")[0] for name in output.listed}
        goes_on = listed.issubset(planned_parts(output.plan))
    if mode is None and not goes_on:
        output.check_empty(remedy)
    kept = output.listed if mode == "append" else set()
    doomed = output.old_files(kept, keeps_shards=mode == "append")
    if mode != "append" and NAME in output.names:
        doomed.append(NAME)
    _overlap.check(work.inputs, output, doomed)
    if not goes_on:
        output.reclaim(output.old_files(output.listed, keeps_shards=True))
        # Workers of an earlier call may still be writing the parts that it had planned.
        names = {name.partition("/")[0] for name in output.names} | output.parts
        numbers = [int(match[1]) for match in map(PART_NAME.fullmatch, names) if match]
        count = max(min(work.parts, work.items, MAX_PARTS), 1)
        output.write_plan(identity=identity, first=max(numbers, default=-1) + 1, parts=count)
    return planned_parts(output.plan)
