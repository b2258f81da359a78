"""Opens a file as text, whatever its compression and Unicode encoding."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import TextIO

from ..._util.wording import option
from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.shard import is_command, name_of
from ..compressed import ENDINGS, open_inflated
from ..not_data import NOTES


def named(shard: Shard, endings: Sequence[str]) -> bool:
    """True if a file's name has one of these endings, perhaps before that of a compression."""
    return name_of(shard).lower().endswith(tuple(a + b for a in endings for b in ("", *ENDINGS)))


def without_notes(shards: Sequence[Shard], endings: Sequence[str]) -> Sequence[Shard]:
    """Drop a README or a licence from among data files, and refuse commands."""
    if command := next(filter(is_command, shards), None):
        raise UsageError(f"{command.path} cannot be indexed. Save its output to a file.")
    data = [shard for shard in shards if not NOTES.fullmatch(name_of(shard))]
    return data if any(named(shard, endings) for shard in data) else shards


def encoding_of(head: bytes, given: str | None) -> str:
    """Return the given encoding, or detect UTF-8, UTF-16 or UTF-32 from the first four bytes."""
    try:
        return codecs.lookup(given or json.detect_encoding(head[:4])).name
    except LookupError:
        raise UsageError(f"there is no text encoding {given!r}") from None


@contextlib.contextmanager
def open_text(shard: Shard, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    with open_inflated(shard) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding_of(stream.peek(4), encoding), newline=newline)
        except UnicodeError as error:
            raise DataError(f"{shard.path}: {not_text(error)}") from None


def not_text(error: UnicodeError) -> str:
    """Say that bytes could not be decoded, and what to do."""
    found = str(error)
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(0, error.start - 20) : error.end + 20]
        found = f"this is not {error.encoding} text: {near!r}"
    return (
        f"{found}. Save it as UTF-8, or name its encoding, such as Excel's: "
        f"{option('encoding', 'cp1252')}."
    )
