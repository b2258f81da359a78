"""Opens Parquet or Arrow files as a `Dataset`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ..._util.arrays import Ints, Keys, place, starts_of
from ..._util.threads import ordered_map
from ..._util.wording import option
from ...core.dataset import Column, Dataset
from ...core.field import INDEX, FieldSpec
from ...core.lazy import Lazy
from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.cache import key_of
from ...storage.shard import REMOTE_THREADS, is_local, map_shards, open_file, settings_of
from ..files.columns import ValueColumn
from .buffers import ArrowNumbers, ArrowSequences
from .columns import ArrowColumn
from .groups import (
    Groups,
    InMemory,
    Opener,
    TableFiles,
    TableFooter,
    Unpacked,
    as_data_error,
    fixed_size_columns,
    parse_schema,
)
from .ipc import ArrowFiles, MappedBatches
from .options import NO_OPTIONS, TableOptions
from .panels import PanelNumbers, Panels
from .schema import (
    Feature,
    features_of,
    has_nulls,
    is_list,
    offset_type,
    spec_of,
    specs_of,
    storage_type,
)
from .unify import CommonColumn, Described, check_one_table, common_column
from .values import ArrowValues

_LAYOUT = "arrow footers 3"
_PARTITION = re.compile(r"([^=]+)=(.*)")
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_tables(
    format: type[TableFiles],
    shards: Sequence[Shard],
    fields: Sequence[str] | None,
    declared: Mapping[str, Feature] | None = None,
    options: TableOptions = NO_OPTIONS,
) -> Dataset:
    """Open the files of one table. `declared` gives features for columns that store none."""
    files = format(shards, read_footers(format, shards, fields))
    return dataset_of(files, fields, declared, options)


def dataset_of(
    files: TableFiles,
    fields: Sequence[str] | None,
    declared: Mapping[str, Feature] | None = None,
    options: TableOptions = NO_OPTIONS,
) -> Dataset:
    shards = files.shards
    starts = starts_of([sum(footer.counts) for footer in files.footers])
    partitions = _partitions(shards)
    common = _common_columns(files, fields, list(partitions), declared or {}, options.names)
    files.casts = {
        n: column.type for n, column in common.items() if column.cast or n in files.casts
    }
    if options:
        common |= _convert(files, common, options)
    types = {name: column.type for name, column in common.items()}
    nulls = {name for name, column in common.items() if column.has_nulls}
    specs = _listing(nulls, {name: column.spec for name, column in common.items()})
    is_changed = files.casts or files.conversions
    if isinstance(files, ArrowFiles) and not is_changed and all(f.plain for f in files.footers):
        columns = _columns(types, specs, partial(MappedBatches, files))
    else:
        columns = _columns(types, specs, partial(Unpacked, files), partial(Panels, files))
    # Use groups as blocks for mapped files too: the order must not depend on where the files are.
    blocks = starts_of([count for footer in files.footers for count in footer.counts])
    for name, values in partitions.items():
        if name not in columns:
            columns[name] = _partition_column(name, values, starts, options)
    return Dataset(shards, starts, columns, block_starts=blocks)


def _convert(
    files: TableFiles, common: Mapping[str, CommonColumn], options: TableOptions
) -> dict[str, CommonColumn]:
    """Set the conversions that `options` ask for, and describe the converted columns."""
    from .convert import conversion_of  # pyarrow.compute is slow to import

    conversions = {
        name: found
        for name, column in common.items()
        if (found := conversion_of(name, column, options, partial(_distinct, files, name, column)))
    }
    files.conversions = conversions
    return {name: each.of_column(common[name]) for name, each in conversions.items()}


def _distinct(files: TableFiles, name: str, column: CommonColumn) -> list[Any]:
    """Find the distinct values of a column, once for each machine."""
    from .convert import distinct_values

    groups = Unpacked(files, {name: column.spec})

    def arrays() -> Iterator[pa.Array]:
        for number in np.flatnonzero(np.diff(groups.starts)).tolist():
            with as_data_error(groups.source(number).path, f"has a wrong column {name!r}"):
                yield from (array for _, _, (array,) in groups.pieces(number, [[name]]))

    stamps = (files[number].stamp for number in range(len(files.shards)))
    key = key_of("distinct values 1", name, str(column.type), files.variant, *stamps)
    return list(settings_of(files.shards[0]).cache().note(key, lambda: distinct_values(arrays())))


def table_columns(table: pa.Table | pa.RecordBatch) -> dict[str, Column]:
    types = {field.name: storage_type(field.type) for field in table.schema}
    batches = [batch for batch in pa.table(table).to_batches() if batch.num_rows]
    with as_data_error("the table", "has a schema that cannot be read"):
        specs, fixed = specs_of(table.schema), fixed_size_columns(table.schema, None)
    nulls = {name for name in fixed if any(has_nulls(batch[name]) for batch in batches)}
    return _columns(types, _listing(nulls, specs), partial(InMemory, batches))


def _listing(nulls: Container[str], specs: Mapping[str, FieldSpec]) -> dict[str, FieldSpec]:
    """Make each column that has a null a list in every batch, not only in those with a null."""
    return {name: replace(s, ragged=True) if name in nulls else s for name, s in specs.items()}


def _columns(
    types: Mapping[str, pa.DataType],
    specs: Mapping[str, FieldSpec],
    groups: Callable[[Mapping[str, FieldSpec]], Groups],
    panels: Callable[[Mapping[str, FieldSpec]], Panels] | None = None,
) -> dict[str, Column]:
    # Single numbers are unpacked and gathered together, however many columns they fill.
    scalars = {name: spec for name, spec in specs.items() if spec.shape == ()}
    bundles = [scalars, *({name: spec} for name, spec in specs.items() if name not in scalars)]
    tables: dict[str, ArrowValues | PanelNumbers] = {}
    for bundle in filter(None, bundles):
        name, spec = next(iter(bundle.items()))
        if panels and bundle is scalars:
            tables |= dict.fromkeys(bundle, PanelNumbers(panels(bundle)))
        else:
            kind = _table_for(types[name], spec)
            tables |= dict.fromkeys(bundle, kind(groups(bundle), bundle, types[name]))
    return {name: ArrowColumn(tables[name], name) for name in specs}


def _table_for(type: pa.DataType, spec: FieldSpec) -> Callable[..., ArrowValues]:
    if spec.shape is not None:
        return ArrowNumbers
    return (
        ArrowSequences if offset_type(type) and (spec.dtype or not is_list(type)) else ArrowValues
    )


def read_footers(
    format: type[TableFiles],
    shards: Sequence[Shard],
    fields: Sequence[str] | None,
    opener: Opener = open_file,
    variant: str = "",
) -> list[TableFooter]:
    """Read the files' footers once for each machine, and keep their facts in the cache.

    `opener` may give a file that is derived from a shard, in a way that `variant` names.
    """
    files = list(map(open_file, shards))

    def read(shard: Shard) -> TableFooter:
        file = opener(shard)
        with as_data_error(file.path, f"cannot be read as {format.name}"):
            footer = format.read_footer(file, fields)
            if min(footer.counts, default=0) < 0 or sum(footer.counts) >> 48:
                raise ValueError("its count of rows is impossible")
            return footer

    def write(out: BinaryIO) -> None:
        schemas: dict[bytes, int] = {}
        rows = [
            vars(f) | {"schema": schemas.setdefault(f.schema, len(schemas))}
            for f in map_shards(read, shards)
        ]
        out.write(json.dumps([[schema.hex() for schema in schemas], rows]).encode())

    asks = any(s._version is None and not is_local(s) for s in shards)  # stamps need requests
    stamps = ordered_map(lambda file: file.stamp, files, REMOTE_THREADS * asks)
    mapped = all(file.address for file in files)  # only mapped files can be found `plain`
    choices = repr([format.name, variant, mapped, fields and sorted(fields)])
    key = key_of(_LAYOUT, pa.__version__, choices, *stamps)
    stored = settings_of(shards[0]).cache().get(key, write).data
    texts, rows = json.loads(stored.tobytes())
    schemas = list(map(bytes.fromhex, texts))
    return [TableFooter(**row | {"schema": schemas[row["schema"]]}) for row in rows]


def _common_columns(
    files: TableFiles,
    fields: Sequence[str] | None,
    partitions: Sequence[str],
    declared: Mapping[str, Feature],
    named: Sequence[str],
) -> dict[str, CommonColumn]:
    """Unify the files' schemas in the columns that are read. Empty files are ignored.

    The columns that options have `named` must exist too.
    """
    pairs = list(zip(files.shards, files.footers, strict=True))
    paths: dict[bytes, str] = {}
    for shard, footer in [pair for pair in pairs if sum(pair[1].counts)] or pairs[:1]:
        paths.setdefault(footer.schema, shard.path)
    described: dict[str, Described] = {}
    known: dict[str, None] = {}
    for stored, path in paths.items():
        with as_data_error(path, "has a schema that cannot be read"):
            schema = parse_schema(stored)
            chosen = [field for field in schema if fields is None or field.name in fields]
            features = features_of(pa.schema(chosen, schema.metadata))
            known |= dict.fromkeys(schema.names)
        if len(features) < len(chosen):
            raise DataError(
                f"{path} has columns of the same name. Leave them out with {option('fields')}."
            )
        described[path] = {
            f.name: (f.type, _completed(f.type, features[f.name], declared.get(f.name)))
            for f in chosen
        }
    if fields is None:
        check_one_table(described)
    if unknown := [n for n in (*(fields or ()), *named) if n not in known and n not in partitions]:
        choices = ", ".join(map(repr, [*known, *partitions]))
        raise UsageError(
            f"{next(iter(described))} has no field {unknown[0]!r}; choose from {choices}"
        )
    nulls = {name for footer in files.footers for name in footer.nulls}
    wanted = (name for name in known if fields is None or name in fields)
    return {name: common_column(name, described, name in nulls) for name in wanted}


def _completed(type: pa.DataType, stored: Feature, declared: Feature | None) -> Feature:
    """Take the declared feature only where the file leaves a column's shape or kind open."""
    spec = spec_of(type, stored)
    return declared if declared and spec.shape is None and not spec.kind else stored


