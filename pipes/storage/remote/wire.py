"""One HTTP/1.1 exchange on an open socket. Only the fetcher process imports this.

urllib3 and `http.client` take more of the processor for a request than half a megabyte of its body
does, and a first epoch makes thousands. Every fault is an OSError.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

_LINE_BYTES, _MOST_HEADERS = 64 << 10, 256
_BLOCK = 64 << 10
_STATUS = re.compile(rb"HTTP/1\.([01]) +(\d{3})([^\r\n]*)\r?\n")
_NUMBER = re.compile("[0-9]{1,18}")
_CHUNK = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(;.*)?\r?\n")


class Connection:
    def __init__(self, socket: Any, keep: Callable[["Connection"], None]) -> None:
        """`keep` takes the connection back when an answer has left it fit for another."""
        self.socket, self.keep = socket, keep
        self.stream: BinaryIO = socket.makefile("rb")

    def send(self, method: str, target: str, headers: Mapping[str, str], body: Any = None) -> None:
        """The socket's timeout runs for each block of the stream `body`, never for the whole."""
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        head = "\r\n".join(lines)
        if not head.count("\n") == head.count("\r") == len(lines) - 1:
            raise ValueError("a header holds a line break")
        self.socket.sendall(head.encode())
        with contextlib.suppress(ConnectionError):  # a refusal may come before the body has gone
            while body and (block := body.read(_BLOCK)):
                self.socket.sendall(block)

    def close(self) -> None:
        self.stream.close()
        self.socket.close()


class Answer:
    """A status and `headers` with lower-case names. The body waits to be read."""

    url = ""

    def __init__(self, connection: Connection, method: str) -> None:
        self._connection: Connection | None = connection
        self._stream = connection.stream
        for _ in range(_MOST_HEADERS):
            if not (match := _STATUS.fullmatch(self._line())):
                raise OSError("the answer is not HTTP")
            self.status, self.reason = int(match[2]), match[3].decode("latin-1").strip()
            self.headers = headers = self._headers()
            if self.status >= 200:
                break
        else:
            raise OSError("the answer never starts")
        empty = method in ("HEAD", "CONNECT") or self.status in (204, 304)
        self._chunked = not empty and "chunked" in headers.get("transfer-encoding", "").lower()
        self._left: int | None = 0
        """The rest of the body or of its chunk. None if the body ends with the connection."""
        if not (empty or self._chunked):
            length = headers.get("content-length")
            if length is not None and not _NUMBER.fullmatch(length):
                raise OSError("the answer has an impossible length")
            self._left = None if length is None else int(length)
        self._reusable = match[1] == b"1" and "close" not in headers.get("connection", "").lower()

    def read(self, size: int) -> bytes:
        """Up to `size` bytes of the body, and none only at its end."""
        if self._left is None:
            return self._stream.read(size)
        if self._chunked and not self._left:
            if not (match := _CHUNK.fullmatch(self._line())):
                raise OSError("a chunk of the answer has no length")
            if not (left := int(match[1], 16)):
                self._chunked = False
                self._headers()
            self._left = left
        if not self._left:
            return b""
        if not (data := self._stream.read(min(size, self._left))):
            raise ConnectionError("the answer is cut short")
        self._left -= len(data)
        if self._chunked and not self._left and self._line().strip():
            raise OSError("a chunk of the answer is too long")
        return data

    def finish(self) -> None:
        """Keep the connection if little of the body is left, and otherwise close it."""
        if self._connection and self._reusable and self._left and self._left <= _BLOCK:
            with contextlib.suppress(OSError):
                self.read(_BLOCK)
        if self._connection and self._reusable and self._left == 0 and not self._chunked:
            self._connection.keep(self._connection)
            self._connection = None
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _line(self) -> bytes:
        line = self._stream.readline(_LINE_BYTES)
        if not line.endswith(b"\n"):
            raise ConnectionError("the answer is cut short" if line else "the server has hung up")
        return line

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            if not (line := self._line().decode("latin-1").rstrip("\r\n")):
                return headers
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            if headers.setdefault(name, value) != value:
                headers[name] += f", {value}"
        raise OSError(f"the answer has over {_MOST_HEADERS} headers")
