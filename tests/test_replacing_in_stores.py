"""Replacing a dataset at a URL, and keeping a second writer out."""

import multiprocessing
import os
import signal

import pytest
from servers import Answer
from support import wait_until, write
from test_stores import COLUMNS, numbers, real_s3, s3, stored_ids, url  # noqa: F401

from shmstream import MDSWriter, StreamingDataset, merge_index, optimize
from shmstream._storage import _locks
from shmstream._storage._directory import Directory, parse_output
from shmstream.errors import AccessError, ConfigError, OutputExistsError

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def server(s3, monkeypatch):
    for name, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    monkeypatch.setattr(_locks, "_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(_locks, "_POLL_SECONDS", 0.05)
    return s3


def with_writer(url, ids):
    write(url, COLUMNS, ({"id": n} for n in ids), exist_ok=True, size_limit=None)


def with_optimize(url, ids):
    optimize(lambda n: {"id": n}, ids, url, mode="overwrite", num_workers=0, verbose=False)


def directory(url):
    return Directory(parse_output("url", url, None))


def refusing(server, is_refused, status):
    """Such requests never reach the store."""
    forward = server.answer
    server.answer = lambda request: Answer(status) if is_refused(request) else forward(request)


@pytest.mark.parametrize("replace", [with_writer, with_optimize])
def test_the_old_dataset_is_whole_until_the_index_is_replaced(server, url, replace):
    replace(url, [1])
    refused = [f"{url.removeprefix('s3:/')}/index.json"]
    refusing(server, lambda request: request.method == "PUT" and request.path in refused, 403)
    with pytest.raises(AccessError, match=r"index\.json"):
        replace(url, [2])
    assert stored_ids(url) == [1]
    refused.clear()
    replace(url, [3])
    assert stored_ids(url) == [3]
    names = [name.rpartition("/")[2] for name in directory(url).names()]
    assert len([name for name in names if name != "index.json"]) == 1


def test_a_directory_and_a_url_are_replaced_together(url, tmp_path):
    with_writer(url, [1])
    for first in (2, 4):
        pair = tmp_path / "d", url
        write(pair, COLUMNS, numbers(first, first + 2), exist_ok=True, keep_local=True)
        assert stored_ids(url) == stored_ids(pair[0]) == [first, first + 1]
    assert sorted(directory(url).names()) == sorted(os.listdir(pair[0]))


def test_a_second_writer_is_refused(url):
    with MDSWriter(out=url, columns=COLUMNS) as writer:
        for second in (with_writer, with_optimize):
            with pytest.raises(OutputExistsError, match="another writer"):
                second(url, [2])
        writer.write({"id": 1})
    assert stored_ids(url) == [1]
    assert sorted(directory(url).names()) == ["index.json", "shard.00000.mds"]


@pytest.mark.parametrize("real_s3", ["moto"], indirect=True)
def test_of_two_writers_that_find_no_lock_the_store_takes_one(server, url):
    forward, lock = server.answer, directory(url)

    def overtake(request):
        if request.method == "PUT":
            server.answer = forward
            lock.write(_locks.NAME, b"another")
        return forward(request)

    server.answer = overtake
    with pytest.raises(OutputExistsError, match="another writer"):
        with_writer(url, [1])
    assert lock.names() == [_locks.NAME]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_a_writer_that_has_died_or_stalled_is_taken_over_from(url, monkeypatch, stop):
    def first():
        with MDSWriter(out=url, columns=COLUMNS, exist_ok=True) as writer:
            writer.write({"id": 2})
            writer._stored_shards()
            os.kill(os.getpid(), stop)
            writer.write({"id": 2})

    with_writer(url, [1])
    process = multiprocessing.get_context("fork").Process(target=first, daemon=True)
    process.start()
    try:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert stored_ids(url) == [1]
        monkeypatch.setattr(_locks, "_EXPIRY_SECONDS", 0)
        with_writer(url, [3])
        os.kill(process.pid, signal.SIGCONT)
        wait_until(lambda: process.exitcode is not None)
    finally:
        process.kill()
    assert process.exitcode != 0
    assert stored_ids(url) == [3]
    assert len(directory(url).names()) == 2


@pytest.mark.parametrize("real_s3", ["moto"], indirect=True)
@pytest.mark.parametrize(
    ("headers", "status"), [({"if-match", "if-none-match"}, 501), ({"if-match"}, 412)]
)
def test_a_store_without_conditional_writes(server, url, headers, status):
    refusing(server, lambda r: r.method == "PUT" and headers & r.headers.keys(), status)
    for ids in ([1], [2]):
        with_writer(url, ids)
        assert stored_ids(url) == ids


@pytest.mark.parametrize("real_s3", ["moto"], indirect=True)
def test_a_write_whose_answer_is_lost_is_not_taken_for_anothers(server, url):
    lost = {_locks.NAME, "index.json"}

    def lose(request, _):
        if request.method == "PUT" and (name := request.path.rpartition("/")[2]) in lost:
            lost.remove(name)
            return Answer(500)

    server.meddle = lose
    with_writer(url, [1])
    assert (stored_ids(url), lost) == ([1], set())


@pytest.mark.parametrize("replace", [with_writer, with_optimize])
def test_a_role_that_cannot_delete(server, url, replace):
    refusing(server, lambda request: request.method == "DELETE", 403)
    replace(f"{url}/d", [1])
    with pytest.warns(UserWarning, match="could not be deleted"):
        replace(f"{url}/d", [2])
    assert stored_ids(f"{url}/d") == [2]
    if replace is with_writer:
        merge_index(url)
        assert stored_ids(url) == [2]


@pytest.mark.parametrize("real_s3", ["moto"], indirect=True)
def test_a_role_that_cannot_read(server, url):
    forward = server.answer
    refusing(server, lambda r: r.method in ("GET", "HEAD") and "list-type" not in r.url, 403)
    write(url, COLUMNS, numbers(0, 2))
    server.answer = forward
    assert stored_ids(url) == [0, 1]


def test_the_input_is_recognised_at_another_address(serve, real_s3, url):
    with_optimize(url, [1])
    other = {"storage_options": serve(real_s3).options}
    for source in (url, f"{url}/part-00000"):
        with pytest.raises(ConfigError, match="the input reads"):
            optimize(dict, StreamingDataset(source, **other), url, mode="overwrite")
    with_optimize(f"{url}-copy", [1])
    optimize(dict, StreamingDataset(f"{url}-copy"), url, mode="overwrite", num_workers=0)
    assert stored_ids(url) == [1]


@pytest.mark.parametrize("real_s3", ["moto"], indirect=True)
def test_the_input_is_recognised_when_a_server_shows_the_outputs_directory(serve, tmp_path):
    with_writer(out := tmp_path / "www/d", [1])
    with pytest.raises(ConfigError, match="the input reads"):
        optimize(dict, StreamingDataset(f"{serve(out.parent).url}/d"), out, mode="overwrite")
