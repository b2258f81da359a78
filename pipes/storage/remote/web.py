"""Files on web servers. Only the fetcher process imports this."""

import functools
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from ...errors import PipeError
from ..cache import key_of
from ..names import is_hub, origin_of, redact
from .client import Client, client_for, finish, network_faults, status_of
from .objects import Facts, Object, Sink, missing, options_of, refused, version_of
from .retry import Unavailable, retried, trust
from .segments import GRAIN

_CHUNK = 512 << 10  # it stays in the processor's cache until it is stored
_MOST_ADDRESSES = 65_536
_TRUSTED_SECONDS = 60  # an older address that fails is looked up again, in case its host has gone

_addresses: dict[tuple[str, str | None], list[Any]] = {}
"""For a URL and a version: where its redirects led, and when."""
_knows_head: set[str] = set()
"""The servers that have answered a HEAD. Others may say 404 because they route only GET."""


def stat(url: str, options: bytes) -> Facts | None:
    """The facts of the file at `url`, or None if there is none."""
    client = client_for(url, options)

    def ask() -> Any:
        return _head(client, url) or client.send("GET", url, {"range": "bytes=0-0"})

    finish(answer := retried(ask, url, retry_config(options)))
    if answer.status == 416:  # an empty file has no first byte
        return 0, _version(answer)
    # Web servers answer for a folder with a page, and some for a missing file too.
    page = answer.status < 300 and answer.headers.get("Content-Type", "").startswith("text/html")
    if answer.status == 404 or (page and not redact(url).endswith((".html", ".htm"))):
        return None
    check(answer, url)
    return facts_of(answer, url)


def _head(client: Client, url: str) -> Any:
    """The answer to HEAD, or None if GET must be asked."""
    if "?" in url:  # a signed URL is good for GET alone
        return None
    try:
        finish(answer := client.send("HEAD", url, {}))
    except Unavailable as fault:
        if fault.wait or fault.absent:
            raise
        return None
    if _size(answer) is not None:
        _knows_head.add(origin_of(url))
        return answer
    return answer if answer.status == 404 and origin_of(url) in _knows_head else None


def facts_of(answer: Any, url: str) -> Facts:
    if (size := _size(answer)) is None:
        raise PipeError(f"{redact(url)}: the server does not tell its size. Download the file.")
    return size, _version(answer)


def retry_config(options: bytes) -> Mapping[str, Any]:
    config: Mapping[str, Any] = options_of(options).get("retry_config", {})
    return config


def download(wanted: Object, start: int, stop: int, sink: Sink, url: str | None = None) -> None:
    """These bytes of this version. `url` is where to ask, if `wanted` is not a web URL."""
    url = url or wanted.url
    get = functools.partial(_get, client_for(url, wanted.options), url, wanted)
    receive(wanted, start, stop, sink, get, url)


def receive(
    wanted: Object, start: int, stop: int, sink: Sink, get: Callable[[Any], Any], url: str
) -> None:
    """Pass a range to `sink`, from as many calls of `get(headers)` as it takes."""
    at, rest = start, b""

    def attempt() -> None:
        nonlocal at, rest
        # Small files can thus be read even from a server that knows no ranges.
        headers = {} if stop - at == wanted.size else {"range": f"bytes={at}-{stop - 1}"}
        answer, first = get(headers), at
        try:
            _check_part(answer, wanted, at, stop)
            with network_faults(url):
                while at < stop and (part := answer.read(min(_CHUNK, stop - at))):
                    at += len(part)
                    data = memoryview(rest + part if rest else part)
                    whole = len(data) - (len(data) % GRAIN if at < stop else 0)
                    sink(at - len(data), data[:whole])
                    rest = bytes(data[whole:])
            if at == first:
                raise Unavailable("the body is empty")
        except Unavailable:
            answer.close()
            if at == first:
                raise
        finally:
            finish(answer)

    trust(url)
    while at < stop:  # a body that was cut goes on from its offset
        retried(attempt, url, retry_config(wanted.options))


def _get(client: Client, url: str, wanted: Object, headers: Mapping[str, str]) -> Any:
    """GET `url` from where its redirects last led, until that address expires."""
    key = url, wanted.version
    if len(_addresses) > _MOST_ADDRESSES:
        _addresses.clear()
    known = _addresses.get(key)
    while True:
        if known and (answer := _get_from(client, url, known[0], known[1], headers)):
            return answer
        newest = _addresses.get(key)
        if is_hub(wanted.url):
            known = _addresses[key] = _hub_address(client, url, wanted, known)
        elif newest is None or newest == known:
            if (answer := client.send("GET", url, headers)).status < 300:
                _addresses[key] = [answer.url, time.time()]
            return answer
        else:
            known = newest


def _hub_address(client: Client, url: str, wanted: Object, refused: Any) -> Any:
    """The Hub counts these requests, so one process makes each for the whole machine."""

    def ask() -> list[Any]:
        finish(answer := client.send("GET", url, {}))
        if answer.status >= 300 and origin_of(answer.url) != origin_of(url):
            raise Unavailable(status_of(answer))  # the Hub has granted access
        check(answer, url)
        return [answer.url, time.time()]

    return wanted.cache.note(key_of("address", url), ask, lambda address: address != refused)


def _get_from(
    client: Client, url: str, address: str, since: float, headers: Mapping[str, str]
) -> Any:
    """The answer from a remembered address, or None if `url` should be asked again."""
    try:
        answer = client.send("GET", address, headers)
    except Unavailable as fault:
        if address == url or fault.wait or time.time() - since < _TRUSTED_SECONDS:
            raise
        return None
    if answer.status < 300 or address == url:
        return answer
    finish(answer)
    return None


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
    """The size of the whole file, if `answer` tells it."""
    name = {200: "Content-Length", 206: "Content-Range", 416: "Content-Range"}.get(answer.status)
    found = re.search(r"\d+$", answer.headers.get(name, "")) if name else None
    return int(found[0]) if found else None


def _version(answer: Any) -> str:
    tag = answer.headers.get("ETag")
    date = None if tag else parsedate_tz(answer.headers.get("Last-Modified", ""))
    return version_of(tag, mktime_tz(date) if date else 0)
