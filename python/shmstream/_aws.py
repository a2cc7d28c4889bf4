"""AWS profiles. Run as a program, it prints a profile's current credentials for the core."""

import configparser
import json
import os
import signal
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from shmstream.errors import ConfigError

_PATIENCE_SECONDS = 120
_NEED_BOTOCORE = {"role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"}


@dataclass
class Profile:
    name: str
    # Whether the user asked for it, so that it must exist.
    is_named: bool
    settings: dict[str, str] = field(repr=False)

    @classmethod
    def read(cls, chosen: str | None) -> Self:
        name, settings = chosen or "default", dict[str, str]()
        files = [
            ("AWS_CONFIG_FILE", "~/.aws/config", (f"profile {name}", name)),
            ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", (name,)),
        ]
        for variable, default, sections in files:
            path = os.path.expanduser(os.environ.get(variable) or default)
            parser = configparser.RawConfigParser(strict=False)
            try:
                parser.read(path, encoding="utf-8-sig")
            except (configparser.Error, UnicodeError):
                # The parser's message quotes the line, which may be a key.
                raise ConfigError(f"{path} is not a valid AWS settings file") from None
            for section in filter(parser.has_section, sections):
                settings |= parser[section]
        return cls(name, chosen is not None, settings)

    @property
    def has_credentials(self) -> bool:
        return not self.settings.keys().isdisjoint({"aws_access_key_id", *_NEED_BOTOCORE})


def _credentials(profile: Profile) -> dict[str, Any]:
    settings = profile.settings
    if not profile.settings:
        raise ConfigError("it does not exist")
    if "aws_access_key_id" in settings and _NEED_BOTOCORE.isdisjoint(settings):
        key, secret = settings["aws_access_key_id"], settings["aws_secret_access_key"]
        return {"key": key, "secret": secret, "token": settings.get("aws_session_token") or None}
    try:
        import botocore.session  # type: ignore[import-untyped]
    except ImportError:
        raise ConfigError("it needs botocore: pip install botocore") from None
    found = botocore.session.Session(profile=profile.name).get_credentials()
    if found is None:
        raise ConfigError("it gives no credentials")
    key, secret, token, *_ = found.get_frozen_credentials()
    # Without it, credentials are renewed once the store refuses them.
    expiry = getattr(found, "_expiry_time", None)
    return {"key": key, "secret": secret, "token": token, "expiry": expiry and expiry.timestamp()}


if __name__ == "__main__":
    # Every request waits for this program.
    signal.alarm(_PATIENCE_SECONDS)
    try:
        print(json.dumps(_credentials(Profile.read(sys.argv[1]))))
    except Exception as error:
        sys.exit(f"the AWS profile {sys.argv[1]!r} does not work: {' '.join(str(error).split())}")
