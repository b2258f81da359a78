"""Single HTTP requests, through urllib3. Only the fetcher process imports this.

obstore would quote a URL anew, and it hides redirects and the headers of a refusal.
"""

import base64
import contextlib
import io
import os
import re
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from typing import Any, BinaryIO
from urllib.parse import unquote, urljoin, urlsplit

from ..._util.validate import import_optional
from ..._util.wording import option
from ...errors import PipeError, UsageError
from ..names import is_web, origin_of, redact
from .objects import is_on
from .retry import Unavailable, is_temporary

urllib3 = import_optional("urllib3", "remote", "Reading from a web server")

_CONNECTIONS = 256
_REDIRECTS = 10
_SHORT_BODY = 64 << 10
_FOR_ANY_SERVER = ("range", "if-none-match", "user-agent", "content-length", "content-md5")
_UNITS = {"ms": 1e-3, "msec": 1e-3, "milli": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86_400}
# How many bytes a proxy may buffer, and the fewest that it passes on in a second.
_BUFFERED, _SLOWEST_RELAY = 16 << 20, 64 << 10
_OPTIONS = re.compile(  # obstore's options; those for its pool and HTTP/2 are ignored here
    r"allow_(http|invalid_certificates)|(connect_|read_)?timeout|default_(headers|content_type)"
    r"|proxy_(url|excludes|ca_certificate)|root_certificate|user_agent|ca_file"
    r"|http[12]_\w+|pool_\w+|randomize_addresses"
)
_NO_RETRIES = urllib3.Retry(False)
_opening = threading.Lock()


