"""Writing a dataset."""

import array
import contextlib
import dataclasses
import json
import os
import secrets
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from shmstream import _native
from shmstream._cluster import _cpus
from shmstream._columns import _codecs
from shmstream._storage import _index_file, _lengths_record
from shmstream._storage._directory import parse_output
from shmstream._storage._location import Url
from shmstream._util import _arguments
from shmstream._util._arguments import PathLike
from shmstream._writing._output import Output
from shmstream.errors import ConfigError, SampleError, UsageError

_DEFAULT_HASHES = ("xxh3_64",)
_DEFAULT_MAX_WORKERS = 8
# A store says nothing until it has a whole shard, so the wait allows for a slow link.
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 50_000


class MDSWriter:
    """Writes samples as MDS shards. The index comes last, and only if everything succeeded.

    Args:
        columns: Each column's name and encoding, such as `{"id": "int", "x": "ndarray:int32"}`.
        out: An empty or missing directory, a URL, or a pair of both.
        compression: "br", "bz2", "gz", "snappy" or "zstd", with a level as in "zstd:7".
        hashes: The hashes to record for each shard. By default "xxh3_64", and without
            compression also a checksum for each sample.
        size_limit: The most bytes in a shard before compression, as a number or as "64mb".
        exist_ok: Whether `out` may hold files. A dataset there stays whole until the new one is
            complete, and is then deleted. Nothing else is.
        max_workers: How many shards may be compressed and stored at once.
        keep_local: Whether the directory of such a pair gets a copy. Otherwise it is not used.
        storage_options: Credentials and settings for the URL, in place of the environment's.
        retry: A failing request is tried five times for each of these.
        progress_bar: MosaicML's, which has no effect.
    """

    _is_part = False

    def __init__(
        self,
        *,
        columns: Mapping[str, str],
        out: PathLike | Url | tuple[PathLike, str],
        compression: str | None = None,
        hashes: Sequence[str] | None = None,
        size_limit: int | str | None = 1 << 26,
        exist_ok: bool = False,
        max_workers: int | None = None,
        keep_local: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        retry: int = 2,
        progress_bar: bool = False,
    ) -> None:
        if not (columns and isinstance(columns, Mapping) and _are_strings(*columns.items())):
            raise ConfigError("columns must be a dict of at least one name and its encoding")
        self._adds_checksums = hashes is None and not _compression(compression)
        hashes = _DEFAULT_HASHES if hashes is None else hashes
        if not _are_strings(hashes):
            raise ConfigError(f"hashes must be a list of names, not {type(hashes).__name__}")
        self._columns = sorted(columns.items())
        self._encoders = [(name, kind, _codecs.encoder(name, kind)) for name, kind in self._columns]
        self._stored: list[_native.ShardBuilder] = []
        described = {name: _native.describe_column(name, kind) for name, kind in self._columns}
        varying = [name for name, d in described.items() if d["is_array"] and d["size"] is None]
        self._lengths = {name: array.array("I") for name in varying}
        self._config: dict[str, Any] = {
            "column_encodings": [encoding for _, encoding in self._columns],
            "column_names": [name for name, _ in self._columns],
            "column_sizes": [column["size"] for column in described.values()],
            "compression": _compression(compression),
            "format": "mds",
            "hashes": sorted(set(hashes)),
            "size_limit": _size_limit(size_limit),
            "version": _index_file.VERSION,
        }
        self._shard = self._new_shard()
        timeout = 60 + (self._config["size_limit"] or 2**32) / _SLOWEST_UPLOAD_BYTES_PER_SECOND
        directory, url = _places(out, keep_local, storage_options, retry, timeout)
        cpus = _DEFAULT_MAX_WORKERS if url else _cpus.for_one_process()
        self._max_workers = _arguments.optional_integer("max_workers", max_workers, 1) or min(
            cpus, _DEFAULT_MAX_WORKERS
        )
        remedy = None if exist_ok else "pass exist_ok=True to replace the dataset in it"
        with contextlib.ExitStack() as opened:
            self._outputs = [
                opened.enter_context(Output(place, remedy, self._is_part))
                for place in (directory, url)
                if place is not None
            ]
            for output in self._outputs:
                output.mark_unfinished()
            self._opened = opened.pop_all()
        self._directory, self._bucket = directory, self._outputs[-1].directory.bucket
        needs_tag = any(output.needs_new_names() for output in self._outputs)
        self._tag = f".{secrets.token_hex(4)}" if needs_tag else ""
        self._threads = ThreadPoolExecutor(self._max_workers, "shmstream-writer")
        self._entries: list[Future[dict[str, Any]]] = []
        self._extra: dict[str, Any] = {}
        self._samples = 0
        self._state = "open"
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds a sample, ignoring other keys. A `SampleError` leaves the writer usable."""
        with self._own_lock():
            if self._state != "open":
                self._check_open()
            try:
                while not self._shard.push(sample, self._blame):
                    self._store_shard()
            except SampleError:
                raise
            except ValueError as error:
                raise SampleError(f"sample {self._samples}: {error}") from None
            self._samples += 1
            if self._lengths:
                self._note_lengths(sample)

    def finish(self) -> None:
        """Stores the last shard, and then the index."""
        with self._own_lock():
            if self._state == "finished":
                return
            self._check_open()
            try:
                shards = self._stored_shards()
                lengths = _lengths_record.Record(_lengths_record.sizes_in(shards), self._lengths)
                for output in self._outputs:
                    output.replace(shards, self._extra, lengths)
            except BaseException:
                self._close("failed")
                raise
            self._close("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.finish()
        elif self._state == "open":
            self._close("failed")

    @staticmethod
    def _check_options(compression: str | None, size_limit: int | str | None) -> None:
        """For a caller that has work to do before it makes its writers."""
        limit, method = _size_limit(size_limit), _compression(compression)
        _native.ShardBuilder([], b"", limit, method, [], False, None)

    def _blame(self, column: str, cause: Exception) -> SampleError:
        problem = "it is missing" if isinstance(cause, KeyError) else cause
        error = SampleError(f"sample {self._samples}, column {column!r}: {problem}", column=column)
        error.__cause__ = cause
        return error

    def _end_shard(self) -> None:
        if self._shard.samples:
            self._store_shard()

    def _stored_shards(self) -> _index_file.Entries:
        self._end_shard()
        return [entry.result() for entry in self._entries]

    def _note_lengths(self, sample: Mapping[str, Any]) -> None:
        for name, lengths in list(self._lengths.items()):
            value = sample[name]
            # The length of a value that came encoded is not known.
            is_encoded = isinstance(value, bytes | bytearray | memoryview)
            if is_encoded or (length := len(np.asarray(value))) >= 2**32:
                del self._lengths[name]
            else:
                lengths.append(length)

    def _own_lock(self) -> threading.Lock:
        if os.getpid() != self._pid:
            raise UsageError(
                "a writer belongs to the process that created it: give each process its own "
                "subdirectory, and call merge_index"
            )
        return self._lock

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError(f"the writer to {self._outputs[-1].directory} has {self._state}")

    def _close(self, state: str) -> None:
        self._state = state
        if os.getpid() != self._pid:
            return
        with self._opened:
            self._threads.shutdown(cancel_futures=True)
            self._stored.clear()
            for output in self._outputs:
                output.discard(self._names(number)[1] for number in range(len(self._entries)))

    def _new_shard(self) -> _native.ShardBuilder:
        config = self._config
        return _native.ShardBuilder(
            self._encoders,
            json.dumps(config, sort_keys=True).encode(),
            config["size_limit"],
            config["compression"],
            config["hashes"],
            self._adds_checksums,
            self._stored.pop() if self._stored else None,
        )

    def _store_shard(self) -> None:
        try:
            # Bounds the memory, and brings a failure to light early.
            if len(self._entries) >= self._max_workers:
                self._entries[-self._max_workers].result()
            self._entries.append(self._threads.submit(self._store, self._shard, len(self._entries)))
            self._shard = self._new_shard()
        except BaseException:
            self._close("failed")
            raise

    def _names(self, number: int) -> tuple[str, str]:
        """Of a shard before compression, and as it is stored."""
        name, compression = f"shard.{number:05}{self._tag}.mds", self._config["compression"]
        return name, f"{name}.{compression.partition(':')[0]}" if compression else name

    def _store(self, shard: _native.ShardBuilder, number: int) -> dict[str, Any]:
        samples, (raw_name, name) = shard.samples, self._names(number)
        raw, compressed = self._put(shard, name)
        self._stored.append(shard)
        return self._config | {
            "samples": samples,
            "raw_data": {"basename": raw_name, **raw},
            "zip_data": None if compressed is None else {"basename": name, **compressed},
        }

    def _put(self, shard: _native.ShardBuilder, name: str) -> tuple[Any, Any]:
        return shard.store(name, self._directory, self._bucket)


def _are_strings(*collections: object) -> bool:
    return all(
        isinstance(each, Collection)
        and not isinstance(each, str)
        and all(isinstance(item, str) for item in each)
        for each in collections
    )


def _compression(value: str | None) -> str | None:
    if not isinstance(value, str | None):
        raise ConfigError(f"compression must be a name such as 'zstd', not {type(value).__name__}")
    return value or None


def _size_limit(value: int | str | None) -> int | None:
    return _arguments.byte_count("size_limit", value, 1, 2**32 - 1)


def _places(
    out: PathLike | Url | tuple[PathLike, str],
    keep_local: bool,
    storage_options: Mapping[str, Any] | None,
    retry: int,
    timeout: float,
) -> tuple[Path | None, Url | None]:
    if isinstance(out, Url):
        return None, dataclasses.replace(out, timeout=timeout)
    options = {"retry": _arguments.integer("retry", retry, 0, 10**6), "timeout": timeout}
    if not isinstance(out, tuple | list):
        place = parse_output("out", out, storage_options, **options)
        if keep_local and isinstance(place, Url):
            raise ConfigError("keep_local needs a directory: pass out=(directory, url)")
        return (None, place) if isinstance(place, Url) else (place, None)
    url = parse_output("out", out[1], storage_options, **options) if len(out) == 2 else None
    directory = parse_output("out", out[0], None) if url and keep_local else None
    if not isinstance(url, Url) or isinstance(directory, Url):
        raise ConfigError("a pair for out must be a directory and a URL")
    return directory, url
