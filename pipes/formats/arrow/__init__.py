"""Parquet and Arrow files. pyarrow is optional, so the modules that need it are imported late."""

import json
from collections.abc import Sequence

from ..._util.validate import import_optional
from ...core.dataset import Dataset
from ...errors import DataError, UsageError
from ...storage.shard import Shard, name_of, open_file, sibling
from ..format import Format
from .options import Categories, FillNulls, TableOptions, Timestamps

_SPLITS = "dataset_dict.json"


def open_parquet(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    fill_nulls: FillNulls | None = None,
    categories: Categories | None = None,
    timestamps: Timestamps | None = None,
) -> Dataset:
    import_optional("pyarrow", "parquet", shards[0].path)
    from .parquet import ParquetFiles
    from .reader import open_tables

    options = TableOptions.of(fill_nulls, categories, timestamps)
    return open_tables(ParquetFiles, shards, fields, options=options)


def open_arrow(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    fill_nulls: FillNulls | None = None,
    categories: Categories | None = None,
    timestamps: Timestamps | None = None,
) -> Dataset:
    if name_of(shards[0]) == _SPLITS and (splits := _listed(shards[0], "splits")):
        folder = shards[0].path.rpartition("/")[0]
        raise UsageError(f"{folder} holds the splits {splits}. Name one: {folder}/{splits[0]}")
    import_optional("pyarrow", "parquet", shards[0].path)
    from .ipc import ArrowFiles
    from .reader import open_tables

    options = TableOptions.of(fill_nulls, categories, timestamps)
    return open_tables(ArrowFiles, shards, fields, options=options)


def _listed(manifest: Shard, key: str) -> list[object] | None:
    """Read the list `key` from a JSON file of `save_to_disk`. None for another tool's file."""
    try:
        found = json.loads(open_file(manifest).read(0, manifest.size).tobytes())[key]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return found if isinstance(found, list) else None


def _saved_files(state: Shard) -> list[Shard] | None:
    """List the data files of a `save_to_disk` folder, without the cache files of later `map`s."""
    if (entries := _listed(state, "_data_files")) is None:
        return None
    shards = []
    for entry in entries:
        name = entry.get("filename") if isinstance(entry, dict) else None
        if not isinstance(name, str) or (shard := sibling(state, name)) is None:
            raise DataError(f"{state.path} lists {name!r}, which is missing. Save the data again.")
        shards.append(shard)
    return shards


PARQUET = Format("parquet", [".parquet", ".parq"], b"PAR1", open_parquet)
# A stream starts with four bytes of 0xFF, as bare numbers may, so it is known by its name alone.
ARROW = Format(
    "arrow",
    [".arrow", ".arrows", ".feather", ".ipc"],
    b"ARROW1\0\0",
    open_arrow,
    manifests={"state.json": _saved_files},
    claims=lambda shard, options: name_of(shard) == _SPLITS,
)
