"""Files on web servers, and ranges of any HTTP answer. Only the fetcher process imports this."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from ...errors import PipeError
from ..names import origin_of, redact
from .client import Client, finish, login_of, network_faults, status_of
from .objects import Object, PageError, SizeAndVersion, missing, options_of, refused, version_of
from .retry import Unavailable

CHUNK = 512 << 10  # small enough to stay in the processor's cache until it is stored
MOST_ADDRESSES = 65_536
_TRUSTED_SECONDS = 60  # after this, an address that fails is resolved again

Address = tuple[str, float]
"""The final URL after redirects, and the time at which it was found."""


class WebStore:
    def __init__(self, root: str, options: bytes) -> None:
        self._client = Client(options_of(options).get("client_options", {}))
        self._home, self._headers = origin_of(root), login_of(root) | self._client.headers
        self._addresses: dict[tuple[str, str | None], Address] = {}
        self._knows_head = False  # until HEAD has worked, its 404 may mean that only GET is routed

    def _send(self, method: str, url: str, headers: Mapping[str, str]) -> Any:
        own = self._headers if origin_of(url) == self._home else {}
        return self._client.send(method, url, {**own, **headers})

    def stat(self, url: str) -> SizeAndVersion:
        finish(answer := self._head(url) or self._send("GET", url, {"range": "bytes=0-0"}))
        if answer.status == 416:  # an empty file has no first byte
            return 0, _version(answer)
        check(answer, url)
        # Web servers answer for a folder with a page, and some for a missing file too.
        is_page = answer.headers.get("Content-Type", "").startswith("text/html")
        if is_page and not redact(url).endswith((".html", ".htm")):
            raise PageError(
                f"{redact(url)} was not found: a web page came. Check the URL and the login."
            )
        if (size := _size(answer)) is None:
            raise PipeError(f"{redact(url)}: the server does not tell its size. Download the file.")
        return size, _version(answer)

    def _head(self, url: str) -> Any:
        """Send a HEAD request. Return its response, or None if a GET is needed instead."""
        if "?" in url:  # a signed URL is good for GET alone
            return None
        try:
            finish(answer := self._send("HEAD", url, {}))
        except Unavailable as fault:
            if fault.wait or fault.absent:
                raise
            return None
        if _size(answer) is not None:
            self._knows_head = True
            return answer
        return answer if answer.status == 404 and self._knows_head else None

    def get(self, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
        headers, key = range_of(wanted, start, stop), (wanted.url, wanted.version)
        known = self._addresses.get(key)
        if not (answer := known and get_at(known, lambda url: self._send("GET", url, headers))):
            answer = self._send("GET", wanted.url, headers)
            if len(self._addresses) > MOST_ADDRESSES:
                self._addresses.clear()
            if answer.status < 300 and answer.url != wanted.url:
                self._addresses[key] = answer.url, time.time()
        return parts_of(answer, wanted, start, stop)


def get_at(address: Address, get: Callable[[str], Any]) -> Any:
    """Request a remembered address. Return None if the address should be resolved again."""
    try:
        answer = get(address[0])
    except Unavailable as fault:
        if fault.wait or time.time() - address[1] < _TRUSTED_SECONDS:
            raise
        return None
    if answer.status < 300:
        return answer
    finish(answer)
    return None


def range_of(wanted: Object, start: int, stop: int) -> dict[str, str]:
    """Make the Range header. Omit it for a whole file, for servers that do not support it."""
    return {} if stop - start == wanted.size else {"range": f"bytes={start}-{stop - 1}"}


def parts_of(answer: Any, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
    """Check that `answer` is this range of this version, and yield its body in parts."""
    try:
        _check_part(answer, wanted, start, stop)
        with network_faults(wanted.url):
            while start < stop and (part := answer.read(min(CHUNK, stop - start))):
                start += len(part)
                yield part
    except Unavailable:
        answer.close()
        raise
    finally:
        finish(answer)


def check(answer: Any, url: str) -> None:
    """Raise unless `answer` is a success."""
    if answer.status == 404:
        raise missing(url)
    if answer.status in (401, 403):
        raise refused(url, status_of(answer))
    if answer.status >= 300:
        raise PipeError(f"{redact(url)}: the request failed ({status_of(answer)}). Check the URL.")


def _check_part(answer: Any, wanted: Object, start: int, stop: int) -> None:
    """Raise unless the body of `answer` is this range of this version."""
    if answer.status == 416:  # the file has shrunk
        wanted.check(_size(answer) or 0, None)
    check(answer, wanted.url)
    size = wanted.size if (told := _size(answer)) is None else told
    wanted.check(size, _version(answer))
    if answer.status != 206 and stop - start != size:
        raise PipeError(
            f"{redact(wanted.url)}: the server ignores Range requests, so parts of the file cannot "
            "be fetched. Use a server that honours them, or download the files."
        )
    sent = answer.headers.get("Content-Range", "")
    if answer.status == 206 and not sent.startswith(f"bytes {start}-"):
        raise PipeError(f"{redact(wanted.url)}: the server sent {sent!r:.60} for byte {start} on")


def _size(answer: Any) -> int | None:
    """Return the size of the whole file, if `answer` gives it."""
    name = {200: "Content-Length", 206: "Content-Range", 416: "Content-Range"}.get(answer.status)
    found = re.search(r"\d+$", answer.headers.get(name, "")) if name else None
    return int(found[0]) if found else None


def _version(answer: Any) -> str:
    tag = answer.headers.get("ETag")
    date = None if tag else parsedate_tz(answer.headers.get("Last-Modified", ""))
    return version_of(tag, mktime_tz(date) if date else 0)
