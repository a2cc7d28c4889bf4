"""MDSWriter and merge_index."""

import io
import json
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import samples
import torch
from PIL import Image
from support import FIXTURES, assert_same, wait_until, write

from shmstream import MDSWriter, StreamingDataset, merge_index
from shmstream.errors import ConfigError, CorruptDataError, SampleError, UsageError

ID = {"id": "int"}


def numbered(numbers):
    return [{"id": number} for number in numbers]


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_the_files_are_mosaics_byte_for_byte(tmp_path):
    options = {"size_limit": 1500, "hashes": samples.HASHES}
    write(tmp_path / "d", samples.SMALL_COLUMNS, samples.small_samples(), **options)
    assert files(tmp_path / "d") == files(FIXTURES / "hashes")


def test_every_encoding_is_stored_as_mosaic_stores_it(tmp_path):
    write(tmp_path / "d", samples.COLUMNS, samples.every_encoding())
    # The bytes of a JPEG depend on the version of its encoder.
    exact = [name for name in samples.COLUMNS if "jpeg" not in name]
    ours, theirs = (
        StreamingDataset(directory, allow_unsafe_types=True)
        for directory in (tmp_path / "d", FIXTURES / "encodings")
    )
    for a, b in zip(ours, theirs, strict=True):
        assert [samples.describe(a[n]) for n in exact] == [samples.describe(b[n]) for n in exact]
        a, b = ([s["jpeg"], *s["jpeg_array"], *s["jpegarray"], *s["list[jpeg]"]] for s in (a, b))
        assert [(i.format, i.size) for i in a] == [(i.format, i.size) for i in b]


@pytest.mark.parametrize("compression", samples.COMPRESSIONS)
def test_compressed_shards_have_a_fast_hash_by_default(tmp_path, compression):
    options = {"compression": compression, "size_limit": "1kb"}
    write(tmp_path / "d", samples.SMALL_COLUMNS, samples.small_samples(), **options)
    assert (
        list(StreamingDataset(tmp_path / "d", validate_hash="xxh3_64")) == samples.small_samples()
    )
    shards = json.loads((tmp_path / "d/index.json").read_text())["shards"]
    assert all(shard["raw_data"]["bytes"] <= 1024 for shard in shards)
    assert set(files(tmp_path / "d")) == {
        "index.json",
        *(s["zip_data"]["basename"] for s in shards),
    }


@pytest.mark.parametrize(
    ("encoding", "value", "expected"),
    [
        ("int", np.int32(3), 3),
        ("int", torch.tensor(3), 3),
        ("bytes", memoryview(b"ab"), b"ab"),
        ("json", {"a": np.arange(2), "b": np.float32(0.5)}, {"a": [0, 1], "b": 0.5}),
        ("ndarray:int16", [[1, 2]], np.array([[1, 2]], "int16")),
        ("ndarray", torch.arange(4.0).view(2, 2).T, np.array([[0, 2], [1, 3]], "float32")),
        ("ndarray", np.array([1, 2], ">i4"), np.array([1, 2], "int32")),
        ("ndarray:int32", np.zeros((0, 3), "int32"), np.zeros((0, 3), "int32")),
    ],
    ids=range(8),
)
def test_values_that_convert_without_loss(tmp_path, encoding, value, expected):
    write(tmp_path / "d", {"v": encoding}, [{"v": value, "ignored": object()}])
    assert samples.describe(StreamingDataset(tmp_path / "d")[0]) == samples.describe(
        {"v": expected}
    )


