"""Stores that fail, stall, damage data or change it."""

import itertools
import pickle
import random
import shutil
import signal
import threading
import time

import pytest
from servers import KEYS, Answer, backdate, cached
from support import edit_index, free_port, ids, read_shuffled, wait_until, write_numbered

from shmstream import StreamingDataLoader, StreamingDataset, errors

# Three shards of 16 MB, which are worth reading early.
LARGE = {"count": 12_000, "per_shard": 4000, "width": 1000}


def is_for(request, shard):
    return request.is_shard_read and f"/{shard}/" in request.path


def is_early(request):
    first, last = map(int, request.headers.get("range", "=0-999999").partition("=")[2].split("-"))
    return request.is_shard_read and last - first < 100_000


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_the_order_is_the_same_under_faults(store, upload, bucket, compression):
    url, rng = upload(1000, 10, compression=compression, hashes=[]), random.Random(0)

    def fail(_, answer):
        half = len(answer.body) // 2
        faults = [Answer(429), Answer(502), Answer(503), Answer(200, reset_after=0)]
        faults.append(Answer(answer.status, answer.body, answer.headers, reset_after=half))
        return rng.choice(faults) if rng.random() < 0.1 else None

    store.meddle, store.latency = fail, 0.03
    assert read_shuffled(url) == read_shuffled(bucket / "d")
    assert len(store.shard_reads()) > 100


def test_three_different_errors_name_the_endpoint_and_the_object(store, upload):
    url = upload()
    for status, kind in [(403, errors.AccessError), (404, errors.NotFoundError)]:
        store.meddle = lambda r, _, status=status: Answer(status) if "/7/" in r.path else None
        message = rf"s3://bucket/d/7/shard\.00000\.mds: 127.0.0.1:{store.server_port} .* {status}"
        with pytest.raises(kind, match=message):
            read_shuffled(url)
    port = free_port()
    with pytest.raises(errors.UnreachableError, match=rf"d/index\.json.*:{port} .*refused"):
        read_shuffled(url, storage_options=KEYS | {"endpoint": f"http://127.0.0.1:{port}"})


@pytest.mark.parametrize("header", [{"retry-after": "1"}, {"ratelimit": '"resolvers";r=0;t=1'}])
def test_a_store_that_asks_for_a_pause_gets_it(store, upload, header):
    times = []

    def throttle(*_):
        times.append(time.monotonic())
        return Answer(429, headers=header) if len(times) == 1 else None

    store.meddle = throttle
    StreamingDataset(upload())
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("stall_after", [0, 100])
def test_a_stalled_answer_is_retried_and_at_last_named(store, upload, bucket, stall_after):
    url, stalls = upload(), [True]

    def stall(request, answer):
        if is_for(request, 3) and stalls and (stalls[0] is None or stalls.pop()):
            answer.stall_after = 0 if "range" in request.headers else stall_after

    store.meddle = stall
    assert read_shuffled(url, download_timeout=1) == read_shuffled(bucket / "d")
    stalls.append(None)
    with pytest.raises(errors.UnreachableError, match=r"d/3/shard\.00000\.mds.*timed out"):
        read_shuffled(url, local=bucket / "cache", download_timeout=1, download_retry=0)
    # Two for the first read, and not one for every batch that needs the shard.
    assert sum(is_for(request, 3) for request in store.requests) <= 6


def test_a_slow_download_is_not_cut_off_or_taken_over(store, upload):
    """It takes longer than the time-out, and longer than a stalled claim is respected."""
    url = upload(10, 10, width=500)
    store.meddle = lambda request, answer: setattr(answer, "pause", 0.2 * request.is_shard_read)
    other = threading.Thread(target=read_shuffled, args=(url,))
    other.start()
    assert len(read_shuffled(url, download_timeout=2, download_retry=0)) == 10
    other.join()
    assert len(store.shard_reads()) == 1


def test_a_download_that_keeps_breaking_goes_on_from_where_it_was(store, upload, bucket):
    url = upload(10, 10, width=500)

    def drop_out(request, answer):
        if request.is_shard_read and len(answer.body) > 2000:
            answer.reset_after, answer.pause = 2000, 0.02

    store.meddle = drop_out
    assert read_shuffled(url, download_retry=1) == read_shuffled(bucket / "d")
    assert len(store.shard_reads()) > 5


