"""The cache: sharing, limits, eviction, damage, file systems and commands."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from servers import Answer, backdate, cached, stored_bytes, watching_disk
from support import after_mounting, command, ids, read_shuffled, wait_until, write_numbered
from torch.utils.data import DataLoader

from shmstream import Stream, StreamingDataLoader, StreamingDataset, errors

# Shards of about 26 kB. Four lanes with windows of eight make a working set of about sixty.
SHAPE = {"per_shard": 100, "width": 62}
SHARD_BYTES = 26_700
LANES = {"shuffle": True, "num_canonical_nodes": 4, "shuffle_block_size": 800}

READER = """
    import json, sys, time
    from support import ids
    from shmstream import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(sys.argv[1], **json.loads(sys.argv[2]))
    print("built", flush=True)
    seen = []
    for batch in StreamingDataLoader(dataset, 16):
        seen += ids([batch])
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("many")
    return backdate(write_numbered(directory, 60_000, **SHAPE))


@pytest.fixture
def many(store, bucket, many_shards):
    """600 shards."""
    bucket.mkdir(parents=True, exist_ok=True)
    (bucket / "many").symlink_to(many_shards)
    return "s3://bucket/many"


@pytest.fixture
def reader(start):
    return lambda source, options, **more: start(READER, source, json.dumps(options), **more)


