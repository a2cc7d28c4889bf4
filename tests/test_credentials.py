"""Where credentials come from, that they are renewed, and that they show nowhere."""

import datetime
import json
import pickle
import re
import sys
import threading
import time
import traceback

import pytest
from servers import KEYS, Answer, backdate
from support import free_port, ids, read_shuffled, write_numbered

from shmstream import Stream, StreamingDataLoader, StreamingDataset, errors


def key_of(request):
    match = re.search(r"Credential=([^/]+)/\d+/([^/]+)", request.headers.get("authorization", ""))
    return match and match[1]


def keys_seen(server):
    return set(map(key_of, server.requests))


@pytest.fixture
def url(upload, monkeypatch):
    """With no keys in the environment."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return upload(100, 10)


def save_profile(tmp_path, key, name="default"):
    text = f"\ufeff[{name}]\r\naws_access_key_id = {key}\r\naws_secret_access_key = a%b\r\n"
    (tmp_path / "aws-credentials").write_text(text)


def test_a_public_bucket_needs_nothing(store, url):
    assert len(read_shuffled(url)) == 100
    assert keys_seen(store) == {None}
    store.meddle = lambda *_: Answer(403)
    with pytest.raises(errors.AccessError, match="No credentials were found"):
        read_shuffled(url)


def test_the_order_of_options_environment_and_profile(store, url, tmp_path, monkeypatch):
    def key_used(**options):
        store.requests.clear()
        StreamingDataset(url, storage_options=options)
        (key,) = keys_seen(store)
        return key, store.requests[0].headers.get("x-amz-security-token")

    save_profile(tmp_path, "saved")
    assert key_used() == ("saved", None)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "exported")
    assert key_used() == ("exported", "exported")
    assert key_used(profile="default") == ("saved", None)
    assert key_used(key="s3fs", secret="x", anon=False) == ("s3fs", None)
    assert key_used(aws_access_key_id="boto", aws_secret_access_key="x") == ("boto", None)
    assert key_used(anon=True) == (None, None)


def test_a_profile_gives_its_region_and_endpoint(store, url, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "other, bucket")
    save_profile(tmp_path, "saved", "lab")
    (tmp_path / "aws-config").write_text(f"[profile lab]\nregion=mars-1\nendpoint_url={store.url}")
    assert len(read_shuffled(url)) == 100
    assert all("/mars-1/" in request.headers["authorization"] for request in store.requests)
    assert all(request.headers["x-amz-request-payer"] for request in store.requests)


def test_a_missing_profile_is_named(store, url):
    with pytest.raises(errors.AccessError, match=r"profile 'lab' does not work: it does not exist"):
        read_shuffled(url, storage_options={"profile": "lab"})
    assert not store.requests


def test_the_buckets_region_is_found(store, upload):
    def redirect(request, _):
        if "/venus-2/" not in request.headers["authorization"]:
            return Answer(301, headers={"x-amz-bucket-region": "venus-2"})

    store.meddle = redirect
    assert len(read_shuffled(upload())) == 400
    assert sum("/venus-2/" not in r.headers["authorization"] for r in store.requests) == 1


def test_a_profile_that_another_tool_rewrites(store, url, tmp_path):
    save_profile(tmp_path, "first")
    dataset = StreamingDataset(url)
    save_profile(tmp_path, "second")
    store.meddle = lambda request, _: Answer(400) if key_of(request) == "first" else None
    assert ids(StreamingDataLoader(dataset, 5)) == list(range(100))


def test_credentials_that_expire_again_and_again(store, url, tmp_path):
    """Through botocore, as for SSO and assumed roles. Each key is the time of its expiry."""
    (tmp_path / "issue.py").write_text(
        "import datetime, json, time\n"
        "end = time.time() + 2\n"
        "expiry = datetime.datetime.fromtimestamp(end, datetime.UTC).isoformat()\n"
        "keys = {'AccessKeyId': str(end), 'SecretAccessKey': 'dummy', 'SessionToken': 'dummy'}\n"
        "print(json.dumps(keys | {'Version': 1, 'Expiration': expiry}))"
    )
    command = f"{sys.executable} {tmp_path / 'issue.py'}"
    (tmp_path / "aws-config").write_text(f"[default]\ncredential_process = {command}")
    store.meddle = lambda request, _: Answer(400) if float(key_of(request)) < time.time() else None
    dataset = StreamingDataset(url)
    for number in range(0, 100, 20):
        assert dataset[number]["id"] == number
        time.sleep(1.1)
    assert len(keys_seen(store)) > 2


def test_a_renewal_that_fails_is_tried_again(store, url, tmp_path):
    save_profile(tmp_path, "first")
    dataset = StreamingDataset(url)
    (tmp_path / "aws-credentials").unlink()
    store.meddle = lambda request, _: Answer(400) if key_of(request) == "first" else None
    threading.Timer(0.5, save_profile, (tmp_path, "second")).start()
    assert dataset[0]["id"] == 0


@pytest.mark.parametrize("has_role", [True, False])
def test_the_machines_role_is_asked_for_only_after_a_refusal(
    store, url, serve, tmp_path, monkeypatch, has_role
):
    metadata = serve(tmp_path / "nothing")
    expiry = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)).isoformat()
    keys = {"AccessKeyId": "role", "SecretAccessKey": "x", "Token": "x", "Expiration": expiry}
    answers = {"token": b"dummy", "": b"name", "name": json.dumps(keys).encode()}
    if has_role:
        metadata.meddle = lambda request, _: Answer(200, answers[request.path.rpartition("/")[2]])
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    StreamingDataset(url)
    assert not metadata.requests
    resets = [Answer(200, reset_after=0)] * 4

    def refuse_or_reset(request, answer):
        return Answer(403) if key_of(request) != "role" else resets.pop() if resets else answer

    store.meddle = refuse_or_reset
    if has_role:
        assert len(read_shuffled(url)) == 100
    else:
        with pytest.raises(errors.AccessError, match=f"{store.server_port} answered 403"):
            read_shuffled(url)
    assert 0 < len(metadata.requests) <= 3


def test_each_key_reaches_only_its_own_store_and_shows_nowhere(serve, tmp_path, cache_dir, capfd):
    servers, streams = [], []
    for number in range(2):
        backdate(write_numbered(tmp_path / f"{number}/bucket", 40, 10, first=40 * number))
        servers.append(server := serve(tmp_path / str(number)))
        options = server.options | {"access_key_id": f"dummy-key-{number}"}
        streams.append(Stream(remote="s3://bucket", storage_options=options))
    loader = StreamingDataLoader(StreamingDataset(streams=streams, shuffle=True), 8)
    assert sorted(ids(loader)) == list(range(80))
    assert list(map(keys_seen, servers)) == [{"dummy-key-0"}, {"dummy-key-1"}]
    shown = [loader.state_dict(), capfd.readouterr(), loader.dataset._core.selected]
    shown += [(path, path.is_file() and path.read_bytes()) for path in cache_dir.rglob("*")]
    assert "dummy" not in repr(shown)


def test_the_environments_keys_are_not_pickled(upload):
    assert b"dummy" not in pickle.dumps(StreamingDataset(upload()))


@pytest.mark.parametrize("status", [403, 404, 418, None])
@pytest.mark.parametrize("service", ["s3", "http", "azure"])
def test_no_error_shows_a_secret(serve, tmp_path, service, status):
    server = serve(tmp_path)
    server.meddle = lambda request, _: Answer(status, f"<Code>{request}</Code>".encode())
    host = f"127.0.0.1:{server.server_port if status else free_port()}"
    source, options = {
        "s3": ("s3://bucket/d", KEYS | {"session_token": "dummy", "endpoint": f"http://{host}"}),
        "http": (f"http://me:dummy@{host}/d?sig=dummy", {"headers": {"x-key": "dummy"}}),
        "azure": (
            "az://bucket/d",
            {"account_name": "me", "sas_token": "sig=dummy", "endpoint": f"http://{host}"},
        ),
    }[service]
    with pytest.raises(errors.StorageError, match=r"d/index\.json") as raised:
        StreamingDataset(source, storage_options=options, download_retry=0)
    assert "dummy" not in "".join(traceback.format_exception(raised.value))
    assert all("dummy" in str(request) for request in server.requests)
