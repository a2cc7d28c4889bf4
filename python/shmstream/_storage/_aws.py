"""AWS profiles. Run as a program, it prints current credentials for the core."""

import configparser
import json
import os
import signal
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from shmstream._util._arguments import shown
from shmstream.errors import ConfigError

_PATIENCE_SECONDS = 120
_NEED_BOTOCORE = {"role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"}
_NEED_BOTOCORE |= {"web_identity_token_file"}


@dataclass
class Profile:
    name: str
    # Whether the user asked for it, so that it must exist.
    is_named: bool
    settings: dict[str, str] = field(repr=False)
    # The `[services]` section that it names.
    services: dict[str, str] = field(repr=False)

    @classmethod
    def read(cls, chosen: str | None) -> Self:
        name = chosen or "default"
        config = _sections(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")
        keys = _sections(os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
        settings = config.get(f"profile {name}", {}) | config.get(name, {}) | keys.get(name, {})
        services = {}
        if (section := settings.get("services")) and not (
            services := config.get(f"services {section}", {})
        ):
            raise ConfigError(
                f"the AWS profile {name!r} names [services {section}], which is missing"
            )
        return cls(name, chosen is not None, settings, services)

    @property
    def has_credentials(self) -> bool:
        return not self.settings.keys().isdisjoint({"aws_access_key_id", *_NEED_BOTOCORE})


def nested(settings: dict[str, str], name: str) -> dict[str, str]:
    """The indented lines below a setting such as `s3 =`."""
    lines = (line.partition("=") for line in settings.get(name, "").splitlines())
    return {key.strip(): value.strip() for key, _, value in lines if value.strip()}


def has_boto_keys() -> bool:
    """Whether there are keys in the files of boto 2, which botocore still reads."""
    paths = [chosen] if (chosen := os.environ.get("BOTO_CONFIG")) else ["/etc/boto.cfg", "~/.boto"]
    sections = (_sections(path).get("Credentials", {}) for path in paths)
    return bool(os.environ.get("AWS_CREDENTIAL_FILE")) or any(
        "aws_access_key_id" in section for section in sections
    )


def _sections(path: str) -> dict[str, dict[str, str]]:
    path = os.path.expanduser(os.path.expandvars(path))
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):
        # The parser's message quotes the line, which may be a key.
        raise ConfigError(f"{path} is not a valid AWS settings file") from None
    # A name may be quoted, as in [profile "my lab"].
    return {
        " ".join(word.strip("\"'") for word in name.split()): dict(parser[name])
        for name in parser.sections()
    }


def command(profile: Profile | None) -> list[str]:
    """Prints a profile's credentials, or with `None` those that botocore finds by itself."""
    return [sys.executable, "-P", "-m", __name__, *([profile.name] if profile else [])]


def botocore_session(profile: str | None) -> Any:
    try:
        import botocore.session  # type: ignore[import-untyped]
    except ImportError:
        raise ConfigError("it needs botocore: pip install botocore") from None
    return botocore.session.Session(profile=profile)


def _credentials(profile: str | None) -> dict[str, Any]:
    if profile is not None:
        if not (settings := Profile.read(profile).settings):
            raise ConfigError("it does not exist")
        if "aws_access_key_id" in settings and _NEED_BOTOCORE.isdisjoint(settings):
            key, secret = settings["aws_access_key_id"], settings["aws_secret_access_key"]
            token = settings.get("aws_session_token") or None
            return {"key": key, "secret": secret, "token": token}
    found = botocore_session(profile).get_credentials()
    if found is None:
        raise ConfigError("it gives no credentials")
    key, secret, token, *_ = found.get_frozen_credentials()
    # Without it, credentials are renewed once the store refuses them.
    expiry = getattr(found, "_expiry_time", None)
    return {"key": key, "secret": secret, "token": token, "expiry": expiry and expiry.timestamp()}


if __name__ == "__main__":
    # Every request waits for this program.
    signal.alarm(_PATIENCE_SECONDS)
    profile = sys.argv[1] if sys.argv[1:] else None
    try:
        print(json.dumps(_credentials(profile)))
    except Exception as error:
        source = f"the AWS profile {shown(profile)}" if profile else "the environment's AWS login"
        sys.exit(f"{source} does not work: {' '.join(str(error).split())}")
