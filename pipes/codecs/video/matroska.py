"""Parses just enough of a Matroska or WebM file to check that it is intact."""

import zlib

from ...storage.source import Source

# The segment, its clusters, and the other elements that may be in or beside them (RFC 9559).
_ELEMENTS = {"18538067": 2, "1f43b675": 1} | dict.fromkeys(
    ["1a45dfa3", "114d9b74", "1549a966", "1654ae6b", "1c53bb6b", "1941a469", "1043a770", "1254c367",
     "e7", "5854", "a7", "ab", "a3", "a0", "af", "ec", "bf"], 0,
)  # fmt: skip


def is_intact(source: Source, head: bytes, at: int, size: int, tracks: set[int]) -> bool:
    """Check a cluster's checksum, or that a block belongs to one of `tracks`.

    Given the file's list of tracks, add their numbers to `tracks`.
    """
    name, header, _ = _header(head)
    if name == "1654ae6b":
        for entry in _children(source.read_at(at, size).tobytes(), "ae"):
            tracks.update(map(int.from_bytes, _children(entry, "d7")))
    elif name == "1f43b675" and size > 6 and head[header : header + 2] == b"\xbf\x84":
        checksum = int.from_bytes(head[header + 2 : header + 6], "little")
        return zlib.crc32(source.read_at(at + 6, size - 6).data) == checksum
    elif name in ("a3", "a0") and tracks:
        blocks = (
            [head[header:]] if name == "a3" else _children(source.read_at(at, size).tobytes(), "a1")
        )
        return bool(blocks) and all(_number(block)[1] in tracks for block in blocks)
    return True


def _number(data: bytes) -> tuple[int, int]:
    """Read the width and the value of the number at the start of `data`."""
    width = 9 - int.from_bytes(data[:1]).bit_length()
    return width, int.from_bytes(data[:width]) & (1 << 7 * width) - 1


def _header(data: bytes) -> tuple[str, int, int]:
    """Read a Matroska element's name, and the sizes of its header and its content."""
    name = data[: _number(data)[0]]
    width, size = _number(data[len(name) :])
    is_unknown = size == (1 << 7 * width) - 1  # as in a live recording
    return name.hex() if width <= 8 else "", len(name) + width, 0 if is_unknown else size


def _children(data: bytes, wanted: str) -> list[bytes]:
    found, at = [], 0
    while at < len(data):
        name, header, size = _header(data[at : at + 12])
        found += [data[at + header : at + header + size]] * (name == wanted)
        at += header + size
    return found


def element(head: bytes) -> tuple[int, int, int] | None:
    """Read the sizes of an element's header and content, and how many levels are in it."""
    name, header, size = _header(head)
    return (header, size, _ELEMENTS[name]) if name in _ELEMENTS else None
