"""Numbers in the environment."""

import os

from shmstream._util._arguments import MAX_COUNT, integer


def count(name: str, otherwise: int = 0) -> int:
    """For a variable that is only a hint, so that being unset or malformed is no error."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else otherwise


def number(name: str, least: int, most: int = MAX_COUNT) -> int:
    """For a variable that is set, and must be right."""
    found = count(name, otherwise=-1)
    return integer(f"the variable {name}", os.environ[name] if found < 0 else found, least, most)
