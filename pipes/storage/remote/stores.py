"""Routes each of the fetcher's requests to the store for its URL, with retries."""

import contextlib
import functools
import importlib
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from ..._util.wording import option
from ...errors import PipeError, UsageError
from ..names import is_hub, is_web, redact
from .objects import MissingError, Object, PageError, Sink, SizeAndVersion, options_of
from .retry import Unavailable, retried, trust
from .segments import GRAIN
from .store import ListingStore, Store, WritableStore

T = TypeVar("T")

# Each module is imported on demand, as they need different packages.
_STORES = {
    "s3": ("s3", "S3Store"),
    "s3a": ("s3", "S3Store"),
    "hf": ("hub", "HubStore"),
    "http": ("web", "WebStore"),
    "https": ("web", "WebStore"),
}
_ROOT = re.compile("[^/]*//[^/?#]*")
_opening = threading.Lock()


def store_for(url: str, options: bytes) -> Store:
    with _opening:
        return _open(_ROOT.match(url)[0], options)  # type: ignore[index]


@functools.lru_cache(32)
def _open(root: str, options: bytes) -> Store:
    if redact(root) != root and not is_web(root):
        raise UsageError(
            f"{redact(root)} holds a login. Give it in {option('storage_options')} instead."
        )
    module, name = _STORES.get(root.partition(":")[0].lower(), ("buckets", "BucketStore"))
    store: Store = getattr(importlib.import_module(f".{module}", __package__), name)(root, options)
    return store


def _ask(url: str, options: bytes, request: Callable[[Any], T]) -> T:
    return retried(lambda: request(store_for(url, options)), url, options)


def stat(url: str, options: bytes, strict: bool = False) -> SizeAndVersion | None:
    """Return the size and version of the file at `url`, or None if it does not exist.

    With `strict`, a web page in its place, such as a login page, is an error.
    """
    try:
        return _as_asked(url, options, _ask(url, options, lambda store: store.stat(url)))
    except MissingError as error:
        if strict and isinstance(error, PageError):
            raise
    return None


def list_folder(url: str, options: bytes, deep: bool = False) -> dict[str, SizeAndVersion]:
    files = cast(ListingStore, _ask(url, options, lambda store: store)).list(url, deep)
    return {name: _as_asked(url, options, facts) for name, facts in files.items()}


def _as_asked(url: str, options: bytes, facts: SizeAndVersion) -> SizeAndVersion:
    checked = is_hub(url) or options_of(options).get("check_versions", True)
    return facts if checked else (facts[0], "")


def download(wanted: Object, start: int, stop: int, sink: Sink) -> None:
    """Download a range into `sink`. If the body is cut short, continue from that offset."""
    at, rest = start, b""

    def request(store: Store) -> None:
        nonlocal at, rest
        first = at
        try:
            for part in store.get(wanted, at, stop):
                if (at := at + len(part)) > stop:
                    raise PipeError(f"{redact(wanted.url)}: the server sent too many bytes")
                data = memoryview(rest + part if rest else part)
                whole = len(data) - (len(data) % GRAIN if at < stop else 0)
                sink(at - len(data), data[:whole])
                rest = bytes(data[whole:])
        except Unavailable:
            if at == first:
                raise
        if at == first:
            raise Unavailable("the body is empty")

    trust(wanted.url)
    while at < stop:
        _ask(wanted.url, wanted.options, request)


def read_range(wanted: Object, start: int, stop: int) -> bytes:
    parts: list[memoryview] = []
    download(wanted, start, stop, lambda _, part: parts.append(part))
    return b"".join(parts)


def _change(url: str, options: bytes, request: Callable[[WritableStore], T]) -> T:
    trust(url)  # a write starts with a listing, perhaps in another process
    return _ask(url, options, request)


def read(url: str, options: bytes) -> bytes | None:
    with contextlib.suppress(MissingError):
        return _change(url, options, lambda store: store.read(url))
    return None


def put(url: str, options: bytes, data: bytes | Path, exclusive: bool) -> bool | None:
    return _change(url, options, lambda store: store.put(url, data, exclusive))


def delete(url: str, options: bytes) -> None:
    with contextlib.suppress(MissingError):
        _change(url, options, lambda store: store.delete(url))


def ask_hub(question: str, url: str, options: bytes, *arguments: Any) -> Any:
    """Call a method that only the Hub's store has."""
    return getattr(store_for(url, options), question)(url, *arguments)