@pytest.mark.parametrize(
    ("encoding", "value"),
    [
        ("int", 1.5),
        ("int", 2**63),
        ("int", b"short"),
        ("uint8", 256),
        ("float16", 1e10),
        ("str", 5),
        ("str", "\ud800"),
        ("bytes", "text"),
        ("bytes", 5),
        ("json", object()),
        ("str_int", 1.5),
        ("ndarray", np.array([True])),
        ("ndarray", np.float32(1)),
        ("ndarray:uint8", np.array([-1], "int8")),
        ("ndarray:float32", np.array([0.1])),
        ("ndarray:float64", np.array([2**53 + 1])),
        ("ndarray:int8:2,3", np.zeros((3, 2), "int8")),
        ("pil", Image.new("P", (1, 1))),
        ("png", "photo.png"),
    ],
    ids=range(19),
)
def test_a_value_that_would_change_is_refused_and_the_writer_goes_on(tmp_path, encoding, value):
    with MDSWriter(out=tmp_path / "d", columns={"id": "int", "v": encoding}) as writer:
        with pytest.raises(SampleError, match=r"sample 0.*column ['\"]v"):
            writer.write({"id": 0, "v": value})
        with pytest.raises(SampleError, match="'v': it is missing"):
            writer.write({"id": 0})
    assert json.loads((tmp_path / "d/index.json").read_text())["shards"] == []


@pytest.mark.parametrize("kind", ["JPEG", "MPO"])
def test_a_jpeg_is_copied_unless_it_was_changed(tmp_path, kind):
    path = tmp_path / "photo.jpg"
    noise = Image.effect_noise((32, 32), 50)
    frames = {"save_all": True, "append_images": [noise]} if kind == "MPO" else {}
    noise.save(path, kind, quality=93, **frames)
    untouched, in_memory = Image.open(path), Image.open(io.BytesIO(path.read_bytes()))
    loaded, painted, drafted = (Image.open(path) for _ in range(3))
    loaded.load()
    painted.paste(0, (0, 0, 32, 32))
    drafted.draft("L", (8, 8))
    images = [untouched, in_memory, loaded, painted, drafted]
    write(tmp_path / "d", {"image": "jpeg"}, [{"image": image} for image in images])
    read = [sample["image"] for sample in StreamingDataset(tmp_path / "d")]
    assert [image.fp.getvalue() for image in read[:3]] == [path.read_bytes()] * 3
    assert (read[3].getextrema(), read[4].size) == ((0, 0), (8, 8))


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {}},
        {"columns": {"x": "tensor"}},
        {"columns": {"x": "ndarray:bool"}},
        {"compression": "zstd:23"},
        {"hashes": ["crc"]},
        {"size_limit": 2**32},
    ],
    ids=str,
)
def test_impossible_settings_create_nothing(tmp_path, options):
    with pytest.raises(ConfigError):
        MDSWriter(**{"out": tmp_path / "d", "columns": ID} | options)
    assert not (tmp_path / "d").exists()


def test_exist_ok_replaces_the_dataset_and_nothing_else(tmp_path):
    directory = write(tmp_path / "d", ID, numbered(range(50)), size_limit=250)
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="exist_ok"):
        MDSWriter(out=directory, columns=ID)
    with MDSWriter(out=directory, columns=ID, exist_ok=True) as writer:
        writer.write({"id": 7})
        with pytest.raises(FileExistsError, match="another writer"):
            MDSWriter(out=directory, columns=ID, exist_ok=True)
    (shard,) = directory.glob("shard.00000.*.mds")
    assert set(files(directory)) == {"index.json", "notes.txt", shard.name}
    assert list(StreamingDataset(directory)) == numbered([7])
    with pytest.raises(UsageError, match="finished"):
        writer.write({"id": 8})


def check_incomplete(part):
    with pytest.raises(FileNotFoundError):
        StreamingDataset(part)
    write(part.with_name("good"), ID, numbered([1]))
    with pytest.raises(CorruptDataError, match=f"{part.name} has no index"):
        merge_index(part.parent)


@pytest.mark.parametrize("count", [0, 100])
def test_an_exception_leaves_no_index(tmp_path, count):
    def failing():
        yield from numbered(range(count))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "root/part", ID, failing(), size_limit=300)
    check_incomplete(tmp_path / "root/part")


def test_a_killed_writer_leaves_no_index_and_can_be_run_again(tmp_path, start):
    program = """
        import itertools, sys
        from support import write

        samples = ({"id": number} for number in itertools.count())
        write(sys.argv[1], {"id": "int"}, samples, size_limit="64kb")
    """
    part = tmp_path / "root/part"
    process = start(program, part)
    wait_until((part / "shard.00002.mds").exists)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    check_incomplete(part)
    write(part, ID, numbered([5]), exist_ok=True)
    assert set(files(part)) == {"index.json", "shard.00000.mds"}


