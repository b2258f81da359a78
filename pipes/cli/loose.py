"""Datasets that hold one file for each sample, such as the images in a folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys
from ..codecs import is_image
from ..core.dataset import Column, Dataset
from ..core.field import UNKNOWN, FieldSpec
from ..core.lazy import Computed, Lazy, Numbers
from ..errors import DataError, UsageError
from ..formats.image_folder import EXTENSIONS, open_image_folder
from ..storage.patterns import natural
from . import labels
from .labels import Classes

_SHARD = re.compile(r"\.(pages|tar|tgz|mds|beton|np[yz])(\.\w+)?$|^paged-.*\.json$")
_DEPTH = 4

Labelled = tuple[Dataset, list[str]]
"""Samples, and the name of each label, if they have names."""


def open_images(root: Path, classes: Classes) -> Labelled:
    """Class folders give `image` and `label`; a flat folder gives `image` and `name`."""
    entries = [entry for entry in os.scandir(root) if not entry.name.startswith(".")]
    folders = sorted(entry.name for entry in entries if entry.is_dir())
    loose = sorted((e.name for e in entries if _is_photo(e.name) and not e.is_dir()), key=natural)
    if not folders:
        names = [os.fsencode(name).decode(errors="replace") for name in loose]
        return of_files([str(root / name) for name in loose], {"name": ValueColumn(names)}), []
    if loose:
        raise UsageError(
            f"{root} holds both images, such as {loose[0]}, and folders, such as {folders[0]}. "
            "Move each image into its class's folder, or give a list of the files."
        )
    dataset = open_image_folder(root)
    tidy = [labels.class_name(name) for name in folders]
    if len(set(tidy)) < len(tidy):
        raise DataError(f"{root} has class folders whose names look the same; rename or join them")
    if classes.names:
        number, names = classes.numbered(tidy, lambda n: str(root / folders[n]))
    else:  # exactly the labels of `image_folder`
        number, names = np.arange(len(tidy)), tidy
    columns = {**dataset.columns, "label": NumberColumn(number[labels_of(dataset)])}
    identity = xxhash.xxh3_64_intdigest(number.tobytes(), dataset.identity)
    return replace(dataset, columns=columns, identity=identity), names


def labels_of(dataset: Dataset) -> Ints:
    ids = np.arange(len(dataset))
    return np.asarray(dataset.columns["label"].take(ids, ids.astype(np.uint64)).stack())


def holds_images(folder: Path) -> bool:
    """Whether the first data to be met, in the folder or a little below it, are images."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        if any(map(_SHARD.search, files)):
            return False
        if any(map(_is_photo, files)):
            return True
        deep = len(Path(parent).relative_to(folder).parts) >= _DEPTH  # links may form a loop
        folders[:] = [] if deep else sorted(name for name in folders if not name.startswith("."))
    return False


def _is_photo(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not name.startswith(".")


def of_files(paths: list[str], columns: dict[str, Column]) -> Dataset:
    paths = [os.path.abspath(path) for path in paths]
    images = 2 * sum(map(is_image, paths)) > len(paths)
    files = _Files(paths, FieldSpec(kind="image" if images else ""))
    # Whole paths may differ between the machines of one conversion.
    shared = len(os.path.commonpath([min(paths), max(paths)]))
    digest = xxhash.xxh3_64(ascii([path[shared:].lstrip("/") for path in paths]).encode())
    for column in columns.values():
        assert isinstance(column, ValueColumn | NumberColumn)
        values = column.values
        digest.update(
            values.tobytes() if isinstance(values, np.ndarray) else ascii(values).encode()
        )
    return _FileSet(
        shards=[],
        starts=np.array([0, len(paths)]),
        columns={"image" if images else "data": files, **columns},
        size=0,
        identity=digest.intdigest(),
        block=1,
        paths=paths,
    )


@dataclass(frozen=True)
class NumberColumn(Column):
    values: NDArray[Any]
    spec = UNKNOWN

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Numbers(self.values[ids])


@dataclass(frozen=True)
class ValueColumn(Column):
    values: Sequence[Any]
    spec: FieldSpec = UNKNOWN

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Computed(Numbers(ids), self._value)

    def _value(self, sample: int) -> Any:
        return self.values[sample]


class _Files(ValueColumn):
    def _value(self, sample: int) -> bytes:
        try:
            return Path(self.values[sample]).read_bytes()
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}") from error


@dataclass(frozen=True, kw_only=True)
class _FileSet(Dataset):
    paths: Sequence[str]

    def describe(self, sample: int) -> str:
        return f"{self.paths[sample]} (sample {sample})"
