"""Reads a list of files, as people and spreadsheets save one, into named cells.

The first row that names a file tells the delimiter, and the header is looked for above it.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..._util.wording import counted, option
from ...errors import DataError, UsageError
from ..text.csv_rows import DELIMITERS, csv_rows, given_delimiter, stated_delimiter
from ..text.stream import encoding_of, not_text

FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "img")

_MAX_BYTES = 2 << 30
_TOP_ROWS = 200
_MEDIA = r"\.(?:jpe?g|png|webp|bmp|gif|tiff?|p[pgb]m|avif|np[yz]|wav|flac|mp[34]|ogg|dcm|bin)"
_FILE_NAME = re.compile(rf".+{_MEDIA}", re.IGNORECASE)
_FILE_THEN_LABEL = re.compile(rf'.+?(?:{_MEDIA}|") +[^\s,;|]\S*', re.IGNORECASE)
_JSON_START = re.compile(r"\s*+(?:(?:#|//).*\s*)*+[{\[]\s*[{\[\"\]]")
_JSON_GAP = re.compile(r"[\s,\ufeff]*+((?:#|//).*)?")
_INVISIBLE = " \t\r\n\xa0\u200b\u202f\u3000\ufeff\x1a"

Lines = dict[int, list[str]]
"""The cells of each row, by the number of its line."""
Rows = list[tuple[int, dict[str, Any]]]
"""Each row's line number, and its values by column."""


def plain(name: str) -> str:
    """Normalise a column's name, so that "File Name" and "file_name" are equal."""
    return re.sub(r"[\W_]", "", name).casefold()


def read_text(path: Path, encoding: str | None = None, errors: str = "strict") -> str:
    """Read a text file as UTF-8, UTF-16 or UTF-32, unless `encoding` names another."""
    if not path.exists():
        raise DataError(f"{path}: No such file")
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is past the limit of 2 GiB for a list; split it")
    data = path.read_bytes()
    try:
        text = data.decode(encoding_of(data, encoding), errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: {not_text(error)}") from None
    if "\0" in text:
        raise DataError(f"{path} holds NUL characters. If it is text, save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text).removeprefix("\ufeff").rstrip(_INVISIBLE)


def split_lines(
    path: Path, text: str, delimiter: str | None = None, headings: Collection[str] = FILE_COLUMNS
) -> Lines:
    """Split delimited text into rows, dropping blank rows and trailing empty cells."""
    delimiter = given_delimiter(delimiter)
    if stated := stated_delimiter(text):
        delimiter, text = delimiter or stated, text[text.index("\n") :]
    delimiter = delimiter or _delimiter(path, text[: 1 << 20], headings)
    try:
        return dict(_rows(path, text, delimiter))
    except DataError:  # the cause may be just spaces after closing quotes
        return dict(_rows(path, re.sub(rf'" +(?={re.escape(delimiter)}|\n)', '"', text), delimiter))


def read_table(
    path: Path,
    text: str,
    delimiter: str | None,
    file_column: str | None,
    exists: Callable[[str], Any],
) -> tuple[list[str], Rows]:
    """Parse a list into its column names and the rows that are samples.

    Columns keep their written names, or are numbered from "1". A row's keys are normalised by
    `plain`. `exists` tells whether a cell is the name of a file.
    """
    if _JSON_START.match(text) or ".json" in path.suffix.lower():
        return _from_json(path, text)
    headings = [plain(file_column)] if file_column else FILE_COLUMNS
    lines = split_lines(path, text, delimiter, headings)
    top = 0 if (file_column or "").isdecimal() else _header(lines, headings)
    rows = {
        line: cells
        for line, cells in lines.items()
        if line > top and cells != lines.get(top)  # lists that were joined repeat their header
        if not cells[0].startswith("#") or _names_file(cells) or any(map(exists, cells))
    }
    if top or not rows:
        columns = [name if plain(name) else str(n) for n, name in enumerate(lines.get(top, ()), 1)]
    else:
        rows = _without_titles(path, rows, file_column)
        widths = Counter(map(len, rows.values()))
        columns = [str(n + 1) for n in range(max(widths, key=lambda w: (widths[w], w)))]
    for line, cells in lines.items():
        skipped = () if line in rows or line == top else _possible_names(cells)
        if name := next(filter(exists, skipped), None):
            raise DataError(
                f"{path}, line {line} names the file {name!r}, but is not a row like the others. "
                "Put it below the header and divide it as they are, or remove it."
            )
        if line in rows and len(cells) > len(columns):
            raise DataError(
                f"{path}, line {line}: {cells!r:.300} has {len(cells)} cells, but the list has "
                f"{counted(len(columns), 'column')}. Quote values that hold the delimiter."
            )
        later = "\n".join(cell.partition("\n")[2] for cell in cells).strip()
        if later and any(exists(part.strip()) for part in re.split(f"[\n{DELIMITERS}]", later)):
            raise DataError(
                f"{path}, line {line}: quotes join rows into one cell, so their files would be "
                'lost. Close the quote on this line, and write a quote within a cell as "".'
            )
    keys = list(map(plain, columns))
    blank = dict.fromkeys(keys, "")
    return columns, [(n, blank | dict(zip(keys, row, strict=False))) for n, row in rows.items()]


def _possible_names(cells: list[str]) -> Iterator[str]:
    """Split a row at every known delimiter, in case the wrong one was detected."""
    for part in re.split(f'[\n"{DELIMITERS}]', "\n".join(cells)):
        yield from filter(None, (part.strip(), part.strip().rpartition(" ")[0]))


def _from_json(path: Path, text: str) -> tuple[list[str], Rows]:
    """Parse JSON objects, one after another or in one array, however they are spread over lines."""
    if (bare := text.lstrip()).startswith("[") and bare.endswith("]"):
        text = text.replace("[", " ", 1)[:-1]
    decoder, rows = json.JSONDecoder(object_pairs_hook=_once), []
    columns: dict[str, str] = {}
    line, start, end = 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and (gap[1] or gap.end() < len(text)):
        line, start, end = line + text.count("\n", start, gap.end()), gap.end(), gap.end()
        if gap[1]:  # a comment
            continue
        try:
            row, end = decoder.raw_decode(text, start)
            if not isinstance(row, dict):
                raise ValueError(f"it holds a {type(row).__name__}")
            rows.append((line, _once([(plain(name), value) for name, value in row.items()])))
            if not columns.keys() >= rows[-1][1].keys():
                columns |= {plain(name): name for name in row}
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path}, line {line}: {getattr(error, 'msg', error)}. Each entry must be a JSON "
                'object, such as {"file": "a.jpg", "label": "cat"}.'
            ) from None
    return list(columns.values()), rows


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) is not value and values[name] != value:
            raise ValueError(f"the key {name!r} has two values")
    return values


