"""What each kind of URL means, and where its service's credentials are found."""

import base64
import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit, urlunsplit

from shmstream import _text
from shmstream._storage import _azure, _google, _s3
from shmstream._storage._address import Address, pop_mapping, settings
from shmstream._util import _arguments
from shmstream.errors import ConfigError

__all__ = ["Address", "address", "check", "path_of", "shown", "with_path"]

_AZURE_SCHEMES = ("azure", "azure-dl", "az", "abfs", "abfss")


def check(name: str, url: str) -> None:
    if (scheme := _arguments.scheme(url)) not in _SERVICES:
        known = ", ".join(f"{each}://" for each in _SERVICES)
        raise ConfigError(f"{name} must be a path, or begin with one of {known}: not {scheme}://")
    if not (netloc := _split(url).netloc):
        raise ConfigError(f"{name} names no bucket or host after {scheme}://")
    # They would be sent, and shown, as part of a bucket's or an object's name.
    has_login = "@" in netloc and scheme not in _AZURE_SCHEMES
    if scheme not in ("http", "https") and (has_login or _text.without_secrets(url) != url):
        raise ConfigError(
            f"{name} is a {scheme}:// URL, which cannot hold a login or a signed query: pass "
            "credentials in storage_options"
        )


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
    # The endpoint may have a login or a query, which do not change the place.
    if found.service == "s3" and found.server:
        found.server = shown(found.server, PurePosixPath())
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
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            # Reading the port checks it. A password's "/" ends the host, and leaves a bad port.
            _ = parts.port
            return parts
        raise ConfigError(
            f"a {scheme}:// URL is malformed: check its port, and percent-encode a password"
        )
    # An object's name may have "?" or "#" in it.
    host, slash, path = rest.partition("/")
    return SplitResult(scheme.lower(), host, slash + path, "", "")


def _host(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2]


def _http(url: SplitResult, options: dict[str, Any]) -> Address:
    headers = [*settings(pop_mapping(options, "headers")).items()]
    if url.username is not None:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        headers.append(("authorization", f"Basic {base64.b64encode(login).decode()}"))
    base = urlunsplit((url.scheme, _host(url), url.path.rstrip("/"), url.query, ""))
    return Address("http", base, "", options=[*settings(options).items()], headers=headers)


def _hugging_face(url: SplitResult, options: dict[str, Any]) -> Address:
    owner, repository, path = [*url.path.lstrip("/").split("/", 2), "", ""][:3]
    if url.netloc != "datasets" or not repository:
        raise ConfigError("a Hugging Face URL is hf://datasets/OWNER/NAME[@REVISION]/PATH")
    name, _, revision = repository.partition("@")
    hub = options.pop("endpoint", None) or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    if _arguments.scheme(hub := str(hub)) not in ("http", "https"):
        raise ConfigError("the Hub's endpoint must begin with https:// or http://")
    parts = [owner, name, "resolve", unquote(revision) or "main"]
    base = "/".join([hub.rstrip("/"), "datasets", *(quote(part, safe="") for part in parts)])
    # As in huggingface_hub, True asks for the usual token and False for none.
    token = options.pop("token", None)
    if token in (None, "", True):
        token = os.environ.get("HF_TOKEN") or _saved_hub_token()
    address = _http(_split(base), options)
    address.prefix, address.server = path, shown(hub, PurePosixPath())
    # The Hub limits the number of requests, not of bytes.
    address.takes_small_reads = False
    if token:
        address.headers.append(("authorization", f"Bearer {str(token).strip()}"))
    return address


def _saved_hub_token() -> str | None:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    path = os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token")
    return Path(path).read_text() if os.access(path, os.R_OK) else None


_SERVICES: dict[str, Callable[[SplitResult, dict[str, Any]], Address]] = {
    "s3": _s3.address,
    "gs": _google.address,
    **dict.fromkeys(_AZURE_SCHEMES, _azure.address),
    "http": _http,
    "https": _http,
    "hf": _hugging_face,
}