def test_a_failed_store_leaves_no_index_even_if_the_error_is_ignored(tmp_path, run):
    program = """
        import resource, sys
        from shmstream import MDSWriter, ShmStreamError

        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        writer = MDSWriter(out=sys.argv[1], columns={"x": "bytes"}, size_limit=100)
        writer.write({"x": bytes(9000)})
        for step in [lambda: writer.write({"x": b""})] * 20 + [writer.finish]:
            try:
                step()
            except ShmStreamError as error:
                print(error)
    """
    complaints = run(program, tmp_path / "root/part").splitlines()
    assert "shard.00000.mds: File too large" in complaints[0]
    assert "has failed" in complaints[-1]
    check_incomplete(tmp_path / "root/part")


def test_threads_may_share_a_writer(tmp_path):
    with (
        MDSWriter(out=tmp_path / "d", columns=ID, size_limit=400) as w,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(w.write, numbered(range(1000))))
    assert sorted(sample["id"] for sample in StreamingDataset(tmp_path / "d")) == list(range(1000))


def test_a_forked_child_can_neither_write_nor_keep_the_directory(tmp_path):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        try:
            writer.write({"id": 1})
        except UsageError as error:
            theirs.send(str(error))
            theirs.recv()

    writer = MDSWriter(out=tmp_path / "d", columns=ID)
    process = context.Process(target=child)
    process.start()
    theirs.close()
    assert "merge_index" in ours.recv()
    writer.__exit__(RuntimeError, RuntimeError(), None)
    write(tmp_path / "d", ID, numbered([2]), exist_ok=True)
    ours.send("done")
    process.join()


def test_merging_never_omits_a_part(tmp_path):
    root = tmp_path / "root"
    write(root / "en/0", ID, numbered([0]))
    merge_index(root / "en")
    (root / "unmounted").symlink_to(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="unmounted"):
        merge_index(root)
    (root / "unmounted").unlink()
    write(root / "en/1", ID, numbered([1]))
    with pytest.raises(CorruptDataError, match=r"en/index\.json does not list"):
        merge_index(root)


def test_merging_nested_parts_in_natural_order(tmp_path):
    root = tmp_path / "root"
    for number, part in enumerate(["a/part2", "a/part10", "b/deep/er/x", "b/deep/er/y", "c"]):
        write(root / part, ID, numbered([number]), compression="zstd" if number % 2 else None)
    (root / "a/settings.json").write_text("{}")
    merge_index(root / "b")
    merge_index(root)
    assert list(StreamingDataset(root)) == numbered(range(5))
    with pytest.raises(FileExistsError):
        merge_index(root)


def test_merging_listed_indexes(tmp_path):
    root = tmp_path / "root"
    indexes = [write(root / str(n), ID, numbered([n])) / "index.json" for n in (2, 0, 1)]
    with pytest.raises(ConfigError, match="not below"):
        merge_index(indexes, tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError):
        merge_index([root / "9/index.json"], root)
    merge_index(indexes[:2], root)
    assert list(StreamingDataset(root)) == numbered([2, 0])


def test_merging_a_damaged_part(tmp_path):
    part = write(tmp_path / "root/part", ID, numbered([1]))
    (part / "index.json").write_text('{"version": 2, "shards": [{}]}')
    with pytest.raises(CorruptDataError, match=r"part/index\.json"):
        merge_index(tmp_path / "root")
    assert [path.name for path in part.parent.iterdir()] == ["part"]


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:int32", "ndarray:int32:2,3"])
def test_an_arrays_memory_layout_changes_nothing(tmp_path, encoding):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    forms = [array, np.asfortranarray(array), array.astype(">i4"), np.repeat(array, 2, 1)[:, ::2]]
    write(tmp_path / "d", {"x": encoding}, [{"x": form} for form in forms])
    assert_same(list(StreamingDataset(tmp_path / "d")), [{"x": array}] * 4)
