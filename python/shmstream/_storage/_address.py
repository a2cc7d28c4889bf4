"""How to reach a store, and the helpers that gather its settings."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shmstream.errors import ConfigError

Pairs = list[tuple[str, str]]
Settings = dict[str, str]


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

    def start_unsigned(self, has_machine: bool = True) -> None:
        """So that a public bucket works anywhere, without a wait for a metadata service."""
        is_decided = any(key.endswith("skip_signature") for key, _ in self.options)
        self.may_use_machine = has_machine and not is_decided
        self.defaults.append(("skip_signature", "true"))


def settings(options: Mapping[str, Any]) -> Settings:
    stated = {str(key): value for key, value in options.items() if value is not None}
    return {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in stated.items()}


def pop_mapping(options: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := options.pop(key, None) or {}, Mapping):
        raise ConfigError(f"storage_options[{key!r}] must be a dict, not {type(value).__name__}")
    return dict(value)


def variables(prefix: str) -> Settings:
    """Those of the environment that are not empty, with their names in lower case."""
    pairs = os.environ.items()
    return {name.lower(): value for name, value in pairs if name.startswith(prefix) and value}


def without(found: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in found.items() if key not in keys}


def is_true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "on", "yes", "y")


def with_scheme(url: str, scheme: str) -> str:
    """For variables that other tools take with or without one."""
    return (url if "://" in url else f"{scheme}://{url}").rstrip("/")
