"""Opens whatever the user names as a source: shards of any format, images or a list."""

import argparse
import inspect
import os
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ..codecs import is_image
from ..core.dataset import Dataset, Streamed
from ..errors import DataError, UsageError
from ..formats.arrays import TIFF
from ..formats.arrow import ARROW, PARQUET
from ..formats.files.folders import ImageTree
from ..formats.files.labels import Classes, LabelType
from ..formats.files.lists import open_list
from ..formats.jsonl import JSONL
from ..formats.registry import detect, find_sources, is_shard_name, open_any
from ..pipe import Pipe
from ..stages.files import ReadStreamed
from ..stages.sources import Read, ShardList
from ..storage.names import is_url
from ..writing.images import looks_like_image
from . import options

_LISTS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_BESIDE_IMAGES = (*PARQUET.suffixes, *ARROW.suffixes, *JSONL.suffixes, *TIFF.suffixes)
_DEPTH = 4
_GLANCE = 64
_NAMED = re.compile(r"(\w+)=(.+)")


@dataclass(frozen=True)
class Input:
    format: str
    data: Dataset | Streamed
    reader: Pipe

    @property
    def classes(self) -> list[str]:
        label = getattr(self.data, "columns", {}).get("label")
        return list((label and label.spec.classes) or ())

    @property
    def pipe(self) -> Pipe:
        """The pipe of all samples, also under torchrun, where the writer divides the work."""
        return self.reader.split_by_rank(rank=0, world_size=1)

    @property
    def count(self) -> int | None:
        return len(self.data) if isinstance(self.data, Dataset) else None

    @cached_property
    def examples(self) -> dict[str, Any]:
        """A value of each field, from the first few samples; None if they all lack it."""
        found: dict[str, Any] = dict.fromkeys(getattr(self.data, "columns", ()))
        for sample in islice(self.pipe, 0 if self.count == 0 else _GLANCE):
            found |= {name: value for name, value in sample.items() if found.get(name) is None}
            if self.count and all(value is not None for value in found.values()):
                break
        return found

    @property
    def image_fields(self) -> list[str]:
        kinds = {
            name: column.spec.kind for name, column in getattr(self.data, "columns", {}).items()
        }
        return [n for n, value in self.examples.items() if _is_picture(kinds.get(n) or n, value)]

    def image_field(self, chosen: str | None) -> str:
        if chosen in self.examples:
            return str(chosen)
        if chosen is None and len(self.image_fields) == 1:
            return self.image_fields[0]
        if chosen is None and self.image_fields:
            raise UsageError(f"{self.image_fields} all hold images; choose one with --image-field")
        problem = f"there is no field {chosen!r}" if chosen else "no field is known to hold images"
        raise UsageError(f"{problem}; --image-field takes one of {list(self.examples)}")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a folder of images, a list of files, or shards: files, folders, patterns or URLs",
    )
    options.add_storage(parser)
    add = parser.add_argument_group(
        "shards (paged, npy, Zarr, HDF5, TIFF, NIfTI, tar, zip, MDS, beton, Parquet, Arrow, CSV, "
        "JSON Lines, text, tokens)"
    ).add_argument
    add("--fields", type=options.names, metavar="A,B", help="read only these fields")
    add("--file-per-sample", action="store_true", help="arrays: each file is one sample")
    add("--groups", metavar="PATTERN", help="HDF5: read each of these groups like a file")
    add("--level", type=int, metavar="N", help="OME-Zarr, TIFF: the resolution (default: 0)")
    add("--channels", type=options.names, metavar="A,B", help="OME-Zarr: only these channels")
    add("--dtype", metavar="TYPE", help="npy: the files are bare numbers of this type")
    add("--dotted-keys", action="store_true", help="tar: a key ends at the last dot, not the first")
    add("--allow-pickle", action="store_true", help="MDS: load pickled fields, if you trust them")
    add("--rows", action="store_true", help="lines of text are samples, not a list of files")
    add("--columns", type=options.names, metavar="A,B", help="CSV: the columns, without a header")
    add("--decimal", choices=(".", ","), metavar="MARK", help="CSV: the decimal mark, . or ,")
    add("--quotes", action=argparse.BooleanOptionalAction, help="CSV: whether quotes enclose cells")
    add = parser.add_argument_group("folders of images").add_argument
    add(
        "--extra-extensions", type=options.names, default=(), metavar=".A,.B", help="take these too"
    )
    add("--path-field", metavar="NAME", help="keep each file's path in a field of this name")
    add = parser.add_argument_group("lists of files (CSV, TSV, JSON Lines)").add_argument
    add("--root", metavar="DIR", help="where relative paths start (default: the list's folder)")
    add("--file-column", metavar="NAME", help="the column of files; without a header, its number")
    add("--label-column", metavar="NAME", help="the column of labels, likewise")
    add("--label-type", choices=get_args(LabelType), help="(default: int or name, if clear)")
    add("--no-labels", action="store_false", dest="labels", help="store no label")
    add("--keep", action="append", default=[], metavar="NAME", help="store this column too")
    add("--suffix", default="", metavar=".EXT", help="add this to every file name")
    add("--delimiter", metavar="CHAR", help="a character, 'tab' or 'space'")
    add("--encoding", metavar="NAME", help="(default: UTF-8, UTF-16 or UTF-32)")


