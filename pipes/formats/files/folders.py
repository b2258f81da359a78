"""Folders of images: one for each class, or a single flat one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

from ..._util.wording import option
from ...codecs import is_image
from ...core.dataset import Column, Dataset
from ...errors import DataError, UsageError
from ...storage.patterns import natural
from .columns import FileSet, PathColumn, ValueColumn, file_set, from_paths, label_column
from .labels import Classes, class_name

_OTHER_IMAGES = (".heic", ".heif", ".jxl")
_EXTENSION = re.compile(r"[a-zA-Z][a-zA-Z0-9]{0,6}|.*~")
_SNIFFED = ("JPEG", "PNG", "WEBP", "GIF", "TIFF")


def is_image_file(path: str) -> bool:
    """Whether `decode` can read a file, judged by its extension or, without one, by its header."""
    if is_image(extension := path.rpartition(".")[2]):
        return True
    if _EXTENSION.fullmatch(extension):
        return False
    if not os.path.isfile(path):  # opening a named pipe would wait forever
        return False
    try:
        with Image.open(path, formats=_SNIFFED):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


@dataclass(frozen=True)
class ImageTree:
    """A folder, and which of the files below it are samples."""

    root: str
    classes: Classes | None = None
    extra_extensions: Sequence[str] = ()
    takes: Callable[[str], bool] = is_image_file
    path_field: str | None = None

    def open_classes(self) -> Dataset:
        """Open the images in the class folders, in torchvision's order and with its labels."""
        root, classes = self.root, self.classes
        folders, loose = self._entries("")
        if not folders:
            raise UsageError(
                f"{root} has no class folders; lay images out as {root}/CLASS/NAME.jpg"
            )
        if loose:
            raise UsageError(
                f"{root} holds both images, such as {loose[0]}, and folders, such as {folders[0]}. "
                "Move each image into its class's folder or elsewhere, or give a list of the files."
            )
        found = {folder: self._images_below(folder) for folder in folders}
        names = [name for images in found.values() for name in images]
        for folder in [folder for folder in folders if not found[folder]]:
            if not (names and classes and (classes.closed or class_name(folder) in classes.names)):
                raise DataError(
                    f"{os.path.join(root, folder)} holds no image. Remove it, keep its label with "
                    f"{option('classes')}, or take other files with {option('extra_extensions')}."
                )
            folders.remove(folder)
        identity = xxhash.xxh3_64_intdigest(b"\0".join(map(os.fsencode, names)))
        numbers, labels = np.arange(len(folders)), folders
        if classes:
            labels = list(map(class_name, folders))
            if len(set(labels)) < len(labels):
                raise DataError(f"{root} has class folders whose names look the same; rename them")
            if classes.names:
                numbers, labels = classes.numbered(labels, lambda n: os.path.join(root, folders[n]))
            identity = xxhash.xxh3_64_intdigest(numbers.tobytes(), identity)
        column = label_column(np.repeat(numbers, [len(found[each]) for each in folders]), labels)
        return self._dataset(names, {"label": column, **self._paths(names)}, identity)

    def _paths(self, names: list[str]) -> dict[str, Column]:
        if self.path_field in ("image", "label"):
            raise UsageError(f"samples have a field {self.path_field!r}; name the paths otherwise")
        return {} if self.path_field is None else {self.path_field: PathColumn.of(names)}

    def _dataset(self, names: list[str], columns: dict[str, Column], identity: int) -> Dataset:
        files = file_set(self.root, names, "image", columns, identity)
        return ClassFolders(**vars(files), tree=self)

    def open(self) -> Dataset:
        """Open class folders as `image` and `label`, or a flat folder as `image` and `name`."""
        folders, images = self._entries("")
        if folders:
            return self.open_classes()
        if not images:
            raise DataError(f"{self.root} holds no image")
        images.sort(key=natural)
        names = ValueColumn([os.fsencode(name).decode(errors="replace") for name in images])
        files = from_paths([os.path.join(self.root, name) for name in images], {"name": names})
        return replace(files, columns=files.columns | self._paths(images))

    def _list(self, folder: str) -> list[tuple[str, bool]]:
        """List the names directly inside `folder`, each with whether it is a folder."""
        path = os.path.join(self.root, folder)
        if not (folder or os.path.isdir(path)):
            raise UsageError(f"{self.root} is not a folder")
        try:
            entries = list(os.scandir(path))
        except OSError as error:
            raise DataError(f"{path} cannot be listed: {error.strerror}") from error
        found = []
        for entry in entries:
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                found.append((entry.name, False))
            elif not (folder and Path(path).resolve().is_relative_to(Path(entry).resolve())):
                found.append((entry.name, True))  # skips a link to an ancestor folder
        return found

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        """List the folders and the images directly inside `folder`, sorted, without hidden ones."""
        given = self.extra_extensions
        given = [given] if isinstance(given, str) else given
        extra = tuple(f".{ending.lstrip('.').lower()}" for ending in given)
        folders, images, prefix = [], [], folder and f"{folder}/"
        for name, is_folder in sorted(self._list(folder)):
            path = f"{self.root}/{prefix}{name}"
            if name.startswith("."):
                continue
            if is_folder:
                folders.append(prefix + name)
            elif self.takes(path) or name.lower().endswith(extra):
                images.append(prefix + name)
            elif (ending := os.path.splitext(name)[1].lower()) in _OTHER_IMAGES:
                raise DataError(
                    f"{path} is an image that decode() cannot read. Convert or move it, or pass "
                    f"{option('extra_extensions', [*extra, ending])} and decode it yourself."
                )
        return folders, images

    def _images_below(self, folder: str) -> list[str]:
        found, waiting = {}, [folder]
        while waiting:
            inner, found[folder] = self._entries(folder := waiting.pop())
            waiting += inner
        return [name for folder in sorted(found) for name in found[folder]]


@dataclass(frozen=True, kw_only=True)
class ClassFolders(FileSet):
    tree: ImageTree
