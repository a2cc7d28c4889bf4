"""Secrets follow a redirect only on the server that they were given for."""

import json

import pytest
from servers import Answer, backdate, make_certificate
from support import read_shuffled, write, write_numbered

from shmstream import StreamingDataset, errors

HEADERS = {"x-own": "dummy", "cookie": "a=dummy"}


def redirect(to, status=302):
    return lambda request, _: Answer(status, headers={"location": to + request.path})


def with_secrets(server):
    return server.url.replace("//", "//me:dummy@") + "/bucket/d?sig=dummy"


def has_all_secrets(request):
    return request.headers.items() >= HEADERS.items() and "authorization" in request.headers


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
@pytest.mark.parametrize("service", ["http", "s3"])
def test_another_origin_gets_no_secret(store, upload, serve, bucket, service, status):
    url, options = upload(40), {"session_token": "dummy"}
    if service == "http":
        url, options = with_secrets(store), {"headers": HEADERS}
    other = serve(bucket.parent)
    store.meddle = redirect(other.url, status)
    assert read_shuffled(url, storage_options=options) == read_shuffled(bucket / "d")
    assert all("dummy" in str(request.headers) for request in store.requests)
    seen = {name for request in other.requests for name in request.headers}
    assert seen == {"host", "accept", "user-agent", "if-match"}


def test_ranges_go_along_a_chain_and_secrets_do_not_come_back(store, serve, bucket):
    blobs = [{"data": bytes([number]) * 1_000_000} for number in range(10)]
    backdate(write(bucket / "d", {"data": "bytes"}, blobs))
    (bucket.parent / "back").symlink_to(bucket.parent)
    other = serve(bucket.parent)
    other.meddle = redirect(f"{store.url}/back")
    store.meddle = lambda r, _: None if "/back/" in r.path else redirect(other.url)(r, _)
    assert (
        list(StreamingDataset(with_secrets(store), storage_options={"headers": HEADERS})) == blobs
    )
    returned = [request for request in store.requests if "/back/" in request.path]
    assert sum("range" in request.headers for request in returned) == 2
    assert "dummy" not in str(returned + other.requests)


def test_the_same_origin_keeps_them(store, upload, bucket):
    upload(40)
    (bucket.parent / "moved").symlink_to(bucket.parent)
    store.meddle = lambda r, _: None if "/moved/" in r.path else redirect("/moved")(r, _)
    assert len(read_shuffled(with_secrets(store), storage_options={"headers": HEADERS})) == 40
    assert all(map(has_all_secrets, store.requests))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_they_go_from_http_to_https_and_not_back(serve, bucket, tmp_path, scheme):
    backdate(write_numbered(bucket / "d", 40, 20))
    server = serve(bucket.parent, certificate=(certificate := make_certificate(tmp_path)))
    is_upgrade = scheme == "http"
    move = redirect(server.url.replace("http", "https" if is_upgrade else "http"))
    server.meddle = lambda r, _: None if r.is_secure == is_upgrade else move(r, _)
    options = {"headers": HEADERS, "ca_bundle": certificate}
    assert (
        len(read_shuffled(with_secrets(server).replace("http", scheme), storage_options=options))
        == 40
    )
    moved = [request for request in server.requests if request.is_secure == is_upgrade]
    assert all(map(has_all_secrets, moved)) if is_upgrade else "dummy" not in str(moved)


def test_a_loop_ends(store):
    store.meddle = redirect("")
    with pytest.raises(errors.StorageError, match="too many redirects"):
        StreamingDataset(f"{store.url}/d")


@pytest.mark.parametrize("status", [303, 307])
def test_an_upload_goes_to_no_other_origin(store, serve, bucket, status):
    other, listing = serve(bucket.parent), Answer(200, b"<ListBucketResult/>")
    move = redirect(other.url, status)
    store.meddle = lambda r, _: (
        move(r, _) if r.method == "PUT" else listing if "?" in r.url else None
    )
    with pytest.raises(errors.StorageError, match=f"answered {status}"):
        write("s3://bucket/d", {"id": "int"}, [{"id": 0}])
    assert not other.requests


def test_the_hubs_listing_keeps_its_token_only_on_the_hub(serve, tmp_path, monkeypatch):
    files = tmp_path / "hub/datasets/org/old/resolve/main"
    files.mkdir(parents=True)
    (files / "a.jsonl").write_text('{"id": 1}')
    hub, other = serve(backdate(tmp_path / "hub")), serve(tmp_path / "none")

    def rename(request, _):
        if request.path.startswith("/api/"):
            to = "/api/datasets/org/new" if "/old/" in request.path else other.url
            return Answer(307, headers={"location": to})

    hub.meddle = rename
    other.meddle = lambda *_: Answer(
        200, json.dumps([{"type": "file", "path": "a.jsonl"}]).encode()
    )
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    options = {"token": "hf_dummy", "headers": HEADERS}
    assert list(StreamingDataset("hf://datasets/org/old", storage_options=options)) == [{"id": 1}]
    assert all(map(has_all_secrets, hub.requests))
    assert "dummy" not in str(other.requests)
