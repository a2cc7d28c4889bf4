"""Ends a worker process when its rank is gone, whatever the worker is doing."""

import multiprocessing
import multiprocessing.connection
import os
import threading

_POLL_SECONDS = 0.5

_watched_process = 0


def end_with_rank() -> None:
    """For any worker that `multiprocessing` has started. Calls after the first do nothing.

    A thread watches, because the kernel's signal for a parent's death also comes when only the
    thread that forked has ended, and a fork server's children are not the rank's.
    """
    global _watched_process
    if _watched_process != os.getpid() and (rank := multiprocessing.parent_process()):
        _watched_process = os.getpid()
        watched = rank.pid, rank.sentinel, os.getppid()
        threading.Thread(target=_watch, args=watched, name="shmstream-watch", daemon=True).start()


def _watch(rank: int, sentinel: int, parent: int) -> None:
    # The sentinel tells at once, unless a process that the rank forked later keeps it open.
    while os.getppid() == parent and _exists(rank):
        if multiprocessing.connection.wait([sentinel], _POLL_SECONDS):
            break
    os._exit(1)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
