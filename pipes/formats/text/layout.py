"""Finds the delimiter and the header of a CSV file, and checks each row against them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from ..._util.validate import check_choice
from ..._util.wording import counted, option
from ...errors import DataError, UsageError
from .csv_rows import DELIMITERS, QuoteError, csv_rows, given_delimiter, stated_delimiter

_TOP_LINES, _TOP_CHARACTERS = 200, 1 << 20
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class CsvOptions:
    """The arguments of `read_csv` that decide how text is cut into cells."""

    columns: tuple[str, ...] | None
    delimiter: str | None
    quotes: bool | None
    encoding: str | None

    def __post_init__(self) -> None:
        check_choice("quotes", self.quotes, None, True, False)
        given_delimiter(self.delimiter)


class CsvRows:
    """Reads a CSV file's column names, and iterates its rows as lists with a cell per column."""

    def __init__(self, path: str, text: TextIO, options: CsvOptions) -> None:
        self._path, self._options = path, options
        top = text.readlines(_TOP_CHARACTERS)
        if any("\0" in line for line in top):
            raise DataError(f"{path} holds NUL characters. If it is text, save it as UTF-8.")
        if stated := stated_delimiter("".join(top[:1])):
            top[0] = "\n"
        self._top = top[:_TOP_LINES]
        self.delimiter = given_delimiter(options.delimiter) or stated or self._likeliest_delimiter()
        quotes = options.quotes is not False
        spaced = not re.search(rf"{re.escape(self.delimiter)}[^ \n]", "".join(self._top))
        lines = chain(top, text)
        self._rows = csv_rows(path, lines, self.delimiter, quotes=quotes, skip_spaces=spaced)
        self._header = None if options.columns else self._read_header()
        names = [name.strip() for name in options.columns or self._header or ()]
        while names and not names[-1]:  # spreadsheets add empty columns
            names.pop()
        self.names = [name or str(number) for number, name in enumerate(names, 1)]

    def __iter__(self) -> Iterator[list[str]]:
        width, header = len(self.names), self._header
        unsure = self.delimiter == "\t" and self._options.quotes is None
        marked = header and ["\ufeff" + header[0], *header[1:]]
        try:
            for line, cells in self._rows:
                # Concatenated files repeat their header. With one column, a value may equal the
                # header.
                if not any(cells) or (width > 1 and cells in (header, marked)):
                    continue
                if len(cells) != width and not (cells := self._fitted(line, cells)):
                    continue
                if unsure and any("\t" in cell and "\n" in cell for cell in cells):
                    raise QuoteError(
                        f"{self._path}, line {line}: quotes join several rows into one cell. If "
                        f"that is meant, pass {option('quotes', True)}."
                    )
                yield cells
        except QuoteError as error:
            raise DataError(f"{error} {_no_quotes()}") from None

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        """Drop empty cells past the last column. Return [] for a blank line or a comment."""
        width = len(self.names)
        if len(cells) > width and not "".join(cells[width:]).strip():
            return cells[:width]
        if len(cells) == 1 and (not cells[0].strip(" \t\x1a") or cells[0].startswith("#")):
            return []
        raise DataError(
            f"{self._path}, line {line}: {cells!r:.200} has {counted(len(cells), 'cell')}, but the "
            f"columns are {self.names!r:.200}. Quote values that hold {self.delimiter!r} or a line "
            f"break, or pass the right {option('delimiter')}."
        )

    def _widths(self, delimiter: str) -> Counter[int]:
        """Count the rows of each width among the first lines."""
        quotes = self._options.quotes is not False
        rows = csv_rows(self._path, self._top, delimiter, strict=False, quotes=quotes)
        return Counter(len(cells) for _, cells in rows if "".join(cells).strip())

    def _likeliest_delimiter(self) -> str:
        """Choose the delimiter that splits the first line, and gives most rows one width."""
        first = next((line for line in self._top if line.strip()), "")
        scores = {}
        for delimiter in DELIMITERS:
            widths = self._widths(delimiter)
            width = max(widths, key=lambda each: (widths[each], each), default=1)
            if width > 1 and (delimiter in first or _is_title(first.strip(), [first])):
                scores[delimiter] = widths[width], delimiter == "\t"
        usual = "\t" if ".tsv" in self._path.rpartition("/")[2].lower() else ","
        best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and usual not in best:
            raise UsageError(
                f"the cells of {self._path} may be divided by {' or '.join(map(repr, best))}. Say "
                f"which with {option('delimiter')}."
            )
        return usual if usual in best or not best else best[0]

    def _read_header(self) -> list[str]:
        widths = self._widths(self.delimiter)
        width = max(widths, key=lambda each: (widths[each], each), default=1)
        for line, cells in islice(self._rows, _TOP_LINES):
            narrow = len(cells) < width or not "".join(cells[1:]).strip()
            if not "".join(cells).strip() or (width > 1 and narrow and _is_title(cells[0], cells)):
                continue
            numbered = cells in ([*map(str, range(len(cells)))], ["", *map(str, range(width - 1))])
            if not numbered and all(_NUMBER.fullmatch(cell.strip()) for cell in cells):
                raise UsageError(
                    f"{self._path}, line {line}: the header would be {cells!r:.200}, which looks "
                    "like data. If the file has no header, name its columns with "
                    f"{option('columns')}."
                )
            return cells
        raise DataError(f"{self._path} has no header, so it is empty or not CSV")


def _is_title(first: str, cells: list[str]) -> bool:
    """True for a comment or a title: words that a spreadsheet may have padded with empty cells."""
    return first.startswith("#") or " " in first.strip() or (len(cells) > 1 and not any(cells[1:]))


def _no_quotes() -> str:
    return f"If quotes are plain characters in this file, pass {option('quotes', False)}."
