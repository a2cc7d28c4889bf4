"""An answer that is not as long as stated is never cut to fit, even with `max_bad_samples`."""

import gzip
import json

import pytest
from servers import Answer, backdate

from shmstream import StreamingDataset, errors

SAMPLES = [{"id": number} for number in range(1000)]
LINES = "".join(json.dumps(sample) + "\n" for sample in SAMPLES).encode()


@pytest.fixture
def put(bucket):
    def put(name, content):
        bucket.mkdir(parents=True)
        (bucket / name).write_bytes(content)
        backdate(bucket)

    return put


def samples(url, **options):
    return list(StreamingDataset(url, max_bad_samples=10_000, storage_options=options))


def as_google(heeds_accept_encoding):
    """For an object that is stored with `Content-Encoding: gzip`."""

    def meddle(request, answer):
        if answer.status == 404:
            return
        size = answer.headers.get("content-length", len(gzip.compress(LINES)))
        answer.headers["x-goog-stored-content-encoding"] = "gzip"
        answer.headers["x-goog-stored-content-length"] = size
        if heeds_accept_encoding and request.headers.get("accept-encoding") == "gzip":
            answer.headers["content-encoding"] = "gzip"
            return
        lost = ("content-length", "content-range")
        headers = {name: value for name, value in answer.headers.items() if name not in lost}
        return Answer(200, LINES, headers, is_chunked=True)

    return meddle


def test_google_gives_a_gzip_file_as_it_is_stored(store, put):
    put("a.jsonl.gz", gzip.compress(LINES))
    store.meddle = as_google(heeds_accept_encoding=True)
    assert samples("gs://bucket/a.jsonl.gz", base_url=store.url, skip_signature=True) == SAMPLES


@pytest.mark.parametrize(
    ("name", "heeds"), [("a.jsonl", True), ("a.jsonl", False), ("a.jsonl.gz", False)]
)
def test_an_object_that_is_not_what_its_name_says(store, put, name, heeds):
    put(name, gzip.compress(LINES))
    store.meddle = as_google(heeds)
    with pytest.raises(errors.StorageError, match=f"{name}.*Content-Encoding: gzip"):
        samples(f"gs://bucket/{name}", base_url=store.url, skip_signature=True)


def test_other_words_in_content_encoding_are_harmless(store, put):
    put("a.jsonl", LINES)
    store.meddle = lambda _, answer: answer.headers.update({"content-encoding": "aws-chunked"})
    assert samples("s3://bucket/a.jsonl") == SAMPLES


# A cut in a line, and one between two chunks and two lines.
@pytest.mark.parametrize("stated", [1234, 1100])
def test_a_body_that_goes_on_after_the_stated_size(store, put, stated):
    put("a.jsonl", LINES[:stated])

    def lengthen(request, answer):
        if request.method == "GET" and answer.status < 300:
            headers = answer.headers | {"x-goog-stored-content-length": stated}
            return Answer(answer.status, answer.body + LINES[stated:], headers, is_chunked=True)

    store.meddle = lengthen
    with pytest.raises(errors.StorageError, match="does not have the length"):
        samples("gs://bucket/a.jsonl", base_url=store.url, skip_signature=True)
    for url in ("s3://bucket/a.jsonl", f"{store.url}/bucket/a.jsonl"):
        with pytest.raises(errors.StorageError, match="Content-Length"):
            samples(url)


@pytest.mark.parametrize("admits_it", [True, False])
def test_a_server_that_passes_over_a_range(store, put, admits_it):
    content = b"".join(b'{"id": %d, "x": "%s"}\n' % (n, b"x" * 10**6) for n in range(9))
    put("a.jsonl", content)

    def send_all(request, answer):
        if "range" in request.headers:
            answer.body = content
            if admits_it:
                answer.status = 200
                del answer.headers["content-range"]

    store.meddle = send_all
    url = f"{store.url}/bucket/a.jsonl"
    if admits_it:
        assert [sample["id"] for sample in samples(url)] == list(range(9))
    else:
        with pytest.raises(errors.StorageError, match="does not have the length"):
            samples(url)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_content_length_that_is_too_small(store, put, method):
    put("a.jsonl", LINES)
    store.meddle = lambda request, answer: answer.headers.update(
        {"content-length": 1100} if request.method == method else {}
    )
    with pytest.raises(errors.UsageError, match="has changed"):
        samples("s3://bucket/a.jsonl")
