"""What each kind of URL means, and where its service's credentials are found."""

import base64
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit, urlunsplit

from shmstream import _arguments, _aws
from shmstream.errors import ConfigError

Pairs = list[tuple[str, str]]
Settings = dict[str, str]

_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token")
_AWS_ROLES = ("web_identity_token_file", "container_credentials")
# The names that boto3 and s3fs give some of the settings.
_AWS_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint": "endpoint_url",
    "region_name": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
    "anon": "skip_signature",
}
_GOOGLE_CREDENTIALS = ("service_account", "application_credentials", "bearer_token")
_AZURE_CREDENTIALS = ("key", "secret", "token", "azure_cli", "use_emulator", "credential_type")


@dataclass(repr=False)
class Address:
    """As the core takes it. It holds secrets."""

    service: str
    bucket: str
    prefix: str
    # The endpoint, which with `shown` identifies the place.
    server: str = ""
    # From the environment. The core passes over those that it does not know.
    defaults: Pairs = field(default_factory=list)
    options: Pairs = field(default_factory=list)
    headers: Pairs = field(default_factory=list)
    credential_command: list[str] = field(default_factory=list)
    may_use_machine: bool = False
    takes_small_reads: bool = True
    shown: str = ""
    tries: int = 1
    timeout: float = 0

    def start_unsigned(self) -> None:
        """So that a public bucket works anywhere, without a wait for a metadata service."""
        self.defaults.append(("skip_signature", "true"))
        self.may_use_machine = not any(key.endswith("skip_signature") for key, _ in self.options)


def check(name: str, url: str) -> None:
    if (scheme := _arguments.scheme(url)) not in _SERVICES:
        known = ", ".join(f"{each}://" for each in _SERVICES)
        raise ConfigError(f"{name} must be a path, or begin with one of {known}: not {scheme}://")
    if not _split(url).netloc:
        raise ConfigError(f"{name} names no bucket or host after {scheme}://")


def shown(url: str, subdirectory: PurePosixPath) -> str:
    parts = _split(url)
    host = parts.netloc if parts.scheme.startswith("abfs") else _host(parts)
    return "/".join([f"{parts.scheme}://{host}{parts.path.rstrip('/')}", *subdirectory.parts])


def address(
    url: str, subdirectory: PurePosixPath, options: Mapping[str, Any], tries: int, timeout: float
) -> Address:
    parts = _split(url)
    found = _SERVICES[parts.scheme](parts, {str(key).lower(): v for key, v in options.items()})
    found.prefix = "/".join(filter(None, [*found.prefix.split("/"), *subdirectory.parts]))
    found.shown, found.tries, found.timeout = shown(url, subdirectory), tries, timeout
    return found


def path_of(url: str) -> str:
    return _split(url).path


def with_path(url: str, path: str) -> str:
    parts = _split(url)
    return f"{parts.scheme}://{parts.netloc}{path}{'?' * bool(parts.query)}{parts.query}"


def _split(url: str) -> SplitResult:
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("http", "https"):
        try:
            return urlsplit(url)
        except ValueError:
            raise ConfigError(f"a {scheme}:// URL is malformed") from None
    # An object's name may have "?" or "#" in it.
    host, slash, path = rest.partition("/")
    return SplitResult(scheme.lower(), host, slash + path, "", "")


def _host(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2]


def _settings(options: Mapping[str, Any]) -> Settings:
    stated = {key: value for key, value in options.items() if value is not None}
    return {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in stated.items()}


def _variables(prefix: str) -> Settings:
    pairs = os.environ.items()
    return {name.lower(): value for name, value in pairs if name.startswith(prefix) and value}


def _mentions(settings: Settings, words: tuple[str, ...]) -> bool:
    return any(word in key for key in settings for word in words)


def _without(settings: Settings, words: tuple[str, ...]) -> Settings:
    return {key: value for key, value in settings.items() if not _mentions({key: value}, words)}


def _s3(url: SplitResult, options: dict[str, Any]) -> Address:
    flat = dict(options.pop("client_kwargs", None) or {}) | options
    stated = {key.removeprefix("aws_"): value for key, value in _settings(flat).items()}
    stated = {_AWS_NAMES.get(key, key): value for key, value in stated.items()}
    if stated.get("skip_signature") == "false":
        del stated["skip_signature"]
    found = {key.removeprefix("aws_"): value for key, value in _variables("AWS_").items()}
    chosen = stated.pop("profile", None)
    if chosen or "access_key_id" in stated:
        found = _without(found, _AWS_KEYS)
    profile = _aws.Profile.read(chosen or found.get("profile") or found.get("default_profile"))

    endpoints = [stated.pop("endpoint_url", None), os.environ.get("S3_ENDPOINT_URL")]
    endpoints += [found.pop(name, None) for name in ("endpoint_url_s3", "endpoint_url", "endpoint")]
    endpoint = next(filter(None, [*endpoints, profile.settings.get("endpoint_url")]), None)
    regions = [found.get("region"), found.pop("default_region", None)]
    payers = os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").split(",")
    found |= _settings(
        {
            "endpoint_url": endpoint,
            "region": next(filter(None, regions), profile.settings.get("region")),
            "request_payer": url.netloc in map(str.strip, payers) or None,
            "metadata_endpoint": found.get("ec2_metadata_service_endpoint", "").rstrip("/") or None,
        }
    )
    server = shown(endpoint, PurePosixPath()) if endpoint else ""
    address = Address("s3", url.netloc, url.path, server, [*found.items()], [*stated.items()])

    both = found | stated
    if "access_key_id" in both:
        return address
    if profile.has_credentials or profile.is_named:
        address.credential_command = [sys.executable, "-P", "-m", _aws.__name__, profile.name]
    elif not _mentions(both, _AWS_ROLES):
        address.start_unsigned()
        address.may_use_machine &= found.get("ec2_metadata_disabled", "").lower() != "true"
    return address


