"""Single HTTP requests, through urllib3. Only the fetcher process imports this.

obstore would quote a URL anew, and it hides redirects and the headers of a refusal.
"""

import base64
import contextlib
import functools
import pickle
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from ..._util.validate import import_optional
from ...errors import PipeError, UsageError
from ..names import is_web, origin_of, redact
from .retry import Unavailable, may_pass

urllib3 = import_optional("urllib3", "remote", "Reading from a web server")

_CONNECTIONS = 256
_REDIRECTS = 10
_SHORT_BODY = 64 << 10
_SECRET_HEADERS = ("authorization", "cookie", "proxy-authorization")
_UNITS = {"ms": 1e-3, "msec": 1e-3, "milli": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NO_RETRIES = urllib3.Retry(False)
_opening = threading.Lock()


def client_for(url: str, options: bytes) -> "Client":
    """The client for the server of `url`, with these pickled `storage_options`."""
    parts = urlsplit(url)
    with _opening:
        return _client(f"{parts.scheme}://{parts.netloc}", options)


class Client:
    """Sends secrets to the server `home`, and to no other."""

    def __init__(self, home: str, options: bytes) -> None:
        given = pickle.loads(options) if options else {}
        self.retry_config = given.get("retry_config", {})
        self._home, self._options = origin_of(home), given.get("client_options", {})
        headers = {"User-Agent": self._options.get("user_agent", "shardpipes"), **_login(home)}
        headers |= self._options.get("default_headers", {})
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._public = {n: v for n, v in self._headers.items() if n not in _SECRET_HEADERS}
        self._timeout = urllib3.Timeout(
            connect=_seconds(self._options.get("connect_timeout", "10s")),
            read=_seconds(self._options.get("read_timeout", self._options.get("timeout", "30s"))),
        )
        self._pools: dict[str, tuple[Any, bool]] = {}

    def send(self, method: str, url: str, headers: Mapping[str, str]) -> Any:
        """The answer after any redirects, with its final `url` and its body unread."""
        for _ in range(_REDIRECTS):
            origin = origin_of(url)
            own = self._headers if origin == self._home else self._public
            with network_faults(url):
                pool, proxied = self._pool(origin)
                answer = pool.urlopen(
                    method,
                    url if proxied else _target(url),
                    headers={**own, **headers},
                    timeout=self._timeout,
                    retries=_NO_RETRIES,
                    assert_same_host=False,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
            answer.url = url
            if may_pass(answer.status):
                finish(answer)
                raise Unavailable(status_of(answer), answered=True, wait=_wait(answer.headers))
            if not (location := answer.get_redirect_location()):
                return answer
            finish(answer)
            url = urljoin(url, location)
            downgraded = origin.startswith("https:") and origin_of(url).startswith("http:")
            if not is_web(url) or (downgraded and not self._options.get("allow_http")):
                raise PipeError(
                    f"{redact(answer.url)} redirects to {redact(url)}, which is not https. If you "
                    "trust it, pass storage_options={'client_options': {'allow_http': True}}."
                )
        raise PipeError(f"{redact(url)} redirects over {_REDIRECTS} times. Check the address.")

    def _pool(self, origin: str) -> tuple[Any, bool]:
        with _opening:
            if origin not in self._pools:
                self._pools[origin] = _open_pool(origin, self._options)
            return self._pools[origin]


_client = functools.lru_cache(32)(Client)


def _open_pool(origin: str, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """The connections to one server, and whether they lead through a proxy."""
    scheme, _, host = origin.partition("://")
    settings: dict[str, Any] = {"maxsize": _CONNECTIONS}
    if scheme == "https":  # one context for all connections, as loading certificates is slow
        context = settings["ssl_context"] = ssl.create_default_context()
        for name in options.keys() & {"root_certificate", "proxy_ca_certificate"}:
            pem = options[name]
            context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
        if options.get("allow_invalid_certificates"):
            context.check_hostname, settings["cert_reqs"] = False, ssl.CERT_NONE
    proxies = urllib.request.getproxies_environment()
    if "proxy_url" in options:
        proxies = {"all": options["proxy_url"], "no": options.get("proxy_excludes", "")}
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
        return urllib3.connection_from_url(origin, **settings), False
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return urllib3.ProxyManager(proxy, proxy_headers=_login(proxy, "Proxy-"), **settings), True


def _target(url: str) -> str:
    """The path and query, untouched."""
    target = re.sub("^[^/]*//[^/?#]*", "", url).partition("#")[0]
    return target if target.startswith("/") else f"/{target}"


def _login(url: str, prefix: str = "") -> dict[str, str]:
    """The header for a name and password in the URL."""
    login = unquote(urlsplit(url).netloc.rpartition("@")[0]).encode()
    return {f"{prefix}Authorization": f"Basic {base64.b64encode(login).decode()}"} if login else {}


def _seconds(duration: str | timedelta) -> float:
    """A duration as obstore takes it, such as "30s" or "1m 30s"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    parts = re.findall(rf"([\d.]+) *({'|'.join(_UNITS)})", str(duration))
    if not parts:
        raise UsageError(f"a timeout must be a timedelta or text such as '30s', not {duration!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def _wait(headers: Mapping[str, str]) -> float:
    """The seconds that `Retry-After` asks for, or else a `RateLimit` that is used up."""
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


def finish(answer: Any) -> None:
    """Keep the connection if little of the body is left, and otherwise close it."""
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
                " Name the file of its authority with SSL_CERT_FILE."
            ) from None
        raise Unavailable(redact(str(cause) or repr(cause))[:200], answered=False) from None
