"""Connections to one server: direct or through a proxy, with TLS, and kept for the next request.

Only the fetcher process imports this. What only TLS or a proxy needs is imported on demand.
"""

import base64
import contextlib
import os
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from ..._util.validate import import_optional
from ...errors import PipeError, UsageError
from .retry import Unavailable
from .wire import Answer, Connection

_UNSENT = 64 << 10
_PORTS = {"http": 80, "https": 443}


def login(url: str, header: str = "authorization") -> dict[str, str]:
    """The header for a name and password in the URL."""
    secret = unquote(urlsplit(url).netloc.rpartition("@")[0]).encode()
    return {header: f"Basic {base64.b64encode(secret).decode()}"} if secret else {}


class Route:
    """`prefix` goes before each request's path, and `headers` go with it."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self._server = server = urlsplit(origin)
        proxy = _proxy_for(server, options)
        self._proxy, self._login = urlsplit(proxy), login(proxy, "proxy-authorization")
        relayed = bool(proxy) and server.scheme == "http"
        self.prefix = origin if relayed else ""
        self.headers = {"host": server.netloc.encode("idna").decode()}
        self.headers |= self._login if relayed else {}
        # One context for all connections, as loading certificates is slow.
        self._tls = _context(options) if "https" in (server.scheme, self._proxy.scheme) else None
        self.idle: list[Connection] = []

    def connect(self, timeout: float) -> Connection:
        first = self._proxy if self._proxy.netloc else self._server
        try:
            raw = socket.create_connection(_address(first), timeout)
        except (socket.gaierror, ConnectionRefusedError) as error:
            raise Unavailable(str(error), absent=True) from None
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(AttributeError, OSError):  # or uploads would advance in megabytes
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
        stream = self._secured(raw, first)
        if first is self._proxy and not self.prefix:
            self._tunnel(Connection(stream, self.idle.append))
            stream = self._secured(stream, self._server, nested=stream is not raw)
        return Connection(stream, self.idle.append)

    def _secured(self, stream: Any, peer: SplitResult, nested: bool = False) -> Any:
        if not (self._tls and peer.scheme == "https"):
            return stream
        if nested:
            module = import_optional("urllib3.util.ssltransport", "remote", "An https:// proxy")
            return module.SSLTransport(stream, self._tls, peer.hostname)
        return self._tls.wrap_socket(stream, server_hostname=peer.hostname)

    def _tunnel(self, connection: Connection) -> None:
        host = self.headers["host"] + ("" if self._server.port else ":443")
        connection.send("CONNECT", host, {"host": host, **self._login})
        status = Answer(connection, "CONNECT").status
        connection.stream.close()
        if status >= 500:
            raise OSError(f"the proxy answers {status}")
        if status >= 300:
            raise PipeError(
                f"the proxy {self._proxy.hostname} refuses to reach {host} (status code: {status})."
                " Check HTTPS_PROXY and NO_PROXY."
            )


def _address(url: SplitResult) -> tuple[str, int]:
    if not url.hostname or url.scheme not in _PORTS:
        raise ValueError("its server or proxy is not an http(s):// host")
    return url.hostname, url.port or _PORTS[url.scheme]


def _proxy_for(server: SplitResult, options: Mapping[str, Any]) -> str:
    if "proxy_url" not in options and not any(n.lower().endswith("_proxy") for n in os.environ):
        return ""
    import urllib.request

    proxies = urllib.request.getproxies_environment()
    if "proxy_url" in options:
        proxies = {"all": options["proxy_url"], "no": options.get("proxy_excludes", "")}
    proxy = proxies.get(server.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(server.netloc, proxies):  # type: ignore[attr-defined]
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _context(options: Mapping[str, Any]) -> Any:
    import ssl

    file = options.get("ca_file")
    try:
        context = ssl.create_default_context(cafile=file and os.path.expanduser(file))
    except OSError as error:
        raise UsageError(f"{file} holds no certificates ({error}). Check AWS_CA_BUNDLE.") from None
    for name in options.keys() & {"root_certificate", "proxy_ca_certificate"}:
        pem = options[name]
        context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
    if options.get("allow_invalid_certificates"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
