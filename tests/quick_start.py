"""Runs the README's Python blocks in an empty directory, on whichever shmstream is installed."""

import contextlib
import re
import tempfile
from pathlib import Path


def blocks():
    """Each one's language and code."""
    readme = (Path(__file__).resolve().parents[1] / "README.md").read_text()
    return re.findall(r"^```(\w*)\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)


def run_python():
    names = {}
    for language, code in blocks():
        if language == "python":
            exec(code, names)
    assert (len(names["loader"]), names["tokens"].shape) == (32, (8, 512))
    names.clear()


if __name__ == "__main__":
    import shmstream

    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_python()
    print(f"The quick start runs on {shmstream.__file__}.")
