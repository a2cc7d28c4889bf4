"""Numbers in the environment."""

import os


def count(name: str, otherwise: int = 0) -> int:
    """For a variable that is only a hint, so that being unset or malformed is no error."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else otherwise
