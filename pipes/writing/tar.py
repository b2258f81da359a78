"""Exports samples as WebDataset shards, through the webdataset package."""

from __future__ import annotations

import base64
import contextlib
import datetime
import gzip
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import torch

from .._util import validate
from .._util.hf_datasets import embedded_bytes
from .._util.wording import option
from ..core.collate import to_array
from ..errors import DataError, UsageError
from ..formats.tar.index import SUFFIX, scan
from ..formats.tar.members import BLOCK, padded
from ..formats.tar.names import KEY, split_name
from ..storage import Shard
from ..storage.folder import open_folder
from ..storage.shard import open_file
from .chains import has_open_split, source_of
from .computed import ComputedSource
from .images import image_extension
from .inputs import Piece, memory_size, rows_of
from .shards import SHARD_BYTES
from .values import is_image_list

_OURS = re.compile(rf"shard-\d{{6,}}\.tar(?:{re.escape(SUFFIX)})?").fullmatch
_IMAGES = ("jpg", "png", "webp")
_READ_BYTES = 1 << 20
_HELD_SAMPLES, _HELD_BYTES = 10_000, 64 << 20  # buffered, so extensions can still change
# webdataset encodes these by name, but they are more often plain field names than extensions.
_PLAIN_NAMES = ("image", "img", "id", "index", "count", "class")


