"""Wording that the commands share."""

from shmstream._progress import size

__all__ = ["count", "size"]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
