"""The files below a folder, opened by name. There may be too many to list, as in a Zarr store."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
from functools import cached_property
from typing import Self

import numpy as np

from .._util.arrays import Bytes, Ints
from .._util.randomness import derive
from .._util.wording import option
from ..errors import DataError
from .cache.maps import Maps
from .descriptors import Descriptor
from .file import File
from .local import unreadable
from .mapped import advised_ranges
from .names import is_hub, is_url, is_web, join_url, split_url
from .patterns import tree_of, visible
from .remote import link
from .shard import Shard, address_of, catalog_of, distant_shard, open_file, sibling

_REMOTE_COST = 64 << 10  # the bytes that an open remote file counts as in the process's budget


class Tree:
    """Opens files by name below the folder that holds the file `marker`."""

    def __init__(self, marker: Shard) -> None:
        self.marker, self.root = marker, marker.path.rpartition("/")[0]
        self._is_remote = is_url(marker.path)
        self._remote: Maps[list[File]] = Maps()
        self._start = ""
        self._folder: Descriptor | None = None

    def near(self, folder: str) -> Self:
        """Return a copy that opens files in `folder` relative to that folder's descriptor.

        That is quicker on a mount that looks up each part of a path.
        """
        tree = copy.copy(self)
        if folder and not self._is_remote:
            with contextlib.suppress(OSError):  # opening a file there will report the error
                tree._folder = Descriptor(self.path(folder), getattr(os, "O_PATH", 0))
                tree._start = f"{folder}/"
        return tree

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def open(self, name: str) -> File | None:
        """Open a file. Return None only if the storage says that it does not exist."""
        if self._is_remote:
            if (found := self._remote.get(name)) is None:
                found = self._remote.put(name, self._open_remote(name), _REMOTE_COST, None)
            return found[0] if found else None
        path = f"{self.root}/{name}"
        folder = self._folder.number if self._folder and name.startswith(self._start) else None
        where = path if folder is None else name.removeprefix(self._start)
        try:
            try:
                return _UnlistedFile(path, Descriptor(where, os.O_NOFOLLOW, folder))
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR):
                    return None
            # A broken link, as in an annex whose content was not fetched, must raise and not count
            # as a missing file.
            return _UnlistedFile(path, Descriptor(path))
        except OSError as error:
            raise unreadable(path, error) from error

    def _open_remote(self, name: str) -> list[File]:
        url, catalog = (
            join_url(split_url(address_of(self.marker))[0], name),
            catalog_of(self.marker),
        )
        if is_hub(url):
            facts = catalog.find(url)
        else:  # bypass the catalog, which would list the folder after many lookups
            facts = link.call("stat", url, catalog.settings.options, True)
        return [open_file(distant_shard(url, *facts, catalog))] if facts else []

    def shard(self, name: str) -> Shard:
        """Return an existing file as a `Shard`, as a listing would."""
        if (shard := sibling(self.marker, name)) is None:
            raise DataError(f"{self.path(name)} is gone. Restore it, or build the pipe again.")
        return shard

    def folders(self, name: str) -> list[str]:
        """List the names of the subfolders of a folder, in natural order."""
        if self._is_remote:
            tree = self._listing
            return visible(n for n in tree.get(name, ()) if f"{name}/{n}".lstrip("/") in tree)
        try:
            with os.scandir(self.path(name)) as entries:
                return visible(entry.name for entry in entries if entry.is_dir())
        except OSError as error:
            raise unreadable(self.path(name), error) from error

    @cached_property
    def _listing(self) -> dict[str, set[str]]:
        if is_web(self.root):
            raise DataError(
                f"{self.root} is on a web server, which lists nothing. Pass {option('fields')}."
            )
        keys = catalog_of(self.marker).walk(split_url(address_of(self.marker))[0])
        return dict(tree_of({key.rpartition("/")[0] + "/." for key in keys if "/" in key}))


class _UnlistedFile(File):
    """A local file that is open only briefly, so it is neither mapped nor watched."""

    def __init__(self, path: str, descriptor: Descriptor) -> None:
        self.path, self._descriptor = path, descriptor
        self._status = os.fstat(self._descriptor.number)
        self.size = self._status.st_size

    @property
    def stamp(self) -> int:  # type: ignore[override]
        return derive(self.path, self.size, self._status.st_mtime_ns, self._status.st_ctime_ns)

    def _read(self, offset: int, size: int) -> Bytes:
        self.copy_to(offset, data := np.empty(size, np.uint8))
        return data

    def copy_to(self, offset: int, out: Bytes) -> None:
        done = 0
        while done < len(out):
            try:
                count = os.preadv(self._descriptor.number, [out.data[done:]], offset + done)
            except OSError as error:
                raise unreadable(self.path, error) from error
            if not count:
                raise DataError(f"{self.path} was cut short while it was read. Read it again.")
            done += count

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        with contextlib.suppress(OSError, AttributeError):
            for start, length in advised_ranges(offsets, sizes):
                os.posix_fadvise(self._descriptor.number, start, length, os.POSIX_FADV_WILLNEED)

    def is_cached(self, offset: int) -> bool:
        with contextlib.suppress(OSError, AttributeError):
            return bool(os.preadv(self._descriptor.number, [bytearray(1)], offset, os.RWF_NOWAIT))
        return False
