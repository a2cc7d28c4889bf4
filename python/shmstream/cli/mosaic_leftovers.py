"""What MosaicML Streaming leaves behind: segments in /dev/shm, and lock files.

They are named `NNNNNN_<suffix>`, and those with one number belong to one dataset.
"""

import fcntl
import os
import re
import signal
import stat
import tempfile
from pathlib import Path

_SEGMENT = re.compile(
    r"(\d{6})_(locals|barrier|next_epoch|cache_usage|shard_states|shard_access_times|resume"
    r"|epoch_shape|epoch_data)"
)
_LOCK_FILE = re.compile(r"(\d{6})_(barrier|cache)_filelock")


def find_unused(any_owner: bool) -> list[Path]:
    """The files of every dataset of which no process has anything open or mapped."""
    groups: dict[str, list[Path]] = {}
    for directory, pattern in (("/dev/shm", _SEGMENT), (tempfile.gettempdir(), _LOCK_FILE)):
        for path in Path(directory).glob("[0-9]*"):
            if match := pattern.fullmatch(path.name):
                groups.setdefault(match[1], []).append(path)
    unused = (paths for paths in groups.values() if all(_is_unused(p, any_owner) for p in paths))
    return sorted(path for paths in unused for path in paths)


def _is_unused(path: Path, any_owner: bool) -> bool:
    """Only a file that no one else has open can be leased. That sees into other containers too."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            # An open during the lease sends a signal, and the default one would kill us.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and (any_owner or status.st_uid == os.geteuid())
