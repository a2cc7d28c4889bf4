"""An epoch of tokens with nothing cached: from an S3 server, and from the local disk."""

import http.client
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.config import Config
from contenders import Contender, contenders
from memory_limit import drop_from_page_cache
from object_store import KEY, SECRET, serving
from waits import in_new_process
from workloads import DATA, SEQUENCE_LEN, TOKENS

ROUNDS = 3
# A slower epoch is cut short here, and its rate is that of the part.
ROUND_SECONDS = 60.0
MODES = ("native", "stock", "-tokens", "mosaic")
CONTENDERS = [each for each in contenders(TOKENS) if any(mode in each.title for mode in MODES)]
CONTENDERS = [each for each in CONTENDERS if each.library != "free"]


def _epoch(contender: Contender, source, environment):
    """The seconds to the first batch, and the samples per second, from building the dataset."""
    multiprocessing.set_start_method("fork", force=True)
    with tempfile.TemporaryDirectory(dir=DATA, ignore_cleanup_errors=True) as cache:
        os.environ.update(environment, SHMSTREAM_CACHE_DIR=cache, TMPDIR=cache)
        os.environ["LITDATA_CACHE_DIR"] = tempfile.tempdir = cache
        library = __import__({"mosaic": "streaming"}.get(contender.library, contender.library))
        library.StreamingDataset  # noqa: B018
        if contender.library == "litdata":
            library.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        started, first, samples = time.perf_counter(), None, 0
        for batch in contender.make_loader(TOKENS, source):
            samples += len(batch["id"] if isinstance(batch, dict) else batch)
            seconds = time.perf_counter() - started
            first = first or seconds
            if seconds > ROUND_SECONDS:
                break
        return first, samples / seconds


def _bare(directory, environment, streams, is_stored):
    """Bytes per second of whole GETs that do nothing else."""
    endpoint = environment["AWS_ENDPOINT_URL"]
    session = boto3.Session(KEY, SECRET, region_name="us-east-1")
    client = session.client("s3", endpoint_url=endpoint, config=Config(signature_version="s3v4"))
    sign = partial(client.generate_presigned_url, "get_object")
    files = sorted(directory.iterdir())
    urls = [urlsplit(sign({"Bucket": directory.name, "Key": file.name})) for file in files]

    def download(url):
        connection = http.client.HTTPConnection(url.netloc)
        connection.request("GET", f"{url.path}?{url.query}")
        response, buffer = connection.getresponse(), memoryview(bytearray(1 << 18))
        assert response.status == 200
        with open(Path(cache, Path(url.path).name) if is_stored else os.devnull, "wb", 0) as out:
            while count := response.readinto(buffer):
                out.write(buffer[:count])

    with tempfile.TemporaryDirectory(dir=DATA) as cache, ThreadPoolExecutor(streams) as pool:
        started = time.perf_counter()
        list(pool.map(download, urls))
        return sum(file.stat().st_size for file in files) / (time.perf_counter() - started)


def _measure(report, case, contender, prepare, source, environment):
    rounds = []
    for _ in range(ROUNDS if contender.library != "mosaic" else 1):
        prepare()
        try:
            rounds.append(in_new_process(_epoch, contender, source, environment))
        except Exception as error:
            if contender.library == "shmstream":
                raise
            pytest.skip(f"{contender.title} failed: {error!r:.200}")
    first, rate = map(statistics.median, zip(*rounds, strict=True))
    megabytes = rate * 4 * SEQUENCE_LEN / 1e6
    report(f"{case:10} {contender.title:34} {megabytes:7.0f} MB/s, first batch {first:6.3f} s")


@pytest.fixture(scope="module", params=[0, 30], ids=["s3-0ms", "s3-30ms"])
def server(request):
    for contender in CONTENDERS:
        TOKENS.directory(contender.layout)
    with serving(DATA, request.param / 1000) as environment:
        yield f"s3, {request.param} ms", environment


def test_bare_downloads(report, server):
    case, environment = server
    directory = TOKENS.directory("mds")
    _bare(directory, environment, 2, False)
    for is_stored, title in [(False, "bare, discarded"), (True, "bare, to files")]:
        measure = partial(_bare, directory, environment)
        medians = [
            statistics.median(measure(streams, is_stored) for _ in range(ROUNDS))
            for streams in (2, 8)
        ]
        report(f"{case:10} {title:34} {max(medians) / 1e6:7.0f} MB/s")


@pytest.mark.parametrize("contender", CONTENDERS, ids=lambda contender: contender.title)
def test_cold_s3(report, server, contender):
    case, environment = server
    directory = TOKENS.directory(contender.layout)
    # The server's files and ETags are warm.
    _bare(directory, environment, 2, False)
    _measure(report, case, contender, os.sync, f"s3://{directory.name}", environment)


@pytest.mark.parametrize("contender", CONTENDERS, ids=lambda contender: contender.title)
def test_cold_disk(report, contender):
    directory = TOKENS.directory(contender.layout)
    prepare = partial(drop_from_page_cache, directory)
    _measure(report, "cold disk", contender, prepare, str(directory), {})