class Client:
    """Connections, with the timeouts, proxies and certificates of some `client_options`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for name in options:
            if not _OPTIONS.fullmatch(name):
                raise UsageError(f"client_options has no {name!r}. See docs/reference/storage.md.")
        self._options = options
        self.headers = {
            name.lower(): value.decode("latin-1") if isinstance(value, bytes) else value
            for name, value in options.get("default_headers", {}).items()
        }
        """The user's headers, which a store sends only to its own server."""
        self._agent = {"user-agent": options.get("user_agent", "shardpipes")}
        self._timeout = urllib3.Timeout(
            connect=_seconds(self._options.get("connect_timeout", "10s")),
            read=_seconds(self._options.get("read_timeout", self._options.get("timeout", "30s"))),
        )
        self._pools: dict[str, tuple[Any, bool]] = {}

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: BinaryIO | None = None,
        follow: Callable[[Any], bool] = lambda redirect: True,
    ) -> Any:
        """Send a request, and return the response with its final `url` and an unread body.

        `headers` go to the server of `url` alone. urllib3 could follow redirects itself, but would
        keep one proxy for all servers, and go from https to http.
        """
        home = origin_of(url)
        for _ in range(_REDIRECTS):
            origin, sent = origin_of(url), {**self._agent, **headers}
            if origin != home:
                sent = {name: value for name, value in sent.items() if name in _FOR_ANY_SERVER}
            timeout = self._timeout if body is None else self._rewind(body)
            with network_faults(url):
                pool, proxied = self._pool(origin)
                answer = pool.urlopen(
                    method,
                    url if proxied else _target(url),
                    body=body,
                    headers=sent,
                    timeout=timeout,
                    retries=_NO_RETRIES,
                    assert_same_host=False,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
            answer.url = url
            if is_temporary(answer.status):
                finish(answer)
                raise Unavailable(status_of(answer), wait=_wait(answer.headers))
            if not ((location := answer.get_redirect_location()) and follow(answer)):
                return answer
            finish(answer)
            url = urljoin(url, location)
            downgraded = origin.startswith("https:") and origin_of(url).startswith("http:")
            if not is_web(url) or (downgraded and not is_on(self._options.get("allow_http"))):
                raise PipeError(
                    f"{redact(answer.url)} redirects to {redact(url)}, which is not https. If you "
                    "trust it, pass "
                    f"{option('storage_options', {'client_options': {'allow_http': True}})}."
                )
        raise PipeError(f"{redact(url)} redirects over {_REDIRECTS} times. Check the address.")

    def _rewind(self, body: BinaryIO) -> Any:
        """Rewind an upload's body, and return its timeouts. They apply to each block."""
        size, idle = body.seek(0, io.SEEK_END), self._timeout.read_timeout
        body.seek(0)
        # urllib3 applies the connect timeout while it sends.
        return urllib3.Timeout(connect=idle, read=idle + min(size, _BUFFERED) / _SLOWEST_RELAY)

    def _pool(self, origin: str) -> tuple[Any, bool]:
        with _opening:
            if origin not in self._pools:
                self._pools[origin] = _open_pool(origin, self._options)
            return self._pools[origin]


def _open_pool(origin: str, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """Open the connection pool for one server. Also return whether it uses a proxy."""
    scheme, _, host = origin.partition("://")
    tcp = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # or a slow upload would advance in megabytes
        tcp.append((socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SHORT_BODY))
    settings: dict[str, Any] = {"maxsize": _CONNECTIONS, "socket_options": tcp}
    if scheme == "https":  # one context for all connections, as loading certificates is slow
        file = options.get("ca_file")
        try:
            context = ssl.create_default_context(cafile=file and os.path.expanduser(file))
        except OSError as error:
            raise UsageError(
                f"{file} holds no certificates ({error}). Check AWS_CA_BUNDLE."
            ) from None
        settings["ssl_context"] = context
        for name in options.keys() & {"root_certificate", "proxy_ca_certificate"}:
            pem = options[name]
            context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
        if is_on(options.get("allow_invalid_certificates")):
            context.check_hostname, settings["cert_reqs"] = False, ssl.CERT_NONE
    proxies = urllib.request.getproxies_environment()
    if "proxy_url" in options:
        proxies = {"all": options["proxy_url"], "no": options.get("proxy_excludes", "")}
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
        return urllib3.connection_from_url(origin, **settings), False
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return urllib3.ProxyManager(proxy, proxy_headers=login_of(proxy, "proxy-"), **settings), True


def _target(url: str) -> str:
    """Return the path and query of `url`, without quoting them again."""
    target = re.sub("^[^/]*//[^/?#]*", "", url).partition("#")[0]
    return target if target.startswith("/") else f"/{target}"


def login_of(url: str, prefix: str = "") -> dict[str, str]:
    """Make the authorization header for a name and password in the URL, if it has any."""
    login = unquote(urlsplit(url).netloc.rpartition("@")[0]).encode()
    return {f"{prefix}authorization": f"Basic {base64.b64encode(login).decode()}"} if login else {}


def _seconds(duration: str | timedelta) -> float:
    """Convert a duration in obstore's form, such as "30s" or "1m 30s", to seconds."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    parts = re.findall(rf"([\d.]+) *({'|'.join(_UNITS)})", str(duration))
    if not parts:
        raise UsageError(f"a timeout must be a timedelta or text such as '30s', not {duration!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def _wait(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait, from `Retry-After` or else from an exhausted `RateLimit`."""
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    if date := parsedate_tz(after):
        return max(0.0, mktime_tz(date) - time.time())
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0.0


def status_of(answer: Any) -> str:
    reason = answer.headers.get("X-Error-Code") or answer.reason or ""
    return f"status code: {answer.status} {reason:.40}".strip()


def body_of(answer: Any) -> bytes:
    try:
        with network_faults(answer.url):
            return bytes(answer.read())
    finally:
        finish(answer)


def finish(answer: Any) -> None:
    """Release a response's connection: for reuse if little of the body is left, else closed."""
    if answer.connection is None:  # reading to the end has already released it
        return
    if answer.length_remaining is not None and answer.length_remaining <= _SHORT_BODY:
        answer.drain_conn()
    else:
        answer.close()
    answer.release_conn()


@contextlib.contextmanager
def network_faults(url: str) -> Iterator[None]:
    """Reword urllib3's errors, without the URLs in them."""
    try:
        yield
    except urllib3.exceptions.LocationValueError:
        raise UsageError(f"{redact(url)} cannot be opened: it is not a valid URL") from None
    except urllib3.exceptions.HTTPError as error:
        cause = error.__cause__ or error.__context__ or error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise PipeError(
                f"{redact(url)}: the server's certificate is not trusted ({cause.verify_message})."
                " Name the file of its authority with SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE."
            ) from None
        absent = isinstance(
            error, urllib3.exceptions.NewConnectionError | urllib3.exceptions.ProxyError
        )
        raise Unavailable(redact(str(cause) or repr(cause))[:200], absent=absent) from None
    except ValueError as error:
        if not str(error).startswith("Invalid header"):
            raise
        raise UsageError(  # without the header, which may be a secret
            f"{redact(url)}: a key, token or header holds a line break. Remove it."
        ) from None
