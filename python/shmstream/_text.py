"""Makes text safe to print: no secret in a URL, and nothing that a terminal would act on."""

import re

HIDDEN = "***"
# Parts of the names that secrets go by, in a query or among settings.
SECRET_WORDS = "sig|token|key|secret|credential|passw|auth|cookie"

# Controls but the newline, marks that reorder or break a line, and bytes that were not UTF-8.
_UNSAFE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# `Path` merges a URL's two slashes. The limits keep a search linear.
_SECRETS = re.compile(
    rf"""
    # A user and a password, which may have a slash in it. Digits and a slash are a port.
    (?P<before_login> :/{{1,2}} ) [^\s/:\[]{{0,256}} : (?!\d+/) \S{{0,2048}} (?=@)
    # A token in a user's place.
    | (?P<before_token> https?:/{{1,2}} ) [^\s/:]{{1,2048}} (?=@)
    # The rest of a query, from its first secret.
    | (?P<before_value>
        \? (?: [\w-]{{1,32}} = [^\s&?]{{0,256}} & ){{0,32}}
        [\w-]{{0,32}} (?:{SECRET_WORDS}) [\w-]{{0,32}} =
    ) [^\s'"]+
    """,
    re.IGNORECASE | re.VERBOSE,
)
_WEB_QUERY = re.compile(r"""(https?:/[^\s?]{0,2048}\?)[^\s'"]+""", re.IGNORECASE)


def escaped(text: str) -> str:
    """With what is unsafe spelt as in a Python string. Newlines stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def escaped_line(text: str) -> str:
    return escaped(text).replace("\n", r"\n")


def without_secrets(text: str) -> str:
    """Hides the logins and queries of the URLs in it."""
    text = _SECRETS.sub(lambda match: match[match.lastgroup or 0] + HIDDEN, text)
    return _WEB_QUERY.sub(rf"\1{HIDDEN}", text)
