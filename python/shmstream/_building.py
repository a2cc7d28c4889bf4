"""`from_generator`: which of a job's processes runs the function, and where the data goes."""

import collections
import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from shmstream import _arguments, _index_file, _launchers, _native, _shards
from shmstream._arguments import PathLike
from shmstream._identity import Identity
from shmstream._launchers import Job
from shmstream._location import Location
from shmstream._structure import Structure
from shmstream.errors import (
    BuildError,
    ConfigError,
    CorruptDataError,
    OutputExistsError,
    SampleError,
    StorageError,
)
from shmstream.stream import Stream
from shmstream.writer import MDSWriter

_DESCRIPTION = "generator.json"
_SHARD_BYTES = 1 << 25
_MAX_FAILURE_LEN = 8000
# Names what this process has built alone, for the ranks that Lightning then starts.
_VARIABLE = "SHMSTREAM_BUILT"
# Those that differ between the ranks of one job.
_OWN_VARIABLE = re.compile("RANK|PMI|MPI|VISIBLE_DEVICES|SHMSTREAM_BUILT")

# A call never gets the data of an earlier one in its process, as when a cell is run again.
_CALLS: collections.Counter[str] = collections.Counter()


class _Built(Stream):
    def __init__(self, directory: Path, workshop: _native.Workshop) -> None:
        super().__init__(local=directory)
        self._structure = Structure(_description(directory)["structure"])
        self._location = Location(directory, None, workshop)

    def _locate(self, *arguments: Any) -> Location:
        return dataclasses.replace(super()._locate(*arguments), workshop=self._location.workshop)


def build(
    fn: Callable[[], Iterable[Any]], name: str, persist: PathLike | None, options: Mapping[str, Any]
) -> Stream:
    if not callable(fn):
        raise ConfigError(
            f"from_generator takes a function that gives the samples, not {_arguments.shown(fn)}"
        )
    if sources := options.keys() & {"path", "input_dir", "remote", "local", "streams", "split"}:
        raise ConfigError(f"from_generator takes no {min(sources)}=")
    kept = None if persist is None else _arguments.local_path("persist", persist)
    limits = [_arguments.byte_count(n, options.get(n), 0) for n in ("shm_limit", "cache_limit")]
    code, words = _digest(_recipe(fn)), [w for w in sys.argv[1:] if not w.startswith("--local")]
    _CALLS[name] += 1
    key = _digest([name, _CALLS[name], code, words, str(kept)])
    job = _job(key, options)
    _shards.leave_jobs_at_exit(os.getpid())
    workshop = _native.Workshop(job.label, job.token, (limits[0], limits[1]), int(key, 16))
    directory = kept or workshop.places()[0][0]

    def work() -> None:
        if (failure := workshop.failure()) is not None:
            raise BuildError(f"building {name!r} failed in another process:\n\n{failure}")
        try:
            if kept is None:
                _build_for_job(fn, code, workshop, is_limited=limits[0] is not None)
            else:
                _build_to_keep(fn, code, kept)
        except Exception:
            workshop.post_failure(_tail(traceback.format_exc()))
            raise

    workshop.alone(work)
    if job.label == "process":
        _, earlier = _handed_down(os.getpid())
        os.environ[_VARIABLE] = json.dumps([os.getpid(), job.token, [*earlier[-63:], key]])
    return _Built(directory, workshop)


def _tail(text: str) -> str:
    return text[-_MAX_FAILURE_LEN:].encode(errors="replace").decode()


def _job(key: str, options: Mapping[str, Any]) -> Job:
    """Stricter than the job that shares a cache, because here a wrong guess gives wrong data."""
    # A forked child has its parent's token.
    private = Job("process", f"{_launchers.private_job().token} {os.getpid()}")
    named = Identity.of(None, None, None, None, options.get("job_id")).job()
    launched = Identity().launched_job()
    token, keys = _handed_down(os.getppid())
    if key in keys and os.environ.get("LOCAL_RANK", "0") != "0":
        return Job("process", token)
    # The tasks of a sweep have one launcher, and each its own data.
    if options.get("world_size") == 1 or named.label == "process":
        return private
    evidence: list[object] = [named.token, os.getcwd()]
    if launched.label.startswith("parent"):
        evidence += sorted(pair for pair in os.environ.items() if not _OWN_VARIABLE.search(pair[0]))
    elif launched.label != "process":
        evidence.append(launched.token)
    return Job(named.label, _digest(evidence))