def _rows(
    path: Path, text: str, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":  # file names may hold spaces, so split only at the last one
        rows = (row.strip(_INVISIBLE).rsplit(None, 1) for row in text.split("\n"))
        yield from ((n, [cell.strip('"') for cell in row]) for n, row in enumerate(rows, 1) if row)
        return
    for line, row in csv_rows(path, io.StringIO(text), delimiter, strict=strict, skip_spaces=True):
        cells = [cell.strip(_INVISIBLE) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _delimiter(path: Path, top: str, headings: Collection[str]) -> str:
    """Detect the delimiter: the one that splits off a heading or file name in the earliest row."""
    found: dict[int, list[str]] = {}
    for delimiter in DELIMITERS:
        for line, cells in islice(_rows(path, top, delimiter, strict=False), _TOP_ROWS):
            if len(cells) > 1 and (_names_file(cells) or _is_header(cells, headings)):
                found.setdefault(line, []).append(delimiter)
                break
    if not found:
        lines = [line.strip() for line in top.split("\n")[:_TOP_ROWS]]
        spaced = [t for t in lines if _FILE_THEN_LABEL.fullmatch(t) and t[0] != "#"]
        if not all(_FILE_NAME.fullmatch(line.strip('"')) for line in spaced):
            return " "
        return max(DELIMITERS, key=lambda delimiter: sum(delimiter in line for line in lines))
    if len(best := found[min(found)]) > 1:
        raise UsageError(
            f"{path}, line {min(found)}: its cells may be divided by "
            f"{' or '.join(map(repr, best))}. Say which with {option('delimiter')}."
        )
    return best[0]


def _header(lines: Lines, headings: Collection[str]) -> int:
    """Find the header's line, or 0. Take the last match above the files: a title may match too."""
    found: list[int] = []
    for line, cells in islice(lines.items(), _TOP_ROWS):
        if _names_file(cells):
            return max(found, default=0)
        found += [line] * _is_header(cells, headings)
    return min(found, default=0)


def _without_titles(path: Path, rows: Lines, file_column: str | None) -> Lines:
    """Drop the title lines from a list that has no header."""
    top = min(rows)
    if not file_column and any(len(cells) > 1 for cells in rows.values()):
        top = next(n for n, cells in rows.items() if len(cells) > 1 or _names_file(cells))
    if not (file_column.isdecimal() if file_column else _names_file(rows[top])):
        raise UsageError(
            f"{path}, line {top}: cannot tell which column of {rows[top]!r:.300} holds the files. "
            f"Pass {option('file_column')} with its heading or, if there is no header, its number."
        )
    return {line: cells for line, cells in rows.items() if line >= top}


def _is_header(cells: list[str], headings: Collection[str]) -> bool:
    return any(plain(cell) in headings for cell in cells)


def _names_file(cells: list[str]) -> bool:
    return any(map(_FILE_NAME.fullmatch, cells))
