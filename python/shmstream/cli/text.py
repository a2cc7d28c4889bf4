"""Wording that the commands share, and how it gets to the terminal."""

import io
from collections.abc import Iterable
from typing import TextIO

from shmstream import _text
from shmstream._util._progress import size

__all__ = ["EscapingOutput", "count", "joined", "size"]


class EscapingOutput(io.TextIOBase):
    """Stands in for stdout, so that no name from data can act on the terminal or fail to print."""

    def __init__(self, output: TextIO) -> None:
        self._output = output

    def write(self, text: str) -> int:
        encoding = self._output.encoding or "utf-8"
        safe = _text.escaped(text).encode(encoding, "backslashreplace").decode(encoding)
        self._output.write(safe)
        return len(text)

    def flush(self) -> None:
        if not self._output.closed:
            self._output.flush()


def joined(lines: Iterable[str]) -> str:
    """A newline in a name does not begin a line."""
    return "\n".join(map(_text.escaped_line, lines))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
