"""The list of a Hugging Face repository's files, which its file server does not give."""

import http.client
import json
import re
import ssl
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

from shmstream._storage._address import Address
from shmstream.errors import AccessError, ConfigError, NotFoundError, StorageError, UnreachableError

_ERRORS = {401: AccessError, 403: AccessError, 404: NotFoundError}


class _Redirects(urllib.request.HTTPRedirectHandler):
    """The headers hold the token, so they follow a redirect only on the same server."""

    def redirect_request(self, request: Any, *arguments: Any) -> Any:
        following = super().redirect_request(request, *arguments)
        if following is None:
            return None
        # The proxy's handler adds it again, if the request goes through the proxy.
        following.remove_header("Proxy-authorization")
        if _is_same_server(request.full_url, following.full_url):
            for name, value in request.unredirected_hdrs.items():
                if name != "Host":
                    following.add_unredirected_header(name, value)
        return following


def _is_same_server(url: str, following: str) -> bool:
    """The same origin, or only a change from http to https."""
    old, new = urlsplit(url), urlsplit(following)
    return old.netloc.lower() == new.netloc.lower() and new.scheme in (old.scheme, "https")


def _opener(hub: str, options: dict[str, str]) -> urllib.request.OpenerDirector:
    """With the proxy and the certificates that the core uses for the files."""
    handlers: list[urllib.request.BaseHandler] = [_Redirects()]
    if proxy := options.get("proxy_url"):
        excluded = {"no": options.get("proxy_excludes", "")}
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        is_direct = bypass(urlsplit(hub).netloc, excluded)
        proxies = {} if is_direct else {"http": proxy, "https": proxy}
        handlers.append(urllib.request.ProxyHandler(proxies))
    if bundle := options.get("ca_bundle"):
        try:
            context = ssl.create_default_context(cafile=bundle)
        except OSError as error:
            raise ConfigError(f"cannot read the CA bundle {bundle}: {error}") from None
        handlers.append(urllib.request.HTTPSHandler(context=context))
    return urllib.request.build_opener(*handlers)


def list_files(address: Address) -> list[str]:
    """Below the address's prefix."""
    hub, _, rest = address.bucket.rpartition("/datasets/")
    owner, name, _, revision = rest.split("/")
    tree = f"{hub}/api/datasets/{owner}/{name}/tree/{revision}/{quote(address.prefix)}"
    url: str | None = f"{tree.rstrip('/')}?recursive=true"
    paths: list[str] = []
    opener = _opener(hub, dict(address.options))
    while url is not None:
        request = urllib.request.Request(url)
        for header in address.headers:
            request.add_unredirected_header(*header)
        try:
            with opener.open(request, timeout=address.timeout) as answer:
                paths += [each["path"] for each in json.load(answer) if each["type"] == "file"]
                following = re.search(r'<([^>]*)>;\s*rel="next"', answer.headers.get("link", ""))
        except urllib.error.HTTPError as error:
            kind = _ERRORS.get(error.code, StorageError)
            # The server's own words could repeat the token.
            status = f"{error.code} {http.client.responses.get(error.code, '')}"
            raise kind(f"cannot list {address.shown}: the Hub answered {status}") from None
        except OSError as error:
            raise UnreachableError(f"cannot list {address.shown}: {error}") from None
        except (KeyError, TypeError, ValueError, http.client.HTTPException) as error:
            # Its message could quote a header.
            problem = f"a header or the answer is malformed ({type(error).__name__})"
            raise StorageError(f"cannot list {address.shown}: {problem}") from None
        url = following[1] if following else None
        # The token goes nowhere else.
        if url is not None and not url.startswith(f"{hub}/"):
            raise StorageError(f"the list of {address.shown} goes on at another server")
    names = [path.removeprefix(f"{address.prefix}/") for path in paths]
    return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]
