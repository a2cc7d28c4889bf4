"""The lock that keeps a second writer out of a directory."""

import os
import resource
import shutil
import subprocess

import pytest

from shmstream import MDSWriter, StreamingDataset
from shmstream._storage import _locks
from shmstream.errors import OutputExistsError, StorageError


def writer_of(out, value):
    writer = MDSWriter(out=out, columns={"x": "int"})
    writer.write({"x": value})
    return writer


def test_a_writer_whose_directory_was_deleted_leaves_the_next_one_alone(tmp_path):
    out = tmp_path / "out"
    forgotten = MDSWriter(out=out, columns={"x": "int"})
    shutil.rmtree(out)
    with writer_of(out, 2):
        with pytest.raises(OutputExistsError, match="another writer"):
            forgotten.finish()
        with pytest.raises(OutputExistsError, match="another writer"):
            MDSWriter(out=out, columns={"x": "int"}, exist_ok=True)
    assert [sample["x"] for sample in StreamingDataset(out)] == [2]


def test_a_lock_that_could_not_be_written_does_not_keep_the_next_attempt_out(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(StorageError) as failure:
            MDSWriter(out=tmp_path / "out", columns={"x": "int"})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer_of(tmp_path / "out", 1).finish()
    # As in a notebook, the traceback is still there.
    assert "too large" in str(failure.value)
    assert len(StreamingDataset(tmp_path / "out")) == 1


def test_a_child_with_a_copy_of_the_descriptor_does_not_keep_a_released_lock(tmp_path):
    lock = _locks.FileLock(tmp_path / "lock", waits=False)
    # A second name for the file that a waiting writer would have open.
    os.link(tmp_path / "lock", tmp_path / "waited-for")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock._file.fileno()]):
        lock.release()
        following = _locks.FileLock(tmp_path / "waited-for", waits=False)
        assert following.is_held()
        following.release()
