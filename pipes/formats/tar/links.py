"""Hard and symbolic links, which stand for the bytes of another member of the same archive."""

import posixpath
from collections.abc import Iterable

from .members import Member

_MAX_HOPS = 40  # the limit of Linux


def targets_of(found: Iterable[Member]) -> dict[Member, Member]:
    """Map each link to the file in the archive that it leads to, if there is one."""
    named: dict[str, Member] = {}
    links = []
    for member in found:
        entry = member
        if member.type == "hard link":  # links to the latest member of that name so far
            entry = named.get(posixpath.normpath(member.link), member)
            if entry.type == "symlink":  # a relative path starts from the new place
                entry = entry._replace(name=member.name)
        named[posixpath.normpath(member.name)] = entry
        if member.type in ("hard link", "symlink"):
            links.append((member, entry))
    return {link: file for link, entry in links if (file := _follow(entry, named))}


def _follow(entry: Member | None, named: dict[str, Member]) -> Member | None:
    for _ in range(_MAX_HOPS):
        if entry is None or entry.type != "symlink":
            break
        path = posixpath.join(posixpath.dirname(entry.name), entry.link)
        entry = named.get(posixpath.normpath(path))
    return entry if entry and entry.type == "file" else None
