"""Helpers for the tests of which shards are hashed."""

import time

from support import wait_until


def settled(directory):
    """A file from the last instant before a dataset is built is checked before its use."""
    newest = max(path.stat().st_ctime for path in directory.rglob("*"))
    wait_until(lambda: time.time() > newest + 0.03)
    return directory


def hashed_bytes(dataset):
    return dataset._core.selected.shards.reader.hashed_bytes


def stored_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.mds"))
