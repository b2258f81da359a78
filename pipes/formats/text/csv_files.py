"""CSV files as a table. Each machine stores a file's cells once, as an Arrow stream of text.

Types are chosen from all cells of all files, and applied when a batch of cells is unpacked.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from ..._util.validate import check_choice
from ...core.dataset import Dataset
from ...errors import DataError, UsageError
from ...storage import File, Shard
from ...storage.derived import derived_file
from ..arrow.groups import Footer, as_stream, parse_schema
from ..arrow.ipc import ArrowFiles
from ..arrow.reader import dataset_of, read_footers
from .layout import CsvOptions, CsvRows
from .stream import open_text

_BATCH_BYTES = 2 << 20
_TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "str": pa.large_string()}
_MISSING = r"(?i)^(|#?n/?a|null|none|<na>|\\n)$"
_WHOLE = "(0|[1-9][0-9]*)"  # "007" is a code, and no number
_FRACTION = rf"({_WHOLE}?\.[0-9]+|{_WHOLE}\.)"
_EXPONENT = r"([eE][-+]?[0-9]+)?"
_PATTERNS = {
    "int": r"^[-+]?(0|[1-9][0-9]{0,17}|[1-8][0-9]{18})$",
    "bool": "(?i)^(true|false)$",
    "point": rf"(?i)^[-+]?({_FRACTION}{_EXPONENT}|{_WHOLE}e[-+]?[0-9]+|nan|inf)$",
    "comma or thousands": r"^[-+]?[1-9][0-9]{0,2},[0-9]{3}$",
    "comma": rf"^[-+]?{_WHOLE},[0-9]+{_EXPONENT}$",
}
"""The kinds of cell. Each has the first kind that it matches, and else is "text"."""
_COMMAS = {"comma", "comma or thousands"}


def open_rows(
    shards: Sequence[Shard],
    fields: Sequence[str] | None,
    options: CsvOptions,
    types: Mapping[str, str],
    decimal: str | None,
) -> Dataset:
    check_choice("decimal", decimal, None, ".", ",")
    opener = partial(_cells, options)
    footers = read_footers(CsvFiles, shards, fields, opener, repr(options))
    schemas = {footer.schema: parse_schema(footer.schema) for footer in footers}
    kinds: dict[str, set[str]] = {}
    for field in (field for schema in schemas.values() for field in schema):
        kinds.setdefault(field.name, set()).update(field.metadata[b"kinds"].decode().split("\n"))
    for name, word in types.items():
        check_choice(f"types[{name!r}]", word, *_TYPES)
        if name not in kinds:
            raise UsageError(f"types names {name!r}, but {shards[0].path} has {list(kinds)}")
    if decimal is None and any(s.metadata[b"delimiter"] == b";" for s in schemas.values()):
        decimal = _decimal_mark(shards[0].path, [k for n, k in kinds.items() if n not in types])
    chosen = {name: _TYPES[types.get(name) or _type_of(kinds[name], decimal)] for name in kinds}
    typed = {
        stored: pa.schema((name, chosen[name]) for name in schema.names).serialize().to_pybytes()
        for stored, schema in schemas.items()
    }
    files = CsvFiles(shards, [replace(f, schema=typed[f.schema]) for f in footers], opener)
    files.casts, files.decimal = chosen, decimal or "."
    files.variant = f"decimal {files.decimal}"
    dataset = dataset_of(files, fields)
    size = sum(shard.size for shard in shards)
    # In step with the batches, yet the same whatever pyarrow does.
    return replace(dataset, block_starts=None, block=max(1, _BATCH_BYTES * len(dataset) // size))


def _numbers(kinds: set[str]) -> set[str]:
    """The kinds of a column's cells, or nothing unless all are numbers."""
    found = kinds - {"", "missing"}
    return found if found <= {"int", "point", *_COMMAS} else set()


def _decimal_mark(path: str, columns: Sequence[set[str]]) -> str:
    """Choose the decimal mark of a file with semicolons, as spreadsheets write in Europe."""
    found = {kind for kinds in columns for kind in _numbers(kinds)}
    if not found & _COMMAS:
        return "."
    if "comma" in found and "point" not in found:
        return ","
    raise UsageError(
        f"{path} has numbers in which a comma may mark decimals or thousands. Pass decimal=',' "
        "if it marks decimals, or decimal='.' to keep such cells as text."
    )


def _type_of(kinds: set[str], decimal: str | None) -> str:
    if kinds - {"", "missing"} == {"bool"}:
        return "bool"
    if (numbers := _numbers(kinds)) == {"int"}:
        return "int"
    return (
        "float"
        if numbers and numbers <= {"int", *(_COMMAS if decimal == "," else ["point"])}
        else "str"
    )


def _cells(options: CsvOptions, shard: Shard) -> File:
    """Open the cells of a file as an Arrow stream, which one process makes for the machine."""

    def write(out: BinaryIO) -> None:
        with open_text(shard, options.encoding) as text:
            rows = CsvRows(shard.path, text, options)
            if len(set(rows.names)) < len(rows.names):
                raise DataError(
                    f"{shard.path} has columns of the same name among {rows.names!r:.300}. Rename "
                    "one or, if that line is no header, name the columns with columns=."
                )
            columns = [(name, _TYPES["str"]) for name in rows.names]
            schema = pa.schema(columns, {"delimiter": rows.delimiter})
            with pa.ipc.new_stream(out, schema) as writer:
                for some in _batches(rows):
                    writer.write_batch(pa.record_batch(list(zip(*some, strict=True)), schema))

    return derived_file(shard, f"csv cells 1 {pa.__version__} {options!r}", write)


def _batches(rows: CsvRows) -> Iterator[list[list[str]]]:
    batch, size = [], 0
    for cells in rows:
        batch.append(cells)
        if (size := size + len(cells) + sum(map(len, cells))) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _kinds_of(cells: pa.Array) -> Iterator[str]:
    left = pc.utf8_trim_whitespace(cells)
    for kind, pattern in {"missing": _MISSING, **_PATTERNS}.items():
        if pc.any(matches := pc.match_substring_regex(left, pattern)).as_py():
            left = left.filter(pc.invert(matches))
            yield kind
    if len(left):
        yield "text"


class CsvFiles(ArrowFiles):
    name = "csv"
    decimal = "."

    @staticmethod
    def read_footer(file: File, fields: Sequence[str] | None) -> Footer:
        """Note in the schema which kinds of cell each column has."""
        reader = pa.ipc.open_stream(as_stream(file))
        kinds: dict[str, set[str]] = {name: set() for name in reader.schema.names}
        for batch in reader:
            for name in kinds.keys() & (fields or kinds):
                kinds[name].update(_kinds_of(batch[name]))
        noted = [
            f.with_metadata({"kinds": "\n".join(sorted(kinds[f.name]))}) for f in reader.schema
        ]
        schema = pa.schema(noted, reader.schema.metadata).serialize().to_pybytes()
        nulls = [name for name in kinds if "missing" in kinds[name]]
        return replace(ArrowFiles.read_footer(file, ()), schema=schema, nulls=nulls, plain=False)

    def cast(self, array: pa.Array, type: pa.DataType) -> pa.Array:
        if array.type != type and array.type != pa.null():
            array = pc.utf8_ltrim(pc.utf8_trim_whitespace(array), "+")
            array = pc.if_else(pc.match_substring_regex(array, _MISSING), None, array)
            array = pc.replace_substring(array, ",", ".") if self.decimal == "," else array
        return super().cast(array, type)