def open_input(args: argparse.Namespace, classes: Classes | None = None) -> Input:
    paths = [Path(source).expanduser() for source in args.sources if not is_url(source)]
    single = [path for path in paths if _is_list(path) or holds_images(path)]
    if args.rows or args.file_per_sample or not single:
        return _open_shards(args)
    if len(args.sources) > 1:
        raise UsageError(f"{single[0]} must be the only source; add others with convert --append")
    if _is_list(path := single[0]):
        given = {name: getattr(args, name) for name in inspect.getfullargspec(open_list).kwonlyargs}
        try:
            format, dataset = "list", open_list(path, classes or Classes(), **given)
        except (DataError, UsageError) as error:
            raise type(error)(f"{error} If its lines are the samples, pass --rows.") from None
    else:
        root = os.path.abspath(path)
        tree = ImageTree(
            root, classes or Classes(), args.extra_extensions, path_field=args.path_field
        )
        format, dataset = "images", tree.open()
    if unknown := [name for name in args.fields or () if name not in dataset.columns]:
        raise UsageError(f"{path} has no field {unknown[0]!r}, only {list(dataset.columns)}")
    dataset = dataset.only(args.fields)
    return Input(format, dataset, Pipe(Read(dataset), ()))


def holds_images(folder: Path) -> bool:
    """Whether the first data files in the folder, or a little below it, are images."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        # A table beside images holds their labels, and a TIFF file may be one of them.
        if any(is_shard_name(name) and not name.lower().endswith(_BESIDE_IMAGES) for name in files):
            return False
        if any("." in name and name[0] != "." and is_image(name) for name in files):
            return True
        deep = len(Path(parent).relative_to(folder).parts) >= _DEPTH  # links may form a loop
        folders[:] = [] if deep else sorted(name for name in folders if not name.startswith("."))
    return False


def _is_picture(kind: str, value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype == np.uint8) and (is_image(kind) or value.shape[2:] == (3,))
    if isinstance(value, bytes):
        return is_image(kind) or looks_like_image(value)
    return is_image(kind) and isinstance(value, list | None)


def _is_list(path: Path) -> bool:
    manifest = path.name == "index.json" or path.name.startswith("paged-")
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".numbers"):
        raise UsageError(f"{path} cannot be read as a list; export it as CSV")
    return path.suffix.lower() in _LISTS and not manifest and path.is_file()


def _open_shards(args: argparse.Namespace) -> Input:
    given = {
        "stacked": False if args.file_per_sample else None,
        "groups": args.groups,
        "level": args.level,
        "channels": args.channels,
        "dtype": args.dtype,
        "dotted_keys": args.dotted_keys or None,
        "columns": args.columns,
        "decimal": args.decimal,
        "quotes": args.quotes,
        "delimiter": args.delimiter,
        "encoding": args.encoding,
        "allow_pickle": args.allow_pickle or None,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    sources = _by_field(args.sources) or args.sources
    shards = find_sources(sources, storage_options=args.storage_options)
    try:
        format = detect(shards, settings).name
    except UsageError:
        format = JSONL.name if args.rows else ""
    if not format:
        assert isinstance(shards, list)
        raise DataError(
            f"{shards[0].path} is not a paged, npy, tar, MDS, beton, Parquet or Arrow file. Give "
            f"a folder of images, a local list ({', '.join(_LISTS)}), or a pattern that matches "
            "shards only. Files of bare numbers need --dtype, and JSON Lines of other names --rows."
        )
    data = open_any(shards, JSONL if format == JSONL.name else None, fields=args.fields, **settings)
    if isinstance(data, Dataset):
        return Input(format, data, Pipe(Read(data), ()))
    return Input(format, data, Pipe(ReadStreamed(ShardList(list(data.shards)), data), ()))


def _by_field(sources: list[str]) -> dict[str, list[str]]:
    """Group sources that are given as FIELD=SOURCE, such as aligned npy files, by field."""
    named = [m for s in sources if not os.path.exists(s.split("/")[0]) and (m := _NAMED.match(s))]
    if 0 < len(named) < len(sources):
        raise UsageError(f"{named[0][0]} names a field, so every source must: FIELD=FILES")
    fields: dict[str, list[str]] = {}
    for match in named:
        fields.setdefault(match[1], []).append(match[2])
    return fields