def seen_by(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("hashes", [[], None], ids=["by-etag", "by-hash"])
def test_concurrent_and_later_jobs_download_each_shard_once(store, upload, reader, hashes):
    url, store.latency = upload(compression="zstd", hashes=hashes), 0.2
    jobs = [reader(url, {"shuffle": True, "shuffle_seed": seed}) for seed in range(3)]
    assert [sorted(seen_by(job)) for job in jobs] == [list(range(400))] * 3
    store.latency = 0
    assert len(read_shuffled(url)) == 400
    assert len(store.shard_reads()) == 20


def test_downloads_run_ahead_in_the_order_of_need(store, upload):
    batches = iter(StreamingDataLoader(StreamingDataset(upload(4000, 100)), 10, prefetch_factor=1))
    next(batches)
    wait_until(lambda: len(store.shard_reads()) >= 8)
    time.sleep(0.2)
    ahead = sorted(int(request.path.split("/")[3]) for request in store.shard_reads())
    assert ahead == list(range(len(ahead)))
    assert len(ahead) < 20


@pytest.mark.filterwarnings("ignore:the cache may take")
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(("shards", "most"), [(60, 1.1), (20, 4)], ids=["fits", "a-third"])
def test_streaming_ten_times_the_limit(store, many, many_shards, cache_dir, workers, shards, most):
    dataset = StreamingDataset(many, cache_limit=shards * SHARD_BYTES, **LANES)
    # In step, as the ranks of a training run are.
    options = {"num_workers": workers, "prefetch_factor": 1}
    loader = DataLoader(dataset, 32, **options) if workers else StreamingDataLoader(dataset, 32)
    with watching_disk(cache_dir) as peaks:
        seen = ids(loader)
    assert seen == read_shuffled(many_shards, **LANES)
    assert 0.5 < peaks[-1] / (shards * SHARD_BYTES) <= 1
    assert store.shard_bytes() <= most * stored_bytes(many_shards)


def test_a_cache_far_below_the_working_set_is_pointed_out(many):
    dataset = StreamingDataset(many, cache_limit=10 * SHARD_BYTES, **LANES)
    with pytest.warns(UserWarning, match="raise cache_limit"):
        assert next(iter(dataset))


def test_two_nodes_together_download_the_dataset_once(store, upload, bucket, reader, tmp_path):
    url = upload(25_600, **SHAPE)
    nodes = [
        reader(url, {"shuffle": True, "rank": n, "world_size": 2, "local": str(tmp_path / str(n))})
        for n in range(2)
    ]
    assert sorted(seen_by(nodes[0]) + seen_by(nodes[1])) == list(range(25_600))
    assert store.shard_bytes() <= 1.2 * stored_bytes(bucket)


def test_a_limit_that_is_too_small_states_the_minimum(store, upload):
    url = upload(200, 50, width=5000)
    with pytest.raises(errors.ConfigError, match=r"minimum is (\d+) bytes") as raised:
        StreamingDataset(url, cache_limit="1mb")
    assert not store.shard_reads()
    least = int(str(raised.value).split("minimum is ")[1].split()[0])
    assert ids(StreamingDataLoader(StreamingDataset(url, cache_limit=least), 8)) == list(range(200))


class Delayed(StreamingDataset):
    def get_item(self, sample_id):
        time.sleep(2 * (sample_id == 5))
        return super().get_item(sample_id)


def test_two_workers_with_one_delayed_in_a_minimal_cache(upload):
    dataset = Delayed(upload(600, **SHAPE), cache_limit=2 * SHARD_BYTES)
    assert ids(DataLoader(dataset, 4, num_workers=2)) == list(range(600))


@pytest.mark.filterwarnings("ignore:the cache may take")
def test_only_downloads_are_ever_deleted(upload, bucket, tmp_path):
    """The cache is in the directory of another stream, beside files with a shard's names."""
    own = write_numbered(tmp_path / "own", 300, first=2000, **SHAPE)
    (own / "shard.00000.mds").write_text("mine")
    (own / f"shmstream-cache-{os.geteuid()}").mkdir()
    (own / f"shmstream-cache-{os.geteuid()}/notes-1").write_text("mine")
    streams = [Stream(local=own), Stream(remote=upload(2000, **SHAPE), local=own)]

    def files():
        return {p: p.read_bytes() for d in (own, bucket) for p in d.rglob("*") if p.is_file()}

    before = files()
    dataset = StreamingDataset(streams=streams, shuffle=True, cache_limit=3 * SHARD_BYTES)
    assert sorted(ids(StreamingDataLoader(dataset, 16))) == list(range(2300))
    del dataset
    command("clean", "--cache", "--local", own)
    assert files() == before


def test_one_limit_covers_the_directories_of_all_streams(upload, tmp_path):
    urls = [upload(1500, name=str(n), first=1500 * n, **SHAPE) for n in range(2)]
    streams = [Stream(remote=url, local=tmp_path / f"local/{n}") for n, url in enumerate(urls)]
    dataset = StreamingDataset(streams=streams, cache_limit=8 * SHARD_BYTES)
    with watching_disk(tmp_path / "local") as peaks:
        assert sorted(ids(StreamingDataLoader(dataset, 16))) == list(range(3000))
    assert peaks[-1] <= 8 * SHARD_BYTES


def test_one_datasets_limit_leaves_anothers_files_alone(store, upload):
    first, second = upload(name="first"), upload(1000, name="second", **SHAPE)
    read_shuffled(first)
    list(StreamingDataset(second, cache_limit=4 * SHARD_BYTES))
    store.requests.clear()
    read_shuffled(first)
    assert not store.shard_reads()


def test_a_rank_is_killed_and_restarted_inside_the_limit(store, many, reader, cache_dir):
    options = LANES | {"world_size": 2, "cache_limit": 60 * SHARD_BYTES}
    with watching_disk(cache_dir) as peaks:
        ranks = [reader(many, options | {"rank": rank}) for rank in range(2)]
        assert [rank.stdout.readline() for rank in ranks] == ["built\n"] * 2
        wait_until(lambda: len(store.shard_reads()) > 200)
        ranks[1].kill()
        ranks[1] = reader(many, options | {"rank": 1})
        assert sorted(seen_by(ranks[0]) + seen_by(ranks[1])) == list(range(60_000))
    assert peaks[-1] <= 60 * SHARD_BYTES


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_download_is_taken_over(store, upload, reader, cache_dir, end):
    url = upload(40)
    store.meddle = lambda request, _: Answer(200, stall_after=0) if request.is_shard_read else None
    first = reader(url, {})
    wait_until(lambda: len(store.shard_reads()) == 2)
    first.send_signal(end)
    store.meddle = lambda *_: None
    assert len(read_shuffled(url)) == 40
    assert not [path for path in cached(cache_dir) if path.suffix == ".part"]


@pytest.mark.filterwarnings("ignore:the cache may take")
def test_three_weighted_streams_alternate_with_evaluation(store, upload):
    store.latency = 0.01
    urls = [upload(1000, name=str(n), first=1000 * n, **SHAPE) for n in range(3)]
    streams = [Stream(remote=url, proportion=n + 1) for n, url in enumerate(urls)]
    dataset = StreamingDataset(streams=streams, shuffle=True, cache_limit=18 * SHARD_BYTES)
    train = StreamingDataLoader(dataset, 50)
    val = StreamingDataLoader(StreamingDataset(upload(40, name="val")), 20)
    for _ in range(3):
        for step, batch in enumerate(train):
            assert len(ids([batch])) == 50
            assert step % 10 or ids(val) == list(range(40))
        assert step == len(train) - 1
    assert store.shard_bytes() < 3 * 30 * 5 * SHARD_BYTES


def flip_a_byte(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_a_byte, empty, Path.unlink])
def test_damaged_files_are_fetched_again(store, upload, cache_dir, damage):
    loader = StreamingDataLoader(StreamingDataset(upload(hashes=[])), 8)
    for epoch in (1, 2):
        assert ids(loader) == list(range(400))
        assert len(store.shard_reads()) == 20 * epoch
        time.sleep(0.02)
        for path in cached(cache_dir):
            damage(path)
    assert len(read_shuffled("s3://bucket/d")) == 400


