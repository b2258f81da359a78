"""Expands paths, folders, patterns and URLs into lists of files."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import DataError, UsageError
from .names import COMMAND, is_url, local_path, redact
from .patterns import expand_braces, glob, holds_only_markers, visible
from .remote.catalog import Catalog
from .remote.listing import list_urls
from .settings import settings_from
from .shard import Shard, distant_shard, local_shard


def list_files(
    source: Any, *, markers: Sequence[str] = (), storage: Mapping[str, Any] | None = None
) -> list[Shard]:
    """List the files that `source` names: a file, folder, glob, brace pattern, URL, or a list.

    Lists and braces keep the order written; folders and globs are in natural order. A folder that
    holds a file named in `markers`, such as a manifest, yields that file alone.
    """
    catalog = Catalog(settings_from(storage))
    shards: list[Shard] = []
    urls: list[str] = []  # consecutive URLs are looked up together
    for part in _flatten(source):
        if isinstance(part, str) and is_url(part):
            urls += expand_braces(part)
            continue
        shards += list_urls(urls, markers, catalog)
        urls = []
        if isinstance(part, Shard):
            shards.append(part)
        elif part.startswith(COMMAND):
            shards += _commands(part, catalog)
        else:
            shards += _local(local_path(part), markers, catalog)
    return shards + list_urls(urls, markers, catalog)


def _flatten(source: Any) -> Iterator[str | Shard]:
    if isinstance(source, Shard):
        yield source
    elif isinstance(source, str | os.PathLike) and (text := os.fsdecode(source)):
        if "\0" in text:
            raise UsageError(f"{redact(text)!r} is not a path: it holds a NUL character")
        yield text
    elif isinstance(source, list | tuple) and source:
        for part in source:
            yield from _flatten(part)
    else:
        raise UsageError(
            "a source is a path, a pattern, a URL or a list of at least one of those, "
            f"not {redact(repr(source)):.200}"
        )


def _commands(pattern: str, catalog: Catalog) -> list[Shard]:
    if not catalog.settings.allow_commands:
        raise UsageError(
            f"{redact(pattern)} would run a shell command. If you trust it, pass "
            "allow_commands=True."
        )
    return [distant_shard(command, 0, None, catalog) for command in expand_braces(pattern)]


def _local(pattern: str, markers: Sequence[str], catalog: Catalog) -> Iterator[Shard]:
    literal, rest = _split_literal(pattern)
    for choice in expand_braces(rest):
        wanted = os.path.join(literal, choice) if choice else literal
        fitting = glob(*_split_literal(wanted), _names_in, os.path.realpath)
        found = list(filter(os.path.lexists, fitting))
        # A glob stands for the files that it matches or, if there are none, for the folders.
        paths = [path for path in found if not os.path.isdir(path)]
        paths = paths or [path for folder in found for path in _files_in(folder, markers)]
        if not paths:
            hint = f"; for files in subfolders, use {wanted}/**" if os.path.isdir(wanted) else ""
            raise UsageError(f"no file matches {wanted}{hint}")
        for path in paths:
            shard = local_shard(path, catalog)
            if shard is None or not os.path.isfile(path):
                raise DataError(f"{path} is a broken link or not a regular file. Fix or move it.")
            yield shard


def _split_literal(pattern: str) -> tuple[str, str]:
    """Split a pattern into its longest existing path, taken literally, and the rest."""
    literal = pattern
    while not os.path.lexists(literal):
        literal = os.path.dirname(literal)
    return literal, pattern[len(literal) :].strip("/")


def _files_in(folder: str, markers: Sequence[str]) -> list[str]:
    for marker in markers:
        if os.path.isfile(path := os.path.join(folder, marker)):
            return [path]
    paths = (os.path.join(folder, name) for name in visible(_names_in(folder)))
    files = [path for path in paths if os.path.isfile(path) or not os.path.exists(path)]
    if not holds_only_markers(map(os.path.basename, files)):
        return files
    names = (name for name in visible(_names_in(folder)) if "=" in name or name.endswith(".zarr"))
    parts = (os.path.join(folder, name) for name in names)
    return [path for part in parts for path in _files_in(part, markers)] or files


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return []
        raise DataError(
            f"{folder} cannot be listed: {error.strerror}. Restore it or its permissions."
        ) from error
