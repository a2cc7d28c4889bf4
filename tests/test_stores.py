"""Reading and writing each kind of URL, with real servers where one can be had."""

import json
import multiprocessing
import pickle
import sys
import urllib.request
from pathlib import Path

import pytest
from servers import KEYS, Answer, backdate, cached, make_certificate, rclone, running
from support import ids, picture, read_shuffled, wait_until, write, write_numbered
from torch.utils.data import DataLoader

from shmstream import (
    MDSWriter,
    Stream,
    StreamingDataLoader,
    StreamingDataset,
    _native,
    errors,
    merge_index,
    optimize,
)
from shmstream._storage import _location

COLUMNS = {"id": "int"}


def numbers(first, stop):
    return ({"id": number} for number in range(first, stop))


def stored_ids(source, **options):
    return [sample["id"] for sample in StreamingDataset(source, **options)]


@pytest.fixture(scope="module", params=["moto", "rclone"])
def real_s3(request, tmp_path_factory):
    """moto has all of S3's interface, and rclone checks signatures."""
    if request.param == "moto":
        with running(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}") as url:
            urllib.request.urlopen(urllib.request.Request(f"{url}/bucket", method="PUT")).close()
            yield url
    else:
        (root := tmp_path_factory.mktemp("s3")).joinpath("bucket").mkdir()
        with rclone("s3", root, "--auth-key", ",".join(KEYS.values())) as url:
            yield url


@pytest.fixture
def s3(real_s3, serve):
    return serve(real_s3)


@pytest.fixture
def url(tmp_path):
    return f"s3://bucket/{tmp_path.name}"


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_writing_and_reading_s3_with_latency(s3, url, tmp_path, compression):
    s3.latency = 0.03
    options = {"size_limit": 1000, "compression": compression}
    url += "/a b+c%20?#é"
    write(url, COLUMNS, numbers(0, 500), storage_options=s3.options, **options)
    puts = [request.path.rpartition("/")[2] for request in s3.requests if request.method == "PUT"]
    puts = [name for name in puts if name != ".shmstream-lock"]
    assert (puts[0], puts[-1]) == ("index.json.unfinished", "index.json")
    local = write(tmp_path / "local", COLUMNS, numbers(0, 500), **options)
    remote = StreamingDataset(url, shuffle=True, storage_options=s3.options)
    assert list(remote) == list(StreamingDataset(local, shuffle=True))
    assert all("if-match" in request.headers for request in s3.shard_reads())


def test_other_formats_are_listed_converted_and_written(s3, url, monkeypatch, report):
    for name, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    bucket = _native.Bucket(_location.parse("url", url).address())
    for name in (
        "spark.jsonl/0.jsonl",
        "spark.jsonl/a b+é.jsonl",
        "pets/cat/0.png",
        "pets/dog/0.png",
    ):
        bucket.write(name, b'{"id": %d}' % len(name) if "spark" in name else picture(0))
    bucket.write("spark.jsonl/_SUCCESS", b"")
    for source in ("spark.jsonl", "*/*.jsonl", "spark.jsonl/{0,a b+é}.jsonl"):
        assert stored_ids(f"{url}/{source}") == [19, 23]
    assert stored_ids(f"{url}/spark.jsonl/0.jsonl") == [19]
    assert [sample["label"] for sample in StreamingDataset(url, split="pets")] == [0, 1]
    assert report("convert", f"{url}/spark.jsonl", f"{url}/mds")[0] == 0
    assert stored_ids(f"{url}/mds/index.json") == [19, 23]
    for mode in (None, "overwrite", "append"):
        optimize(lambda n: {"id": n}, range(3), f"{url}/made", mode=mode, num_workers=2)
    assert stored_ids(f"{url}/made") == [0, 1, 2] * 2


def test_an_empty_object_that_marks_a_directory_is_no_file(store):
    date = "<LastModified>2020-01-01T00:00:00Z</LastModified>"
    sizes = {"d/a/": 0, "d/a/b/": 0, "d/a/b/0": 1}.items()
    entries = (f"<Contents><Key>{key}</Key>{date}<Size>{n}</Size></Contents>" for key, n in sizes)
    listing = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"
    store.meddle = lambda request, _: Answer(200, listing.encode())
    assert StreamingDataset("s3://bucket/d", format="files").size == 1


def test_a_writer_uploads_as_it_goes_and_never_overwrites_unasked(s3, url):
    options = {"columns": COLUMNS, "out": url, "size_limit": 1000, "storage_options": s3.options}
    with MDSWriter(**options) as writer:
        for sample in numbers(0, 500):
            writer.write(sample)
        wait_until(lambda: any(request.path.endswith("00002.mds") for request in s3.requests))
        with pytest.raises(errors.NotFoundError):
            StreamingDataset(url, storage_options=s3.options)
    with pytest.raises(errors.OutputExistsError, match="not empty"):
        MDSWriter(**options)
    with MDSWriter(**options, exist_ok=True) as writer:
        writer.write({"id": 7})
    assert stored_ids(url, storage_options=s3.options) == [7]
    deleted = [request.path for request in s3.requests if request.method == "DELETE"]
    assert not any(path.endswith("/index.json") for path in deleted)
    assert sum(".mds" in path for path in deleted) > 3


