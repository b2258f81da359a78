"""The dataset that a list of files and labels describes."""

import argparse
import functools
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from ..core.dataset import Column
from ..errors import DataError, UsageError
from . import labels
from .labels import Classes
from .loose import Labelled, NumberColumn, ValueColumn, of_files
from .report import counted, note
from .tables import FILE_COLUMNS, Table, plain, read_table

_LABEL_COLUMNS = ("label", "labels", "class", "classname", "classid", "category", "target")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("lists of files (CSV, TSV, JSON Lines)").add_argument
    add("--root", metavar="DIR", help="where relative paths start (default: the list's folder)")
    add("--file-column", metavar="NAME", help="the column of files; without a header, its number")
    add("--label-column", metavar="NAME", help="the column of labels, likewise")
    add("--label-type", choices=labels.TYPES, help="(default: int or name, where that is clear)")
    add("--no-labels", action="store_true", help="store no label")
    add("--keep", action="append", default=[], metavar="NAME", help="store this column too")
    add("--suffix", default="", metavar=".EXT", help="add this to every file name")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="a character, 'tab' or 'space'")
    add("--encoding", metavar="NAME", help="(default: UTF-8, or as the byte-order mark says)")


def open_list(path: Path, args: argparse.Namespace, classes: Classes) -> Labelled:
    table = read_table(
        path, encoding=args.encoding, delimiter=args.delimiter, file_column=args.file_column
    )
    file_column = _file_column(table, args.file_column)
    kept = {name: _column(table, name, "--keep") for name in args.keep}
    others = [name for name in table.columns if name not in (file_column, *kept.values())]
    label_column = None if args.no_labels else _label_column(table, args, others)
    if unused := [name for name in others if name != label_column]:
        note(f"{path}: not stored: {', '.join(unused)} (--keep NAME stores a column)")

    paths = _paths(table, file_column, args)
    columns: dict[str, Column] = {}
    names: list[str] = []
    if label_column:
        values = [row.get(label_column) for _, row in table.rows]
        numbers, names = labels.to_numbers(
            values, args.label_type, classes, lambda row: table.at(table.rows[row][0])
        )
        columns["label"] = NumberColumn(numbers)
    for name, column in kept.items():
        if name in ("image", "data", *columns):
            raise UsageError(f"--keep {name}: that field's name is taken; rename the column")
        columns[name] = ValueColumn([row.get(column) for _, row in table.rows])
    return of_files(paths, columns), names


def _delimiter(text: str) -> str:
    text = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"needs one character, 'tab' or 'space', not {text!r}")
    return text


def _column(table: Table, name: str, flag: str) -> str:
    if (count := table.columns.count(plain(name))) == 1:
        return plain(name)
    if count:
        raise DataError(f"{table.path} has {count} columns named {name!r}; rename all but one")
    raise UsageError(f"{flag}: {table.path} has no column {name!r}, only {table.columns}")


def _file_column(table: Table, chosen: str | None) -> str:
    if chosen:
        return _column(table, chosen, "--file-column")
    first = table.rows[0][1]
    found = [name for name in table.columns if name in FILE_COLUMNS]
    if not found and all(map(str.isdecimal, table.columns)):
        found = [name for name, cell in first.items() if re.search(r"\.[A-Za-z]\w+$", str(cell))]
    if len(set(found)) != 1:
        raise UsageError(
            f"{table.path}: cannot tell which of the columns {found or table.columns} holds the "
            "files. Name it with --file-column."
        )
    return _column(table, found[0], "--file-column")


def _label_column(table: Table, args: argparse.Namespace, others: list[str]) -> str | None:
    if args.label_column:
        return _column(table, args.label_column, "--label-column")
    found = [name for name in others if name in _LABEL_COLUMNS]
    if table.columns == ["1", "2"]:
        found = others
    if len(set(found)) == 1:
        return _column(table, found[0], "--label-column")
    if found or (others and not args.keep):
        raise UsageError(
            f"{table.path}: cannot tell which of the columns {found or others} holds the labels. "
            "Name it with --label-column, or pass --no-labels."
        )
    return None


def _paths(table: Table, column: str, args: argparse.Namespace) -> list[str]:
    root = os.path.expanduser(args.root) if args.root else os.path.dirname(table.path)
    if not os.path.isdir(root or "."):
        raise UsageError(f"--root: {root} is not a folder")
    listing = functools.cache(_names_by_spelling)
    paths, missing = [], []
    for line, row in tqdm(table.rows, "finding", unit=" files", disable=None, delay=1):
        name = row.get(column)
        if type(name) not in (str, int) or not (name := str(name).strip()):
            raise DataError(f"{table.at(line)}: the column {column!r} holds no file name")
        if path := _find(root, name + args.suffix, listing):
            paths.append(path)
        else:
            missing.append((line, name + args.suffix))
    if missing:
        line, name = missing[0]
        more = f" {len(missing):,} of {len(table.rows):,} are missing." * (len(missing) > 1)
        fix = "Correct or remove the row."
        if not paths:
            fix = "Pass --root with the folder where the paths start"
            fix += "." if "." in name else ", or --suffix with their extension."
        raise DataError(
            f"{table.at(line)}: there is no file {name!r:.300} in {os.path.abspath(root)}."
            f"{more} {fix}"
        )
    if repeats := len(paths) - len(set(paths)):
        note(f"{table.path}: {counted(repeats, 'row')} with a file that an earlier row has; kept")
    return paths


def _find(root: str, name: str, listing: Callable[[str], dict[str, list[str]]]) -> str | None:
    """The file, or else the only one that Windows or macOS would take this name for."""
    if os.path.isfile(path := os.path.join(root, os.path.expanduser(name))):
        return path
    name = name.replace("\\", "/")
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
    for name in os.listdir(folder or ".") if os.path.isdir(folder or ".") else ():
        names.setdefault(_spelling(name), []).append(name)
    return names
