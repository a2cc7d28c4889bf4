"""Cleaning up from a program."""

from shmstream import _native


def clean_stale_shared_memory() -> None:
    """Removes what this user's dead jobs left behind. Safe at any moment, also in mid-training."""
    _native.scan_jobs(remove_dead=True)