def _google(url: SplitResult, options: dict[str, Any]) -> Address:
    stated, found = _settings(options), _variables("GOOGLE_")
    if _mentions(stated, _GOOGLE_CREDENTIALS):
        found = _without(found, _GOOGLE_CREDENTIALS)
    elif (key := os.environ.get("GCS_KEY")) and (secret := os.environ.get("GCS_SECRET")):
        # Such keys work only with the service's S3 interface.
        server = stated.pop("base_url", "https://storage.googleapis.com")
        keys = {"access_key_id": key, "secret_access_key": secret, "region": "auto"}
        defaults = [*keys.items(), ("endpoint_url", server)]
        return Address("s3", url.netloc, url.path, server, defaults, [*stated.items()])
    server = stated.get("base_url", "")
    address = Address("gs", url.netloc, url.path, server, [*found.items()], [*stated.items()])
    login = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    if not (_mentions(found | stated, _GOOGLE_CREDENTIALS) or os.path.exists(login)):
        address.start_unsigned()
    return address


def _azure(url: SplitResult, options: dict[str, Any]) -> Address:
    stated, found = _settings(options), _variables("AZURE_")
    for mosaic, own in [("name", "name"), ("access_key", "key")]:
        if value := found.pop(f"azure_account_{mosaic}", None):
            found[f"azure_storage_account_{own}"] = value
    if _mentions(stated, _AZURE_CREDENTIALS):
        found = _without(found, _AZURE_CREDENTIALS)
    names = [value for key, value in (found | stated).items() if key.endswith("account_name")]
    container, _, host = url.netloc.rpartition("@")
    path, account = url.path, names[-1] if names else None
    # A container's name has no dot.
    if "." in host or host == account:
        account = host.partition(".")[0]
        if not container:
            container, _, path = path.lstrip("/").partition("/")
    if account is None:
        raise ConfigError(
            "Azure needs an account: set AZURE_STORAGE_ACCOUNT_NAME, or pass "
            "storage_options={'account_name': ...}"
        )
    defaults = [*found.items(), ("account_name", account)]
    server = f"{account} {stated.get('endpoint', '')}"
    address = Address("azure", container or host, path, server, defaults, [*stated.items()])
    if not _mentions(found | stated, _AZURE_CREDENTIALS):
        address.start_unsigned()
    return address


def _http(url: SplitResult, options: dict[str, Any]) -> Address:
    headers = [*_settings(options.pop("headers", None) or {}).items()]
    if url.username is not None:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        headers.append(("authorization", f"Basic {base64.b64encode(login).decode()}"))
    base = urlunsplit((url.scheme, _host(url), url.path.rstrip("/"), url.query, ""))
    return Address("http", base, "", options=[*_settings(options).items()], headers=headers)


def _hugging_face(url: SplitResult, options: dict[str, Any]) -> Address:
    owner, repository, path = [*url.path.lstrip("/").split("/", 2), "", ""][:3]
    if url.netloc != "datasets" or not repository:
        raise ConfigError("a Hugging Face URL is hf://datasets/OWNER/NAME[@REVISION]/PATH")
    name, _, revision = repository.partition("@")
    hub = options.pop("endpoint", None) or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    parts = [owner, name, "resolve", unquote(revision) or "main"]
    base = "/".join([hub.rstrip("/"), "datasets", *(quote(part, safe="") for part in parts)])
    token = options.pop("token", None) or os.environ.get("HF_TOKEN") or _saved_hub_token()
    address = _http(urlsplit(base), options)
    address.prefix, address.server = path, shown(hub, PurePosixPath())
    # The Hub limits the number of requests, not of bytes.
    address.takes_small_reads = False
    if token:
        address.headers.append(("authorization", f"Bearer {token.strip()}"))
    return address


def _saved_hub_token() -> str | None:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    path = os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token")
    return Path(path).read_text() if os.access(path, os.R_OK) else None


_SERVICES: dict[str, Callable[[SplitResult, dict[str, Any]], Address]] = {
    "s3": _s3,
    "gs": _google,
    **dict.fromkeys(("azure", "azure-dl", "az", "abfs", "abfss"), _azure),
    "http": _http,
    "https": _http,
    "hf": _hugging_face,
}
