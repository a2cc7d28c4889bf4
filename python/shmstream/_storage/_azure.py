"""Where an Azure URL leads, and with which credentials."""

import os
from typing import Any
from urllib.parse import SplitResult, urlsplit

from shmstream._storage._address import (
    Address,
    Settings,
    is_true,
    settings,
    variables,
    with_scheme,
    without,
)
from shmstream.errors import ConfigError

# Other names of the core's settings, after "azure_" and "storage_" are taken off.
_NAMES = {
    **dict.fromkeys(("access_key", "master_key", "account_access_key"), "account_key"),
    "sas_key": "sas_token",
    "token": "bearer_token",
    "authority_id": "tenant_id",
    "identity_endpoint": "msi_endpoint",
}
# Variables that shorten to the name of a credential, but that other services of Azure use.
_FOREIGN_VARIABLES = {"azure_token", "azure_access_key", "azure_master_key", "azure_bearer_token"}
_SWITCHES = {"use_azure_cli", "use_emulator"}
_OF_ONE_ACCOUNT = {"account_name", "account_key", "sas_token"}
_CREDENTIALS = {"account_key", "sas_token", "bearer_token", "credential_type", *_SWITCHES}
_LOGINS = {"client_secret", "federated_token_file"}
_ALL_CREDENTIALS = {*_CREDENTIALS, *_LOGINS, "fabric_session_token"}

_PUBLIC_DOMAIN = "core.windows.net"
# Each cloud's domain for storage, and the hosts that log in to it.
_AUTHORITIES = {
    _PUBLIC_DOMAIN: ("login.microsoftonline.com", "login.windows.net"),
    "core.usgovcloudapi.net": ("login.microsoftonline.us",),
    "core.chinacloudapi.cn": ("login.chinacloudapi.cn", "login.partner.microsoftonline.cn"),
}


def address(url: SplitResult, options: dict[str, Any]) -> Address:
    stated = _by_plain_names(settings(options))
    found = without(variables("AZURE_"), _FOREIGN_VARIABLES)
    # Of two variables for one setting, MosaicML's wins, and then the one that names the storage.
    order = sorted(found, key=lambda key: (key.startswith("azure_account_"), "_storage_" in key))
    found = _by_plain_names({key: found[key] for key in order})
    if endpoint := os.environ.get("IDENTITY_ENDPOINT"):
        found.setdefault("msi_endpoint", endpoint)
    stated = _connection(stated.pop("connection_string", "")) | stated
    connection = _connection(found.pop("connection_string", ""))

    container, _, host = url.netloc.rpartition("@")
    path, account = url.path, (connection | found | stated).get("account_name")
    # A container's name has no dot.
    if "." in host or host == account or container:
        account = host.partition(".")[0]
        if not container:
            container, _, path = path.lstrip("/").partition("/")
    if account is None and "use_emulator" in connection | found | stated:
        account = "devstoreaccount1"
    if account is None:
        raise ConfigError(
            "Azure needs an account: set AZURE_STORAGE_ACCOUNT_NAME, or pass "
            "storage_options={'account_name': ...}"
        )

    # What the environment has for one account goes to no other.
    if found.get("account_name", account) != account:
        found = without(found, _OF_ONE_ACCOUNT)
    if connection.get("account_name", account) == account:
        found = connection | found
    if is_true(stated.get("skip_signature")) or not _ALL_CREDENTIALS.isdisjoint(stated):
        found = without(found, _ALL_CREDENTIALS)
    # Only an emulator in the environment stands in for the URL's own host.
    if "." in host and not os.environ.get("AZURE_STORAGE_ENDPOINT", "").startswith("http://"):
        # The core speaks to the Blob interface, which has the same files as the Data Lake's.
        found["endpoint"] = f"https://{host.replace('.dfs.', '.blob.', 1)}"
    found["account_name"] = account
    found |= _hosts(found | stated)
    stated = without(stated, {"authority_host"})

    both = found | stated
    result = Address("azure", container or host, path, f"{account} {both.get('endpoint', '')}")
    result.defaults, result.options = [*found.items()], [*stated.items()]
    if _ALL_CREDENTIALS.isdisjoint(both):
        result.start_unsigned()
    return result


def _by_plain_names(found: Settings) -> Settings:
    plain = {key.removeprefix("azure_").removeprefix("storage_"): v for key, v in found.items()}
    kept = {key: value for key, value in plain.items() if key not in _SWITCHES or is_true(value)}
    return {_NAMES.get(key, key): value for key, value in kept.items()}


def _connection(text: str) -> Settings:
    """The settings in a connection string."""
    parts = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in parts):
        raise ConfigError("Azure's connection string is malformed: it is NAME=VALUE;NAME=VALUE")
    fields = {name.strip().lower(): value.strip() for name, _, value in parts}
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint", "").rstrip("/")
    if account and not endpoint:
        scheme = fields.get("defaultendpointsprotocol", "https")
        endpoint = f"{scheme}://{account}.blob.{fields.get('endpointsuffix', _PUBLIC_DOMAIN)}"
    elif endpoint and not account:
        server, _, path = endpoint.partition("://")[2].partition("/")
        account = path or server.partition(".")[0]
    return settings(
        {
            "account_name": account,
            "account_key": fields.get("accountkey"),
            "sas_token": fields.get("sharedaccesssignature"),
            "endpoint": endpoint or None,
            "use_emulator": is_true(fields.get("usedevelopmentstorage")) or None,
        }
    )


def _hosts(found: Settings) -> Settings:
    """The store and the login are in the same cloud, whichever of the two the user has named."""
    hosts = {}
    authority = found.get("authority_host")
    if authority:
        hosts["authority_host"] = authority = with_scheme(authority, "https")
        name = urlsplit(authority).hostname
        domain = next((domain for domain, names in _AUTHORITIES.items() if name in names), None)
        if not found.keys() & {"endpoint", "use_emulator", "use_fabric_endpoint"}:
            if domain is None:
                raise ConfigError(
                    f"Azure's authority {name} is of an unknown cloud: write the account's whole "
                    "host in the URL, or pass storage_options={'endpoint': ...}"
                )
            hosts["endpoint"] = f"https://{found['account_name']}.blob.{domain}"
    if _LOGINS.isdisjoint(found) or not _CREDENTIALS.isdisjoint(found.keys() - {"credential_type"}):
        return hosts
    # With part of a login, the core would ask the machine's metadata service.
    if missing := {"client_id", "tenant_id"} - found.keys():
        raise ConfigError(f"Azure's {min(_LOGINS & found.keys())} needs a {min(missing)} too")
    domain = found.get("endpoint", "").partition(".blob.")[2].partition("/")[0].lower()
    if not authority and domain.startswith("core."):
        if domain not in _AUTHORITIES:
            raise ConfigError(f"set AZURE_AUTHORITY_HOST to the host that logs in to {domain}")
        hosts["authority_host"] = f"https://{_AUTHORITIES[domain][0]}"
    return hosts
