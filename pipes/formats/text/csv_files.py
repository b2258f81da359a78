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
from ..._util.wording import in_command, option
from ...core.dataset import Dataset
from ...errors import DataError, UsageError
from ...storage import File, Shard
from ...storage.derived import derived_file
from ..arrow.groups import TableFooter, as_stream, parse_schema
from ..arrow.ipc import ArrowFiles
from ..arrow.options import TableOptions
from ..arrow.reader import dataset_of, read_footers
from .layout import CsvOptions, CsvRows
from .stream import open_text

_BATCH_BYTES = 2 << 20
_TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "str": pa.large_string()}
_MISSING = r"(?i)^(|#?n/?a|null|none|<na>|\\n)$"
_THOUSANDS = {".": ",\xa0\u202f", ",": ".\xa0\u202f"}  # by the decimal mark
_MINUS = "\u2212"


def _number_patterns(mark: str) -> dict[str, str]:
    grouped, sign = f"[1-9][0-9]{{0,2}}([{_THOUSANDS[mark]}][0-9]{{3}}){{1,5}}", f"[-+{_MINUS}]?"
    whole = f"(0|[1-9][0-9]*|{grouped})"  # "007" is a code, and no number
    integer = f"0|[1-9][0-9]{{0,17}}|[1-8][0-9]{{18}}|{grouped}"
    fraction, exponent = f"({whole}?[{mark}][0-9]+|{whole}[{mark}])", "e[-+]?[0-9]+"
    real = f"{integer}|{fraction}({exponent})?|{whole}{exponent}|nan|inf"
    return {f"int{mark}": f"^{sign}({integer})$", f"float{mark}": f"(?i)^{sign}({real})$"}


_READINGS = {"bool": "(?i)^(true|false)$", **_number_patterns("."), **_number_patterns(",")}
"""A pattern for each way to parse a cell. A column's facts list those that some cell fails."""


