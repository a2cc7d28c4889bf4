"""The list of a Hugging Face repository's files, which its file server does not give."""

import json
import re
import urllib.error
import urllib.request
from urllib.parse import quote

from shmstream._services import Address
from shmstream.errors import AccessError, NotFoundError, StorageError, UnreachableError

_ERRORS = {401: AccessError, 403: AccessError, 404: NotFoundError}


def list_files(address: Address) -> list[str]:
    """Below the address's prefix."""
    hub, _, rest = address.bucket.rpartition("/datasets/")
    owner, name, _, revision = rest.split("/")
    tree = f"{hub}/api/datasets/{owner}/{name}/tree/{revision}/{quote(address.prefix)}"
    url: str | None = f"{tree.rstrip('/')}?recursive=true"
    paths: list[str] = []
    while url is not None:
        request = urllib.request.Request(url)
        for header in address.headers:
            request.add_unredirected_header(*header)
        try:
            with urllib.request.urlopen(request, timeout=address.timeout) as answer:
                paths += [each["path"] for each in json.load(answer) if each["type"] == "file"]
                following = re.search(r'<([^>]*)>;\s*rel="next"', answer.headers.get("link", ""))
        except urllib.error.HTTPError as error:
            kind = _ERRORS.get(error.code, StorageError)
            raise kind(f"cannot list {address.shown}: {error}") from None
        except OSError as error:
            raise UnreachableError(f"cannot list {address.shown}: {error}") from None
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"the list of {address.shown} is malformed: {error!r}") from None
        url = following[1] if following else None
        # The token goes nowhere else.
        if url is not None and not url.startswith(f"{hub}/"):
            raise StorageError(f"the list of {address.shown} goes on at another server")
    names = [path.removeprefix(f"{address.prefix}/") for path in paths]
    return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]
