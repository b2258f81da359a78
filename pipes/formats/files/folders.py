"""Folders of images: one for each class, or a single flat one."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import xxhash

from ..._util.wording import IN_COMMAND, counted, option
from ...codecs import is_image
from ...core.dataset import Dataset
from ...errors import DataError, UsageError
from ...storage.patterns import natural
from .columns import ValueColumn, file_set, from_paths, label_column
from .labels import Classes, class_name

# torchvision's. One more would renumber the samples of existing folders.
_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_SYSTEM_FILES = ("._", ".DS_Store", "Thumbs.db", "desktop.ini")


def open_class_folders(root: str, classes: Classes | None, extra: Sequence[str] = ()) -> Dataset:
    """The images in the folders of `root`, in torchvision's order and by default its labels."""
    if not os.path.isdir(root):
        raise UsageError(f"{root} is not a folder")
    scan = _Scan(root, extra)
    folders, loose = scan.entries("")
    if not folders:
        raise UsageError(f"{root} has no class folders; lay images out as {root}/CLASS/NAME.jpg")
    scan.left_out += loose
    found = {folder: scan.images_below(folder) for folder in folders}
    names = [name for images in found.values() for name in images]
    for folder in [folder for folder in folders if not found[folder]]:
        if not (names and classes and (classes.closed or class_name(folder) in classes.names)):
            raise DataError(
                f"{os.path.join(root, folder)} holds no image ({', '.join(scan.extensions)})."
                f"{scan.advice()} If it is empty, remove it, or keep its label with "
                f"{option('classes')}."
            )
        folders.remove(folder)
    scan.report()
    identity = xxhash.xxh3_64_intdigest(b"\0".join(map(os.fsencode, names)))
    numbers, labels = np.arange(len(folders)), folders
    if classes:
        labels = list(map(class_name, folders))
        if len(set(labels)) < len(labels):
            raise DataError(f"{root} has class folders whose names look the same; rename them")
        if classes.names:
            numbers, labels = classes.numbered(labels, lambda n: os.path.join(root, folders[n]))
        identity = xxhash.xxh3_64_intdigest(numbers.tobytes(), identity)
    column = label_column(np.repeat(numbers, [len(found[folder]) for folder in folders]), labels)
    return file_set(root, names, "image", {"label": column}, identity)


def open_images(root: str, classes: Classes, extra: Sequence[str] = ()) -> Dataset:
    """Class folders give `image` and `label`; a flat folder gives `image` and `name`."""
    scan = _Scan(root, extra)
    folders, images = scan.entries("")
    if folders and images:
        raise UsageError(
            f"{root} holds both images, such as {images[0]}, and folders, such as {folders[0]}. "
            "Move each image into its class's folder, or give a list of the files."
        )
    if folders:
        return open_class_folders(root, classes, extra)
    if not images:
        raise DataError(f"{root} holds no image ({', '.join(scan.extensions)}).{scan.advice()}")
    scan.report()
    images.sort(key=natural)
    names = ValueColumn([os.fsencode(name).decode(errors="replace") for name in images])
    return from_paths([os.path.join(root, name) for name in images], {"name": names})


class _Scan:
    """Lists images by their paths from `root`, and remembers what it leaves out."""

    def __init__(self, root: str, extra: Sequence[str]) -> None:
        extra = [extra] if isinstance(extra, str) else extra
        self.root, self.extra = root, [f".{ending.lstrip('.').lower()}" for ending in extra]
        self.extensions = (*_EXTENSIONS, *self.extra)
        self.left_out: list[str] = []

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The folders and the images directly inside `folder`, sorted."""
        path, prefix = os.path.join(self.root, folder), folder and f"{folder}/"
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"{path} cannot be listed: {error.strerror}") from error
        folders, images = [], []
        for entry in entries:
            name, hidden = prefix + entry.name, entry.name.startswith(".")
            if not hidden and (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                above = (os.path.realpath(path) + "/").startswith(os.path.realpath(entry) + "/")
                if not (folder and above):  # a link may lead back up
                    folders.append(name)
            elif not hidden and name.lower().endswith(self.extensions):
                images.append(name)
            elif not entry.name.startswith(_SYSTEM_FILES):
                self.left_out.append(name)
        return folders, images

    def images_below(self, folder: str) -> list[str]:
        found, waiting = {}, [folder]
        while waiting:
            inner, found[folder] = self.entries(folder := waiting.pop())
            waiting += inner
        return [name for folder in sorted(found) for name in found[folder]]

    def advice(self) -> str:
        endings = {_ending(name) for name in self.left_out if is_image(name)}
        if more := sorted(endings.difference(self.extensions, ["hidden", "other"])):
            wanted = option("extra_extensions", [*self.extra, *more])
            where = "" if IN_COMMAND.get() else " to image_folder"
            return f" To include the {', '.join(more)} images, pass {wanted}{where}."
        return ""

    def report(self) -> None:
        if self.left_out:
            kinds = Counter(map(_ending, self.left_out)).most_common(8)
            warnings.warn(
                f"{self.root}: left out {counted(len(self.left_out), 'entry', 'entries')} "
                f"({', '.join(f'{count:,} {kind}' for kind, count in kinds)}), such as "
                f"{self.left_out[0]}: hidden, outside the class folders, or not named as images."
                f"{self.advice()}",
                stacklevel=4,
            )


def _ending(path: str) -> str:
    return "hidden" if "/." in f"/{path}" else os.path.splitext(path)[1].lower() or "other"
