"""Where an s3:// URL leads, and with which credentials, as botocore would have it.

Importing botocore takes longer than a first batch, and it is optional. So the common settings are
read here, and it is asked about the others.
"""

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult

from shmstream._storage import _aws
from shmstream._storage._address import (
    Address,
    Settings,
    is_true,
    pop_mapping,
    settings,
    variables,
    without,
)
from shmstream._util import _arguments
from shmstream.errors import ConfigError

_KEYS = {"access_key_id", "secret_access_key", "session_token", "token"}
_WEB_IDENTITY = {"web_identity_token_file", "role_arn"}
_RELATIVE_URI = "container_credentials_relative_uri"
_FULL_URI = {"container_credentials_full_uri", "container_authorization_token_file"}
_CREDENTIALS = {*_KEYS, *_WEB_IDENTITY, _RELATIVE_URI, *_FULL_URI}
_ENDPOINTS = {"endpoint", "endpoint_url", "endpoint_url_s3", "endpoint_url_sts"}
# The names that boto3 and s3fs give some of the settings.
_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint": "endpoint_url",
    "region_name": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
    "anon": "skip_signature",
}
# The regions below amazonaws.com, which is the only domain that the core knows.
_USUAL_REGION = re.compile(r"(us|us-gov|eu|ap|sa|ca|me|af|il|mx)-\w+-\d+")
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_IP_ADDRESS = re.compile(r"(\[|[\d.]+(:|/|$))")
_IPV6_METADATA = "http://[fd00:ec2::254]"


@dataclass(repr=False)
class _Sources:
    """Of settings, the strongest first. The names have no `aws_` in front."""

    options: Settings
    environment: Settings
    profile: _aws.Profile
    # Whether the profile is named in the options.
    is_profile_stated: bool

    def get(self, name: str) -> str | None:
        for source in (self.options, self.environment, self.profile.settings):
            if value := source.get(name):
                return value
        return None

    def get_for_s3(self, name: str) -> str | None:
        """For one that can also be below `s3 =` in a profile."""
        return self.get(name) or _aws.nested(self.profile.settings, "s3").get(name)

    def endpoint(self, service: str) -> str | None:
        if is_true(self.get("ignore_configured_endpoint_urls")):
            return None
        return (
            self.environment.get(f"endpoint_url_{service}")
            or self.environment.get("endpoint_url")
            or _aws.nested(self.profile.services, service).get("endpoint_url")
            or self.profile.settings.get("endpoint_url")
        )

    @property
    def region(self) -> str | None:
        places = [self.options, self.environment, self.profile.settings]
        regions = (place.get(name) for place in places for name in ("region", "default_region"))
        return next(filter(None, regions), None)

    @property
    def has_usual_hosts(self) -> bool:
        is_usual = _USUAL_REGION.fullmatch(self.region or "us-east-1")
        return bool(is_usual) and not is_true(self.get("use_fips_endpoint"))


def address(url: SplitResult, options: dict[str, Any]) -> Address:
    flat = pop_mapping(options, "client_kwargs") | options
    stated = {key.removeprefix("aws_"): value for key, value in settings(flat).items()}
    stated = {_NAMES.get(key, key): value for key, value in stated.items()}
    if not is_true(stated.get("skip_signature")):
        stated.pop("skip_signature", None)
    environment = {key.removeprefix("aws_"): value for key, value in variables("AWS_").items()}
    chosen = stated.get("profile")
    name = chosen or environment.get("profile") or environment.get("default_profile")
    sources = _Sources(stated, environment, _aws.Profile.read(name), bool(chosen))

    server = stated.get("endpoint_url") or os.environ.get("S3_ENDPOINT_URL")
    server = server or sources.endpoint("s3") or environment.get("endpoint")
    payers = os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").split(",")
    defaults = without(environment, _CREDENTIALS | _ENDPOINTS) | settings(
        {
            "region": sources.region,
            "request_payer": url.netloc in map(str.strip, payers) or None,
            "ca_bundle": (path := sources.get("ca_bundle")) and os.path.expanduser(path),
            "use_dualstack_endpoint": sources.get_for_s3("use_dualstack_endpoint"),
            "metadata_endpoint": _metadata_endpoint(sources),
            "endpoint_url_sts": sources.endpoint("sts"),
            **_bucket_endpoint(url.netloc, server, sources),
        }
    )
    passed_on = without(stated, {"profile", "endpoint_url", "addressing_style", "ca_bundle"})
    found = Address("s3", url.netloc, url.path, server or "", [*defaults.items()])
    found.options = [*passed_on.items()]
    _choose_credentials(found, sources)
    return found