def test_an_upload_that_the_store_finds_too_slow_is_retried(s3, url):
    faults = [Answer(400, b"<Error><Code>RequestTimeout</Code></Error>")]
    s3.meddle = lambda request, _: faults.pop() if faults and ".mds" in request.path else None
    write(url, COLUMNS, numbers(0, 3), storage_options=s3.options)
    assert stored_ids(url, storage_options=s3.options) == [0, 1, 2]


def test_a_failed_upload_leaves_no_index_and_is_not_merged(s3, url):
    write(f"{url}/0", COLUMNS, numbers(0, 10), storage_options=s3.options)
    s3.meddle = lambda request, _: Answer(403) if request.path.endswith("00001.mds") else None
    with pytest.raises(errors.AccessError, match=r"write s3://.*00001\.mds"):
        write(f"{url}/1", COLUMNS, numbers(0, 500), size_limit=1000, storage_options=s3.options)
    with pytest.raises(errors.CorruptDataError, match=r"/1 has no index\.json"):
        merge_index(url, storage_options=s3.options)


def test_merging_parts_in_a_store(s3, url, tmp_path, monkeypatch):
    monkeypatch.setenv("S3_CANNED_ACL", "private")
    for part in (2, 10):
        out = (tmp_path / str(part), f"{url}/part{part}")
        options = {"keep_local": part == 2, "storage_options": s3.options}
        write(out, COLUMNS, numbers(part, part + 3), **options)
    merge_index(url, storage_options=s3.options)
    assert all("x-amz-acl" in request.headers["authorization"] for request in s3.requests)
    assert stored_ids(url, storage_options=s3.options) == [2, 3, 4, 10, 11, 12]
    assert stored_ids(tmp_path / "2") == [2, 3, 4]
    assert not (tmp_path / "10").exists()
    with pytest.raises(errors.OutputExistsError):
        merge_index([f"{url}/part2/index.json"], url, storage_options=s3.options)


def test_a_large_shard_comes_in_ranges_of_one_version(s3, url):
    blobs = [{"data": bytes([number]) * 1_000_000} for number in range(20)]
    write(url, {"data": "bytes"}, blobs, storage_options=s3.options)
    assert list(StreamingDataset(url, storage_options=s3.options)) == blobs
    reads = s3.shard_reads()
    assert len({request.headers["range"] for request in reads}) == len(reads) == 3
    assert len({request.headers["if-match"] for request in reads}) == 1


