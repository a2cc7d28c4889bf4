"""The `shmstream` logger. The core's records come through here too."""

import logging

from shmstream import _text

_LOGGER = logging.getLogger("shmstream")


def is_informing() -> bool:
    """For a message that costs something to make."""
    return _LOGGER.isEnabledFor(logging.INFO)


def inform(text: str) -> None:
    _log(logging.INFO, text)


def warn(text: str) -> None:
    _log(logging.WARNING, text)


def _log(level: int, text: str) -> None:
    if _LOGGER.isEnabledFor(level):
        _LOGGER.log(level, "%s", _text.escaped_line(_text.without_secrets(text)), stacklevel=3)
