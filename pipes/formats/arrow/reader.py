"""From Parquet or Arrow files to a Dataset."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ..._util.arrays import Ints, Keys, place, starts_of
from ..._util.threads import ordered_map
from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec
from ...core.lazy import Lazy
from ...errors import DataError, UsageError
from ...storage import File, Shard
from ...storage.cache import key_of
from ...storage.derived import derived_bytes
from ...storage.shard import is_local, open_file, settings_of
from ..files.columns import ValueColumn
from .columns import ArrowColumn, Numbers, Runs, Values
from .groups import Footer, Groups, InMemory, TableFiles, Unpacked, blaming
from .ipc import ArrowFiles, Mapped
from .panels import PanelNumbers, Panels
from .schema import completed, is_list, offset_type, specs_of, storage_type

_LAYOUT = "arrow footers 1"
_THREADS = 64
_PARTITION = re.compile(r"([^=]+)=(.*)")
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_tables(
    format: type[TableFiles],
    shards: Sequence[Shard],
    fields: Sequence[str] | None,
    declared: Mapping[str, FieldSpec] | None = None,
) -> Dataset:
    """`declared` is what a dataset's own description says of some columns."""
    files = format(shards, _footers(format, shards))
    starts = starts_of([sum(footer.counts) for footer in files.footers])
    partitions = _partitions(shards, starts)
    types, specs = _common_schema(files, fields, partitions, declared or {})
    if isinstance(files, ArrowFiles) and all(footer.plain for footer in files.footers):
        columns = _columns(types, specs, partial(Mapped, files))
    else:
        columns = _columns(types, specs, partial(Unpacked, files), partial(Panels, files))
    # Also for mapped files, since the order must not depend on where the files lie.
    blocks = starts_of([count for footer in files.footers for count in footer.counts])
    columns |= {name: column for name, column in partitions.items() if name not in columns}
    return Dataset(shards, starts, columns, block_starts=blocks)


def table_columns(table: pa.Table | pa.RecordBatch) -> dict[str, Column]:
    types = {field.name: storage_type(field.type) for field in table.schema}
    batches = [batch for batch in pa.table(table).to_batches() if batch.num_rows]
    with blaming("the table", "has a schema that cannot be read"):
        specs = specs_of(table.schema)
    return _columns(types, specs, partial(InMemory, batches))


def _columns(
    types: Mapping[str, pa.DataType],
    specs: Mapping[str, FieldSpec],
    groups: Callable[[Mapping[str, FieldSpec]], Groups],
    panels: Callable[[Mapping[str, FieldSpec]], Panels] | None = None,
) -> dict[str, Column]:
    # Single numbers are unpacked and gathered together, however many columns they fill.
    scalars = {name: spec for name, spec in specs.items() if spec.shape == ()}
    bundles = [scalars, *({name: spec} for name, spec in specs.items() if name not in scalars)]
    tables: dict[str, Values | PanelNumbers] = {}
    for bundle in filter(None, bundles):
        name, spec = next(iter(bundle.items()))
        if panels and bundle is scalars:
            tables |= dict.fromkeys(bundle, PanelNumbers(panels(bundle)))
        else:
            kind = _table_for(types[name], spec)
            tables |= dict.fromkeys(bundle, kind(groups(bundle), bundle, types[name]))
    return {name: ArrowColumn(tables[name], name) for name in specs}


def _table_for(type: pa.DataType, spec: FieldSpec) -> Callable[..., Values]:
    if spec.shape is not None:
        return Numbers
    return Runs if offset_type(type) and (spec.dtype or not is_list(type)) else Values


def _footers(format: type[TableFiles], shards: Sequence[Shard]) -> list[Footer]:
    """One process of a machine reads the footers, and keeps what it needs of them in the cache."""
    threads = 0 if is_local(shards[0]) else _THREADS
    files = list(map(open_file, shards))

    def read(file: File) -> Footer:
        with blaming(file.path, f"cannot be read as {format.name}"):
            footer = format.read_footer(file)
            if min(footer.counts, default=0) < 0 or sum(footer.counts) >> 48:
                raise ValueError("its count of rows is impossible")
            return footer

    def write(out: BinaryIO) -> None:
        schemas: dict[bytes, int] = {}
        rows = [
            [schemas.setdefault(f.schema, len(schemas)), f.counts, f.offsets, f.plain]
            for f in ordered_map(read, files, threads)
        ]
        out.write(json.dumps([[schema.hex() for schema in schemas], rows]).encode())

    asks = any(shard._version is None for shard in shards)  # else a stamp needs no request
    stamps = ordered_map(lambda file: file.stamp, files, threads * asks)
    mapped = all(file.address for file in files)  # only then is it seen whether they are plain
    key = key_of(_LAYOUT, format.name, pa.__version__, str(mapped), *stamps)
    stored = derived_bytes(settings_of(shards[0]).cache(), key, write)
    assert stored is not None
    texts, rows = json.loads(stored.tobytes())
    schemas = list(map(bytes.fromhex, texts))
    return [Footer(schemas[schema], *rest) for schema, *rest in rows]


