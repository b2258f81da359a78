"""Requests to the Hugging Face Hub. Only the fetcher process imports this.

The options hold the Hub's `endpoint`. What a commit holds cannot change, so it is asked once.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urljoin

from ...errors import PipeError, UsageError
from ..cache import Cache, key_of
from . import web
from .client import body_of, client_for, status_of
from .hub_names import HubPath
from .objects import Facts, Object, RefusedError, Sink, options_of, version_of
from .retry import retried


def commit_of(url: str, options: bytes) -> str:
    """The commit that the revision of `url` stands for now."""
    return str(_revision(url, options, "sha"))


def card_of(url: str, options: bytes, cache: Cache) -> dict[str, Any]:
    """The YAML at the top of the repository's README."""
    ask = functools.partial(_revision, url, options, "cardData")
    card: dict[str, Any] = _kept(lambda: ask() or {}, cache, "card", _endpoint(options), url)
    return card


def list_folder(url: str, options: bytes, deep: bool, cache: Cache) -> dict[str, Facts]:
    """The files in the folder, or with `deep` all below it, by relative name."""
    place = HubPath.parse(url)

    def ask() -> dict[str, Facts]:
        folder = f"/{quote(place.path, safe='')}" if place.path else ""
        route = f"tree/{place.revision}{folder}?recursive={deep}&expand=False"
        return {
            entry["path"][len(place.path) :].lstrip("/"): (entry["size"], version_of(entry["oid"]))
            for page in _pages(place, route, options)
            for entry in page
            if entry["type"] == "file" and entry["path"] != place.path
        }

    files = _kept(ask, cache, "tree", _endpoint(options), url, str(deep))
    return {name: (size, version) for name, (size, version) in files.items()}


def download(wanted: Object, start: int, stop: int, sink: Sink) -> None:
    place = HubPath.parse(wanted.url)
    route = f"datasets/{place.repository}/resolve/{place.revision}/{quote(place.path)}"
    try:
        web.download(wanted, start, stop, sink, f"{_endpoint(wanted.options)}/{route}")
    except RefusedError:
        raise _refused(place, "401 or 403") from None


def _kept(ask: Callable[[], Any], cache: Cache, *name: str) -> Any:
    return cache.note(key_of(*name), ask)


def _revision(url: str, options: bytes, field: str) -> Any:
    place = HubPath.parse(url)
    route = f"revision/{quote(place.revision, safe='')}?expand=sha&expand={field}"
    facts = next(iter(_pages(place, route, options)), None)
    if not isinstance(facts, dict) or "sha" not in facts:
        raise _not_the_hub(options)
    return facts.get(field)


def _pages(place: HubPath, route: str, options: bytes) -> list[Any]:
    """The JSON of each page of an answer of the API; none if the repository lacks the path."""
    url = f"{_endpoint(options)}/api/datasets/{place.repository}/{route}"
    client = client_for(url, options)
    pages: dict[str, Any] = {}

    def get() -> tuple[Any, bytes]:
        answer = client.send("GET", url, {})
        return answer, body_of(answer)

    while url not in pages:
        answer, body = retried(get, url, web.retry_config(options))
        code = answer.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            raise UsageError(
                f"{place.repository} has no revision {place.revision!r} on the Hub. Give a branch, "
                "a tag or a commit, and write a slash in a branch's name as %2F."
            )
        if answer.status == 404 and route.startswith("tree") and code != "RepoNotFound":
            if not pages:
                return []
        elif answer.status in (401, 403, 404):
            raise _refused(place, status_of(answer))
        web.check(answer, url)
        try:
            pages[url] = json.loads(body)
        except ValueError:
            break
        following = re.search(r'<([^>]*)>; *rel="?next', answer.headers.get("Link", ""))
        if not following:
            return list(pages.values())
        url = urljoin(answer.url, following[1])
    raise _not_the_hub(options)


def _refused(place: HubPath, cause: str) -> RefusedError:
    return RefusedError(
        f"{place}: the Hub refused access ({cause}). Check the name. For a private or gated "
        "dataset, set HF_TOKEN or run `hf auth login`, and accept its terms on its page."
    )


def _not_the_hub(options: bytes) -> PipeError:
    return PipeError(f"{_endpoint(options)} does not answer as the Hub does. Check HF_ENDPOINT.")


def _endpoint(options: bytes) -> str:
    return str(options_of(options)["endpoint"])
