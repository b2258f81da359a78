"""Walks the headers of a ustar, GNU or PAX archive.

`tarfile` takes a cut or damaged header for the end of the archive, and is many times slower.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import xxhash

from ...errors import DataError
from ...storage import File

BLOCK = 512
MAX_NAME = 4096
_MAX_EXTENDED = 1 << 20  # bytes of PAX records or long names before one member
_MAX_PADDING = 64 << 20
_ZEROS = bytes(BLOCK)
_WITHOUT_DATA, _EXTENDING, _PAX, _SPARSE = b"123456", b"xXLKg", b"xX", ord("S")
_FOLDERS_AND_LABELS = b"5DV"
_LONG = {ord("L"): b"path", ord("K"): b"linkpath"}
_MATTERS = re.compile(rb" (?:path=|linkpath=|size=|GNU\.sparse\.)").search
_RECORD = re.compile(rb"(\d{1,8}) ([^=]+)=").match

header_hash = xxhash.xxh32_intdigest

Read = Callable[[int, int], bytes]
"""Reads `size` bytes at `offset`, fewer only at the end. Offsets must never decrease."""

Type = Literal["file", "hard link", "symlink", "special"]
_TYPES: dict[int, Type] = {ord("1"): "hard link", ord("2"): "symlink"}
_TYPES.update(dict.fromkeys(b"0\x007", "file"))


class Member(NamedTuple):
    name: str
    offset: int
    """Where its data starts, right after its header."""
    size: int
    seal: int
    """A hash of the member's header, by which a stale index is detected."""
    type: Type = "file"
    link: str = ""


def reader_of(file: File) -> Read:
    if file.address is not None:
        whole = file.read(0, file.size).data
        return lambda offset, size: whole[offset : offset + size].tobytes()

    def read(offset: int, size: int) -> bytes:
        size = min(size, file.size - offset)
        return file.read(offset, size).tobytes() if size > 0 else b""

    return read


def seal_of_parts(name: bytes, size: int) -> int:
    """Make a seal for a header of which only the size and the name (unless empty) are known."""
    return header_hash(b"%d %b" % (size, name))


def has_seal(header: bytes, expected: int) -> bool:
    if header_hash(header) == expected:
        return True
    name, size = header[:100].partition(b"\0")[0], _number(header[124:136])
    if seal_of_parts(name, size) == expected:
        return True
    return seal_of_parts(b"", size) == expected and is_header(header)


def is_header(block: bytes) -> bool:
    stated = _number(block[148:156])
    # Adler-32 keeps the sum of the bytes, plus one, modulo 65521. The field counts as spaces.
    total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(block[148:156]) + 8 * ord(" ")
    if (total - stated) % 65521 and stated >= 0:
        total -= 256 * sum(byte > 127 for byte in block)  # some writers add signed bytes
    return stated >= 0 and (total - stated) % 65521 == 0 and len(block) == BLOCK


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def members(read: Read, path: str, at: int = 0) -> Iterator[Member]:
    """Yield all members but folders, from the header at `at`. Raise unless the end is valid."""
    extended: dict[bytes, bytes] = {}
    extended_bytes = 0
    while (header := read(at, BLOCK)) != _ZEROS:
        if len(header) < BLOCK:
            raise cut_short(path)
        size, kind = _number(header[124:136]), header[156]
        if size < 0 or not is_header(header):
            raise _damaged(path, at, "there is no valid tar header")
        at += BLOCK
        if kind in _EXTENDING:
            extended_bytes += BLOCK + size
            if extended_bytes > _MAX_EXTENDED:
                raise _damaged(
                    path, at, f"extended headers pass the limit of {_MAX_EXTENDED} bytes"
                )
            if kind in _LONG:
                extended[_LONG[kind]] = read(at, size).partition(b"\0")[0]
            elif kind in _PAX and _MATTERS(records := read(at, size)):
                extended |= _parse_pax(records, path, at)
            at += padded(size)
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended or kind == _SPARSE:
            name, size = _extend(name, size, kind, extended, path, at)
        if kind not in _FOLDERS_AND_LABELS and not name.endswith(b"/"):
            type, link = _TYPES.get(kind, "special"), b""
            if type != "file":
                link = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            yield Member(_text(name), at, size, header_hash(header), type, _text(link[:MAX_NAME]))
        extended, extended_bytes = {}, 0
        if kind not in _WITHOUT_DATA:
            at += padded(size)
    _check_end(read, path, at)


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _extend(
    name: bytes, size: int, kind: int, extended: dict[bytes, bytes], path: str, at: int
) -> tuple[bytes, int]:
    name = extended.get(b"path") or name
    if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
        raise DataError(f"{path}: {name[:200]!r} is a sparse member. Pack it without --sparse.")
    stated = extended.get(b"size") or b"%d" % size
    if len(name) > MAX_NAME or not stated.isdigit() or len(stated) > 18:
        raise _damaged(path, at, f"a member has no valid size, or a name of over {MAX_NAME} bytes")
    return name, int(stated)


def _parse_pax(records: bytes, path: str, offset: int) -> dict[bytes, bytes]:
    found, at = {}, 0
    while at < len(records) and records[at]:
        record = _RECORD(records, at)
        end = at + int(record[1]) if record else 0
        if not record or end <= record.end() or records[end - 1 : end] != b"\n":
            raise _damaged(path, offset + at, "a PAX record is malformed")
        found[record[2]], at = records[record.end() : end - 1], end
    return found


def _check_end(read: Read, path: str, marker: int) -> None:
    """Check that only zeros follow. Reading them makes a decompressor verify its checksum."""
    at = marker + BLOCK
    while rest := read(at, 1 << 16):
        at += len(rest)
        if rest.count(0) < len(rest) or at - marker > _MAX_PADDING:
            raise DataError(
                f"{path}: more follows the end-of-archive marker at offset {marker}. Either a "
                "header was wiped, or archives were joined with cat; join them with tar -A."
            )
    if at < marker + 2 * BLOCK:
        raise cut_short(path)


def _number(field: bytes) -> int:
    """Parse a header's number: octal, or base 256 after a first byte of 0x80. Otherwise -1."""
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return min(int.from_bytes(field[1:]), 1 << 60) if field[0] == 0x80 else -1


def cut_short(path: str) -> DataError:
    return DataError(
        f"{path} is cut short: it ends before its end-of-archive marker. Copy or write it again."
    )


def _damaged(path: str, offset: int, cause: str) -> DataError:
    return DataError(
        f"{path}, offset {offset}: {cause}. It is damaged or no tar file; restore it from a copy."
    )