def _handed_down(pid: int) -> tuple[str, list[str]]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        owner, token, keys = json.loads(os.environ[_VARIABLE])
        if owner == pid:
            return token, keys
    return "", []


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def _recipe(value: Any, depth: int = 0) -> object:
    """A function's code and the plain values that it was given: the same on every rank."""
    parts: Iterable[Any] = ()
    if isinstance(value, str | bytes | int | float | range | os.PathLike | None):
        return value
    if isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, types.MethodType):
        parts = (value.__func__,)
    elif isinstance(value, types.FunctionType):
        cells = [_content(cell) for cell in value.__closure__ or ()]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, cells
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, tuple | list | dict):
        parts = itertools.islice(value.items() if isinstance(value, dict) else value, 1000)
    return [_recipe(part, depth + 1) for part in parts] if depth < 8 else None


def _content(cell: types.CellType) -> Any:
    """Not a list or dict, which the function may be filling."""
    with contextlib.suppress(ValueError):
        return None if isinstance(cell.cell_contents, list | dict) else cell.cell_contents


def _description(directory: Path) -> dict[str, Any]:
    path = directory / _DESCRIPTION
    try:
        description: dict[str, Any] = json.loads(path.read_bytes())
        Structure(description["structure"]).restorer(is_batch=False, stays_flat=False)
    except FileNotFoundError:
        raise OutputExistsError(f"{directory} holds a dataset that no generator built") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise CorruptDataError(f"{path} is damaged: delete its directory") from error
    return description


def _build_for_job(
    fn: Callable[[], Iterable[Any]], code: str, workshop: _native.Workshop, is_limited: bool
) -> None:
    directory = workshop.places()[0][0]
    if (directory / _index_file.NAME).exists():
        return
    # What a builder left that died.
    for place, _ in workshop.places():
        shutil.rmtree(place, ignore_errors=True)
    rooms = dict(workshop.places())
    # The default budget is measured, so it has made way for the job's other datasets already.
    if is_limited:
        rooms[directory] -= sum(f.lstat().st_size for f in directory.parent.glob("built.*/*"))
    try:
        _write(fn, code, directory, functools.partial(_SpillingWriter, rooms))
    except BaseException:
        for place in rooms:
            shutil.rmtree(place, ignore_errors=True)
        raise


def _build_to_keep(fn: Callable[[], Iterable[Any]], code: str, directory: Path) -> None:
    index = directory / _index_file.NAME
    if not index.exists():
        with _index_file.storage_errors(f"write to {directory}"):
            directory.mkdir(parents=True, exist_ok=True)
            lock = (directory / ".lock").open("a")
        with lock:
            try:
                # Against other jobs and nodes.
                fcntl.lockf(lock, fcntl.LOCK_EX)
            except OSError:
                if (directory / _index_file.UNFINISHED_NAME).exists():
                    raise OutputExistsError(
                        f"{directory} has no locks to tell whether it is still being built: wait "
                        "for that build, or delete the directory"
                    ) from None
            if not index.exists():
                _write(fn, code, directory, functools.partial(MDSWriter, exist_ok=True))
    description = _description(directory)
    if (
        description.get("python") == sys.implementation.cache_tag
        and description.get("code") != code
    ):
        raise OutputExistsError(
            f"{directory} was built by another function, or with other arguments: delete it or "
            "choose another directory"
        )


def _write(
    fn: Callable[[], Iterable[Any]], code: str, directory: Path, writer_of: Callable[..., MDSWriter]
) -> None:
    samples = iter(fn())
    first = list(itertools.islice(samples, 1))
    if not first:
        raise ConfigError("the function of from_generator gave no samples")
    structure = Structure.of(first[0])
    with writer_of(columns=structure.encodings, out=directory, size_limit=_SHARD_BYTES) as writer:
        for number, sample in enumerate(itertools.chain(first, samples)):
            try:
                flat = structure.flatten(sample)
            except ValueError as error:
                raise SampleError(f"sample {number}: {error}") from None
            writer.write(flat)
        python = sys.implementation.cache_tag
        description = {"structure": structure.root, "code": code, "python": python}
        (directory / _DESCRIPTION).write_text(json.dumps(description))


class _SpillingWriter(MDSWriter):
    """Puts each shard in the first directory with room, and a link to it in the first of all."""

    def __init__(self, rooms: dict[Path, int], **options: Any) -> None:
        super().__init__(max_workers=1, **options)
        self._rooms = rooms

    def _put(self, shard: _native.ShardBuilder, name: str) -> tuple[Any, Any]:
        size, (first, *_) = shard.size, self._rooms
        place = next((place for place, room in self._rooms.items() if room >= size), None)
        if place is None:
            raise StorageError(
                "the dataset fits neither shm_limit nor cache_limit: raise one of them, or pass "
                "persist= a directory with room"
            )
        self._rooms[place] -= size
        if place != first:
            with _index_file.storage_errors(f"write to {place}"):
                place.mkdir(exist_ok=True)
                (first / name).symlink_to(place / name)
        return shard.store(name, place, None)