def open_rows(
    shards: Sequence[Shard],
    fields: Sequence[str] | None,
    options: CsvOptions,
    types: Mapping[str, str],
    decimal: str | None,
    table_options: TableOptions,
) -> Dataset:
    check_choice("decimal", decimal, None, ".", ",")
    opener = partial(_cells, options)
    footers = read_footers(CsvFiles, shards, fields, opener, repr(options))
    schemas = {footer.schema: parse_schema(footer.schema) for footer in footers}
    facts: dict[str, set[str]] = {}
    for field in (field for schema in schemas.values() for field in schema):
        facts.setdefault(field.name, set()).update(field.metadata[b"facts"].decode().split("\n"))
    for name, word in types.items():
        check_choice(f"types[{name!r}]", word, *_TYPES)
        if name not in facts:
            raise UsageError(f"types names {name!r}, but {shards[0].path} has {list(facts)}")
    semicolons = any(schema.metadata[b"delimiter"] == b";" for schema in schemas.values())
    numeric = {name: each for name, each in facts.items() if types.get(name) != "str"}
    decimal = decimal or _decimal_mark(shards[0].path, numeric, semicolons)
    chosen = {name: _TYPES[types.get(name) or _type_of(facts[name], decimal)] for name in facts}
    typed = {
        stored: pa.schema((name, chosen[name]) for name in schema.names).serialize().to_pybytes()
        for stored, schema in schemas.items()
    }
    files = CsvFiles(shards, [replace(f, schema=typed[f.schema]) for f in footers], opener)
    files.casts, files.variant = chosen, decimal
    dataset = dataset_of(files, fields, options=table_options)
    size = sum(shard.size for shard in shards)
    # Blocks have about the size of record batches, but do not depend on how pyarrow cuts those.
    return replace(dataset, block_starts=None, block=max(1, _BATCH_BYTES * len(dataset) // size))


def _decimal_mark(path: str, columns: Mapping[str, set[str]], semicolons: bool) -> str:
    """Choose the decimal mark. European spreadsheets write semicolons, and decimal commas."""
    marked = {name: facts for name, facts in columns.items() if facts & {"has .", "has ,"}}
    point, comma = ({n for n in marked if f"float{mark}" not in marked[n]} for mark in ".,")
    if comma - point and semicolons and not point - comma:
        return ","
    either = set() if point - comma else point & comma
    if doubtful := comma - point or {n for n in either if semicolons or "has ," in marked[n]}:
        name = min(doubtful)
        as_text = "" if in_command() else f", or {option('types', {name: 'str'})} if they are text"
        raise UsageError(
            f"{path}: the numbers of {name!r} can be read in several ways. Pass "
            f"{option('decimal', ',')} or {option('decimal', '.')} with the mark of decimals"
            f"{as_text}."
        )
    return "."


def _type_of(facts: set[str], decimal: str) -> str:
    readings = ("bool", f"int{decimal}", f"float{decimal}") if "has values" in facts else ()
    return next((each.rstrip(".,") for each in readings if each not in facts), "str")


def _cells(options: CsvOptions, shard: Shard) -> File:
    """Open the cells of a file as an Arrow stream, which one process makes for the machine."""

    def write(out: BinaryIO) -> None:
        with open_text(shard, options.encoding) as text:
            rows = CsvRows(shard.path, text, options)
            if len(set(rows.names)) < len(rows.names):
                raise DataError(
                    f"{shard.path} has columns of the same name among {rows.names!r:.300}. Rename "
                    f"one or, if that line is no header, name the columns with {option('columns')}."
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


def _add_facts(facts: set[str], cells: pa.Array) -> None:
    """Note what these cells hold, and which of `_READINGS` they rule out."""
    possible = _READINGS.keys() - facts
    cells = pc.utf8_trim_whitespace(cells)
    values = cells.filter(pc.invert(pc.match_substring_regex(cells, _MISSING)))
    found = {"has gaps": len(values) < len(cells), "has values": len(values) > 0}
    found |= {f"has {mark}": pc.any(pc.match_substring(values, mark)).as_py() for mark in ".,"}
    for name in possible:
        matches = partial(pc.match_substring_regex, pattern=_READINGS[name])
        found[name] = any(pc.all(matches(some)).as_py() is False for some in (values[:8], values))
    facts.update(filter(found.get, found))


class CsvFiles(ArrowFiles):
    name = "csv"
    variant = "."
    """The decimal mark."""

    @staticmethod
    def read_footer(file: File, fields: Sequence[str] | None) -> TableFooter:
        """Describe the file, and store the facts about each column's cells in the schema."""
        reader = pa.ipc.open_stream(as_stream(file))
        facts: dict[str, set[str]] = {name: set() for name in reader.schema.names}
        for batch in reader:
            for name in facts.keys() & (fields or facts):
                _add_facts(facts[name], batch[name])
        noted = [
            f.with_metadata({"facts": "\n".join(sorted(facts[f.name]))}) for f in reader.schema
        ]
        schema = pa.schema(noted, reader.schema.metadata).serialize().to_pybytes()
        nulls = [name for name in facts if "has gaps" in facts[name]]
        return replace(ArrowFiles.read_footer(file, ()), schema=schema, nulls=nulls, plain=False)

    def cast(self, array: pa.Array, type: pa.DataType) -> pa.Array:
        if array.type != type and array.type != pa.null():
            array = pc.utf8_ltrim(pc.utf8_trim_whitespace(array), "+")
            array = pc.if_else(pc.match_substring_regex(array, _MISSING), None, array)
            # A separator counts only before three digits, so that a wrong `types` still raises.
            thousands = f"[{_THOUSANDS[self.variant]}]([0-9]{{3}})"
            array = pc.replace_substring_regex(array, thousands, r"\1")
            array = pc.replace_substring(
                pc.replace_substring(array, self.variant, "."), _MINUS, "-"
            )
        return super().cast(array, type)
