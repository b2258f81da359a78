"""The columns of a dataset that has one file for each sample."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..._util.arrays import Ints, Keys
from ...codecs import is_image
from ...core.dataset import Column, Dataset, Selection
from ...core.field import UNKNOWN, FieldSpec
from ...core.lazy import Computed, Lazy, Listed, Numbers
from ...errors import DataError
from ...storage.source import Source
from ..not_data import check_not_pointer


@dataclass(frozen=True)
class ValueColumn(Column):
    """Values that are held in memory: an array of numbers, or a list of anything."""

    held: NDArray[Any] | Sequence[Any]
    spec: FieldSpec = UNKNOWN

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        if isinstance(self.held, np.ndarray):
            return Numbers(self.held[ids])
        values = Computed(Numbers(ids), self.held.__getitem__)
        return Listed(values) if self.spec.ragged else values


@dataclass(frozen=True)
class PathColumn(Column):
    """Each sample's path, as text."""

    names: NDArray[np.bytes_]
    spec = FieldSpec(ragged=True)

    @staticmethod
    def of(names: list[str]) -> "PathColumn":
        return PathColumn(np.array(list(map(os.fsencode, names))))

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        return map(os.fsdecode, self.names[ids].tolist())


@dataclass(frozen=True)
class FileColumn(Column):
    """The bytes of each sample's file."""

    root: str
    names: NDArray[np.bytes_]
    """The paths relative to `root`, as an array: forked workers would copy a list of strings."""
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _FileBytes(self, ids, keys)

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        return map(self._read, ids.tolist())

    def path(self, sample: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.names[sample]))

    def _read(self, sample: int) -> bytes:
        path = self.path(sample)
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
        except OSError as error:
            raise DataError(
                f"{path} cannot be read: {error.strerror}. Restore or remove it."
            ) from error
        check_not_pointer(path, data)
        return data


@dataclass(frozen=True)
class _FileBytes(Selection):
    column: FileColumn

    def seekable(self) -> Lazy:
        return Computed(Numbers(self.ids), lambda sample: Source(Path(self.column.path(sample))))


@dataclass(frozen=True, kw_only=True)
class FileSet(Dataset):
    files: FileColumn

    def describe(self, sample: int) -> str:
        return f"{self.files.path(sample)} (sample {sample})"

    def locate(self, sample: int) -> tuple[str | None, int]:
        return self.files.path(sample), 0


def label_column(labels: NDArray[Any], classes: Sequence[str] = ()) -> ValueColumn:
    return ValueColumn(labels, FieldSpec(labels.dtype, (), classes=tuple(classes) or None))


def file_set(
    root: str, names: list[str], kind: str, columns: Mapping[str, Column], identity: int
) -> Dataset:
    """Make a dataset of the files `names` under `root`, in the field `kind` or else "data"."""
    spec = FieldSpec(ragged=True, kind=kind)
    files = FileColumn(root, np.array(list(map(os.fsencode, names))), spec)
    fields = {kind or "data": files, **columns}
    return FileSet([], np.array([0, len(names)]), fields, 0, identity, block=1, files=files)


def from_paths(paths: list[str], columns: dict[str, ValueColumn]) -> Dataset:
    """Make a dataset of these files. Their field is "image" if most of them are images."""
    paths = list(map(os.path.abspath, paths))
    # Hash relative paths, since absolute ones may differ between the machines of one job.
    shared = os.path.commonpath([min(paths), max(paths)])
    digest = xxhash.xxh3_64(ascii([path[len(shared) :].lstrip("/") for path in paths]).encode())
    for v in (column.held for column in columns.values()):
        digest.update(v.tobytes() if isinstance(v, np.ndarray) else ascii(v).encode())
    root = os.path.dirname(shared)
    names = [path[len(root) :].lstrip("/") for path in paths]
    kind = "image" if 2 * sum(map(is_image, paths)) > len(paths) else ""
    return file_set(root, names, kind, columns, digest.intdigest())
