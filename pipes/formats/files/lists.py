"""Builds a dataset from a list of files and labels."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from ..._util.wording import option
from ...core.dataset import Dataset
from ...errors import DataError, UsageError
from .columns import ValueColumn, from_paths
from .delimited import FILE_COLUMNS, Rows, plain, read_table, read_text
from .labels import Classes, LabelType, parse_labels

_LABEL_COLUMNS = ("label", "labels", "class", "classname", "classid", "category", "target")


def open_list(
    path: Path,
    classes: Classes,
    *,
    root: str | os.PathLike[str] | None,
    file_column: str | None,
    label_column: str | None,
    label_type: LabelType | None,
    labels: bool,
    keep: Sequence[str],
    suffix: str,
    delimiter: str | None,
    encoding: str | None,
) -> Dataset:
    """Open the files of a list, with its labels. The options are those of `file_list`."""
    root = os.path.abspath(os.path.expanduser(root) if root else path.parent)
    if not os.path.isdir(root):
        raise UsageError(f"{option('root', root)} is not a folder")
    find = functools.partial(_find, root, suffix, functools.cache(_names_by_spelling))
    headings, rows = read_table(path, read_text(path, encoding), delimiter, file_column, find)
    if not rows:
        raise DataError(f"{path} lists no files")
    names = list(map(plain, headings))
    written = dict(zip(names, headings, strict=True))

    def column(name: str) -> str:
        if (count := names.count(plain(name))) > 1:
            raise DataError(f"{path} has {count} columns named {name!r}; rename all but one")
        if not count:
            raise UsageError(f"{path} has no column {name!r}, only {headings}")
        return plain(name)

    def unclear(among: list[str], what: str, fix: str) -> UsageError:
        among = [written.get(name, name) for name in among]
        return UsageError(
            f"{path}: cannot tell which of the columns {among} holds the {what}. "
            f"Name it with {fix}."
        )

    found = [file_column] if file_column else [name for name in names if name in FILE_COLUMNS]
    if not found and all(map(str.isdecimal, names)):
        found = [n for n, cell in rows[0][1].items() if re.search(r"\.[A-Za-z]\w+$", str(cell))]
    if len(set(found)) != 1:
        raise unclear(found or names, "files", option("file_column"))
    files, kept = column(found[0]), {name: column(name) for name in keep}
    others = [name for name in names if name not in (files, *kept.values())]
    found = [name for name in others if name in _LABEL_COLUMNS or names == ["1", "2"]]
    found = ([label_column] if label_column else found) if labels else []
    if len(set(found)) > 1 or (labels and others and not found and not keep):
        fix = f"{option('label_column')}, or pass {option('labels', False)}"
        raise unclear(found or others, "labels", fix)
    label = column(found[0]) if found else None
    paths = _paths(path, rows, files, find, root, suffix)

    columns = {}
    if label:
        values = [row.get(label) for _, row in rows]
        columns["label"] = parse_labels(
            values, label_type, classes, lambda n: f"{path}, line {rows[n][0]}"
        )
    for field, name in kept.items():
        if field in ("image", "data", *columns):
            raise UsageError(f"{option('keep', [field])}: that field's name is taken; rename it")
        columns[field] = ValueColumn([row.get(name) for _, row in rows])
    return from_paths(paths, columns)


def _paths(
    path: Path, rows: Rows, column: str, find: Callable[[str], str | None], root: str, suffix: str
) -> list[str]:
    paths, missing = [], []
    for line, row in tqdm(rows, "finding", unit=" files", disable=None, delay=1):
        name = row.get(column)
        if type(name) not in (str, int) or not (name := str(name).strip()):
            raise DataError(f"{path}, line {line}: the column {column!r} holds no file name")
        if found := find(name):
            paths.append(found)
        else:
            missing.append((line, name + suffix))
    if missing:
        line, name = missing[0]
        more = f" {len(missing):,} of {len(rows):,} are missing." * (len(missing) > 1)
        fix = f"Pass {option('root')} with the folder where the paths start"
        fix += "" if "." in name else f", or {option('suffix')} with their extension"
        raise DataError(
            f"{path}, line {line}: there is no file {name!r:.300} in {root}.{more} "
            f"{'Correct or remove the row' if paths else fix}."
        )
    return paths


def _find(
    root: str, suffix: str, listing: Callable[[str], dict[str, list[str]]], name: str
) -> str | None:
    """Find a file by its name, or else the only file that Windows or macOS would match to it."""
    if os.path.isfile(path := os.path.join(root, os.path.expanduser(name + suffix))):
        return path
    name = (name + suffix).replace("\\", "/")
    path = "/" if name.startswith("/") else root
    for part in filter(None, name.split("/")):
        if not os.path.exists(os.path.join(path, part)):
            alike = listing(path).get(_spelling(part), [])
            if len(alike) != 1:
                return None
            part = alike[0]
        path = os.path.join(path, part)
    return path if os.path.isfile(path) else None


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _names_by_spelling(folder: str) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        names.setdefault(_spelling(name), []).append(name)
    return names
