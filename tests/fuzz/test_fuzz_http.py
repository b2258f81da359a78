"""The parser of HTTP answers, beside Python's own, and on damaged input."""

import http.client
import io
import os
import random
from types import SimpleNamespace

import pytest

from shardpipes.storage.remote.wire import Answer, Connection

BODY = b"0123456789" * 3
ANSWERS = {
    b"HTTP/1.1 200 OK\r\nContent-Length: 30\r\nETag:  x \r\n\r\n" + BODY: True,
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 206\nContent-Length: 30\n\n" + BODY: True,
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"A;a=b\r\n%b\r\n14\r\n%b\r\n0\r\nLate: 1\r\n\r\n" % (BODY[:10], BODY[10:]): True,
    b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 30\r\n\r\n" + BODY: False,
    b"HTTP/1.0 200 OK\r\n\r\n" + BODY: False,
}


def socket_of(data):
    return SimpleNamespace(makefile=lambda mode: io.BytesIO(data), close=lambda: None)


def parse(data):
    """The status, the body, and whether the connection is kept."""
    kept = []
    answer = Answer(Connection(socket_of(data), kept.append), "GET")
    body = b"".join(iter(lambda: answer.read(7), b""))
    answer.finish()
    return answer.status, body, bool(kept)


@pytest.mark.parametrize(("data", "kept"), ANSWERS.items(), ids=range(len(ANSWERS)))
def test_answers_read_as_python_reads_them_and_a_cut_one_is_a_fault(data, kept):
    (theirs := http.client.HTTPResponse(socket_of(data))).begin()
    assert parse(data) == (theirs.status, theirs.read(), kept)
    for size in range(len(data) - len(BODY) * data.startswith(b"HTTP/1.0")):
        with pytest.raises(OSError):
            parse(data[:size])


@pytest.mark.parametrize(
    "headers",
    [b"A: b\r\n" * 300, b"A: " + bytes(70_000), b"Content-Length: 1\r\nContent-Length: 2\r\n"],
    ids=["many", "long", "two lengths"],
)
def test_headers_past_the_limits(headers):
    with pytest.raises(OSError):
        parse(b"HTTP/1.1 200 OK\r\n" + headers + b"\r\n" + BODY)


def test_a_header_cannot_start_another():
    with pytest.raises(ValueError, match="line break"):
        Connection(socket_of(b""), None).send("GET", "/", {"a": "b\r\nc: d"})


@pytest.mark.fuzz
def test_damaged_answers_are_read_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(rounds := 2000 * int(os.environ.get("FUZZ_SCALE", "1"))):
        data = bytearray(rng.choice(list(ANSWERS)))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.choice(
                [rng.randbytes(2), b"\r\n", b"-9", b"f" * 20]
            )
        try:
            assert len(parse(data)[1]) < len(data)
        except OSError:
            refused += 1
    assert 0 < refused < rounds
