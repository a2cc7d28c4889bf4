"""Requests and credentials go only to the hosts that the user has configured.

A cloud's own hosts are checked in the settings that the core would get. Nothing is sent to them.
"""

import json
import sys

import pytest
from servers import KEYS, Answer, backdate, make_certificate
from support import read_shuffled, write_numbered

from shmstream import errors
from shmstream._storage import _location

ISSUED = {"AccessKeyId": "issued", "SecretAccessKey": "x", "Expiration": "2999-01-01T00:00:00Z"}
WEB_IDENTITY = {
    "AWS_WEB_IDENTITY_TOKEN_FILE": "/token",
    "AWS_ROLE_ARN": "arn:aws:iam::1:role/reader",
}
LOGIN = {"AZURE_CLIENT_ID": "id", "AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_SECRET": "dummy"}


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(config="", **variables):
        (tmp_path / "aws-config").write_text(config)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return configure


@pytest.fixture
def resolve(monkeypatch):
    """The core's settings for a URL, with the address's own fields among them."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")

    def resolve(url, **options):
        address = _location.parse("url", url, options).address()
        return dict(address.defaults + address.options) | vars(address)

    return resolve


@pytest.fixture
def keyless(upload, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return upload(40)


def is_signed_with(key, server):
    return all(f"Credential={key}/" in r.headers["authorization"] for r in server.requests)


@pytest.mark.parametrize(
    ("url", "host", "authority"),
    [
        ("az://me.blob.core.windows.net/c/d", "me.blob.core.windows.net", "microsoftonline.com"),
        ("abfss://c@me.dfs.core.usgovcloudapi.net/d", "me.blob.core.usgovcloudapi.net", ".us"),
        ("azure://me.blob.core.chinacloudapi.cn/c/d", "me.blob.core.chinacloudapi.cn", ".cn"),
        ("abfss://c@onelake.dfs.fabric.microsoft.com/d", "onelake.blob.fabric.microsoft.com", ""),
    ],
)
def test_an_azure_url_keeps_its_host(resolve, configure, url, host, authority):
    configure(**LOGIN)
    found = resolve(url)
    assert (found["endpoint"], found["bucket"], found["prefix"]) == (f"https://{host}", "c", "d")
    assert found.get("authority_host", "").endswith(authority)


def test_azures_login_and_store_are_in_one_cloud(resolve, configure):
    configure(**LOGIN, AZURE_STORAGE_ACCOUNT_NAME="me")
    with pytest.raises(errors.ConfigError, match="set AZURE_AUTHORITY_HOST"):
        resolve("az://me.blob.core.other.example/c")
    with pytest.raises(errors.ConfigError, match="unknown cloud"):
        resolve("az://c", authority_host="login.other.example")
    configure(AZURE_AUTHORITY_HOST="login.microsoftonline.us/")
    found = resolve("az://c")
    assert found["endpoint"] == "https://me.blob.core.usgovcloudapi.net"
    assert found["authority_host"] == "https://login.microsoftonline.us"


def test_azures_connection_string_serves_only_its_own_account(resolve, configure):
    text = "AccountName=me;SharedAccessSignature=sig=a==;EndpointSuffix=core.chinacloudapi.cn;"
    configure(AZURE_STORAGE_CONNECTION_STRING=text)
    found = resolve("az://c/d")
    assert (found["endpoint"], found["sas_token"]) == (
        "https://me.blob.core.chinacloudapi.cn",
        "sig=a==",
    )
    assert "sas_token" not in resolve("az://other.blob.core.windows.net/c")
    assert resolve("az://c", connection_string="UseDevelopmentStorage=true")["use_emulator"]


def test_azure_is_read_through_a_connection_string(store, upload):
    upload(40)
    # The endpoint is stated twice, so that no fault can lead to Azure itself.
    text = f"AccountName=me;AccountKey=ZHVtbXk=;BlobEndpoint={store.url}/"
    options = {"connection_string": text, "endpoint": store.url}
    assert len(read_shuffled("az://bucket/d", storage_options=options)) == 40
    assert all(r.headers["authorization"].startswith("SharedKey me:") for r in store.requests)


def test_only_azures_storage_credentials_count(resolve, configure):
    configure(AZURE_STORAGE_ACCOUNT_NAME="me", AZURE_OPENAI_API_KEY="dummy", AZURE_TOKEN="dummy")
    configure(IDENTITY_ENDPOINT="http://identity.example")
    found = resolve("az://c", use_azure_cli=False)
    assert (found["skip_signature"], found["msi_endpoint"]) == ("true", "http://identity.example")
    with pytest.raises(errors.ConfigError, match="client_secret needs a client_id"):
        resolve("az://c", client_secret="dummy")


SERVICES = """
[profile "my lab"]
services = own
endpoint_url = https://all.example
s3 =
    addressing_style = virtual
