"""Which files make up a dataset, and which reader they need."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.dataset import Dataset, Streamed
from ..errors import DataError, UsageError
from ..storage import Shard, list_files
from ..storage.shard import is_command, name_of, open_file, sibling
from . import mds, paged
from .beton import open_beton
from .npy import header, open_npy
from .paged.manifest import unfinished
from .tar import open_tar

_OPENERS: dict[str, Callable[..., Dataset | Streamed]] = {
    "paged": paged.open_paged,
    "npy": open_npy,
    "tar": open_tar,
    "mds": mds.open_mds,
    "beton": open_beton,
}
_NAMES = re.compile(
    r"\.(?:(?P<paged>pages)|(?P<npy>np[yz])|(?P<beton>beton)|(?P<mds>mds(?:\.\w+)?)"
    r"|(?P<tar>tar(?:\.(?:gz|bz2|xz|zstd?))?|tgz|tbz2?|txz))$",
    re.IGNORECASE,
)
_MAGICS = {
    "tar": re.compile(rb".{257}ustar(?:\x0000|  \0)", re.DOTALL),  # first, as it starts with a name
    "paged": re.compile(re.escape(paged.MAGIC)),
    "npy": re.compile(re.escape(header.MAGIC)),
}
_NOTES = re.compile(
    r"(readme|licen[cs]e|notice|_success)(\.\w+)?|(sizes|_info|stats|metadata)\.json|.*\.md"
    r"|paged-classes\.txt",
    re.IGNORECASE,
)
_SIDE_ENDING = re.compile(r"(_stats\.json|\.parquet|\.json|\.md5|\.sha256)$")
_MARKERS = (paged.MANIFEST, paged.UNFINISHED, mds.INDEX)


def find_shards(source: Any, *, storage: Mapping[str, Any] | None = None) -> list[Shard]:
    """The data files of `source`: those that a manifest lists, or else all but side files."""
    files = list_files(source, markers=_MARKERS, storage=storage)
    if any(name_of(file) == mds.INDEX and not _is_mds_index(file) for file in files):
        if isinstance(source, list | tuple):
            return [shard for part in source for shard in find_shards(part, storage=storage)]
        # Other tools write an index.json too, and it must not hide the folder's files.
        files = list_files(source, markers=_MARKERS[:2], storage=storage)
    listed = {file.path: shards for file in files if (shards := _expand(file)) is not None}
    folders = {path.rpartition("/")[0] for path in listed}
    found: list[Shard] = []
    for file in files:
        # A glob may match a manifest and its shards, which would then be read twice.
        covered = file.path.rpartition("/")[0] in folders and _by_name(file) in ("paged", "mds")
        found += listed.get(file.path, [] if covered else [file])
    return _without_side_files(found)


def format_of(shard: Shard) -> str | None:
    """The format that the file's first bytes show, or else the one that its name does."""
    head = _head(shard, 512)
    return next((name for name, m in _MAGICS.items() if m.match(head)), None) or _by_name(shard)


def expect(shards: Sequence[Shard], format: str) -> None:
    """Raise, naming the right reader, if one of the files is known to have another format.

    Of many files, those with the right name are not opened: this rank may never read them.
    """
    for number, shard in enumerate(shards):
        named = _by_name(shard)
        if (named == format and len(shards) > 1) or (named is None and number):
            continue
        if (found := format_of(shard)) not in (None, format):
            fix = f"Use read_{found}() in place of read_{format}()"
            if number:
                fix = f"List only the {format} files, with a pattern, and use read_{found}() on it"
            raise UsageError(f"{shard.path} is in the {found} format, not {format}. {fix}.")


def open_any(
    shards: Sequence[Shard] | Mapping[str, Sequence[Shard]],
    *,
    fields: Sequence[str] | None = None,
    **options: Any,
) -> Dataset | Streamed:
    """Open shards of any format, with the options of its reader. A dict holds aligned npy files."""
    fields = [fields] if isinstance(fields, str) else fields
    format = _detect(shards, options)
    if format == "npy" and not isinstance(shards, Mapping):
        shards = {options.pop("field", "data"): shards}
    for group in shards.values() if isinstance(shards, Mapping) else [shards]:
        expect(group, format)
    opener = _OPENERS[format]
    known = list(inspect.signature(opener).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        offered = ", ".join(name for name in known if name != "fields") or "none"
        raise UsageError(f"{format} files take no option {unknown[0]!r}; they take {offered}")
    if "fields" in known:  # such an opener passes over unwanted fields that it cannot read
        options["fields"] = fields
    opened = opener(shards, **options)
    return opened.only(fields) if isinstance(opened, Dataset) else opened


def _detect(
    shards: Sequence[Shard] | Mapping[str, Sequence[Shard]], options: Mapping[str, Any]
) -> str:
    if isinstance(shards, Mapping):
        return "npy"
    if not shards:
        raise UsageError("there are no files to open")
    if format := format_of(shards[0]):
        return format
    if options.get("dtype") is not None:
        return "npy"
    if is_command(shards[0]):
        return "tar"
    raise UsageError(
        f"{shards[0].path} is in none of the formats {', '.join(_OPENERS)}. List only the data "
        "files, with a pattern. For bare numbers, such as tokens, pass dtype=; for a folder of "
        "images, use image_folder."
    )


def _by_name(shard: Shard) -> str | None:
    match = _NAMES.search(name_of(shard))
    return match.lastgroup if match else None


def _head(shard: Shard, size: int) -> bytes:
    if is_command(shard):  # a command is not run just to look
        return b""
    try:
        return open_file(shard).read(0, min(size, shard.size)).tobytes()
    except DataError:
        return b""  # its reader will say why, or stream it


def _is_mds_index(file: Shard) -> bool:
    return b'"shards"' in _head(file, 4096)


def _expand(file: Shard) -> list[Shard] | None:
    """The shards that `file` lists, or None if it is no manifest."""
    name = name_of(file)
    if name == paged.MANIFEST:
        return paged.expand(file)
    if name == paged.UNFINISHED:
        if sibling(file, paged.MANIFEST):  # an overwrite or an append is under way
            return []
        raise unfinished(file)
    return mds.expand(file) if name == mds.INDEX and _is_mds_index(file) else None


def _without_side_files(files: list[Shard]) -> list[Shard]:
    """Files of no known format stay, for users' own readers, unless they describe the others."""
    data = [file for file in files if not name_of(file).endswith(".idx")] or files
    formats = [_by_name(file) for file in data]
    if not any(formats):
        return data
    tars = {
        name
        for file, format in zip(data, formats, strict=True)
        if format == "tar"
        for name in (name_of(file), _NAMES.sub("", name_of(file)))
    }

    def is_side(name: str) -> bool:
        return (
            name == mds.INDEX or bool(_NOTES.fullmatch(name)) or _SIDE_ENDING.sub("", name) in tars
        )

    return [f for f, format in zip(data, formats, strict=True) if format or not is_side(name_of(f))]
