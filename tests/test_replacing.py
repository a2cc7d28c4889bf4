"""A dataset stays whole until its replacement is complete, and no output destroys its input."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write

from shmstream import MDSWriter, Stream, StreamingDataset, merge_index, optimize
from shmstream._reader._lengths import _recorded
from shmstream._storage._directory import Directory
from shmstream.cli import main
from shmstream.errors import ConfigError, CorruptDataError, OutputExistsError

# The shards of both have the same sizes, so only their names tell whose lengths a file holds.
OLD, NEW = [1, 2, 3, 4], [2, 1, 4, 3]


def document(length):
    return {"x": np.full(length, length, np.int32)}


def with_writer(out, lengths):
    samples = map(document, lengths)
    write(out, {"x": "ndarray:int32"}, samples, exist_ok=True, size_limit=240)


def with_optimize(out, lengths, mode="overwrite", **options):
    def documents(some):
        yield from map(document, some)

    # With up to two lengths, the second part is empty.
    inputs = [lengths[:2], lengths[2:]]
    optimize(documents, inputs, out, mode=mode, num_workers=0, verbose=False, **options)


def stored(out):
    """The documents' lengths, after checking that they are recorded too."""
    dataset = StreamingDataset(out)
    lengths = [len(sample["x"]) for sample in dataset]
    assert _recorded(dataset._core.selected.shards.reader, 0).columns["x"].tolist() == lengths
    return lengths


def unlisted(out):
    """The files that are not part of the dataset."""
    shards = json.loads((out / "index.json").read_text())["shards"]
    own = {out / shard["raw_data"]["basename"] for shard in shards}
    own |= {out / shard["raw_data"]["basename"].rpartition("/")[0] for shard in shards}
    own |= {path / name for path in {out, *own} for name in ("index.json", "lengths.npz")}
    return sorted(str(path.relative_to(out)) for path in set(out.rglob("*")) - own)


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def is_killed_at(step, work):
    """Runs it in a process that is killed before it renames or deletes a file for that time."""

    def child():
        steps = itertools.count()

        def counted(call):
            def change(path, *others):
                if os.path.lexists(path) and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                call(path, *others)

            return change

        os.replace, os.unlink = counted(os.replace), counted(os.unlink)
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.product([with_writer, with_optimize], repeat=2))
)
def test_a_kill_at_any_step_leaves_one_whole_dataset(tmp_path, first, second):
    first(tmp_path / "old", OLD)
    found = []
    for step in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if not is_killed_at(step, lambda out=out: second(out, NEW)):
            break
        found.append(stored(out))
        (first, second)[step % 2](out, [5, 6])
        assert (stored(out), unlisted(out)) == ([5, 6], [])
    assert [lengths for lengths, _ in itertools.groupby(found)] == [OLD, NEW]
    assert (stored(out), unlisted(out)) == (NEW, [])


def test_an_append_that_is_killed_at_any_step_is_made_once(tmp_path):
    with_optimize(tmp_path / "old", OLD)
    for step in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))

        def append(out=out):
            with_optimize(out, [7], "append", use_checkpoint=True)

        if not is_killed_at(step, append):
            break
        assert stored(out) in (OLD, [*OLD, 7])
        if stored(out) == OLD or (out / "parts.unfinished").exists():
            append()
            assert unlisted(out) == []
        assert stored(out) == [*OLD, 7]


@pytest.mark.parametrize("replace", [with_writer, with_optimize])
def test_after_an_exception_the_old_dataset_is_read_but_not_merged(tmp_path, replace):
    with_writer(out := tmp_path / "all/d", OLD)
    reader = StreamingDataset(out)
    with pytest.raises(ValueError, match="negative"):
        replace(out, [*NEW, *NEW, -1])
    assert [len(sample["x"]) for sample in reader] == stored(out) == OLD
    with pytest.raises(CorruptDataError, match="unfinished"):
        merge_index(out.parent)
    replace(out, NEW)
    merge_index(out.parent)
    assert stored(out.parent) == NEW


def test_a_checkpoint_never_replaces_a_dataset_unasked(tmp_path):
    def attempt():
        with_optimize(tmp_path / "d", [1, 2, -1], None, use_checkpoint=True)

    with pytest.raises(ValueError, match="negative"):
        attempt()
    with_writer(tmp_path / "d/other", OLD)
    merge_index([tmp_path / "d/other/index.json"], tmp_path / "d")
    with pytest.raises(OutputExistsError, match="mode="):
        attempt()


def test_a_writer_may_read_the_dataset_that_it_replaces(tmp_path):
    with_writer(out := tmp_path / "d", OLD)
    with_writer(out, (len(sample["x"]) + 1 for sample in StreamingDataset(out)))
    assert stored(out) == [2, 3, 4, 5]