def write_tar(
    samples: Any,
    out_dir: str | os.PathLike[str],
    *,
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Write dicts as `shard-000000.tar` and so on, each with its index; count the samples.

    The same samples give the same bytes, and a shard appears whole or not at all. A field whose
    name is no extension gets one by its type: `label` becomes `label.cls`. A sample without a
    `__key__` is keyed by its number.

    Args:
        samples: A pipe, a dataset, an iterable of dicts, or a dict of arrays.
        out_dir: A folder or the URL of one.
        shard_bytes: A shard ends with the sample that makes it this large.
        overwrite: Replace the shards that the folder already holds.
        storage_options: Settings and credentials for remote storage.

    >>> import shardpipes as sp
    >>> sp.write_tar([{"txt": "a cat", "score": 1}, {"txt": "a dog", "score": 0.5}], "pets")
    2
    >>> sp.list_shards("pets").read_tar().decode().peek()
    {'__key__': '000000000', 'score.json': 1, 'txt': 'a cat'}
    """
    shard_bytes = validate.check_int("shard_bytes", shard_bytes)
    webdataset = validate.import_optional("webdataset.writer", "webdataset", "Writing tar files")
    folder = open_folder(out_dir, storage_options)
    old = {name for name in folder.list() if _OURS(name)}
    if old and not overwrite:
        raise UsageError(
            f"{folder.url} already holds {min(old)}. Pass {option('overwrite', True)}, or use "
            "another folder."
        )
    if folder.local:
        folder.local.mkdir(parents=True, exist_ok=True)
    encoded = _Encoder(webdataset.default_handlers).encode_all(_rows(samples), shard_bytes)
    count = 0
    with tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=folder.local) as scratch:
        for number, first in enumerate(encoded):
            name = f"shard-{number:06d}.tar"
            path = Path(scratch, name)
            count += _fill(webdataset, path, itertools.chain([first], encoded), shard_bytes)
            index = scan(open_file(Shard(str(path), path.stat().st_size)), dotted_keys=False)
            folder.delete(name + SUFFIX)
            folder.put(name, path)
            folder.put(name + SUFFIX, index)
            old -= {name, name + SUFFIX}
    if not count:
        raise UsageError("write_tar was given no samples")
    for name in old:
        folder.delete(name)
    return count


def _rows(samples: Any) -> Iterator[Any]:
    if has_open_split(samples):
        raise UsageError(
            "write_tar cannot tell whether to write all samples or this rank's. Leave out "
            "split_by_rank(), or give it rank= and world_size= and each rank a folder."
        )
    source = source_of(samples, contextlib.ExitStack())

    def rows(pieces: Iterable[Piece]) -> Iterator[Any]:
        return (row for p in pieces for row in rows_of(p, *p.source.read(p.start, p.stop)))

    if isinstance(source, ComputedSource):
        return rows(source.pieces(source.group, sys.maxsize))
    size = memory_size(next(rows(source.pieces(1, 1)))) if source.count else _READ_BYTES
    return rows(source.pieces(max(1, _READ_BYTES // max(size, 4096)), sys.maxsize))


def _fill(webdataset: Any, path: Path, samples: Iterable[dict[str, Any]], limit: int) -> int:
    count = size = 0
    options = {"encoder": False, "keep_meta": True, "mtime": 0, "user": "", "group": ""}
    with open(path, "wb") as file, webdataset.TarWriter(file, **options) as writer:
        for sample in samples:
            writer.write(sample)
            count += 1
            size += _stored_bytes(sample)
            if size >= limit:
                break
    return count


def _stored_bytes(sample: dict[str, Any]) -> int:
    return sum(BLOCK + padded(len(data)) for name, data in sample.items() if name != KEY)


class _Encoder:
    """Gives each field one member name, so that it is read back as one field."""

    def __init__(self, handlers: Mapping[str, Any]) -> None:
        self._handlers = handlers
        self._extensions: dict[str, str] = {}
        self._held: list[dict[str, Any]] | None = None

    def encode_all(
        self, samples: Iterable[Mapping[str, Any]], shard_bytes: int
    ) -> Iterator[dict[str, Any]]:
        encoded, size = self._encode_each(samples), 0
        held = self._held = []
        for sample in encoded:
            held.append(sample)
            size += _stored_bytes(sample)
            if size >= min(shard_bytes, _HELD_BYTES) or len(held) >= _HELD_SAMPLES:
                break
        self._held = None
        yield from held
        yield from encoded

    def _encode_each(self, samples: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        previous = None
        for number, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise UsageError(f"write_tar takes dicts, not {type(sample).__name__}; use map().")
            key = str(sample.get(KEY, f"{number:09d}"))
            encoded = self._encode(number, key, sample)
            if key == previous or not encoded:
                raise DataError(f"sample {number} has no fields, or the key of the one before.")
            yield {KEY: key, **encoded}
            previous = key

    def _encode(self, number: int, key: str, sample: Mapping[str, Any]) -> dict[str, bytes]:
        encoded = {}
        for field, value in _members_of(sample):
            if value is None or re.fullmatch("__.*__", str(field)):
                continue
            try:
                name, data = self._member(str(field).lower(), _plain(value))
            except DataError as error:
                raise DataError(f"sample {number}, field {field!r}: {error}") from None
            except Exception as error:  # each of webdataset's encoders fails in its own way
                raise DataError(
                    f"sample {number}, field {field!r}: {type(value).__name__} cannot be stored "
                    f"under this name ({error!r}). Turn it into bytes with map()."
                ) from error
            member = f"{key}.{name}"
            escapes = member.startswith("/") or ".." in member.split("/") or "\0" in member
            if escapes or name in encoded or split_name(member, False) != (key, name):
                raise DataError(
                    f"sample {number}: {member!r} would not be read back as key {key!r} and a "
                    "field of its own. Keys must be relative, with no dot in their last part."
                )
            encoded[name] = data
        return encoded

    def _member(self, name: str, value: Any, gz: str = "") -> tuple[str, bytes]:
        extension = name.rpartition(".")[2]
        known = extension in self._handlers and name not in _PLAIN_NAMES
        if isinstance(value, bytes) and (known or name in _IMAGES or name.endswith(".gz")):
            return name, value
        if name.endswith(".gz"):
            name, data = self._member(name.removesuffix(".gz"), value, ".gz")
            return name + ".gz", gzip.compress(data, mtime=0)
        if not known:
            extension = self._agree(name, gz, value)
            name = f"{name}.{extension}" if extension else name
            if extension in _IMAGES:
                extension = "png"  # lossless, whatever the field's first image was
        if isinstance(value, bytes):
            return name, value
        if isinstance(value, str) and (known or extension != "json"):
            return name, value.encode()
        if extension == "json":
            return name, json.dumps(value, default=_for_json).encode()
        if isinstance(value, torch.Tensor) and extension != "pth":
            channels_first = extension in ("jpg", "jpeg", "png") and value.ndim == 3
            value = to_array(value.permute(1, 2, 0) if channels_first else value).copy()
        return name, self._handlers[extension](np.asarray(value) if extension == "npy" else value)

    def _agree(self, name: str, gz: str, value: Any) -> str:
        """Choose the extension of the field `name + gz`, to suit `value` and all earlier values."""
        wanted = "" if isinstance(value, bytes) and "." in name else _extension_for(value)
        has = self._extensions.setdefault(name + gz, wanted)
        # Decoders detect an image's format from its bytes, so a PNG may stay in a field of JPEGs.
        if has == wanted or (has in _IMAGES and wanted in _IMAGES):
            return has
        if isinstance(value, bytes) and has in ("", *_IMAGES):
            return has
        if has == "json" and wanted in ("cls", "txt", "npy"):
            return has
        if has == "npy" and wanted in ("cls", "json") and np.asarray(value).dtype.kind in "biuf":
            return has
        fits_json = has in ("cls", "txt") and wanted in ("cls", "txt", "json", "npy")
        if not fits_json or self._held is None:
            fix = f"Name the field '{name}.json{gz}'" if fits_json else "Give its values one type"
            raise DataError(
                f"{type(value).__name__} does not fit the earlier values, which were written as "
                f"{f'{name}.{has}'.rstrip('.')!r}. {fix} with map()."
            )
        for sample in self._held:
            if (data := sample.pop(f"{name}.{has}{gz}", None)) is not None:
                text = (gzip.decompress(data) if gz else data).decode()
                data = (json.dumps(text) if has == "txt" else text).encode()
                sample[f"{name}.json{gz}"] = gzip.compress(data, mtime=0) if gz else data
        self._extensions[name + gz] = "json"
        return "json"


def _members_of(sample: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Give each image of a list a field of its own, such as "frames.0.jpg"."""
    for field, value in sample.items():
        if is_image_list(value):
            for number, image in enumerate(map(embedded_bytes, value)):
                extension = image_extension(image) if isinstance(image, bytes) else "png"
                yield f"{field}.{number}.{extension}", image
        else:
            yield field, value


def _for_json(value: Any) -> Any:
    """Convert a value that JSON cannot hold to the form that other tools expect."""
    match value:
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case Decimal() | UUID():
            return str(value)
        case bytes():
            return base64.b64encode(value).decode()
    return value.tolist()


def _plain(value: Any) -> Any:
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value.item() if isinstance(value, np.generic) else value


def _extension_for(value: Any) -> str:
    if isinstance(value, bytes):
        return extension if (extension := image_extension(value) or "") in _IMAGES else ""
    if isinstance(value, np.ndarray | torch.Tensor):
        return "npy"
    if hasattr(value, "getbands"):  # a Pillow image
        return "png"
    return {str: "txt", int: "cls"}.get(type(value), "json")