@pytest.mark.parametrize("moment", ["index.json", ".mds"])
def test_ctrl_c_ends_a_wait_for_the_store(store, upload, start, cache_dir, moment):
    store.meddle = lambda r, _: Answer(200, stall_after=0) if r.path.endswith(moment) else None
    process = start("import sys, support; support.read(sys.argv[1])", upload())
    wait_until(lambda: any(request.path.endswith(moment) for request in store.requests))
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
    assert not [path for path in cached(cache_dir) if path.suffix == ".part"]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_flipped_byte_heals_once_and_fails_if_it_stays(store, upload, bucket, compression):
    url, flips = upload(compression=compression), [1]
    store.meddle = lambda r, answer: (
        answer.flip() if is_for(r, 5) and flips and flips.pop() else None
    )
    assert read_shuffled(url) == read_shuffled(bucket / "d")
    store.meddle = lambda request, answer: answer.flip() if is_for(request, 5) else None
    store.requests.clear()
    with pytest.raises(errors.CorruptDataError, match=r"sample \d+ .*d/5/shard\.00000\.mds"):
        read_shuffled(url, local=bucket / "cache")
    assert sum(is_for(request, 5) for request in store.requests) == 3


def test_a_damaged_index_is_not_kept(store, upload):
    url, flips = upload(), [1]
    store.meddle = lambda r, answer: (
        answer.flip() if answer.body and flips and flips.pop() else None
    )
    assert len(read_shuffled(url)) == len(read_shuffled(url)) == 400


def test_a_truncated_shard_is_named_with_its_sample(upload, bucket):
    dataset = StreamingDataset(upload())
    shard = bucket / "d/2/shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-1])
    message = r"sample 45 \(number 5 in its shard\).*d/2/shard\.00000\.mds: it has \d+ bytes"
    with pytest.raises(errors.CorruptDataError, match=message):
        dataset[45]
    assert dataset[39]["id"] == 39


def test_an_index_that_claims_a_sample_too_many(upload, bucket, cache_dir):
    url = upload(20, 20)
    edit_index(bucket / "d", lambda shards: shards[0].update(samples=21))
    with pytest.raises(errors.CorruptDataError, match="holds 20 samples, but the index says 21"):
        read_shuffled(url)


def test_decompression_stops_at_the_declared_size(upload, bucket, cache_dir):
    url = upload(20, 20, width=100_000, compression="zstd")
    edit_index(bucket / "d", lambda shards: shards[0]["raw_data"].update(bytes=1000))
    with pytest.raises(errors.CorruptDataError, match="more than the 1000 bytes"):
        read_shuffled(url)
    assert all(path.stat().st_size < 2000 for path in cached(cache_dir))


@pytest.mark.parametrize(
    "name", ["../e/0/shard.00000.mds", "/bucket/e/x", "", "%2e%2e/e/x", "a\nb"]
)
def test_a_name_in_the_index_reaches_nothing_outside(store, upload, bucket, name):
    upload(20)
    edit_index(bucket / "d", lambda shards: shards[0]["raw_data"].update(basename=name))
    for url in ("s3://bucket/d", f"{store.url}/bucket/d"):
        with pytest.raises(errors.ShmStreamError):
            read_shuffled(url)
    assert all(r.path.startswith("/bucket/d/") and "/../" not in r.path for r in store.requests)


def replace(bucket, **options):
    """With other samples of the same sizes."""
    shutil.rmtree(bucket / "d")
    write_numbered(bucket / "d", 400, 20, first=1000, **options)


@pytest.mark.parametrize("hashes", [[], ["xxh64"]], ids=["same-index", "hashed"])
@pytest.mark.parametrize("kind", ["s3", "http", "http-without-etags", "path"])
def test_a_changed_dataset_is_never_stale_or_mixed(store, upload, bucket, tmp_path, kind, hashes):
    source = {"s3": upload(hashes=hashes), "path": bucket / "d"}.get(kind, f"{store.url}/bucket/d")
    if kind == "http-without-etags":
        store.meddle = lambda _, answer: answer.headers.pop("etag", None) and None
    assert sorted(read_shuffled(source, local=tmp_path / "warm")) == list(range(400))
    warm, cold = (StreamingDataset(source, local=tmp_path / name) for name in ("warm", "cold"))
    assert cold[0]["id"] == 0
    replace(bucket, hashes=hashes)
    changed = (errors.UsageError, errors.CorruptDataError)
    for use in (lambda: cold[399], lambda: list(warm), lambda: pickle.loads(pickle.dumps(cold))[0]):
        with pytest.raises(changed, match=r"has changed|hash is"):
            use()
    assert sorted(read_shuffled(source, local=tmp_path / "warm")) == list(range(1000, 1400))
    replace(bucket, hashes=hashes)
    (bucket / "d/0/shard.00000.mds").write_bytes((bucket / "d/1/shard.00000.mds").read_bytes())
    if not hashes:
        assert StreamingDataset(source, local=tmp_path / "warm")[0]["id"] == 1020


