"""Workers end with their rank."""

import signal
from pathlib import Path

import pytest
from support import wait_until


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_killed_rank_leaves_no_orphan(plain, start, method):
    program = """
        import os, sys, time
        from shmstream import StreamingDataLoader, StreamingDataset

        def stall(sample):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(600)

        if __name__ == "__main__":
            dataset = StreamingDataset(sys.argv[1], transform=stall)
            options = {"num_workers": 2, "multiprocessing_context": sys.argv[2]}
            list(StreamingDataLoader(dataset, 8, **options))
    """
    rank = start(program, plain, method)
    workers = [int(rank.stdout.readline()) for _ in range(2)]
    rank.kill()
    wait_until(lambda: not any(map(is_running, workers)), 0.02)


STALLING = """
    import os, sys, threading
    from torch.utils.data import DataLoader, Subset
    from shmstream import StreamingDataLoader, StreamingDataset

    iterators = []

    def announce(_):
        os.write(1, b"%d\\n" % os.getpid())

    def start(loader):
        iterators.append(iter(loader))

    if __name__ == "__main__":
        first, second, third = (StreamingDataset(url, download_timeout=600) for url in sys.argv[2:])
        options = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
        options |= {"worker_init_fn": announce}
        for dataset in (first, Subset(second, range(99))):
            # The thread that starts a worker may end long before its rank.
            thread = threading.Thread(target=start, args=[DataLoader(dataset, 8, **options)])
            thread.start()
            thread.join()
        # It inherits the pipes whose closing tells the workers of their rank's end.
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        next(iter(StreamingDataLoader(third, 8, batch_transform=dict, **options)))
"""


@pytest.mark.parametrize(
    ("method", "how"),
    [("fork", signal.SIGTERM), ("spawn", signal.SIGKILL), ("forkserver", signal.SIGKILL)],
)
def test_workers_in_a_stalled_download_end_with_their_rank(store, upload, start, method, how):
    """Those of a stock loader that iterates, of one that indexes, and ours."""

    def stall(request, answer):
        answer.stall_after = 1 if request.is_shard_read else None

    urls = [upload(100, 100, name) for name in "abc"]
    store.meddle = stall
    rank = start(STALLING, method, *urls)
    workers = [int(rank.stdout.readline()) for _ in range(3)]
    wait_until(lambda: len({r.path for r in store.requests if r.is_shard_read}) == 3, 0.02)
    assert all(map(is_running, workers))
    rank.send_signal(how)
    rank.wait()
    wait_until(lambda: not any(map(is_running, workers)), 0.02)
