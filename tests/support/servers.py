"""Loopback servers for tests and benchmarks: files over HTTP, a faulty proxy, and SeaweedFS."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections import namedtuple
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

Request = namedtuple("Request", "method path query start size target authorization headers")


class Server(ThreadingHTTPServer):
    """Logs every answer, and spoils some on demand.

    `latency` delays each answer. `fault(method, path)` may return an HTTP status, "cut" to close
    the connection half way through the body, "stall" to stop there, or "drop" to answer nothing.
    A status may come with headers, as a pair.
    """

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = 0.0
        self.fault = lambda method, path: None
        self.log = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def fetched(self, suffix=""):
        """Bytes sent for the files whose names end in `suffix`."""
        return sum(r.size for r in self.log if r.method == "GET" and r.path.endswith(suffix))

    def fail(self, *faults, method="GET"):
        """Spoil the next requests of this method, one for each fault."""
        left = iter(faults)
        self.fault = lambda asked, path: next(left, None) if asked == method else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    requestline = ""

    def parse_request(self):
        """The base class's parser would cost a benchmark's cores more than the client does."""
        self.command, self.path, self.request_version = self.raw_requestline.decode().split()
        self.headers, self.close_connection = http.client.HTTPMessage(), False
        while line := self.rfile.readline().strip():
            name, _, value = line.decode().partition(":")
            self.headers.set_raw(name, value.strip())
        if self.headers["Connection"] == "close":
            self.close_connection = True
        return self.headers["Expect"] != "100-continue" or self.handle_expect_100()

    def handle_any(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        sent = self.receive(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.latency)
        fault = self.server.fault(self.command, path)
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            headers, body = {"Content-Length": "0", **headers} if status != 200 else headers, b""
        else:
            status, headers, body = self.answer(path, sent)
        if self.command == "HEAD" or fault == "drop":
            body = b""
        elif fault in ("cut", "stall"):
            body = body[: len(body) // 2]
        start = re.match(r"bytes (\d+)", headers.get("Content-Range", "bytes 0"))
        asked = self.path, self.headers.get("Authorization"), self.headers
        self.server.log.append(
            Request(self.command, path, url.query, int(start[1]), len(body), *asked)
        )
        if fault != "drop":
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.send_body(body)
        if fault == "stall":
            self.server.closing.wait(60)
        self.close_connection |= isinstance(fault, str)

    def receive(self, size):
        return self.rfile.read(size)

    def send_body(self, body):
        if not isinstance(body, range):
            self.wfile.write(body)
        elif body:
            with self.file.open("rb") as stream:
                self.connection.sendfile(stream, body.start, len(body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PROPFIND = handle_any


class FileHandler(_Handler):
    def answer(self, path, sent):
        file = self.server.root / path.lstrip("/")
        if self.command not in ("GET", "HEAD"):
            return 405, {"Content-Length": "0"}, b""
        if "list-type=2" in self.path:
            return self.listing(file, parse_qs(urlsplit(self.path).query).get("prefix", [""])[0])
        return self.answer_with(file)

    def answer_with(self, file):
        self.file = file
        if not file.is_file():
            return 404, {"Content-Length": "0"}, b""
        facts = file.stat()
        known = {"ETag": _etag(facts), "Last-Modified": formatdate(facts.st_mtime, usegmt=True)}
        headers = {name: known[name] for name in self.server.validators}
        status, start, stop = 200, 0, facts.st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            status, start, stop = 206, int(asked[1]), min(int(asked[2] or stop) + 1, stop)
            if start >= stop:
                return 416, {"Content-Length": "0"}, b""
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{facts.st_size}"
        return status, {**headers, "Content-Length": str(stop - start)}, range(start, stop)

    def listing(self, bucket, prefix):
        """Enough of S3's ListObjectsV2 for one folder or all below it, on one page."""
        folder = bucket / prefix
        entries = [
            f"<Contents><Key>{escape(prefix + str(file.relative_to(folder)))}</Key>"
            f"<Size>{file.stat().st_size}</Size>"
            f"<ETag>{_etag(file.stat())}</ETag>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for file in folder.glob("*" if "delimiter=" in self.path else "**/*")
            if file.is_file()
        ]
        body = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()
        return 200, {"Content-Length": str(len(body))}, body


class BucketHandler(FileHandler):
    """Takes uploads and deletions too."""

    def answer(self, path, sent):
        file, status = self.server.root / path.lstrip("/"), 200
        if self.command == "DELETE":
            file.unlink(missing_ok=True)
        elif self.command != "PUT":
            return super().answer(path, sent)
        elif "If-None-Match" in self.headers and file.exists():
            status = 412
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(sent)
        return status, {"ETag": '"1"', "Content-Length": "0"}, b""


def _etag(facts):
    return f'"{facts.st_mtime_ns:x}-{facts.st_size:x}"'


class _Proxy(_Handler):
    upstream = None

    def answer(self, path, sent):
        self.upstream = self.upstream or http.client.HTTPConnection(self.server.target, timeout=30)
        # The Host header is part of what an S3 client signs, so it passes unchanged.
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        self.upstream.request(self.command, self.path, sent or None, headers)
        response = self.upstream.getresponse()
        body = response.read()
        headers = {name.title(): value for name, value in response.getheaders()}
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = str(len(body))
        return response.status, headers, body

    def finish(self):
        if self.upstream:
            self.upstream.close()
        super().finish()


def file_server(root, handler=FileHandler):
    """A static server, which S3 clients can read too, with its top folders as buckets.

    Turn off its `ranges`, or thin out its `validators`, to make it a poorer one.
    """
    server = Server(handler)
    server.root, server.ranges, server.validators = Path(root), True, ["ETag", "Last-Modified"]
    return server


def secured(server, folder):
    """Put `server` behind TLS, with `openssl`. Return the file of its certificate."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http", "https")
    return folder / "cert.pem"


def proxy(url):
    """A server that passes requests on to the loopback server at `url`."""
    server = Server(_Proxy)
    server.target = urlsplit(url).netloc
    return server


_PARTS = ("master", "volume", "filer", "s3")
S3_KEYS = {"access_key_id": "dummy-key", "secret_access_key": "dummy-secret"}


def s3_options(url):
    return {"endpoint": url, "region": "us-east-1", **S3_KEYS}


@contextlib.contextmanager
def seaweedfs(folder, bucket="bucket"):
    """Run `weed`, which must be on PATH, on loopback. Yield the URL of its S3 server."""
    folder = Path(folder)
    keys = {"accessKey": S3_KEYS["access_key_id"], "secretKey": S3_KEYS["secret_access_key"]}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-volume.max=100", "-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 90
        while not (
            _status(ports["filer.port"], "POST", f"/buckets/{bucket}/") in (201, 409)
            and _status(ports["filer.port"], "PUT", "/ready", b"x") == 201
            and _status(ports["s3.port"], "GET", "/status") == 200
        ):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"weed did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        process.kill()
        process.wait()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _status(port, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as client:
        try:
            client.request(method, path, body)
            return client.getresponse().status
        except OSError:
            return None
