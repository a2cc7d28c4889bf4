"""A progress bar on stderr, for work that takes more than a moment."""

import shutil
import sys
import time
from collections.abc import Callable
from typing import Self

from shmstream import _text

_QUIET_SECONDS = 1.0
# Between two updates on a terminal, and two lines in a log.
_INTERVALS = 0.2, 15.0
_BAR_WIDTH = 24


class Progress:
    def __init__(self, title: str, amount: Callable[[int], str] = "{:,}".format) -> None:
        self._title = _text.escaped_line(title)
        self._amount = amount
        self._started = time.monotonic()
        self._due = self._started + _QUIET_SECONDS
        self._is_live = sys.stderr is not None and sys.stderr.isatty()
        self._shown_total = 0

    def __call__(self, done: int, total: int) -> None:
        if total and time.monotonic() >= self._due:
            self._due = time.monotonic() + _INTERVALS[not self._is_live]
            self._shown_total = total
            self._show(done, total, end="" if self._is_live else "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._shown_total and kind is None:
            self._show(self._shown_total, self._shown_total, end="\n")
        elif self._shown_total and self._is_live:
            print(file=sys.stderr)

    def _show(self, done: int, total: int, end: str) -> None:
        seconds = time.monotonic() - self._started
        bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
        left = f", {seconds * (total - done) / done:.0f} s left" if 0 < done < total else ""
        line = f"{self._title} [{bar}] {self._amount(done)} of {self._amount(total)}{left}"
        if self._is_live:
            line = f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K"
        print(line, end=end, file=sys.stderr, flush=True)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
