"""Single HTTP requests, with their redirects. Only the fetcher process imports this.

obstore would quote a URL anew, and it hides redirects and the headers of a refusal.
"""

import functools
import io
import re
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin

from ...errors import PipeError, UsageError
from ..names import is_web, origin_of, redact
from .objects import options_of
from .retry import Unavailable, may_pass
from .routes import Route, login
from .wire import Answer, Connection

_REDIRECTS = 10
_MOST_BYTES = 1 << 30  # of a listing, or of another body that is read whole
_BUFFERED, _SLOWEST_RELAY = 16 << 20, 64 << 10  # bytes that a proxy may hold, and pass on a second
_SECRET_HEADERS = ("authorization", "cookie", "proxy-authorization", "host", "x-amz-security-token")
_UNITS = {"ms": 1e-3, "msec": 1e-3, "milli": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_URL = re.compile(r"([^/]*//[^/?#]*)/?([^#]*)")
_ILLEGAL = re.compile(r"[^\w%!$&'()*+,;=:@/?.~-]+|%(?![0-9a-fA-F]{2})", re.ASCII)
_opening = threading.Lock()


def client_for(url: str, options: bytes) -> "Client":
    """The client for the server of `url`, with these pickled `storage_options`."""
    with _opening:
        return _client(_split(url)[0], options)


@functools.lru_cache(32)
def _client(home: str, options: bytes) -> "Client":
    return Client(home, options_of(options).get("client_options", {}))


class Client:
    """Sends secrets to the server `home`, and to no other."""

    def __init__(self, home: str, options: Mapping[str, Any]) -> None:
        self._home, self._options = origin_of(home), options
        headers = {"user-agent": options.get("user_agent", "shardpipes"), **login(home)}
        headers |= {"accept-encoding": "identity", **options.get("default_headers", {})}
        self._headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in headers.items()
        }
        self._to_connect = _seconds(options.get("connect_timeout", "10s"))
        self._to_read = _seconds(options.get("read_timeout", options.get("timeout", "30s")))
        self._routes: dict[str, Route] = {}

    def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | Path | None = None
    ) -> Answer:
        """The answer after any redirects, with its final `url`. Header names are lower-case."""
        for _ in range(_REDIRECTS):
            origin, sent = origin_of(url), {**self._headers, **headers}
            if origin != self._home:
                sent = {name: value for name, value in sent.items() if name not in _SECRET_HEADERS}
            try:
                answer = self._exchange(origin, method, _split(url)[1], sent, body)
            except OSError as error:
                raise fault(error, url) from None
            except ValueError as error:
                raise UsageError(f"{redact(url)} cannot be opened: {error}") from None
            answer.url = url
            if may_pass(answer.status):
                answer.finish()
                raise Unavailable(status_of(answer), wait=_wait(answer.headers))
            if answer.status not in (301, 302, 303, 307, 308) or "location" not in answer.headers:
                return answer
            answer.finish()
            url = urljoin(url, answer.headers["location"])
            downgraded = origin.startswith("https:") and origin_of(url).startswith("http:")
            if not is_web(url) or (downgraded and not self._options.get("allow_http")):
                raise PipeError(
                    f"{redact(answer.url)} redirects to {redact(url)}, which is not https. If you "
                    "trust it, pass storage_options={'client_options': {'allow_http': True}}."
                )
        raise PipeError(f"{redact(url)} redirects over {_REDIRECTS} times. Check the address.")

    def _exchange(
        self, origin: str, method: str, target: str, headers: dict[str, str], body: Any
    ) -> Answer:
        with _opening:
            if not (route := self._routes.get(origin)):
                route = self._routes[origin] = Route(origin, self._options)
        target, headers = route.prefix + target, {**route.headers, **headers}
        try:
            return self._ask(route.idle.pop(), method, target, headers, body)
        except TimeoutError:  # the others may be as dead, and each would take as long to show it
            route.idle.clear()
            raise
        except (IndexError, OSError):  # servers close connections that have been idle
            connection = route.connect(self._to_connect)
        connection.socket.settimeout(self._to_read)
        return self._ask(connection, method, target, headers, body)

    def _ask(
        self, connection: Connection, method: str, target: str, headers: dict[str, str], body: Any
    ) -> Answer:
        try:
            if body is None:
                connection.send(method, target, headers)
                return Answer(connection, method)
            size = body.stat().st_size if isinstance(body, Path) else len(body)
            with body.open("rb") if isinstance(body, Path) else io.BytesIO(body) as stream:
                connection.send(method, target, {**headers, "content-length": str(size)}, stream)
            connection.socket.settimeout(self._to_read + min(size, _BUFFERED) / _SLOWEST_RELAY)
            answer = Answer(connection, method)
            connection.socket.settimeout(self._to_read)
            return answer
        except BaseException:
            connection.close()
            raise


def _split(url: str) -> tuple[str, str]:
    """The server, and the path and query, in which only what no URL may hold is escaped."""
    if not (match := _URL.match(url)):
        raise UsageError(f"{redact(url)} cannot be opened: it is not a valid URL")
    return match[1], "/" + _ILLEGAL.sub(lambda found: quote(found[0]), match[2])


def _seconds(duration: str | timedelta) -> float:
    """A duration as obstore takes it, such as "30s" or "1m 30s"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    parts = re.findall(rf"([\d.]+) *({'|'.join(_UNITS)})", str(duration))
    if not parts:
        raise UsageError(f"a timeout must be a timedelta or text such as '30s', not {duration!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def timestamp(date: str) -> int:
    """The time that a header names, or 0."""
    from email.utils import mktime_tz, parsedate_tz

    try:
        return mktime_tz(parsed) if (parsed := parsedate_tz(date)) else 0
    except (ValueError, OverflowError):
        return 0


def _wait(headers: Mapping[str, str]) -> float:
    """The seconds that `Retry-After` asks for, or else a `RateLimit` that is used up."""
    after = headers.get("retry-after", "")
    if after.isdecimal():
        return float(after)
    if after and (date := timestamp(after)):
        return max(0.0, date - time.time())
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(reset[1]) if reset else 0.0


def status_of(answer: Answer) -> str:
    reason = answer.headers.get("x-error-code") or answer.reason
    return f"status code: {answer.status} {reason:.40}".strip()


def read_part(answer: Answer, size: int) -> bytes:
    try:
        return answer.read(size)
    except OSError as error:
        answer.close()
        raise fault(error, answer.url) from None


def body_of(answer: Answer) -> bytes:
    body = bytearray()
    while part := read_part(answer, 1 << 20):
        body += part
        if len(body) > _MOST_BYTES:
            answer.close()
            raise PipeError(
                f"{redact(answer.url)} sends over {_MOST_BYTES} bytes. Check the address."
            )
    answer.finish()
    return bytes(body)


def fault(error: OSError, url: str) -> Exception:
    if cause := getattr(error, "verify_message", None):
        return PipeError(
            f"{redact(url)}: the server's certificate is not trusted ({cause}). Name the file of "
            "its authority with SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE."
        )
    if error.filename:
        return PipeError(f"{error.filename} cannot be uploaded: {error.strerror}")
    # A server that speaks no TLS is as wrong an address as one where nothing listens.
    absent = getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
    return Unavailable(str(error)[:200], absent=absent)