def test_appending_after_a_replacement_and_keeping_other_files(tmp_path):
    with_optimize(out := tmp_path / "d", OLD)
    with_writer(out / "part-00090", [9])
    (out / "part-00000/notes.txt").write_text("mine")
    others = snapshot(out / "part-00090") | {out / "part-00000/notes.txt": b"mine"}
    with_optimize(out, NEW)
    with_optimize(out, [7], "append")
    assert stored(out) == [*NEW, 7]
    assert snapshot(out).items() >= others.items()


def test_a_linked_part_is_another_directorys(tmp_path):
    with_writer(tmp_path / "elsewhere", OLD)
    (out := tmp_path / "d").mkdir()
    (out / "part-00000").symlink_to(tmp_path / "elsewhere")
    merge_index(out)
    with_optimize(out, NEW)
    assert (stored(out), stored(tmp_path / "elsewhere")) == (NEW, OLD)


def test_files_that_another_writer_has_reclaimed_are_never_published(tmp_path):
    with_writer(out := tmp_path / "d", OLD)
    before = set(out.iterdir())
    writer = MDSWriter(out=out, columns={"x": "ndarray:int32"}, exist_ok=True)
    writer.write(document(9))
    writer._stored_shards()
    Directory(out).delete(path.name for path in set(out.glob("*.mds")) - before)
    with pytest.raises(OutputExistsError, match="another writer"):
        writer.finish()
    assert stored(out) == OLD


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("index.json", b'{"cat": 0}'),
        ("index.json", b'{"version": 2, "shards": ["a.tar"]}'),
        ("index.json", b"[]"),
        ("index.json", b"\xff"),
        ("lengths.npz", b"mine"),
    ],
)
def test_a_file_that_is_no_datasets_is_never_replaced(tmp_path, plain, name, content):
    (out := tmp_path / "d").mkdir()
    (out / name).write_bytes(content)
    for replace in (with_writer, with_optimize, lambda *given: with_optimize(*given, "append")):
        with pytest.raises(OutputExistsError, match=f"{name} is not a dataset's"):
            replace(out, NEW)
    with pytest.raises(SystemExit, match="is not a dataset's"):
        main(["convert", str(plain), str(out), "--overwrite"])
    assert snapshot(out) == {out / name: content}


def linked_files(out):
    (links := Path("links")).mkdir()
    for path in out.iterdir():
        (links / path.name).symlink_to(path)
    return links


def linked_directory(out):
    Path("alias").symlink_to(out)
    return "alias"


def merged_above(out):
    merge_index(out.parent)
    return out.parent


def two_streams(out):
    with_writer(Path("other"), NEW)
    return StreamingDataset(streams=[Stream(local="other"), Stream(local=out)])


@pytest.mark.parametrize(
    "inputs_of",
    [
        StreamingDataset,
        lambda out: StreamingDataset(linked_files(out)),
        lambda out: StreamingDataset(linked_directory(out)),
        lambda out: StreamingDataset(merged_above(out)),
        lambda out: StreamingDataset(out).subset([0]),
        lambda out: StreamingDataset(f"{out}/*.mds", format="files"),
        lambda out: torch.utils.data.Subset(StreamingDataset(out), [0]),
        two_streams,
        lambda out: sorted(out.glob("*.mds")),
        lambda out: out.glob("*.mds"),
        lambda out: np.array(["all/d/shard.00000.mds"]),
        lambda out: [{"path": f"{linked_directory(out)}/../d/index.json"}],
        lambda out: [str(merged_above(out))],
    ],
)
def test_optimize_never_deletes_its_input(tmp_path, monkeypatch, inputs_of):
    monkeypatch.chdir(tmp_path)
    with_writer(out := tmp_path / "all/d", OLD)
    inputs, before = inputs_of(out), snapshot(out)
    with pytest.raises(ConfigError, match="the input reads"):
        optimize(repr, inputs, out, mode="overwrite")
    assert snapshot(out) == before


def test_what_the_function_holds_is_an_input_but_its_settings_are_not(tmp_path):
    with_optimize(out := tmp_path / "d", OLD)
    dataset, settings = StreamingDataset(out), types.SimpleNamespace(out=str(out), length=3)
    with pytest.raises(ConfigError, match="the input reads"):
        optimize(lambda n: dataset[n], range(2), out, mode="overwrite")
    optimize(lambda sample: sample, dataset, out, mode="append", num_workers=0)
    assert stored(out) == OLD * 2
    optimize(lambda _: document(settings.length), [0], out, mode="overwrite")
    assert stored(out) == [3]


@pytest.mark.parametrize("source_of", [linked_files, linked_directory, merged_above])
def test_convert_never_deletes_its_source(tmp_path, monkeypatch, source_of):
    monkeypatch.chdir(tmp_path)
    with_writer(out := tmp_path / "all/d", OLD)
    source, before = source_of(out), snapshot(out)
    with pytest.raises(SystemExit, match=r"the input reads|holds the source"):
        main(["convert", str(source), str(out), "--overwrite"])
    assert snapshot(out) == before
