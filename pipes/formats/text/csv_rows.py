"""The one reader of delimited text, for `read_csv` and for lists of files."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..._util.wording import option
from ...errors import DataError, UsageError

DELIMITERS = ",;\t|"
_MAX_CELL = 256 << 20
_STATED = re.compile(r'\ufeff?"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def given_delimiter(word: str | None) -> str | None:
    """Convert the option `delimiter`, such as "tab", to one character."""
    delimiter = {"tab": "\t", r"\t": "\t", "space": " "}.get(word or "", word)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise UsageError(f"{option('delimiter', delimiter)}: give one character, tab or space")
    return delimiter


def stated_delimiter(text: str) -> str | None:
    """Return the delimiter that an Excel first line such as "sep=;" names, or None."""
    return match[1] if (match := _STATED.match(text)) else None


def csv_rows(
    path: object,
    lines: Iterable[str],
    delimiter: str,
    *,
    strict: bool = True,
    quotes: bool = True,
    skip_spaces: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, with the number of its first line.

    Without `strict`, as for a cut sample of the text, bad quotes end the rows and raise nothing.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))  # by default only 128 KiB
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=skip_spaces, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise QuoteError(f"{path}, line {line}: {error}. Check its quotes.") from None


class QuoteError(DataError):
    """The quotes of delimited text are not closed, or not followed by a delimiter."""
