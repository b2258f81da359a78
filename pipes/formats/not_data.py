"""Refuses files that look like a dataset's data but are not: placeholders, and managed tables."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from ..errors import DataError, PipeError, UsageError
from ..storage import Shard, list_files
from ..storage.shard import is_command, is_local, name_of, open_file

NOTES = re.compile(
    r"(readme|licen[cs]e|notice|_success)(\.\w+)?|(sizes|_info|stats|metadata|index)\.json|.*\.md"
    r"|paged-classes\.txt|dataset_info\.json|_(common_)?metadata",
    re.IGNORECASE,
)
"""The names of files that describe the data beside them."""
_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(120, 160)
_PROBED_FILES = 16  # a clone without its large files has nothing but pointers
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_TABLE_LOGS = {
    "_delta_log/*.json": ("a Delta", "deltalake"),
    ".hoodie/hoodie.properties": ("a Hudi", "hudi"),
    "metadata/*.metadata.json": ("an Iceberg", "pyiceberg"),
}


def check_not_pointer(path: str, head: bytes) -> None:
    """Raise if a file's first bytes are those of a Git LFS pointer."""
    if head.startswith(_POINTER):
        raise DataError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone."
        )


def check_no_pointers(shards: Sequence[Shard]) -> None:
    likely = (shard for shard in shards if shard.size in _POINTER_SIZES and not is_command(shard))
    for shard in islice(likely, _PROBED_FILES):
        check_not_pointer(shard.path, open_file(shard).read(0, len(_POINTER)).tobytes())


def check_no_table_log(parquet: Sequence[Shard], storage: Mapping[str, Any] | None) -> None:
    """Raise if Parquet files belong to a table whose log says which of their rows still exist."""
    # These formats put a UUID into each name. Skip other remote files, to save requests.
    likely = (shard for shard in parquet if is_local(shard) or _UUID.search(name_of(shard)))
    folders = dict.fromkeys(_PARTITIONS.sub("", posixpath.dirname(s.path)) for s in likely)
    for folder in islice(folders, _PROBED_FILES):
        for log, (kind, library) in _TABLE_LOGS.items():
            root = folder.removesuffix("/data") if library == "pyiceberg" else folder
            if _exists(f"{root}/{log}", storage):
                raise UsageError(
                    f"{root} is {kind} table, whose files also hold deleted and replaced rows. "
                    f"Export its current rows as plain Parquet with {library}, or list its "
                    "current files by name."
                )


def _exists(pattern: str, storage: Mapping[str, Any] | None) -> bool:
    try:
        return bool(list_files(pattern, storage=storage))
    except PipeError:
        return False