@pytest.mark.parametrize("width", [4, 3000])
def test_files_are_truncated_and_the_cache_deleted_under_a_reader(upload, cache_dir, width):
    dataset = StreamingDataset(upload(800, 100, width=width), shuffle=True)
    seen = []
    for step, batch in enumerate(StreamingDataLoader(dataset, 8, prefetch_factor=2)):
        seen += ids([batch])
        assert dataset[step]["x"][-1] == step + width - 1
        if step % 30 == 10:
            for path in cached(cache_dir):
                subprocess.run(["truncate", "--no-create", "--size", "100", path], check=True)
        elif step == 50:
            shutil.rmtree(cache_dir)
    assert sorted(seen) == list(range(800))


def test_a_copy_in_local_is_used_if_its_hash_is_right(store, upload, bucket, tmp_path):
    upload(name="d/train")
    shutil.copytree(bucket / "d", tmp_path / "local")
    flip_a_byte(tmp_path / "local/train/3/shard.00000.mds")
    assert read_shuffled("s3://bucket/d", local=tmp_path / "local", split="train") == read_shuffled(
        bucket / "d/train"
    )
    assert [request.path for request in store.shard_reads()] == [
        "/bucket/d/train/3/shard.00000.mds"
    ]


def test_a_path_is_copied_only_into_a_local_of_its_own(plain, tmp_path, cache_dir):
    (tmp_path / "link").symlink_to(plain)
    assert read_shuffled(plain, local=tmp_path / "link") == read_shuffled(
        plain, local=tmp_path / "local"
    )
    assert [len(cached(path)) for path in (plain, cache_dir, tmp_path / "local")] == [0, 0, 21]


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_full_disk(upload, run, tmp_path, moment):
    program = """
        import contextlib, sys
        from shmstream import StreamingDataset, errors

        def fill():
            with open(sys.argv[2] + "/filler", "wb", 0) as file, contextlib.suppress(OSError):
                while file.write(bytes(4096)):
                    pass

        try:
            if sys.argv[3] == "before":
                fill()
            dataset = StreamingDataset(sys.argv[1], local=sys.argv[2])
            fill()
            list(dataset)
        except errors.StorageError as error:
            print(error)
    """
    (disk := tmp_path / "disk").mkdir()
    prefix = after_mounting(f"-t tmpfs -o size=1m tmpfs {disk}")
    message = run(program, upload(500, **SHAPE), disk, moment, prefix=prefix)
    assert f"cannot keep a cache in {disk}" in message
    assert "too full" in message or "No space left" in message


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ("{}", 0.25, 0.5),
        ("{'cache_limit': 800_000 if n == 0 else None}", 0.65, 0.77),
        ("{'local': f'{disk}/{n}'}", 0.7, 0.875),
    ],
    ids=["default", "beside-a-larger-limit", "a-local-each"],
)
def test_streams_and_datasets_share_a_disks_room(upload, run, cache_dir, options, least, most):
    """The disk is in memory, where the default share is a half."""
    program = f"""
        import pathlib, sys
        from shmstream import Stream, StreamingDataset

        disk, *urls = sys.argv[1:]
        chosen = [{options} for n in range(3)]
        if "local" in chosen[0]:
            chosen = [dict(streams=[Stream(remote=url, **c) for url, c in zip(urls, chosen)])]
        else:
            chosen = [c | dict(remote=url) for url, c in zip(urls, chosen)]
        assert sum(len(list(StreamingDataset(**each))) for each in chosen) == 9000
        print(sum(p.stat().st_size for p in pathlib.Path(disk).rglob("*") if p.is_file()))
    """
    urls = [upload(3000, name=str(n), **SHAPE) for n in range(3)]
    cache_dir.mkdir()
    prefix = after_mounting(f"-t tmpfs -o size=1m tmpfs {cache_dir}")
    assert least < int(run(program, cache_dir, *urls, prefix=prefix)) / 2**20 <= most


@pytest.fixture
def network_mount(tmp_path):
    """Mounts a directory through FUSE, which counts as a network. Two mounts share no locks."""
    mounts = []

    def mount(directory):
        (target := tmp_path / f"mount{len(mounts)}").mkdir()
        directory.mkdir(exist_ok=True)
        options = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
        words = ["bindfs", "--no-allow-other", "-o", options, directory, target]
        if shutil.which("bindfs") is None or subprocess.run(words).returncode:
            pytest.skip("cannot mount with bindfs")
        mounts.append(target)
        return target

    yield mount
    for target in mounts:
        subprocess.run(["fusermount", "-uz", target], check=True)


