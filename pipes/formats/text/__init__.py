"""Plain text: files of lines, and rows of CSV and TSV."""

from collections.abc import Mapping, Sequence

from ..._util.validate import import_optional
from ...core.dataset import Dataset
from ...storage import Shard
from ..arrow.options import Categories, FillNulls, TableOptions
from ..format import Format
from .lines import open_lines
from .stream import named, without_notes

_TABLE_ENDINGS, _TEXT_ENDINGS = (".csv", ".tsv"), (".txt",)


def open_csv(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quotes: bool | None = None,
    encoding: str | None = None,
    fill_nulls: FillNulls | None = None,
    categories: Categories | None = None,
) -> Dataset:
    import_optional("pyarrow", "parquet", shards[0].path)
    from .csv_files import open_rows
    from .layout import CsvOptions

    options = CsvOptions(None if columns is None else tuple(columns), delimiter, quotes, encoding)
    files, numbers = (
        without_notes(shards, _TABLE_ENDINGS),
        TableOptions.of(fill_nulls, categories, None),
    )
    return open_rows(files, fields, options, types or {}, decimal, numbers)


def _open_lines(shards: Sequence[Shard], *, encoding: str | None = None) -> Dataset:
    return open_lines(without_notes(shards, _TEXT_ENDINGS), encoding)


# These files often only describe shards beside them, so use `claims` and not `suffixes`.
CSV = Format("csv", [], None, open_csv, claims=lambda shard, _: named(shard, _TABLE_ENDINGS))
LINES = Format("lines", [], None, _open_lines, claims=lambda shard, _: named(shard, _TEXT_ENDINGS))
