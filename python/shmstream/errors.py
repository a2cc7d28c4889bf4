"""Every error is a `ShmStreamError`, and also the built-in type that one would expect to catch."""

from shmstream import _text


class ShmStreamError(Exception):
    """The base of all of shmstream's errors. Its text is safe to print, and to log."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(_safe(each) if isinstance(each, str) else each for each in arguments))

    def add_note(self, note: str) -> None:
        super().add_note(_safe(note))


def _safe(text: str) -> str:
    return _text.escaped(_text.without_secrets(text))


class ConfigError(ShmStreamError, ValueError):
    """An argument or an environment variable is impossible."""


class UsageError(ShmStreamError, RuntimeError):
    """A call came at the wrong time or in the wrong place."""


class WorkerError(ShmStreamError, RuntimeError):
    """A worker died or raised something that cannot be passed on, or the loader timed out."""


class BuildError(ShmStreamError, RuntimeError):
    """The function of `from_generator` raised in another process."""


class CheckpointError(ShmStreamError, ValueError):
    """A state cannot be resumed exactly."""


class DisagreementError(ShmStreamError, RuntimeError):
    """Ranks that split an epoch among them differ in their data, settings or place."""


class NoLengthError(ShmStreamError, TypeError):
    """The length of a dataset cannot be known."""


class EndlessError(NoLengthError):
    """An endless dataset has no length."""


class StorageError(ShmStreamError, OSError):
    """A file could not be read or written."""


class NotFoundError(StorageError, FileNotFoundError):
    """A dataset or one of its files is missing."""


class AccessError(StorageError, PermissionError):
    """A file's permissions are in the way, or a store refuses the credentials."""


class UnreachableError(StorageError, ConnectionError):
    """A store does not answer."""


class OutputExistsError(StorageError, FileExistsError):
    """Writing would overwrite something."""


class CorruptDataError(ShmStreamError, ValueError):
    """An index or a shard is damaged, or the two disagree."""


class SampleIndexError(ShmStreamError, IndexError):
    """There is no sample with that id."""


class SampleError(ShmStreamError, ValueError):
    """A sample does not fit the writer's columns."""

    def __init__(self, *arguments: object, column: str | None = None) -> None:
        super().__init__(*arguments)
        self.column = column


class CollateError(ShmStreamError, RuntimeError, TypeError):
    """A column's values cannot be stacked. `default_collate` raises either built-in type."""


class AllocationError(ShmStreamError, MemoryError):
    """A batch or a shard does not fit in memory."""


class IntegrationError(ShmStreamError, RuntimeError):
    """Another library is too old, or has changed the private parts that shmstream relies on."""


class MissingPackageError(ShmStreamError, ImportError):
    """An optional package is needed."""