@pytest.mark.parametrize("name", ["plain", "packed"])
def test_a_dataset_on_a_network_is_staged_unasked(network_mount, cache_dir, request, name):
    data = request.getfixturevalue(name)
    mounted, shards = network_mount(data), len(list(data.rglob("*.mds*")))
    assert read_shuffled(mounted, cache_limit=0) == read_shuffled(data)
    assert StreamingDataset(mounted)[7]["id"] == 7
    assert not cached(cache_dir)
    batches = iter(StreamingDataLoader(StreamingDataset(mounted, shuffle=True), 8))
    seen = ids([next(batches)])
    assert str(mounted) not in Path("/proc/self/maps").read_text()
    assert seen + ids(batches) == read_shuffled(data)
    assert len(cached(cache_dir)) == shards


@pytest.fixture(scope="module")
def without_locks(tmp_path_factory):
    """A library that makes every lock fail, as on Lustre without its flock option."""
    source = """
        #define _GNU_SOURCE
        #include <errno.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int flock(int descriptor, int operation) { errno = ENOSYS; return -1; }
        int fcntl(int descriptor, int command, void *argument) {
            if (command >= 36 && command <= 38) { errno = ENOSYS; return -1; }
            return syscall(SYS_fcntl, descriptor, command, argument);
        }
    """
    library = tmp_path_factory.mktemp("locks") / "without_locks.so"
    words = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(words, input=source, text=True, check=True)
    return str(library)


@pytest.mark.parametrize("limit", [None, 12 * SHARD_BYTES], ids=["roomy", "evicting"])
@pytest.mark.parametrize("kind", ["two-mounts", "no-locks"])
def test_two_nodes_share_a_cache(
    store, upload, reader, network_mount, without_locks, tmp_path, kind, limit
):
    url, store.latency = upload(3000, compression="zstd", **SHAPE), 0.05
    shared, nodes = tmp_path / "shared", []
    for node in range(2):
        local = network_mount(shared) if kind == "two-mounts" else shared
        options = {"shuffle": True, "num_canonical_nodes": 2, "shuffle_block_size": 200}
        options |= {"local": str(local), "cache_limit": limit, "shuffle_seed": node}
        variables = {"LD_PRELOAD": without_locks} if kind == "no-locks" else {}
        nodes.append(reader(url, options, SHMSTREAM_SHM_DIR=str(tmp_path / str(node)), **variables))
    assert [sorted(seen_by(node)) for node in nodes] == [list(range(3000))] * 2
    if limit is None:
        assert len(store.shard_reads()) == 30
    else:
        assert sum(path.stat().st_size for path in cached(shared)) <= limit


def test_status_and_clean(upload, cache_dir):
    def report(*arguments):
        (cache,) = json.loads(command(*arguments, "--json"))["caches"]
        return cache

    old, new = upload(500, name="old", **SHAPE), upload(500, name="new", **SHAPE)
    read_shuffled(old)
    for path in cached(cache_dir):
        os.utime(path, (time.time() - 3 * 86_400, path.stat().st_mtime))
    read_shuffled(new)
    assert report("status")["bytes"] == sum(path.stat().st_size for path in cached(cache_dir))
    assert "Cache: 12 files" in command("status")
    assert report("clean")["files"] == 12
    assert report("clean", "--cache", "--dry-run")["removed_files"] == len(cached(cache_dir)) == 12
    assert report("clean", "--cache", "--older-than", "2d")["files"] == 6
    assert 2 * SHARD_BYTES < report("clean", "--cache", "--max-size", "100kb")["bytes"] <= 102_400

    batches = iter(StreamingDataLoader(StreamingDataset(new, shuffle=True), 50, prefetch_factor=1))
    seen = ids(itertools.islice(batches, 2))
    assert report("clean", "--cache")["files"] == 5
    assert sorted(seen + ids(batches)) == list(range(500))
    assert "leaving 0 files" in command("clean", "--cache")
    with pytest.raises(subprocess.CalledProcessError):
        command("clean", "--max-size", "1gb")


def test_clean_removes_a_dead_jobs_download(store, upload, reader, cache_dir):
    store.meddle = lambda request, _: Answer(200, stall_after=0) if request.is_shard_read else None
    job = reader(upload(20), {})
    wait_until(store.shard_reads)
    command("clean", "--cache")
    assert [path.suffix for path in cached(cache_dir)] == [".part"]
    job.kill()
    job.wait()
    command("clean")
    assert not cached(cache_dir)