@dataclass(frozen=True)
class _Partition(Column):
    """A value for each file, from a folder named KEY=VALUE."""

    spec: FieldSpec
    of_file: Column
    starts: Ints

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return self.of_file.take(place(self.starts, ids)[0], keys)


def _partitions(shards: Sequence[Shard]) -> dict[str, list[Any]]:
    """Parse the KEY=VALUE folders right above the files into each key's value for each file."""
    folders = (map(_PARTITION.fullmatch, shard.path.split("/")[-2::-1]) for shard in shards)
    found = [{unquote(m[1]): m[2] for m in [*takewhile(bool, f)][::-1] if m} for f in folders]
    partitions: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for keys in found for name in keys):
        texts = [None if k.get(name, _NULL) == _NULL else unquote(k[name]) for k in found]
        numeric = _are_integers({text for text in texts if text is not None})
        partitions[name] = [int(text) if numeric and text else text for text in texts]
    return partitions


def _partition_column(name: str, values: list[Any], starts: Ints, options: TableOptions) -> Column:
    spec = INDEX if set(map(type, values)) == {int} else FieldSpec(ragged=True)
    if options:
        from .convert import conversion_of

        array = pa.array(values)
        column = CommonColumn(array.type, spec_of(array.type, {}), False, None in values)
        if conversion := conversion_of(name, column, options, values.copy):
            with as_data_error("A KEY=VALUE folder", "cannot be converted"):
                values, spec = conversion(array).to_pylist(), conversion.of_column(column).spec
    held = np.array(values, spec.dtype) if spec.shape == () else values
    return _Partition(spec, ValueColumn(held, spec), starts)


def _are_integers(texts: set[str]) -> bool:
    """True if all are int64 values, and no two are the same number, as "7" and "007" are."""
    numbers = {int(text) for text in texts if _INTEGER.fullmatch(text)}
    return len(numbers) == len(texts) and all(-(1 << 63) <= n < 1 << 63 for n in numbers)
