"""What the log, `repr` and `stats()` say of a job that is slow or unwell."""

import logging
import math
import threading

import pytest
from support import ids, picture, wait_until, write

from shmstream import (
    CombinedStreamingDataset,
    LocalDataset,
    Resize,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
)


def messages(caplog, level):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("shmstream", level)]


def test_a_pass_says_what_it_reads_and_as_whom(packed, caplog, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with caplog.at_level(logging.INFO, "shmstream"):
        dataset = StreamingDataset(packed, shuffle=True, shm_limit="64mb")
        ids(StreamingDataLoader(dataset, 100, threads=3).skip(21))
    said = "\n".join(messages(caplog, logging.INFO))
    for part in ["rank 1 of 2 (RANK=1, WORLD_SIZE=2)", "threads=3", "64.0 MiB", "mds"]:
        assert part in said
    assert f"{packed} starts in epoch 1, at sample 200 of 4000: shuffled" in said
    assert messages(caplog, logging.WARNING) == []


def test_retries_are_told_without_a_flood_or_a_secret(run, store, upload):
    program = """
        import logging, sys
        from shmstream import StreamingDataset

        logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
        assert len(list(StreamingDataset(sys.argv[1]))) == 400
    """
    url, refused = upload(), set()

    def refuse_once(request, answer):
        if request.is_shard_read and request.path not in refused:
            refused.add(request.path)
            answer.status = 429 if len(refused) % 2 else 503

    store.meddle = refuse_once
    said = run(program, url).splitlines()
    assert len(refused) == 20
    assert sorted(line.split()[2] for line in said) == ["trying", "waiting"]
    assert all(line.startswith("shmstream WARNING") and url in line for line in said)
    assert store.options["secret_access_key"] not in "".join(said)


def test_replaced_samples_are_told_ever_more_rarely(plain, caplog):
    def transform(sample):
        return sample if sample["id"] % 10 else 1 / 0

    list(StreamingDataset(plain, transform=transform, max_bad_samples=11))
    said = messages(caplog, logging.WARNING)
    assert [int(line.split()[1]) for line in said] == [0, 10, 30, 70]
    assert said[-1].endswith("8 of max_bad_samples=11: ZeroDivisionError: division by zero")


def test_a_stalled_worker_is_named(plain, caplog, monkeypatch, tmp_path):
    def wait_for_the_warning(batch):
        wait_until((tmp_path / "warned").exists)
        return batch

    monkeypatch.setattr("shmstream._loader._pool._STALL_SECONDS", 0.2)
    caplog.handler.addFilter(lambda _: (tmp_path / "warned").touch() or True)
    options = {"num_workers": 1, "batch_transform": wait_for_the_warning}
    ids(StreamingDataLoader(StreamingDataset(plain), 200, **options))
    assert "for a batch from worker 0" in messages(caplog, logging.WARNING)[0]


@pytest.mark.parametrize("stalled_at", [0, 40])
def test_stats_count_a_wait_that_is_still_going_on(plain, stalled_at):
    stalled, go = threading.Event(), threading.Event()

    def transform(sample):
        if sample["id"] == stalled_at:
            stalled.set()
            go.wait()
        return sample

    loader = StreamingDataLoader(StreamingDataset(plain, transform=transform), 4)
    (thread := threading.Thread(target=list, args=(loader,))).start()
    stalled.wait()
    key = "seconds" if stalled_at else "first_batch_seconds"
    before = loader.stats()[key]
    try:
        wait_until(lambda: loader.stats()[key] > 3 * before + 0.05)
        during = loader.stats()
    finally:
        go.set()
        thread.join()
    assert not stalled_at or (during["limit"], during["wait_share"] > 0.6) == ("python", True)
    assert loader.stats()[key] == loader.stats()[key]


def test_stats_blame_a_stalled_download(store, upload):
    loader, go = StreamingDataLoader(StreamingDataset(upload()), 10), threading.Event()

    def hold(request, _):
        if request.is_shard_read and "/15/" in request.path:
            go.wait()

    store.meddle = hold
    (thread := threading.Thread(target=list, args=(loader,))).start()
    try:
        wait_until(lambda: (stats := loader.stats())["batches"] == 30 and stats["wait_share"] > 0.9)
        wait_until(lambda: loader.stats()["limit"] == "shards")
    finally:
        go.set()
        thread.join()
    assert loader.stats()["batches"] == 40


def test_a_dataset_shows_its_columns_as_they_are_read(plain, tmp_path):
    dataset = StreamingDataset(plain, shuffle=True, dtypes={"x": "int64"})
    schema = "schema={'id': 'int', 'x': 'ndarray:int64:4'}"
    shown = f"StreamingDataset('{plain}', format='mds', size=103, shuffle=True, {schema})"
    assert repr(dataset) == shown
    assert repr(dataset.subset([1, 2])) == shown.replace("StreamingDataset", "Subset").replace(
        "103,", "2,"
    )
    assert repr(StreamingDataLoader(dataset, 8, drop_last=True)) == (
        f"StreamingDataLoader({shown}, batch_size=8, drop_last=True)"
    )
    assert "epoch_size=inf" in repr(StreamingDataset(plain, epoch_size=math.inf))
    assert "size=103" in repr(LocalDataset(plain))
    path = write(tmp_path / "d", {"id": "str", "image": "jpeg"}, [{"id": "a", "image": picture(0)}])
    assert StreamingDataset(path, images={"image": Resize((4, 6))}, columns=["image"]).schema == {
        "image": "ndarray:uint8:3,4,6"
    }
    mixed = CombinedStreamingDataset(
        [StreamingDataset(path), StreamingDataset(plain, columns=["id"])]
    )
    assert mixed.schema == {"id": "str or int", "image": "jpeg"}


def test_a_stream_shows_no_secret():
    stream = Stream(
        remote="https://me:hunter2@host/d?sig=hunter2", storage_options={"key": "hunter2"}, repeat=2
    )
    assert repr(stream) == "Stream(remote='https://host/d', repeat=2)"
