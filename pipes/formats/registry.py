"""The known formats: which files make up a dataset, which format they have, and opening them."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from .._util.arrays import Ints
from .._util.randomness import derive
from .._util.wording import option
from ..core.dataset import Dataset, Streamed
from ..core.window import Window
from ..errors import DataError, UsageError
from ..storage import Shard, list_files
from ..storage.names import COMMAND
from ..storage.shard import is_command, name_of, open_file, sibling
from . import mds, paged
from .arrays import HDF5, NIFTI, TIFF, ZARR
from .arrow import ARROW, PARQUET
from .beton import BETON
from .format import Format
from .jsonl import JSONL
from .not_data import NOTES, check_no_pointers, check_no_table_log
from .npy import NPY
from .paged.manifest import MissingShardsError, unfinished
from .tar import TAR
from .text import CSV, LINES
from .tokens import TOKENS
from .zip import ZIP

Shards = Sequence[Shard] | Mapping[str, Sequence[Shard]]
"""The files of a dataset, or those of each of its fields."""

_MAGIC_BYTES = 512
_PROBED_FILES, _PROBE_BYTES = 4, 16 << 10
_BESIDE_NUMBERS = re.compile(
    NOTES.pattern + r"|.*\.(index|metadata|txt|json|ya?ml|csv(\.gz)?|log|py|pkl|model|md5|sha256)",
    re.IGNORECASE,
)


def _unfinished_write(marker: Shard) -> list[Shard]:
    if sibling(marker, paged.MANIFEST):  # an overwrite or an append is under way
        return []
    raise unfinished(marker)


_PAGED = Format(
    "paged",
    [".pages"],
    paged.MAGIC,
    paged.open_paged,
    manifests={paged.MANIFEST: paged.expand, paged.UNFINISHED: _unfinished_write},
)
# Tar is first, as its files start with a member's name, which may look like another magic.
_BUILT_IN = {
    format.name: format
    for format in (TAR, _PAGED, NPY, mds.MDS, BETON, PARQUET, ARROW, JSONL, TOKENS, CSV, LINES, ZIP)
}
# Users may register formats with these names, and users' formats are detected first.
_ARRAYS = {format.name: format for format in (ZARR, HDF5, TIFF, NIFTI)}
_BUILT_IN |= _ARRAYS
_formats = dict(_BUILT_IN)


def register_format(format: Format) -> Format:
    """Make a format known to `Pipe.read`, `list_shards` and `open_dataset`, and return it.

    Args:
        format: It replaces an earlier one of the same name, unless that is built in.
            Your own "hdf5", "nifti", "tiff" or "zarr" is used wherever a format is detected.

    >>> from shardpipes.extend import Format, register_format
    >>> def open_fits(shards): ...
    >>> FITS = register_format(Format("fits", [".fits"], b"SIMPLE  =", open_fits))
    """
    if not isinstance(format, Format):
        raise UsageError(f"register_format() takes a shardpipes.extend.Format, not {format!r}")
    if format.name in _BUILT_IN.keys() - _ARRAYS.keys():
        raise UsageError(f"the format {format.name!r} is built in; give yours another name")
    _formats[format.name] = format
    for name in [name for name in _ARRAYS if is_built_in(_formats[name])]:
        _formats[name] = _formats.pop(name)
    return format


def is_built_in(format: Format) -> bool:
    return _BUILT_IN.get(format.name) is format


def format_named(format: Format | str) -> Format:
    if isinstance(format, Format):
        return format
    if not isinstance(format, str) or format not in _formats:
        raise UsageError(
            f"there is no format {format!r}; choose from {', '.join(_formats)}, or import the "
            "module that registers it"
        )
    return _formats[format]


def find_sources(
    source: Any, missing: list[str] | None = None, **storage: Any
) -> list[Shard] | dict[str, list[Shard]]:
    """Find the shards of a source, or of each in a dict. Settings that are None are skipped."""
    storage = {name: value for name, value in storage.items() if value is not None}
    if isinstance(source, Mapping):
        return {name: find_shards(part, storage=storage) for name, part in source.items()}
    return find_shards(source, storage=storage, missing=missing)


def find_shards(
    source: Any, *, storage: Mapping[str, Any] | None = None, missing: list[str] | None = None
) -> list[Shard]:
    """List the data files of `source`: those that a manifest lists, or else all but side files.

    Args:
        missing: Gets the paths of paged shards that are gone, which are then no error.
    """
    owners = {name: format for format in _formats.values() for name in format.manifests}
    listed: dict[Shard, list[Shard] | None] = {}

    def files_of(part: Any, markers: list[str]) -> list[Shard]:
        files = list_files(part, markers=markers, storage=storage)
        manifests = {file: name for file in files if (name := name_of(file)) in owners}
        check_no_pointers(list(manifests))
        for file, name in manifests.items():
            try:
                if file not in listed:
                    listed[file] = owners[name].manifests[name](file)
            except MissingShardsError as error:
                if missing is None or not error.found:
                    raise
                listed[file] = error.found
                missing.extend(error.missing)
        foreign = {name for file, name in manifests.items() if listed[file] is None}
        if foreign.isdisjoint(markers):
            return files
        # Another tool's file of the same name must not hide the rest of its folder.
        if isinstance(part, list | tuple):
            return [file for inner in part for file in files_of(inner, markers)]
        return files_of(part, [name for name in markers if name not in foreign])

    files = files_of(_split_lists(source), list(owners))
    # A glob may match a manifest and its shards, which would then be read twice.
    folders = {_folder(file) for file, shards in listed.items() if shards is not None}
    found: list[Shard] = []
    for file in files:
        if (shards := listed.get(file)) is not None:
            found += shards
        elif not (_folder(file) in folders and (format := _by_name(file)) and format.manifests):
            found.append(file)
    if not found:
        raise DataError(f"{files[0].path} lists no shards. Write the dataset again.")
    found = _without_side_files(found)
    check_no_pointers(found)
    named = set(_last_parts(source))  # a Delta or similar library may have listed these
    matched = [f for f in found if name_of(f).endswith(".parquet") and name_of(f) not in named]
    check_no_table_log(matched, storage)
    return found


def _last_parts(source: Any) -> Iterator[str]:
    if isinstance(source, list | tuple):
        yield from (name for part in source for name in _last_parts(part))
    else:
        yield name_of(source) if isinstance(source, Shard) else os.path.basename(source)


def _split_lists(source: Any) -> Any:
    """Split WebDataset's "::" lists of tars or commands. Elsewhere "::" is part of a name."""
    if isinstance(source, list | tuple):
        return [_split_lists(part) for part in source]
    if isinstance(source, str) and "::" in source and not os.path.lexists(source):
        parts = source.split("::")
        tars = all(_suffix(part.partition("?")[0])[1] is TAR for part in parts)
        if all(part.startswith(COMMAND) for part in parts) or (tars and COMMAND not in source):
            return parts
    return source