def _bucket_endpoint(bucket: str, server: str | None, sources: _Sources) -> dict[str, Any]:
    style = sources.get_for_s3("addressing_style") or "auto"
    _arguments.choice("addressing_style", style, ("auto", "path", "virtual"))
    if not server and is_true(sources.get_for_s3("use_accelerate_endpoint")):
        dualstack = ".dualstack" * is_true(sources.get_for_s3("use_dualstack_endpoint"))
        server, style = f"https://s3-accelerate{dualstack}.amazonaws.com", "virtual"
    elif not server and not sources.has_usual_hosts:
        server, style = _endpoint_by_botocore(sources), "path" if style == "path" else "virtual"
    # With this setting of the core's, an endpoint has the bucket in it already.
    if sources.get("virtual_hosted_style_request") or style != "virtual":
        return {"endpoint_url": server}
    scheme, _, host = (server or "").partition("://")
    if not _HOST_LABEL.fullmatch(bucket) or _IP_ADDRESS.match(host):
        return {"endpoint_url": server}
    endpoint = server and f"{scheme}://{bucket}.{host.rstrip('/')}"
    return {"endpoint_url": endpoint, "virtual_hosted_style_request": True}


def _endpoint_by_botocore(sources: _Sources) -> str:
    try:
        profile = sources.profile
        session = _aws.botocore_session(profile.name if profile.is_named else None)
        import botocore.config  # type: ignore[import-untyped]

        # Unsigned, so that it looks for no credentials.
        config = botocore.config.Config(signature_version=botocore.UNSIGNED, defaults_mode="legacy")
        return str(session.create_client("s3", sources.region, config=config).meta.endpoint_url)
    except Exception as error:
        raise ConfigError(
            f"cannot find S3's address for the region {_arguments.shown(sources.region)}: {error}. "
            "Or else set endpoint_url"
        ) from None


def _metadata_endpoint(sources: _Sources) -> str | None:
    if endpoint := sources.get("ec2_metadata_service_endpoint"):
        return endpoint.rstrip("/")
    is_ipv6 = (sources.get("ec2_metadata_service_endpoint_mode") or "").lower() == "ipv6"
    return _IPV6_METADATA if is_ipv6 or is_true(sources.get("imds_use_ipv6")) else None


def _choose_credentials(found: Address, sources: _Sources) -> None:
    """The core gets one whole set or none: with part of one it would ask the metadata service."""
    stated, environment, profile = sources.options, sources.environment, sources.profile

    def take(names: set[str]) -> None:
        found.defaults += [pair for pair in environment.items() if pair[0] in names]

    if "skip_signature" in stated or "access_key_id" in stated:
        return
    for names in (_WEB_IDENTITY, {_RELATIVE_URI}, _FULL_URI):
        if not names.isdisjoint(stated):
            if missing := names - stated.keys() - environment.keys():
                raise ConfigError(
                    f"storage_options has {min(names - missing)} but no {min(missing)}"
                )
            return take(names)

    has_web_identity = "web_identity_token_file" in environment
    is_role = "role_arn" in profile.settings and "web_identity_token_file" not in profile.settings
    if sources.is_profile_stated:
        found.credential_command = _aws.command(profile)
    elif "access_key_id" in environment:
        take(_KEYS)
    elif has_web_identity and not is_role:
        sts = stated.get("endpoint_url_sts") or sources.endpoint("sts")
        is_for_core = sts.startswith("https:") if sts else sources.has_usual_hosts
        if is_for_core and "role_arn" in environment:
            take(_WEB_IDENTITY)
        else:
            found.credential_command = _aws.command(None)
    elif profile.has_credentials or profile.is_named:
        found.credential_command = _aws.command(profile)
    elif _aws.has_boto_keys():
        found.credential_command = _aws.command(None)
    elif _RELATIVE_URI in environment or environment.keys() >= _FULL_URI:
        take({_RELATIVE_URI, *_FULL_URI})
    elif "container_credentials_full_uri" in environment:
        found.credential_command = _aws.command(None)
    else:
        found.start_unsigned(has_machine=not is_true(environment.get("ec2_metadata_disabled")))
