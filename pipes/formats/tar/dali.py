"""The text index that DALI's wds2idx writes, version 1.2."""

import re
from collections.abc import Iterator

from ...storage import File
from .index import build, unusable
from .members import BLOCK, MAX_NAME, Member, padded, seal_of_parts

_MAX_BYTES = 1 << 30
_FIRST_LINE = re.compile(rb"v1\.2 (\d{1,12})\r?\n").match
_PLAIN_MEMBER = re.compile(rb"(\S{1,255}) (\d{1,18}) (\d{1,18}) (\S{0,255}\.\1)[ \n]").match
# Names are not escaped, but each ends with the extension that was given before it.
_MEMBER = re.compile(
    rb"([^\n]{0,255}?) (\d{1,18}) (\d{1,18}) ((?:[^\n]{0,%d}?\.)??\1)(?: |\r?\n|\Z)" % MAX_NAME
).match


def is_dali(index: File) -> bool:
    """Tell whether a .idx file is DALI's, in a version that has the members' names."""
    return index.read(0, min(index.size, 4)).tobytes() == b"v1.2"


def stated_count(index: File) -> int:
    first = _FIRST_LINE(index.read(0, min(index.size, 32)).tobytes())
    if not first or int(first[1]) > index.size or index.size > _MAX_BYTES:
        raise unusable(
            index.path, f"it is no DALI index of version 1.2 and up to {_MAX_BYTES} bytes"
        )
    return int(first[1])


def convert(index: File, tar_path: str, tar_size: int, dotted_keys: bool) -> bytes:
    """Convert a DALI index to our format, grouping its members by our rules."""
    count = stated_count(index)
    text = index.read(0, index.size).tobytes().rstrip(b"\r\n") + b"\n"
    if text.count(b"\n") != count + 1:
        raise unusable(index.path, f"it lacks the {count} lines that it announces")
    return build(list(_members(text, index.path, tar_size)), tar_path, tar_size, dotted_keys)


def _members(text: bytes, path: str, tar_size: int) -> Iterator[Member]:
    at, end = text.index(b"\n") + 1, 0
    while at < len(text):
        if not (found := _PLAIN_MEMBER(text, at) or _MEMBER(text, at)):
            raise unusable(path, f"the entry at offset {at} is malformed")
        offset, size, name, at = int(found[2]), int(found[3]), found[4], found.end()
        if offset % BLOCK or offset < end + BLOCK or offset + size > tar_size:
            raise unusable(path, f"it is stale, or the tar is cut short: {name!r} does not fit")
        end = offset + padded(size)
        # Only a short ASCII name is sure to be stored in the member's own header.
        known = name if len(name) < 100 and name.isascii() else b""
        sealed = seal_of_parts(known, size)
        yield Member(name.decode("utf-8", "surrogateescape"), offset, size, sealed)
