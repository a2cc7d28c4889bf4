"""Writes one dataset as parts, in several processes, and can go on after an interruption."""

import contextlib
import fcntl
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from shmstream import _index_file, _output, _part_workers
from shmstream._index_file import NAME, PLAN_NAME, UNFINISHED_NAME
from shmstream._location import Url
from shmstream._part_workers import Part
from shmstream._progress import Progress
from shmstream.errors import OutputExistsError
from shmstream.merge import Root

_PART = re.compile(r"part-(\d{5,})")


class Work(NamedTuple):
    write: Callable[[Part], None]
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
    with _alone_in(out):
        with _index_file.storage_errors(f"write to {out}"):
            plan = _unfinished_plan(Root(out), work) or _begin(Root(out), work, mode, remedy)
            root, first, count = Root(out), plan["first"], plan["parts"]
            indexes = [PurePosixPath(f"part-{first + part:05}", NAME) for part in range(count)]
            earlier = [PurePosixPath(NAME)] * plan["appends"]
            extras = (root.extra_of(index) for index in earlier + indexes if root.has(str(index)))
            extra = next((each for each in extras if each is not None), None)
            tasks = [
                (
                    range(work.items * n // count, work.items * (n + 1) // count),
                    out / index.parts[0],
                )
                for n, index in enumerate(indexes)
                if not root.has(str(index))
            ]
        done = work.items - sum(len(items) for items, _ in tasks)

        def report(more: int) -> None:
            if progress is not None:
                progress(done + more, work.items)

        _part_workers.run(work.write, tasks, extra, workers, start_method, report)
        with _index_file.storage_errors(f"write the index in {out}"):
            # An earlier try may have got as far as the index.
            shards = [shard for index in earlier for shard in root.shards_of(index)]
            listed = {shard["raw_data"]["basename"].partition("/")[0] for shard in shards}
            root.publish(earlier + [index for index in indexes if index.parts[0] not in listed])
            root.delete(PurePosixPath(PLAN_NAME))


def _unfinished_plan(root: Root, work: Work) -> Mapping[str, Any] | None:
    if work.identity is not None and root.has(PLAN_NAME):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            plan: dict[str, Any] = json.loads(root.read(PurePosixPath(PLAN_NAME)))
            if plan["identity"] == json.dumps([work.items, work.identity]):
                return plan
    return None


def _begin(root: Root, work: Work, mode: str | None, remedy: str) -> Mapping[str, Any]:
    parts = {
        match[0]: int(match[1]) for file in root.files if (match := _PART.fullmatch(file.parts[0]))
    }
    if root.files and mode is None:
        what = "holds other work that is unfinished" if root.has(PLAN_NAME) else "is not empty"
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
    _output.replace(root.place, PLAN_NAME, json.dumps(plan).encode())
    return plan


@contextlib.contextmanager
def _alone_in(out: Path | Url) -> Iterator[None]:
    if isinstance(out, Url):
        yield
        return
    with _index_file.storage_errors(f"write to {out}"):
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / ".lock").open("a")
    with lock:
        try:
            # Unlike flock, it does not stay with workers that outlive this process.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some cluster file systems have no locks.
            if isinstance(error, BlockingIOError | PermissionError):
                raise OutputExistsError(f"another writer is at work in {out}") from None
        try:
            yield
        finally:
            (out / ".lock").unlink(missing_ok=True)
