"""`from_generator`: which of a job's processes runs the function, and where the data goes."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shmstream import _native
from shmstream._cluster import _launchers
from shmstream._cluster._identity import Identity
from shmstream._cluster._launchers import Job
from shmstream._columns._structure import Structure
from shmstream._dataset import _sameness
from shmstream._reader import _shards
from shmstream._reader._stream import Stream
from shmstream._storage import _index_file, _locks
from shmstream._storage._directory import Directory, storage_errors
from shmstream._storage._location import Location
from shmstream._util import _arguments
from shmstream._util._arguments import PathLike
from shmstream._writing._writer import MDSWriter
from shmstream.errors import (
    BuildError,
    ConfigError,
    CorruptDataError,
    OutputExistsError,
    SampleError,
    StorageError,
)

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
    def __init__(self, directory: Path, shared_build: _native.SharedBuild) -> None:
        super().__init__(local=directory)
        self._structure = Structure(_description(directory)["structure"])
        self._location = Location(directory, None, shared_build)

    def _locate(self, *arguments: Any) -> Location:
        return dataclasses.replace(
            super()._locate(*arguments), shared_build=self._location.shared_build
        )


class _Call(NamedTuple):
    """What tells one call's data from another's, as a persisted dataset records it."""

    name: str
    # The user's word for the function and all that it reads. Without one, `code` has their digest.
    version: str | None
    code: str
    python: str = sys.implementation.cache_tag


def build(
    fn: Callable[[], Iterable[Any]],
    name: str,
    persist: PathLike | None,
    version: str | int | None,
    options: Mapping[str, Any],
) -> Stream:
    if not callable(fn):
        raise ConfigError(
            f"from_generator takes a function that gives the samples, not {_arguments.shown(fn)}"
        )
    if sources := options.keys() & {"path", "input_dir", "remote", "local", "streams", "split"}:
        raise ConfigError(f"from_generator takes no {min(sources)}=")
    kept = None if persist is None else _arguments.local_path("persist", persist)
    limits = [_arguments.byte_count(n, options.get(n), 0) for n in ("shm_limit", "cache_limit")]
    version = _sameness.version(version)
    code = ""
    if version is None:
        code = _sameness.certain_digest(fn, "persist") if kept else _sameness.likeness(fn)
    call = _Call(str(name), version, code)
    _CALLS[name] += 1
    words = [word for word in sys.argv[1:] if not word.startswith("--local")]
    key = _digest([call, _CALLS[name], words, str(kept)])
    job = _job(key, options)
    _shards.leave_jobs_at_exit(os.getpid())
    shared_build = _native.SharedBuild(job.label, job.token, (limits[0], limits[1]), int(key, 16))
    directory = kept or shared_build.directories()[0][0]

    def work() -> None:
        if (failure := shared_build.failure()) is not None:
            raise BuildError(f"building {name!r} failed in another process:\n\n{failure}")
        try:
            if kept is None:
                _build_for_job(fn, call, shared_build, is_limited=limits[0] is not None)
            else:
                _build_to_keep(fn, call, kept)
        except Exception:
            shared_build.post_failure(_tail(traceback.format_exc()))
            raise

    shared_build.run_exclusively(work)
    if job.label == "process":
        _, earlier = _handed_down(os.getpid())
        os.environ[_VARIABLE] = json.dumps([os.getpid(), job.token, [*earlier[-63:], key]])
    return _Built(directory, shared_build)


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


def _description(directory: Path) -> dict[str, Any]:
    path = directory / _DESCRIPTION
    try:
        description: dict[str, Any] = json.loads(path.read_bytes())
        Structure(description["structure"]).restorer(is_batch=False, stays_flat=False)
    except FileNotFoundError:
        raise OutputExistsError(f"{directory} holds a dataset that no generator built") from None
    except _index_file.SHAPE_ERRORS as error:
        raise CorruptDataError(f"{path} is damaged: delete its directory") from error
    return description


def _build_for_job(
    fn: Callable[[], Iterable[Any]],
    call: _Call,
    shared_build: _native.SharedBuild,
    is_limited: bool,
) -> None:
    directory = shared_build.directories()[0][0]
    if (directory / _index_file.NAME).exists():
        return
    # What a builder left that died.
    for place, _ in shared_build.directories():
        shutil.rmtree(place, ignore_errors=True)
    rooms = dict(shared_build.directories())
    # The default budget is measured, so it has made way for the job's other datasets already.
    if is_limited:
        rooms[directory] -= sum(f.lstat().st_size for f in directory.parent.glob("built.*/*"))
    try:
        _write(fn, call, directory, functools.partial(_SpillingWriter, rooms))
    except BaseException:
        for place in rooms:
            shutil.rmtree(place, ignore_errors=True)
        raise


def _build_to_keep(fn: Callable[[], Iterable[Any]], call: _Call, directory: Path) -> None:
    index = directory / _index_file.NAME
    if not index.exists():
        # Against other jobs and nodes. The writer's own lock comes only after the first sample.
        lock = _locks.FileLock(directory / f"{_locks.NAME}-build", waits=True)
        try:
            if not lock.is_exclusive and (directory / _index_file.UNFINISHED_NAME).exists():
                raise OutputExistsError(
                    f"{directory} has no locks to tell whether it is still being built: wait for "
                    "that build, or delete the directory"
                )
            if not index.exists():
                _write(fn, call, directory, functools.partial(MDSWriter, exist_ok=True))
        finally:
            lock.release()
    with storage_errors(f"read {directory}"):
        difference = _difference(_description(directory), call, index.read_bytes())
    if difference is not None:
        raise OutputExistsError(
            f"{directory} {difference}. To build this call's data, delete it or choose another "
            "directory."
        )


def _difference(description: Mapping[str, Any], call: _Call, index: bytes) -> str | None:
    """Why the persisted data may not be this call's. Version 0.1.0 noted only code and python."""
    if description.get("index") not in (None, _digest(index)):
        return "holds a dataset that has replaced the one that was built there"
    if description.get("name") not in (None, call.name):
        return f"was built under the name {description['name']!r}"
    # Where the user gave none, the digest of the function serves as the version.
    version = description.get("version") or description.get("code")
    if call.version is not None:
        return None if call.version == version else f"holds version {version!r}"
    if description.get("version"):
        return f"holds version {version!r}, and this call states none"
    if "name" not in description or description.get("python") != call.python:
        return (
            "was built by shmstream 0.1.0 or another version of Python, so its function cannot be "
            f"compared. If it holds this call's data, pass version={version!r}"
        )
    if call.code != version:
        return "was built by another function, or with other values in what that uses"
    return None


def _write(
    fn: Callable[[], Iterable[Any]],
    call: _Call,
    directory: Path,
    writer_of: Callable[..., MDSWriter],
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
        index = _digest(_index_file.encode(writer._stored_shards(), {}))
        description = {"structure": structure.root, "index": index, **call._asdict()}
        Directory(directory).write(_DESCRIPTION, json.dumps(description).encode(), is_durable=True)


class _SpillingWriter(MDSWriter):
    """Puts each shard in the first directory with room, and a link to it in the first of all."""

    def __init__(self, rooms: dict[Path, int], **options: Any) -> None:
        # No checksums for samples: they would change the index that checkpoints know this data by.
        super().__init__(max_workers=1, hashes=["xxh3_64"], **options)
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
            with storage_errors(f"write to {place}"):
                place.mkdir(exist_ok=True)
                (first / name).symlink_to(place / name)
        return shard.store(name, place, None)