def test_a_shard_that_is_rewritten_under_an_unchanged_index(upload, bucket):
    dataset = StreamingDataset(upload(hashes=[]))
    time.sleep(1.1)
    shutil.copyfile(bucket / "d/1/shard.00000.mds", bucket / "d/2/shard.00000.mds")
    with pytest.raises(errors.UsageError, match=r"d/2/shard\.00000\.mds has changed"):
        list(dataset)


@pytest.mark.parametrize("heeds_if_match", [True, False])
def test_a_shard_that_changes_in_mid_download(store, upload, heeds_if_match):
    def change(request, answer):
        if request.is_shard_read and "bytes=0-" not in request.headers["range"]:
            answer.headers["etag"] = '"new"'
            return Answer(412) if heeds_if_match else None

    store.meddle = change
    with pytest.raises(errors.UsageError, match="has changed"):
        read_shuffled(upload(10, 10, width=300_000, hashes=[]))


def test_an_etag_that_is_weak_only_for_head(store, upload):
    def weaken(request, answer):
        answer.headers["etag"] = "W/" * (request.method == "HEAD") + answer.headers["etag"]

    store.meddle = weaken
    assert len(read_shuffled(upload())) == 400


def test_an_empty_etag_identifies_nothing(store, upload, bucket):
    store.meddle = lambda _, answer: answer.headers.update(etag='""')
    assert min(read_shuffled(upload(hashes=[]))) == 0
    replace(bucket, hashes=[])
    backdate(bucket, 50)
    assert min(read_shuffled("s3://bucket/d")) == 1000


def hold_downloads(store, then=lambda request, answer: None):
    """Lets only single samples through, until the event is set."""
    released = threading.Event()

    def meddle(request, answer):
        if request.is_shard_read and not is_early(request):
            released.wait(60)
        return then(request, answer)

    store.meddle = meddle
    return released


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_first_batches_come_before_any_whole_shard(store, upload, bucket, shuffle):
    url = upload(**LARGE | ({} if shuffle else {"per_shard": 12_000}))
    released = hold_downloads(store)
    batches = iter(StreamingDataLoader(StreamingDataset(url, shuffle=shuffle), 16))
    seen = ids(itertools.islice(batches, 4))
    assert store.shard_bytes() < 2_000_000
    released.set()
    expected = StreamingDataLoader(StreamingDataset(bucket / "d", shuffle=shuffle), 16)
    assert seen + ids(batches) == ids(expected)
    store.requests.clear()
    assert len(read_shuffled(url)) == 12_000
    assert not store.shard_reads()


def flip_early_samples(request, answer):
    if is_early(request) and 4000 < len(answer.body) < 4100:
        answer.flip()


def test_an_early_sample_that_fails_its_checksum_is_never_delivered(store, upload):
    url = upload(**LARGE)
    hold_downloads(store, flip_early_samples).set()
    assert len(read_shuffled(url, 16)) == 12_000
    assert any(is_early(request) and 4000 < request.sent < 4100 for request in store.requests)


def test_a_sample_that_was_damaged_when_read_early_is_found_out(store, upload, serve):
    url = upload(**LARGE, hashes=["xxh3_64"])
    hold_downloads(store, flip_early_samples).set()
    with pytest.raises(errors.CorruptDataError, match="came with other bytes"):
        list(StreamingDataLoader(StreamingDataset(url, shuffle=True), 16))
    # Another server, because requests of the failed pass may still reach the first.
    other = serve(store.source)
    options = {"storage_options": other.options, "validate_hash": "xxh3_64"}
    assert len(read_shuffled(url, 16, local=store.source / "cache", **options)) == 12_000
    assert other.shard_reads()
    assert not any(map(is_early, other.requests))