@pytest.mark.parametrize("server", ["python", "rclone"])
def test_web_servers_with_and_without_ranges(tmp_path, server):
    data = write_numbered(tmp_path / "www/a b", 45, [40, 5], width=60_000, hashes=[])
    root = backdate(tmp_path / "www")
    plain = (sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", root, "{port}")
    with running(*plain) if server == "python" else rclone("http", root) as url:
        dataset = StreamingDataset(f"{url}/a%20b/", shuffle=True)
        assert ids(StreamingDataLoader(dataset, 8)) == read_shuffled(data)
        StreamingDataset(data, shuffle=True).load_state_dict(dataset.state_dict())


def test_https_checks_the_certificate(tmp_path, plain, monkeypatch):
    key = (certificate := make_certificate(tmp_path)).with_suffix(".key")
    with rclone("http", plain, "--cert", certificate, "--key", key) as url:
        url = url.replace("http", "https")
        with pytest.raises(errors.UnreachableError, match="certificate"):
            read_shuffled(url, download_retry=0)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert read_shuffled(url) == read_shuffled(plain)


def test_the_hub_redirects_and_its_token_stays_with_it(serve, tmp_path, monkeypatch):
    data = backdate(write_numbered(tmp_path / "cdn/train", 50, 10))
    hub, cdn = serve(tmp_path / "none"), serve(tmp_path / "cdn")
    prefix = "/datasets/org/repo/resolve/refs%2Fpr%2F1"

    def redirect(request, _):
        is_allowed = request.headers["authorization"] == "Bearer hf_dummy"
        location = cdn.url + request.url.removeprefix(prefix)
        return Answer(302, headers={"location": location}) if is_allowed else Answer(401)

    hub.meddle = redirect
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    (tmp_path / "hub-token").write_text("hf_dummy\n")
    assert read_shuffled("hf://datasets/org/repo@refs%2Fpr%2F1", split="train") == read_shuffled(
        data
    )
    assert not any("authorization" in request.headers for request in cdn.requests)
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(errors.AccessError, match="401"):
        read_shuffled("hf://datasets/org/repo@refs%2Fpr%2F1/train")


@pytest.mark.parametrize(
    ("url", "endpoint", "options", "variables", "signature"),
    [
        ("gs://bucket/d", "base_url", {"service_account_key": None}, {}, None),
        ("gs://bucket/d", "base_url", {}, {"GCS_KEY": "dummy", "GCS_SECRET": "dummy"}, "AWS4"),
        ("az://bucket/d", "endpoint", {"account_name": "me", "account_key": "ZHVtbXk="}, {}, "Sh"),
        *[
            (
                url,
                "endpoint",
                {},
                variables | {"AZURE_ACCOUNT_ACCESS_KEY": "ZHVtbXk="},
                "SharedKey me",
            )
            for url, variables in [
                ("azure://bucket/d", {"AZURE_ACCOUNT_NAME": "me"}),
                ("azure://me/bucket/d", {"AZURE_ACCOUNT_NAME": "me"}),
                ("azure://me.blob.core.windows.net/bucket/d", {}),
                ("abfss://bucket@me.dfs.core.windows.net/d", {}),
            ]
        ],
    ],
)
def test_google_and_azure_against_a_stand_in(
    store, upload, bucket, monkeypatch, url, endpoint, options, variables, signature
):
    upload(40)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if "service_account_key" in options:
        account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        options = {"service_account_key": json.dumps(account | {"disable_oauth": True})}
    assert read_shuffled(url, storage_options=options | {endpoint: store.url}) == read_shuffled(
        bucket / "d"
    )
    assert all(
        r.headers.get("authorization", "").startswith(signature or "") for r in store.requests
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_after_the_rank_has_used_the_store(store, upload, bucket, method):
    dataset = StreamingDataset(upload(hashes=[]), shuffle=True)
    assert dataset[-1]["id"] == 399
    context = multiprocessing.get_context(method)
    loader = DataLoader(dataset, 8, num_workers=2, multiprocessing_context=context)
    assert ids(loader) == read_shuffled(bucket / "d")
    assert len(store.shard_reads()) == 20
    assert pickle.loads(pickle.dumps(dataset))[3]["id"] == dataset[3]["id"] == 3


def test_a_checkpoint_moves_between_a_store_and_a_directory(upload, bucket):
    remote = StreamingDataLoader(StreamingDataset(upload(), shuffle=True), 8)
    local = StreamingDataLoader(StreamingDataset(bucket / "d", shuffle=True), 8)
    assert remote.skip(5).state_dict() == local.skip(5).state_dict()
    assert remote.dataset._core.selected.fingerprints[0]["content"]


def test_four_ranks_and_thirty_streams_fetch_each_index_once(store, upload, cache_dir):
    streams = [Stream(remote=upload(4, 2, name=str(n), first=4 * n)) for n in range(30)]
    ranks = [StreamingDataset(streams=streams, rank=rank, world_size=4) for rank in range(4)]
    assert sorted(sample["id"] for rank in ranks for sample in rank) == list(range(120))
    assert (
        sum(request.method == "GET" for request in store.requests) == len(cached(cache_dir)) == 90
    )


def test_no_thread_or_descriptor_is_left(upload, bucket, run):
    program = """
        import gc, os, sys
        from support import read_shuffled

        def own():
            gc.collect()
            return [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]

        read_shuffled(sys.argv[2])
        before = own()
        for _ in range(3):
            read_shuffled(sys.argv[1])
        assert own() == before, (own(), before)
    """
    run(program, upload(), bucket / "d")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("ftp://host/d", {}, "not ftp://"),
        ("s3:///d", {}, "no bucket"),
        (Path("s3://bucket/d"), {}, "as a str"),
        ("hf://models/org/repo", {}, "hf://datasets/"),
        ("az://container/d", {}, "needs an account"),
        ("s3://bucket/d", {"storage_options": {"acess_key": "x"}}, "no key .acess_key"),
        ("s3://bucket/d", {"storage_options": "dummy-secret"}, "must be a dict, not str"),
        ("s3://bucket/d", {"download_timeout": 0}, "download_timeout"),
        ("s3://bucket/d", {"split": "../other"}, "not a subdirectory"),
        ("s3://bucket/d", {"local": "s3://bucket/e"}, "local must be a path"),
    ],
)
def test_impossible_settings(store, source, options, message):
    with pytest.raises(errors.ConfigError, match=message):
        StreamingDataset(source, **options)
    assert not store.requests


def test_a_web_server_is_not_written_to(store):
    with pytest.raises(errors.ConfigError, match="can only be read"):
        MDSWriter(out=f"{store.url}/d", columns=COLUMNS)
