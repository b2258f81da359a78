"""One folder of image files for each class."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys
from ..core.dataset import Column, Dataset
from ..core.field import INDEX, FieldSpec
from ..core.lazy import Computed, Lazy, Numbers
from ..errors import DataError, UsageError

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def open_image_folder(root: str | os.PathLike[str]) -> Dataset:
    """The images under `root`, in torchvision's order and with its labels."""
    root = os.path.abspath(os.path.expanduser(root))
    if not os.path.isdir(root):
        raise UsageError(f"{root} is not a folder")
    classes = sorted(e.name for e in os.scandir(root) if e.is_dir() and not e.name.startswith("."))
    if not classes:
        raise UsageError(f"{root} has no class folders; lay images out as {root}/CLASS/NAME.jpg")
    names: list[bytes] = []
    counts = []
    for name in classes:
        found = [os.fsencode(path[len(root) + 1 :]) for path in _images(os.path.join(root, name))]
        if not found:
            raise DataError(
                f"{os.path.join(root, name)} holds no image ({', '.join(EXTENSIONS)}). "
                "Remove the folder, or it would take a label."
            )
        names += found
        counts.append(len(found))
    # One array, not a million strings, whose reference counts forked workers would copy.
    files = _ImageFiles(root, np.array(names))
    return _ImageFolder(
        shards=[],
        starts=np.array([0, len(names)]),
        columns={"image": files, "label": _Labels(np.repeat(np.arange(len(counts)), counts))},
        size=0,
        identity=xxhash.xxh3_64_intdigest(b"\0".join(names)),
        block=1,
        files=files,
    )


def _images(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}") from error

    listing = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if _leads_down(parent, name)]
        listing.append((parent, sorted(files)))
    for parent, files in sorted(listing):
        for name in files:
            if name.lower().endswith(EXTENSIONS) and not name.startswith("."):
                yield os.path.join(parent, name)


def _leads_down(parent: str, name: str) -> bool:
    """Whether a folder is neither hidden nor a link back to one above it."""
    target = os.path.realpath(os.path.join(parent, name))
    return not name.startswith(".") and not (os.path.realpath(parent) + "/").startswith(
        target + "/"
    )


@dataclass(frozen=True)
class _ImageFiles(Column):
    root: str
    names: NDArray[Any]
    spec = FieldSpec(ragged=True, kind="image")

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Computed(Numbers(ids), self._read)

    def path(self, sample: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.names[sample]))

    def _read(self, sample: int) -> bytes:
        try:
            with open(self.path(sample), "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            raise DataError(
                f"{self.path(sample)} cannot be read: {error.strerror}. Restore or remove it."
            ) from error


@dataclass(frozen=True)
class _Labels(Column):
    labels: Ints
    spec = INDEX

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Numbers(self.labels[ids])


@dataclass(frozen=True, kw_only=True)
class _ImageFolder(Dataset):
    files: _ImageFiles

    def describe(self, sample: int) -> str:
        return f"{self.files.path(sample)} (sample {sample})"
