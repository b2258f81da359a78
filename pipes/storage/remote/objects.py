"""Describes a version of a remote object, for readers and for the fetcher process."""

import functools
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ..._util.wording import option
from ...errors import DataError, UsageError
from ..cache import Cache, key_of
from ..names import SIGNATURE, is_hub, is_web, redact
from .segments import Segments

SizeAndVersion = tuple[int, str | None]
"""An object's size, and its version as `Object` holds it."""
Sink = Callable[[int, memoryview], None]
"""Receives the parts of a download in order, each as an offset and bytes, in whole grains."""


@functools.lru_cache(32)
def options_of(pickled: bytes) -> Mapping[str, Any]:
    """Unpickle `storage_options`, and merge in those that obstore takes under `config`."""
    options = pickle.loads(pickled) if pickled else {}
    config = options.pop("config", None) or {}
    retry = options.get("retry_config") or {}
    for name, value in {**retry, **retry.get("backoff", {})}.items():
        if name.endswith(("_timeout", "_backoff")) and not isinstance(value, timedelta):
            raise UsageError(f"{name} in retry_config must be a timedelta, not {value!r}")
    return {name: value for name, value in {**options, **config}.items() if value is not None}


def is_on(value: object) -> bool:
    """Parse a boolean option, which may be given as text."""
    return str(value).lower() in ("1", "true", "on", "yes", "y")


class MissingError(DataError):
    """The server answered 404."""


class PageError(MissingError):
    """The server answered with a web page, as some do for a folder or a missing file."""


class RefusedError(DataError):
    """The server answered 401 or 403, which some also say of a file that does not exist."""


def missing(url: str) -> MissingError:
    return MissingError(f"{redact(url)} was not found (404). Check the URL, or restore the file.")


def refused(url: str, cause: str) -> RefusedError:
    return RefusedError(
        f"{redact(url)}: access was refused ({cause}). Check the credentials, and whether a signed "
        "URL has expired."
    )


@functools.lru_cache(1024)
def version_of(etag: str | None, timestamp: int = 0) -> str:
    """Hash the ETag, or else the date. Return "" if there is neither."""
    version = (etag or "").removeprefix("W/").strip('"') or timestamp
    return f"{key_of(version):032x}" if version else ""


@dataclass(frozen=True, repr=False)
class Object:
    url: str
    size: int
    version: str | None
    """A digest of the ETag or date. Empty if the server gives neither; None if not yet asked."""
    options: bytes
    cache: Cache
    listing: str

    def __hash__(self) -> int:
        return hash(self.url)  # kept cheap, since the fetcher's queues hash often

    def segments(self) -> Segments:
        # Without a version, cached bytes are valid only for the listing that fetched them.
        key = key_of(_identity(self.url), self.size, self.version or self.listing)
        return Segments(self.cache, key, self.size)

    def check(self, size: int, version: str | None) -> None:
        """Raise if the server reports another size or version."""
        if size != self.size:
            raise DataError(
                f"{redact(self.url)} has changed since it was listed (then {self.size} bytes, now "
                f"{size}). Restore it, or build the pipe again to read the new file."
            )
        # A Hub commit cannot change, and the Hub's file servers use other ETags than its listings.
        if self.version and version and version != self.version and not is_hub(self.url):
            raise DataError(
                f"{redact(self.url)} has changed since it was listed: it has another ETag or date. "
                "Restore it, or build the pipe again to read the new file. If this store gives the "
                "same bytes different ETags, pass "
                f"{option('storage_options', {'check_versions': False})}."
            )


def _identity(url: str) -> str:
    """Strip a URL of its signature or commit, which change although the bytes do not."""
    if is_hub(url):
        return re.sub("@[0-9a-f]{40}", "", url, count=1)
    if not is_web(url):
        return url
    query = url.partition("?")[2].split("&")
    return f"{redact(url)}?{'&'.join(part for part in query if not SIGNATURE.match(part))}"
