"""Writes one dataset as parts, in several processes, and can go on after an interruption."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from shmstream import _index_file, _output
from shmstream._index_file import NAME, UNFINISHED_NAME
from shmstream._location import Url
from shmstream._progress import Progress
from shmstream._workers.failure import Failure
from shmstream.errors import OutputExistsError, WorkerError
from shmstream.merge import Root

# It is there from the start until the index is.
_PLAN = "parts.unfinished"
_PART = re.compile(r"part-(\d{5,})")

# Given its items, its directory, and a function to call with the number of items that are done.
WritePart = Callable[[range, Path | Url, Callable[[int], None]], None]


class Work(NamedTuple):
    write: WritePart
    items: int
    parts: int
    # Plain data that tells this work from any other, or `None` if it is never to be resumed.
    identity: Any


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
    with _index_file.storage_errors(f"write to {out}"):
        if isinstance(out, Path):
            out.mkdir(parents=True, exist_ok=True)
        root = Root(out)
        plan = _unfinished_plan(root, work) or _begin(root, work, mode, remedy)
        names = [f"part-{plan['first'] + part:05}" for part in range(plan["parts"])]
        bounds = [work.items * part // len(names) for part in range(len(names) + 1)]
        root = Root(out)
        tasks = [
            (range(*bounds[part : part + 2]), out / name)
            for part, name in enumerate(names)
            if not root.has(f"{name}/{NAME}")
        ]
    done = work.items - sum(len(items) for items, _ in tasks)
    _run(
        work.write,
        tasks,
        workers,
        start_method,
        lambda n: progress and progress(done + n, work.items),
    )
    with _index_file.storage_errors(f"write the index in {out}"):
        root, indexes = Root(out), [PurePosixPath(name, NAME) for name in names]
        if plan["appends"]:
            # An earlier try may have got as far as the index.
            listed = {
                shard["raw_data"]["basename"].partition("/")[0]
                for shard in root.shards_of(PurePosixPath(NAME))
            }
            indexes = [PurePosixPath(NAME), *(i for i in indexes if i.parts[0] not in listed)]
        root.publish(indexes)
        root.delete(PurePosixPath(_PLAN))


def _unfinished_plan(root: Root, work: Work) -> Mapping[str, Any] | None:
    if work.identity is not None and root.has(_PLAN):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            plan: dict[str, Any] = json.loads(root.read(PurePosixPath(_PLAN)))
            if plan["identity"] == json.dumps([work.items, work.identity]):
                return plan
    return None


def _begin(root: Root, work: Work, mode: str | None, remedy: str) -> Mapping[str, Any]:
    parts = {
        match[0]: int(match[1]) for file in root.files if (match := _PART.fullmatch(file.parts[0]))
    }
    if root.files and mode is None:
        what = "holds other work that is unfinished" if root.has(_PLAN) else "is not empty"
        raise OutputExistsError(f"{root.place} {what}: choose another directory, or {remedy}")
    if mode == "overwrite":
        # The index goes first, so that what is left never looks complete.
        for file in sorted(root.files, key=lambda file: file != PurePosixPath(NAME)):
            is_own = file.name == UNFINISHED_NAME or _output.earlier_dataset([file.name])
            if is_own and str(file.parent) in (".", *parts):
                root.delete(file)
    plan = {
        "identity": json.dumps([work.items, work.identity]),
        "parts": max(min(work.parts, work.items), 1),
        "first": max(parts.values(), default=-1) + 1 if mode == "append" else 0,
        "appends": mode == "append" and root.has(NAME),
    }
    _output.replace(root.place, _PLAN, json.dumps(plan).encode())
    return plan


def _run(
    write: WritePart,
    tasks: list[tuple[range, Path | Url]],
    workers: int,
    start_method: str,
    report: Callable[[int], object],
) -> None:
    if min(workers, len(tasks)) < 2:
        done = 0

        def count(more: int) -> None:
            report(done + more)

        for items, place in tasks:
            write(items, place, count)
            done += len(items)
        return
    context: Any = multiprocessing.get_context(start_method)
    taken, counts = context.Value("q"), context.RawArray("q", len(tasks))
    running: dict[Any, Any] = {}
    try:
        for _ in range(min(workers, len(tasks))):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(write, tasks, taken, counts, theirs))
            process.start()
            theirs.close()
            running[ours] = process
        while running:
            ended: list[Any] = multiprocessing.connection.wait(list(running), 0.2)
            for pipe in ended:
                failure = None
                with contextlib.suppress(EOFError):
                    failure = pipe.recv()
                if failure is not None:
                    failure.raise_from("a worker")
                running[pipe].join()
                if status := running.pop(pipe).exitcode:
                    raise WorkerError(f"a worker ended with status {status}")
            report(sum(counts))
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _serve(
    write: WritePart, tasks: list[tuple[range, Path | Url]], taken: Any, counts: Any, pipe: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    parent = os.getppid()

    def count(done: int) -> None:
        counts[at] = done
        if os.getppid() != parent:
            raise SystemExit(1)

    try:
        while True:
            with taken.get_lock():
                at, taken.value = taken.value, taken.value + 1
            if at >= len(tasks):
                return
            write(tasks[at][0], tasks[at][1], count)
    except Exception as error:
        pipe.send(Failure.of(error))