def format_of(shard: Shard) -> str | None:
    """Detect a file's format from its first bytes, or else from its name."""
    head = _read(shard, 0, _MAGIC_BYTES)
    for name, format in _formats.items():
        magic = format.magic
        if magic and (head.startswith(magic) if isinstance(magic, bytes) else magic.match(head)):
            return name
    named = _by_name(shard)
    return named.name if named else None


def detect(shards: Shards, options: Mapping[str, Any]) -> Format:
    """Detect the first file's format, or else find one that claims it with these options."""
    if isinstance(shards, Mapping):
        files = next(iter(shards.values()), None)
        found = _formats.get((format_of(files[0]) if files else "") or "", NPY)
        return found if found.by_field else NPY
    if not shards:
        raise UsageError("there are no files to open")
    if name := format_of(shards[0]):
        return _formats[name]
    for format in _formats.values():
        if format.claims(shards[0], options):
            return format
    raise UsageError(
        f"{shards[0].path} is in none of the formats {', '.join(_formats)}. List only the data "
        f"files, with a pattern. For bare numbers, such as tokens, pass {option('dtype')}; for a "
        "folder of images, use image_folder."
    )


def expect(shards: Sequence[Shard], format: str) -> None:
    """Raise, naming the right reader, if one of the files is known to have another format.

    Of many files, those with the right name are not opened: this rank may never read them.
    """
    if format not in _BUILT_IN:  # a user's format may extend another, as NetCDF does HDF5
        return
    for number, shard in enumerate(shards):
        named = _by_name(shard)
        if (named and named.name == format and len(shards) > 1) or (named is None and number):
            continue
        found = format_of(shard)
        if found and found != format and (found in _BUILT_IN or format not in _ARRAYS):
            reader = f"read_{found}()" if is_built_in(_formats[found]) else f"read({found!r})"
            fix = f"Use {reader} in place of read_{format}()"
            if number:
                fix = f"List only the {format} files, with a pattern, and use {reader} on it"
            raise UsageError(f"{shard.path} is in the {found} format, not {format}. {fix}.")


def open_any(
    shards: Shards,
    format: Format | str | None = None,
    /,
    *,
    fields: Sequence[str] | None = None,
    window: Window | None = None,
    **options: Any,
) -> Dataset | Streamed:
    """Open shards with the options of their format, which is detected unless it is given."""
    is_bare = format == TOKENS.name or options.get("dtype") is not None
    if (is_bare or format is None) and not isinstance(shards, Mapping):
        shards = _without_notes(shards, is_bare)
    chosen = detect(shards, options) if format is None else format_named(format)
    if isinstance(shards, Mapping) and not chosen.by_field:
        raise UsageError(
            "a dict of sources is for readers of arrays; join other formats with zip()"
        )
    for group in shards.values() if isinstance(shards, Mapping) else [shards]:
        expect([s for s in group if format is None or not chosen.claims(s, options)], chosen.name)
    fields = [fields] if isinstance(fields, str) else fields
    opened = chosen.open(
        shards, **_arguments(chosen, {"fields": fields, "window": window}, options)
    )
    if isinstance(opened, Streamed):
        return opened
    if not isinstance(opened, Dataset):
        raise UsageError(f"the format {chosen.name!r} must open a Dataset, not {opened!r:.80}")
    starts, blocks = _starts(chosen, "starts", opened.starts), opened.block_starts
    if len(starts) != len(opened.shards) + 1:
        raise UsageError(f"the format {chosen.name!r} must give one more start than shards")
    if blocks is not None:
        blocks = np.unique(_starts(chosen, "block_starts", blocks))
        if blocks[-1] != starts[-1]:
            raise UsageError(f"the block_starts of {chosen.name!r} must end with {starts[-1]}")
    return replace(
        opened,
        starts=starts,
        block_starts=blocks,
        is_foreign=not is_built_in(chosen),
        nbytes=opened.nbytes or sum(shard.size for shard in opened.shards),
        identity=opened.identity or _identity(chosen, opened.shards, options),
    ).only(fields)


