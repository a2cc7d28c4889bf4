"""Where a gs:// URL leads, and with which credentials."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from shmstream._storage._address import (
    Address,
    Settings,
    is_true,
    settings,
    variables,
    with_scheme,
    without,
)

_FILES = ("service_account", "service_account_path", "application_credentials")
_CREDENTIALS = {*_FILES, "service_account_key", "bearer_token"}
_USUAL_DOMAIN = "googleapis.com"
_USUAL_METADATA_HOST = "169.254.169.254"


def address(url: SplitResult, options: dict[str, Any]) -> Address:
    stated = {key.removeprefix("google_"): value for key, value in settings(options).items()}
    found = {key.removeprefix("google_"): value for key, value in variables("GOOGLE_").items()}
    server = stated.get("base_url") or found.get("base_url", "")
    is_emulator = not server and bool(emulator := os.environ.get("STORAGE_EMULATOR_HOST", ""))
    if is_emulator:
        server = with_scheme(emulator, "http")

    has_stated_credentials = not _CREDENTIALS.isdisjoint(stated)
    # Google's own libraries send an emulator no credentials either.
    is_anonymous = is_true(stated.get("skip_signature")) or (
        is_emulator and not has_stated_credentials
    )
    if is_anonymous:
        # With a token the core reads no saved login, which may be of a kind that it refuses.
        found = without(found, _CREDENTIALS) | {"skip_signature": "true", "bearer_token": "-"}
        stated = without(stated, _CREDENTIALS)
    elif has_stated_credentials:
        found = without(found, _CREDENTIALS)
    elif (key := os.environ.get("GCS_KEY")) and (secret := os.environ.get("GCS_SECRET")):
        # Such keys work only with the service's S3 interface.
        server = server or f"https://storage.{_domain(without(found, _CREDENTIALS))}"
        keys = {"access_key_id": key, "secret_access_key": secret, "region": "auto"}
        defaults, passed_on = (
            [*keys.items(), ("endpoint_url", server)],
            without(stated, {"base_url"}),
        )
        return Address("s3", url.netloc, url.path, server, defaults, [*passed_on.items()])
    elif _CREDENTIALS.isdisjoint(found) and os.path.exists(login := _saved_login()):
        found["application_credentials"] = login

    if not server and (domain := _domain(found | stated)) != _USUAL_DOMAIN:
        server = f"https://storage.{domain}"
    if server:
        found["base_url"] = server
    # The core would go on to the usual metadata service if the configured one failed.
    metadata = os.environ.get("GCE_METADATA_HOST") or os.environ.get("GCE_METADATA_ROOT")
    if metadata and _USUAL_METADATA_HOST not in metadata + os.environ.get("GCE_METADATA_IP", ""):
        found["refused_host"] = _USUAL_METADATA_HOST
    result = Address("gs", url.netloc, url.path, server, [*found.items()], [*stated.items()])
    if _CREDENTIALS.isdisjoint(found | stated):
        result.start_unsigned(has_machine=not is_true(os.environ.get("NO_GCE_CHECK")))
    return result


def _saved_login() -> str:
    directory = os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud"
    return os.path.expanduser(f"{directory}/application_default_credentials.json")


def _domain(found: Settings) -> str:
    """A sovereign cloud has its own, which its credentials name."""
    if domain := found.get("cloud_universe_domain"):
        return domain
    # The core reports credentials that cannot be read.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        paths = [found[name] for name in _FILES if name in found]
        text = found.get("service_account_key") or Path(paths[0]).read_text()
        return str(json.loads(text)["universe_domain"])
    return _USUAL_DOMAIN