def _common_schema(
    files: TableFiles,
    fields: Sequence[str] | None,
    partitions: Mapping[str, Column],
    declared: Mapping[str, FieldSpec],
) -> tuple[dict[str, pa.DataType], dict[str, FieldSpec]]:
    """The types and specs of the columns to read, in which all files must agree."""
    pairs = list(zip(files.shards, files.footers, strict=True))
    paths: dict[bytes, str] = {}
    for shard, footer in [pair for pair in pairs if sum(pair[1].counts)] or pairs[:1]:
        paths.setdefault(footer.schema, shard.path)
    found = []
    for stored, path in paths.items():
        with blaming(path, "has a schema that cannot be read"):
            schema = pa.ipc.read_schema(pa.py_buffer(stored))
            chosen = [field for field in schema if fields is None or field.name in fields]
            types = {field.name: _comparable(field.type) for field in chosen}
            specs = specs_of(pa.schema(chosen, schema.metadata))
        if len(types) < len(chosen):
            raise DataError(f"{path} has columns of the same name. Leave them out with fields=.")
        if unknown := [n for n in fields or () if n not in types and n not in partitions]:
            choices = ", ".join(map(repr, [*schema.names, *partitions]))
            raise UsageError(f"{path} has no field {unknown[0]!r}; choose from {choices}")
        for name in declared.keys() & types:
            specs[name] = completed(specs[name], types[name], declared[name])
            if specs[name].shape:  # files may then differ in whether their lists have a fixed size
                types[name] = pa.list_(pa.from_numpy_dtype(specs[name].dtype))
        found.append((path, types, specs))
    first, types, specs = found[0]
    for path, other_types, other_specs in found[1:]:
        for name in {**types, **other_types}:
            ours, theirs = types.get(name, "absent"), other_types.get(name, "absent")
            if ours != theirs or specs[name] != other_specs[name]:
                how = "has other classes" if ours == theirs else f"is {theirs} there, not {ours}"
                raise DataError(
                    f"{path} differs from {first}: the column {name!r} {how}. Leave it out with "
                    "fields=, or read the files with a pipe each and join those with concat."
                )
    return types, specs


def _comparable(type: pa.DataType) -> pa.DataType:
    """pandas gives the categories of each file the narrowest indexes that hold them."""
    if pa.types.is_dictionary(type):
        return pa.dictionary(pa.int32(), type.value_type)
    return storage_type(type)


@dataclass(frozen=True)
class _Partition(Column):
    """A value for each file, from a folder named KEY=VALUE."""

    spec: FieldSpec
    of_file: Column
    starts: Ints

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return self.of_file.take(place(self.starts, ids)[0], keys)


def _partitions(shards: Sequence[Shard], starts: Ints) -> dict[str, Column]:
    """The keys of the KEY=VALUE folders right above the files."""
    folders = (map(_PARTITION.fullmatch, shard.path.split("/")[-2::-1]) for shard in shards)
    found = [{unquote(m[1]): m[2] for m in [*takewhile(bool, f)][::-1] if m} for f in folders]
    columns: dict[str, Column] = {}
    for name in dict.fromkeys(name for keys in found for name in keys):
        texts = [None if k.get(name, _NULL) == _NULL else unquote(k[name]) for k in found]
        numeric = _are_integers({text for text in texts if text is not None})
        values = [int(text) if numeric and text else text for text in texts]
        plain = numeric and None not in values
        spec = FieldSpec(np.dtype(np.int64), ()) if plain else FieldSpec()
        of_file = ValueColumn(np.array(values) if plain else values, spec)
        columns[name] = _Partition(spec, of_file, starts)
    return columns


def _are_integers(texts: set[str]) -> bool:
    """Whether int64 holds them all, and keeps apart such as "7" and "007"."""
    numbers = {int(text) for text in texts if _INTEGER.fullmatch(text)}
    return len(numbers) == len(texts) and all(-(1 << 63) <= n < 1 << 63 for n in numbers)
