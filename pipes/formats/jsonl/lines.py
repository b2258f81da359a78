"""From bytes to lines, and from a line to a sample."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from ..._util.wording import in_command
from ...errors import DataError
from ..compressed import codec_of

MAX_LINE = 256 << 20
_MOST_MEMORY = 1 << 30
_COSTS = {b",": 40, b"[": 88, b"{": 184}  # of a value, a list and a dict in Python
_SHORT_LINE = _MOST_MEMORY // max(_COSTS.values())
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*(\{|$)")
_BRACE = ord("{")
_LONE_RETURN = re.compile(rb"\}\r+\{")
_decode = json.JSONDecoder().decode
parse_strictly = msgspec.json.Decoder(dict[str, Any]).decode


def lines(stream: BinaryIO, path: str) -> Iterator[tuple[int, int, bytes]]:
    """The offset, number and bytes of each line that is not blank, without a byte order mark."""
    end, number, short = 0, 0, min(_SHORT_LINE, MAX_LINE)
    while stored := stream.readline(MAX_LINE + 1):
        number, end = number + 1, end + len(stored)
        if number == 1:
            _check_text(stored, path)
        elif stored[0] == _BRACE and len(stored) <= short:
            yield end - len(stored), number, stored
            continue
        if len(stored) > MAX_LINE:
            raise DataError(
                f"{path}, line {number} is longer than {MAX_LINE >> 20} MiB. Write the file with "
                "one JSON object on each line."
            )
        if len(stored) > short and _memory_of(stored) > _MOST_MEMORY:
            raise DataError(
                f"{path}, line {number} has so many values that it would take over "
                f"{_MOST_MEMORY >> 30} GiB of memory. Cut it into several lines, or write Parquet."
            )
        line = stored.removeprefix(codecs.BOM_UTF8)  # joined files have one on later lines too
        if line and not line.isspace():
            yield end - len(line), number, line


def _memory_of(line: bytes) -> int:
    """About how many bytes a line takes once it is parsed, beyond its text."""
    return sum(cost * line.count(mark) for mark, cost in _COSTS.items())


def _check_text(first: bytes, path: str) -> None:
    if codec := codec_of(first):
        raise DataError(f"{path} is compressed. Let its name end in .{codec}, or pass index=False.")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in first[:2]:
        raise DataError(f"{path} is UTF-16 or binary. JSON Lines must be saved as UTF-8.")
    # Skipping bad lines would keep next to nothing of these two.
    if _ARRAY.match(first):
        raise DataError(
            f"{path} is one JSON array. Write one object on each line, as `jq -c '.[]'` does."
        )
    if _LONE_RETURN.search(first):
        raise DataError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")


def parse(line: Any) -> dict[str, Any]:
    """The object in a line's bytes, or a ValueError that says what is wrong with it."""
    try:
        return parse_strictly(line)
    except (ValueError, RecursionError):
        return _parse_leniently(bytes(line))


def _parse_leniently(line: bytes) -> dict[str, Any]:
    """Parse a line that may hold what only Python's json writes, such as NaN or lone surrogates."""
    try:
        row = _decode(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if type(row) is not dict:
        raise ValueError(f"it holds a {type(row).__name__}")
    return row


def bad_line(path: str, number: int, cause: object) -> str:
    skip = 'decode(on_error="skip") right after the reader'
    return (
        f"{path}, line {number} is not one JSON object in UTF-8: {cause}. Fix it, or skip "
        f"such lines with {'convert --skip-bad' if in_command() else skip}."
    )