def _starts(format: Format, name: str, given: Any) -> Ints:
    starts = np.asarray(given, np.int64)
    if starts.ndim != 1 or starts[:1].tolist() != [0] or (np.diff(starts) < 0).any():
        raise UsageError(f"the {name} of {format.name!r} must rise from 0, unlike {given!r:.80}")
    return starts


def _arguments(format: Format, shared: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Check the options, and add those `shared` arguments that the format's `open` takes."""
    parameters = list(inspect.signature(format.open).parameters.values())[1:]
    known = [p.name for p in parameters]
    unknown = [name for name in options if name not in known]
    if unknown and all(p.kind is not p.VAR_KEYWORD for p in parameters):
        offered = ", ".join(name for name in known if name not in shared) or "none"
        raise UsageError(f"{format.name} files take no option {unknown[0]!r}; they take {offered}")
    return options | {name: value for name, value in shared.items() if name in known}


def _identity(format: Format, shards: Sequence[Shard], options: Mapping[str, Any]) -> int:
    """Hash the files' names and sizes, some of their bytes, and the plain options."""
    probes = [
        _read(shard, max(0, shard.size - _PROBE_BYTES) * half // 2, _PROBE_BYTES)
        for shard in shards[:: -(-len(shards) // _PROBED_FILES)]
        for half in range(3)
    ]
    kinds = (str, int, float, Sequence, *[Mapping] * (format in _BUILT_IN.values()))
    plain = [item for item in options.items() if isinstance(item[1], kinds)]
    files = (f"{name_of(shard)} {shard.size}" for shard in shards)
    return derive(format.name, str(sorted(plain)), *files, *map(xxhash.xxh3_64_intdigest, probes))


def _folder(shard: Shard) -> str:
    return shard.path.rpartition("/")[0]


def _suffix(name: str) -> tuple[str, Format | None]:
    """Return the longest known suffix of a file name, and its format."""
    name = name.lower()
    found = [(s, f) for f in _formats.values() for s in f.suffixes if name.endswith(s.lower())]
    return max(found, key=lambda pair: len(pair[0]), default=("", None))


def is_shard_name(name: str) -> bool:
    """Whether a file name ends as those of a known format do."""
    return _suffix(name)[1] is not None or name in ZARR.manifests


def _by_name(shard: Shard) -> Format | None:
    return ZARR if name_of(shard) in ZARR.manifests else _suffix(name_of(shard))[1]


def _read(shard: Shard, offset: int, size: int) -> bytes:
    if is_command(shard):  # do not run a command just to probe it
        return b""
    try:
        return open_file(shard).read(offset, min(size, shard.size - offset)).tobytes()
    except DataError:
        return b""  # the reader will report the error, or stream the file


def _without_notes(files: Sequence[Shard], is_bare: bool) -> Sequence[Shard]:
    """Drop files whose names mark them as notes. Headerless data can only be told by name."""
    notes = {f for f in files if _BESIDE_NUMBERS.fullmatch(name_of(f))}
    data = [f for f in files if f not in notes or (_by_name(f) and not is_bare)] or files
    kinds = {re.sub(r"^[^.]*$|.*\.|\d+$", "", name_of(f)): f for f in data if not _by_name(f)}
    if is_bare and len(kinds.keys() - {""}) > 1:
        first, other, *_ = (file.path for kind, file in kinds.items() if kind)
        raise UsageError(
            f"{first} and {other} have no header and different endings, so one may not be data. "
            "List only the data files, with a pattern, and join different kinds with concat()."
        )
    return data


def _without_side_files(files: list[Shard]) -> list[Shard]:
    """Drop indexes, sidecars and notes. Keep other unknown files, for users' own readers."""
    data = [file for file in files if not name_of(file).endswith(".idx")] or files
    names = [name_of(file) for file in data]
    suffixes = [_suffix(name) for name in names]
    if not any(format for _, format in suffixes):
        return data
    stems: set[str] = set()
    sidecars: set[str] = set()
    for name, (suffix, format) in zip(names, suffixes, strict=True):
        if format and format.sidecars:
            stems.add(stem := name[: -len(suffix)])
            sidecars.update(base + end for base in (name, stem) for end in format.sidecars)
    return [
        file
        for file, name, (_, format) in zip(data, names, suffixes, strict=True)
        if name not in sidecars and (format or not (name in stems or NOTES.fullmatch(name)))
    ]
