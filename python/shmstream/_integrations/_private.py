"""Checks the private names of other libraries, which any of their releases may change."""

import contextlib
import functools
import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator

from shmstream.errors import IntegrationError, ShmStreamError

# By a library's package: the oldest release that works, and the newest that has been tested.
_VERSIONS = {
    "accelerate": ("1.0", "1.16"),
    "lightning": ("2.5", "2.6"),
    "pytorch_lightning": ("2.5", "2.6"),
    "torch": ("2.6", "2.16"),
    "transformers": ("5.0", "5.27"),
}


@functools.cache
def require(library: str, least_version: str, *dotted_names: str) -> None:
    """Raises if the library is too old, or lacks one of the names.

    `library` is its package, and a name is whole, as in "torch.utils.data.DataLoader.__len__".
    """
    if _numbers(_installed(library)) < _numbers(least_version):
        raise _error(library, "it is too old", least_version)
    for name in dotted_names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            raise _error(library, f"it has no {name}", least_version) from error


@contextlib.contextmanager
def relying_on(library: str) -> Iterator[None]:
    """Around code that uses the private state of the library's objects. It also decorates."""
    try:
        yield
    except ShmStreamError:
        raise
    except (AttributeError, KeyError, TypeError) as error:
        raise _error(library, f"its private state has changed ({error!r})") from error


def is_calling(package: str) -> bool:
    """Whether code of that package or module is on the call stack, whatever its version."""
    return package in sys.modules and any(
        f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")
        for frame, _ in traceback.walk_stack(sys._getframe(1))
    )


def _error(library: str, problem: str, least_version: str | None = None) -> IntegrationError:
    oldest, newest = _VERSIONS[library]
    return IntegrationError(
        f"shmstream cannot work with {library} {_installed(library)}, because {problem}: "
        f"install a version from {least_version or oldest} to {newest}"
    )


def _installed(library: str) -> str:
    return str(importlib.import_module(library).__version__)


def _numbers(version: str) -> list[int]:
    """The major and minor number, so that a build such as 2.6.0a0 counts as its release."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
