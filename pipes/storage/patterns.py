"""Braces, wildcards and the order of names, for local and remote files alike."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

import bracex

from ..errors import UsageError
from .names import redact

_MAX_NAMES = 1_000_000
_MAX_GROUPS = 100
_TEMPORARY = (".tmp", ".temp", ".part", ".partial", ".crdownload", ".swp", ".gstmp", "~")
_LITTER = {"_SUCCESS", "__MACOSX", "Thumbs.db"}


def expand_braces(pattern: str) -> list[str]:
    """Expand `{000..123}` and `{a,b}` into names, in the order written. Braces may nest."""
    if pattern.count("{") > _MAX_GROUPS:
        raise UsageError(f"{redact(pattern):.200} has over {_MAX_GROUPS} braces; narrow it")
    # Insert NULs, which no path holds, to disable the shell's rules for \{, ${ and empty names.
    guarded = re.sub(r"^|(?<=[\\$])", "\0", pattern)
    try:
        names = bracex.expand(guarded, keep_escapes=True, limit=_MAX_NAMES)
    except bracex.ExpansionLimitException:
        raise UsageError(
            f"{redact(pattern)} stands for over {_MAX_NAMES:,} names; narrow it"
        ) from None
    return [name.replace("\0", "") for name in names]


def glob(
    start: str,
    pattern: str,
    names_in: Callable[[str], Iterable[str]],
    resolve: Callable[[str], str] = str,
) -> list[str]:
    """Find the paths below `start` that match `pattern`, in natural order. `**` spans folders.

    Parts without a wildcard are not looked up, so the caller checks that each path exists.
    `names_in` lists a folder, and `resolve` follows links.
    """

    def search(path: str, parts: list[str], above: tuple[str, ...] = ()) -> Iterator[str]:
        if not parts:
            yield path
        elif parts[0] != "**":
            wild = re.search(r"[*?[]", parts[0])
            for name in (n for n in names_in(path) if _fits(n, parts[0])) if wild else parts[:1]:
                yield from search(posixpath.join(path, name), parts[1:])
        elif (names := list(names_in(path))) and (real := resolve(path)) not in above:
            yield from search(path, parts[1:] or ["*"])
            for name in visible(names):
                yield from search(posixpath.join(path, name), parts, (*above, real))

    return sorted(set(search(start, pattern.split("/") if pattern else [])), key=natural)


def tree_of(keys: Iterable[str]) -> dict[str, set[str]]:
    """Map each folder that these paths imply to the names inside it."""
    tree: dict[str, set[str]] = defaultdict(set)
    for key in keys:
        while key:
            key, _, name = key.rpartition("/")
            tree[key].add(name)
    return tree


def visible(names: Iterable[str]) -> list[str]:
    """Drop hidden and temporary names, and sort the others in natural order."""
    return sorted((name for name in names if not _is_ignored(name)), key=natural)


def holds_only_markers(names: Iterable[str]) -> bool:
    """Whether a folder with these files may be the root of KEY=VALUE folders, as Spark writes."""
    return all(name.startswith("_") for name in visible(names))


def natural(path: str) -> tuple[list[list[str | int]], str]:
    """A sort key that puts 2 before 10, and depends on no locale. Checkpoints rely on it."""
    parts = (re.split("([0-9]+)", part) for part in path.split("/"))
    return [[int(run) if i % 2 else run for i, run in enumerate(runs)] for runs in parts], path


def _fits(name: str, pattern: str) -> bool:
    """Whether a name fits one part of a glob. A wildcard finds no hidden or temporary name."""
    wanted = not _is_ignored(name) or _is_ignored(pattern)
    return name == pattern or (wanted and fnmatchcase(name, pattern))


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.endswith(_TEMPORARY) or name in _LITTER
