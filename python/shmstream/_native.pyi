import builtins
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, final, type_check_only

import numpy as np
from numpy.typing import NDArray

from shmstream._plan import Plan
from shmstream._services import Address
from shmstream._shards import Shards

__all__ = [
    "VERSION",
    "Bucket",
    "Pass",
    "Reader",
    "Selection",
    "ShardBuilder",
    "Tally",
    "array_header",
    "cursors",
    "describe_column",
    "job_name",
    "leave_jobs",
    "rank_len",
    "roots",
    "survey",
    "survey_caches",
]

VERSION: str

_Stamp = tuple[int, int, int, int, int]

@final
class Bucket:
    def __new__(cls, address: Address) -> Self: ...
    def list(self) -> builtins.list[str]: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, content: bytes) -> None: ...
    def delete(self, name: str) -> None: ...

@final
class Reader:
    def __new__(
        cls,
        places: Sequence[tuple[Path | Bucket, tuple[Path, Path] | None, _Stamp | None]],
        options: Shards,
        decoder_for: Callable[[str, str], Callable[[bytes], Any]],
        to_tensor: Callable[[Any], Any],
        collate: Callable[[str | None, list[Any]], Any],
    ) -> Self: ...
    @property
    def streams(self) -> list[Selection]: ...
    def index_digest(self, stream: int) -> int: ...
    def content_digest(self, stream: int) -> int: ...
    @property
    def stamps(self) -> list[_Stamp]: ...
    @property
    def has_joined(self) -> bool: ...
    def check_unchanged(self) -> None: ...
    def join(
        self, label: str, token: str, shm_limit_bytes: int | None, disk_limit_bytes: int | None
    ) -> None: ...
    def post_note(self, number: int, text: str) -> None: ...
    def read_note(self, number: int) -> str | None: ...
    def id_at(self, selections: Sequence[Selection], place: int) -> int: ...
    def get(self, id: int, is_padding: bool) -> dict[str, Any]: ...
    def read_batches(self, plan: Plan, drop_last: bool, depth: int | None) -> Pass: ...
    def read_samples(self, plan: Plan) -> Pass: ...
    def read_ids(self, plan: Plan) -> Pass: ...

@final
class Pass:
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...
    def follow(self, tally: Tally, on_due: Callable[[], None]) -> None: ...
    def refuse(self, reason: str) -> None: ...

@final
class Tally:
    def __new__(cls) -> Self: ...
    @property
    def samples(self) -> int: ...
    @property
    def is_over(self) -> bool: ...
    def add(self, samples: int) -> bool: ...
    def set_due(self, samples: int) -> None: ...
    def end(self) -> None: ...

@final
class Selection:
    @property
    def samples(self) -> int: ...
    def strided(self, start: int, stop: int, step: int) -> Selection: ...
    def listed(self, places: NDArray[np.uint64]) -> Selection: ...
    def part(self, key: int, sizes: Sequence[int], part: int) -> Selection: ...
    def shape(
        self, shuffle: str, block_len: int | None, lanes: int, weight: int, total: int
    ) -> list[int]: ...

def cursors(weights: Sequence[int], turn_len: int, position: int) -> list[int]: ...
def rank_len(tail: str, samples: int, rank: int, world_size: int, batch_size: int) -> int: ...

@type_check_only
class FileRecord(TypedDict):
    bytes: int
    hashes: dict[str, str]

@final
class ShardBuilder:
    def __new__(
        cls,
        columns: Sequence[tuple[str, str]],
        config: bytes,
        size_limit: int | None,
        compression: str | None,
        hashes: Sequence[str],
    ) -> Self: ...
    @property
    def samples(self) -> int: ...
    def push(self, values: Sequence[bytes]) -> bool: ...
    def store(
        self, name: str, directory: Path | None, bucket: Bucket | None
    ) -> tuple[FileRecord, FileRecord | None]: ...

@type_check_only
class ColumnType(TypedDict):
    is_array: bool
    size: int | None
    dtype: str | None
    shape: list[int] | None

def describe_column(name: str, encoding: str) -> ColumnType: ...
def array_header(dtype: str, shape: Sequence[int], states_dtype: bool) -> bytes: ...

@type_check_only
class RegionReport(TypedDict):
    job: str
    path: str
    live: bool
    removed: bool
    bytes: int
    decodes: int

@type_check_only
class Failure(TypedDict):
    path: str
    error: str

@type_check_only
class Survey(TypedDict):
    regions: list[RegionReport]
    foreign: list[str]
    failures: list[Failure]

@type_check_only
class CacheReport(TypedDict):
    path: str
    files: int
    bytes: int
    removed_files: int
    removed_bytes: int

def survey_caches(
    local: str | None, trim: tuple[int | None, int | None, bool] | None
) -> tuple[list[CacheReport], list[Failure]]: ...
def survey(remove_dead: bool) -> Survey: ...
def roots() -> tuple[str, list[str]]: ...
def job_name(label: str, token: str) -> str: ...
def leave_jobs() -> None: ...