[services own]
s3 =
    endpoint_url = https://s3.example/
sts =
    endpoint_url = https://sts.example
"""


def test_the_order_of_aws_endpoints(resolve, configure):
    def endpoints(bucket="bucket", **options):
        found = resolve(f"s3://{bucket}/d", **options)
        return found.get("endpoint_url"), found.get("endpoint_url_sts")

    configure(SERVICES, AWS_PROFILE="my lab")
    assert endpoints() == ("https://bucket.s3.example", "https://sts.example")
    assert resolve("s3://bucket")["virtual_hosted_style_request"] == "true"
    assert endpoints("a.b")[0] == endpoints(addressing_style="path")[0] == "https://s3.example/"
    assert endpoints(endpoint_url="http://192.0.2.1:9")[0] == "http://192.0.2.1:9"
    configure(SERVICES, AWS_ENDPOINT_URL="https://env.example")
    assert endpoints() == ("https://bucket.env.example", "https://env.example")
    configure(SERVICES, AWS_IGNORE_CONFIGURED_ENDPOINT_URLS="true")
    assert endpoints() == (None, None)
    configure(SERVICES.replace("services own", "services other"))
    with pytest.raises(errors.ConfigError, match=r"\[services own\], which is missing"):
        endpoints()


@pytest.mark.parametrize(
    ("config", "host"),
    [
        ("region = cn-north-1", "s3.cn-north-1.amazonaws.com.cn"),
        ("region = us-west-2\nuse_fips_endpoint = true", "s3-fips.us-west-2.amazonaws.com"),
        ("s3 =\n  use_accelerate_endpoint = true", "s3-accelerate.amazonaws.com"),
    ],
)
def test_s3s_other_hosts(resolve, configure, config, host):
    pytest.importorskip("botocore")
    configure(f"[default]\n{config}")
    assert resolve("s3://bucket")["endpoint_url"] == f"https://bucket.{host}"


def test_what_only_botocore_knows_raises_without_it(resolve, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert "endpoint_url" not in resolve("s3://bucket", region="us-gov-west-1")
    with pytest.raises(errors.ConfigError, match=r"'cn-north-1'.*pip install botocore"):
        resolve("s3://bucket", region="cn-north-1")


def test_a_web_identity_comes_after_a_role_and_before_a_profiles_keys(resolve, configure):
    def source(**options):
        found = resolve("s3://bucket", **options)
        return found.get("web_identity_token_file") or found["credential_command"][-1]

    configure("[default]\naws_access_key_id = saved", **WEB_IDENTITY)
    assert source() == "/token"
    assert source(profile="default") == "default"
    assert (
        source(region="cn-north-1", endpoint_url="https://s3.example") == "shmstream._storage._aws"
    )
    configure("[default]\nrole_arn = other\nsource_profile = default")
    assert source() == "default"


def test_part_of_a_login_never_leads_to_the_machines_role(resolve, configure):
    with pytest.raises(errors.ConfigError, match="role_arn but no web_identity_token_file"):
        resolve("s3://bucket", role_arn="arn")
    configure(AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE="/token")
    found = resolve("s3://bucket")
    assert (found["skip_signature"], found["may_use_machine"]) == ("true", False)
    configure(AWS_WEB_IDENTITY_TOKEN_FILE="/token")
    assert resolve("s3://bucket")["credential_command"]


@pytest.mark.parametrize("token", ["variable", "file", None])
def test_a_containers_credentials(store, keyless, serve, configure, tmp_path, token):
    pytest.importorskip("botocore")
    container, metadata = serve(tmp_path / "none"), serve(tmp_path / "none")
    container.meddle = lambda *_: Answer(200, json.dumps(ISSUED | {"Token": "x"}).encode())
    (tmp_path / "token").write_text("file")
    configure(
        AWS_CONTAINER_CREDENTIALS_FULL_URI=container.url,
        AWS_EC2_METADATA_SERVICE_ENDPOINT=metadata.url,
        AWS_CONTAINER_AUTHORIZATION_TOKEN="variable" if token == "variable" else "",
    )
    if token == "file":
        configure(AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=tmp_path / "token")
    assert len(read_shuffled(keyless)) == 40
    assert is_signed_with("issued", store)
    assert {r.headers.get("authorization") or None for r in container.requests} == {token}
    assert not metadata.requests


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_web_identity_goes_to_the_configured_sts(
    store, keyless, serve, configure, tmp_path, scheme
):
    pytest.importorskip("botocore")
    sts = serve(tmp_path / "none", certificate=(certificate := make_certificate(tmp_path)))
    content = "".join(f"<{k}>{v}</{k}>" for k, v in (ISSUED | {"SessionToken": "x"}).items())
    for tag in ("Credentials", *(f"AssumeRoleWithWebIdentity{n}" for n in ("Result", "Response"))):
        content = f"<{tag}>{content}</{tag}>"
    sts.meddle = lambda *_: Answer(200, content.encode())
    (tmp_path / "token").write_text("dummy-identity")
    configure("[default]\naws_access_key_id = saved\naws_secret_access_key = x", **WEB_IDENTITY)
    variables = {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token", "AWS_CA_BUNDLE": certificate}
    configure(
        (tmp_path / "aws-config").read_text(),
        AWS_ENDPOINT_URL_STS=sts.url.replace("http", scheme),
        **variables,
    )
    assert len(read_shuffled(keyless)) == 40
    assert is_signed_with("issued", store)
    assert "dummy-identity" in str(sts.requests)


def test_a_profiles_ca_bundle(serve, configure, bucket, tmp_path):
    backdate(write_numbered(bucket / "d", 40, 20))
    server = serve(bucket.parent, certificate=(certificate := make_certificate(tmp_path)))
    options = KEYS | {"endpoint_url": server.url.replace("http", "https")}
    with pytest.raises(errors.UnreachableError, match="certificate"):
        read_shuffled("s3://bucket/d", storage_options=options, download_retry=0)
    configure(f"[default]\nca_bundle = {certificate}")
    assert len(read_shuffled("s3://bucket/d", storage_options=options)) == 40
    with pytest.raises(errors.ConfigError, match="cannot read the CA bundle /missing"):
        read_shuffled("s3://bucket/d", storage_options=options | {"ca_bundle": "/missing"})


def test_a_configured_proxy_gets_the_requests(store, upload, serve, bucket):
    upload(40)
    proxy = serve(bucket.parent)
    assert len(read_shuffled("s3://bucket/d", storage_options={"proxy_url": proxy.url})) == 40
    assert not store.requests
    options = {"proxy_url": proxy.url, "proxy_excludes": "127.0.0.1", "timeout": "1m 30s"}
    proxy.requests.clear()
    assert len(read_shuffled("s3://bucket/d", storage_options=options)) == 40
    assert not proxy.requests


def test_googles_emulator_gets_no_credentials(resolve, configure):
    configure(STORAGE_EMULATOR_HOST="emulator.example:9", GOOGLE_APPLICATION_CREDENTIALS="/key")
    found = resolve("gs://bucket")
    assert (found["base_url"], found["skip_signature"]) == ("http://emulator.example:9", "true")
    assert "application_credentials" not in found
    assert not found["may_use_machine"]


def test_googles_other_hosts(resolve, configure, tmp_path):
    configure(GCE_METADATA_HOST="metadata.example")
    assert resolve("gs://bucket")["refused_host"]
    configure(NO_GCE_CHECK="true")
    assert not resolve("gs://bucket")["may_use_machine"]
    (tmp_path / "gcloud").mkdir()
    login = tmp_path / "gcloud/application_default_credentials.json"
    login.write_text(json.dumps({"universe_domain": "sovereign.example"}))
    configure(CLOUDSDK_CONFIG=login.parent)
    assert resolve("gs://bucket")["base_url"] == "https://storage.sovereign.example"


def test_a_refused_host_gets_nothing(store, upload, configure):
    url = upload(40)
    configure(AWS_REFUSED_HOST="127.0.0.1")
    with pytest.raises(errors.UnreachableError, match="metadata service"):
        read_shuffled(url, download_retry=0)
    assert not store.requests


def test_an_unsigned_read_needs_no_usable_google_login(store, upload, configure, tmp_path):
    upload(40)
    (tmp_path / "login.json").write_text('{"type": "external_account"}')
    configure(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "login.json")
    options = {"base_url": store.url, "skip_signature": True}
    assert len(read_shuffled("gs://bucket/d", storage_options=options)) == 40
    assert not any("authorization" in request.headers for request in store.requests)
