"""What every format shares: finding files, the built index, order, resuming and mixing."""

import gzip
import io
import itertools
import json
import os
import pickle
import tarfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import Answer, backdate, cached
from support import (
    bytes_read,
    check_complete,
    decodes,
    ids,
    rank_loaders,
    read_shuffled,
    write,
    write_numbered,
)
from torch.utils.data import DataLoader

from shmstream import Stream, StreamingDataLoader, StreamingDataset, record_lengths
from shmstream._storage import _files
from shmstream.errors import (
    AllocationError,
    CheckpointError,
    ConfigError,
    NotFoundError,
    UsageError,
)


def jsonl(numbers, padding=0):
    lines = (json.dumps({"id": n, "x": [n, n + 1]}) + " " * padding + "\n" for n in numbers)
    return "".join(lines).encode()


def parquet(numbers):
    pq.write_table(
        pa.table({"id": numbers, "x": [[n, n + 1] for n in numbers]}), file := io.BytesIO()
    )
    return file.getvalue()


def tar(numbers):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for n in numbers:
            np.save(array := io.BytesIO(), [n, n + 1])
            for field, content in [("id", b"%d" % n), ("x.npy", array.getvalue())]:
                info = tarfile.TarInfo(f"{n}.{field}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def npy(numbers):
    np.save(file := io.BytesIO(), [[n, n + 1] for n in numbers])
    return file.getvalue()


WRITERS = {
    "jsonl": jsonl,
    "jsonl.gz": lambda n: gzip.compress(jsonl(n)),
    "parquet": parquet,
    "tar": tar,
    "npy": npy,
}


def files(root, ending, count=12):
    """Of ten samples each."""
    root.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        (root / f"part-{n:02}.{ending}").write_bytes(WRITERS[ending](range(10 * n, 10 * n + 10)))
    return backdate(root)


def numbers(batches):
    """The first of each sample's two."""
    arrays = (next(b[key] for key in ("x", "x.npy", "tokens") if key in b) for b in batches)
    return [int(array[0]) for batch in arrays for array in batch]


@pytest.mark.parametrize("ending", WRITERS)
def test_the_order_is_that_of_mds_and_resumes_anywhere(tmp_path, serve, ending):
    root, expected = (
        files(tmp_path / "d", ending),
        read_shuffled(write_numbered(tmp_path / "mds", 120, 10), 6),
    )
    loader = StreamingDataLoader(StreamingDataset(root, shuffle=True), 6)
    assert numbers(itertools.islice(loader, 5)) == expected[:30]
    url = f"{serve(root).url}/part-{{00..11}}.{ending}"
    ranks = rank_loaders(
        lambda **o: StreamingDataset(url, shuffle=True, **o), 2, 3, loader.state_dict()
    )
    assert sorted(numbers(itertools.chain(*ranks))) == sorted(expected[30:])
    workers = DataLoader(StreamingDataset(root, shuffle=True), 6, num_workers=2)
    assert numbers(workers) == expected
    (root / f"part-11.{ending}").unlink()
    with pytest.raises(CheckpointError, match="other data"):
        StreamingDataset(root, shuffle=True).load_state_dict(loader.state_dict())


def test_formats_mix_in_native_batches(tmp_path):
    rows = ({"id": n, "x": np.array([n, n + 1])} for n in range(120))
    paths = [write(tmp_path / "mds", {"id": "int", "x": "ndarray:int64"}, rows)]
    paths += [files(tmp_path / ending, ending) for ending in ("jsonl", "parquet")]
    dataset = StreamingDataset(
        streams=[Stream(local=path) for path in paths], shuffle=True, ragged="pad"
    )
    assert sorted(ids(StreamingDataLoader(dataset, 16))) == sorted([*range(120)] * 3)


@pytest.mark.parametrize("limits", [{}, {"shm_limit": 8192}, {"shm_limit": 0, "cache_limit": 0}])
def test_ranks_rewrite_each_shard_once_or_manage_without_room(tmp_path, limits):
    root = files(tmp_path / "d", "parquet")
    loaders = rank_loaders(lambda **o: StreamingDataset(root, shuffle=True, **limits, **o), 3, 4)
    check_complete(list(map(ids, loaders)), 120)
    assert limits or decodes() == 12


def test_a_shard_that_outgrows_its_estimate_stays_within_the_budget(tmp_path, shm_dir):
    (root := tmp_path / "d").mkdir()
    for n in range(6):
        pq.write_table(pa.table({"text": [str(n) * 10_000] * 100}), root / f"{n}.parquet")
    dataset = StreamingDataset(root, shm_limit="2.5mb")
    for _ in range(2):
        for n, sample in enumerate(dataset):
            assert sample["text"] == str(n // 100) * 10_000
        sizes = [path.stat().st_size for path in shm_dir.rglob("*-0*") if path.is_file()]
        assert 10**6 < sum(sizes) <= 2.5 * 2**20


def test_the_index_is_built_once_and_notices_changes(tmp_path, cache_dir):
    (root := tmp_path / "d").mkdir()
    for n in range(3):
        (root / f"{n}.jsonl").write_bytes(jsonl(range(10 * n, 10 * n + 10), padding=200_000))

    def megabytes_to_open():
        before = bytes_read()
        return StreamingDataset(root), (bytes_read() - before) // 10**6

    (old, first), (_, second) = megabytes_to_open(), megabytes_to_open()
    assert (first, second, len(cached(cache_dir))) == (6, 0, 3)
    copy, stat = pickle.dumps(old), (root / "1.jsonl").stat()
    (root / "1.jsonl").write_bytes(jsonl(range(30, 40), padding=200_000))
    with pytest.raises(UsageError, match=r"1.jsonl has changed"):
        list(old)
    with pytest.raises(UsageError, match="has changed"):
        list(pickle.loads(copy))
    os.utime(root / "1.jsonl", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    new, again = megabytes_to_open()
    assert (again, new[10]["id"]) == (2, 30)


def test_ranks_share_the_indexing_and_show_progress(tmp_path, serve, start, capfd):
    server = serve(files(tmp_path / "d", "jsonl"))
    server.meddle = lambda request, _: time.sleep(1.5 * (request.method == "GET"))
    program = """
    import sys, shmstream
    print(shmstream.StreamingDataset.__name__, flush=True)
    input()
    assert len(shmstream.StreamingDataset(sys.argv[1])) == 120
    """
    ranks = [start(program, f"{server.url}/part-{{00..11}}.jsonl") for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert sum(request.method == "GET" for request in server.requests) == 12
    assert "shmstream: indexing [########################]" in capfd.readouterr().err


def test_shards_never_push_an_index_out_of_the_cache(tmp_path, serve, cache_dir):
    server = serve(files(tmp_path / "d", "jsonl"))
    url = f"{server.url}/part-{{00..11}}.jsonl"
    assert sorted(read_shuffled(url, cache_limit=4000)) == list(range(120))
    server.requests.clear()
    StreamingDataset(url)
    assert {request.method for request in server.requests} == {"HEAD"}


def test_patterns(tmp_path):
    root = files(tmp_path / "odd [1] {a,b}*", "jsonl")
    files(root / "deeper/still", "jsonl", 1)
    for pattern, parts in [
        ("", [0, *range(12)]),
        ("part-03.jsonl", [3]),
        ("part-{11..09}.jsonl", [11, 10, 9]),
        ("part-0{1,0,1}.jsonl", [1, 0]),
        ("part-1?.jsonl", [10, 11]),
        ("{part-1*,*/*/*.jsonl}", [10, 11, 0]),
        ("**/*00.jsonl", [0, 0]),
        ("deep*", [0]),
    ]:
        assert [s["id"] // 10 for s in StreamingDataset(root / pattern)][::10] == parts, pattern
    for pattern, problem in [
        ("part-{10..12}.jsonl", "part-12.jsonl"),
        ("{p*,x*}", r"nothing matches .*x\*"),
    ]:
        with pytest.raises(NotFoundError, match=problem):
            StreamingDataset(root / pattern)
    with pytest.raises(ConfigError, match="limit of 1000000 names"):
        _files.expand("{0..99999}{0..99999}")


def test_what_is_ambiguous_is_refused(tmp_path):
    root = files(files(tmp_path / "d", "jsonl", 1), "parquet", 2)
    with pytest.raises(ConfigError, match=r"several formats.*format="):
        StreamingDataset(root)
    assert [len(StreamingDataset(root, format=name)) for name in ("jsonl", "parquet")] == [10, 20]
    with pytest.raises(ConfigError, match="no hashes"):
        StreamingDataset(root, format="jsonl", validate_hash="sha1")
    (root / "part-00.jsonl").rename(root / "log.txt")
    assert len(StreamingDataset(root / "log.txt", format="jsonl")) == 10
    with pytest.raises(NotFoundError, match="format="):
        StreamingDataset(root / "log.txt")
    files(root / "_delta_log", "jsonl", 1)
    with pytest.raises(ConfigError, match="Delta table"):
        StreamingDataset(root)


@pytest.mark.parametrize(
    ("names", "split", "taken"),
    [
        (["pre_train/val-0.jsonl", "pre_train/train-0.jsonl", "train.log"], "train", [1]),
        (["x/train/0.jsonl", "x/test/train/0.jsonl", "x/test/train.jsonl"], "train", [0]),
        (["partial-train/0.jsonl", "partial-test/0.jsonl"], "train", [0]),
        (["fold1.jsonl", "fold10.jsonl"], "fold1", [0]),
        (["index.jsonl", "lost+found/a.jsonl"], None, [0]),
        (["cola/train-0.jsonl", "sst2/train-0.jsonl"], "train", "several directories"),
        (["Train.jsonl", "Test.jsonl"], None, "split="),
        (["dataset_dict.json"], None, "there are no"),
        (["about.json", "a.csv", "b.csv"], None, "there are no"),
    ],
)
def test_layouts_that_could_mislead(tmp_path, names, split, taken):
    for n, name in enumerate(names):
        (path := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jsonl([n]))
    if isinstance(taken, list):
        assert read_shuffled(tmp_path / "d", split=split) == taken
    else:
        with pytest.raises((ConfigError, NotFoundError), match=taken):
            StreamingDataset(tmp_path / "d", split=split)


def test_a_named_file_is_never_passed_over(tmp_path):
    for name in ("a.jsonl", "b.json"):
        (tmp_path / name).write_bytes(jsonl([0]))
    with pytest.raises(ConfigError, match=r"b.json: .*format="):
        StreamingDataset(tmp_path / "{a.jsonl,b.json}")
    assert len(StreamingDataset(tmp_path / "{a.jsonl,b.json}", format="jsonl")) == 2


def test_a_shard_that_fits_nowhere_is_refused_before_it_is_read(tmp_path):
    pq.write_table(pa.table({"id": range(64)}), tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    # The row counts, as Thrift writes them, become 2^32 - 1.
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") : -8]
    huge = footer.replace(b"\x16\x80\x01", b"\x16\xfe\xff\xff\xff\x1f")
    (tmp_path / "a.parquet").write_bytes(
        content[: -8 - len(footer)] + huge + len(huge).to_bytes(4, "little") + b"PAR1"
    )
    with pytest.raises(AllocationError, match="split the file"):
        StreamingDataset(tmp_path / "a.parquet", shm_limit=0, cache_limit=0)[0]


def test_recorded_lengths_of_two_splits_lie_side_by_side(tmp_path, monkeypatch):
    (root := tmp_path / "d").mkdir()
    for split, count in [("train", 30), ("val", 6)]:
        (root / f"{split}.parquet").write_bytes(parquet(range(count)))
        record_lengths(root, "x", split=split)
    monkeypatch.setattr("shmstream._reader._lengths._MAX_SCANNED_BYTES", 0)
    assert [len(StreamingDataset(root, split=s, pack=4)) for s in ("train", "val")] == [15, 3]


def test_the_hub_is_listed_page_by_page(tmp_path, serve, monkeypatch):
    repository = tmp_path / "hub/datasets/org/repo/resolve/main"
    (repository / "data").mkdir(parents=True)
    names = ["data/test-0.parquet", "data/train-0.parquet", "data/train-1.parquet"]
    for n, name in enumerate(names):
        (repository / name).write_bytes(parquet(range(10 * n, 10 * n + 10)))
    hub = serve(backdate(tmp_path / "hub"))

    def listing(request, _):
        if request.path.startswith("/api/datasets/org/repo/tree/main"):
            assert request.headers["authorization"] == "Bearer hf_dummy"
            is_last = "cursor" in request.url
            page = [
                {"type": "file", "path": name} for name in (names[2:] if is_last else names[:2])
            ]
            link = {} if is_last else {"link": f'<{hub.url}{request.url}&cursor=1>; rel="next"'}
            return Answer(
                200, json.dumps([{"type": "directory", "path": "data"}, *page]).encode(), link
            )

    hub.meddle = listing
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    assert sorted(read_shuffled("hf://datasets/org/repo", split="train")) == list(range(10, 30))
    assert sorted(read_shuffled("hf://datasets/org/repo/data/*-0.parquet")) == list(range(20))
