"""One file of a dataset."""

import contextlib
import io
import math
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import BinaryIO, TypeVar

from .._util.threads import ordered_map
from ..errors import UsageError
from .command import CommandStream
from .descriptors import Descriptor
from .file import File
from .local import LastSeen, ListedFile, LocalFile, unreadable, version_of
from .mapped import MappedFile, has_room
from .mounts import Mount, mount_of
from .names import (
    COMMAND,
    check_name,
    holds_secret,
    is_url,
    join_url,
    redact,
    split_url,
    without_queries,
)
from .read_buffers import HELD_BYTES
from .reads import LocalStream, ReadFile
from .remote.catalog import Catalog
from .remote.file import RemoteFile, RemoteReader, RemoteStream
from .remote.objects import Object, RefusedError
from .secret import Secret, revealed
from .settings import Settings, settings_from

_BUFFER_BYTES = 128 << 10
REMOTE_THREADS = 48
"""How many remote files are asked for their headers at once. The fetcher has as many threads."""

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """A file's `path` (or URL) and its `size` in bytes, as they were when it was listed.

    A URL is shown without its password and query, and a `pipe:` command without the arguments
    that may be secrets. A command has size 0.

    >>> import pathlib, shardpipes as sp
    >>> _ = pathlib.Path("note.txt").write_text("hello")
    >>> (shard,) = sp.list_shards("note.txt")
    >>> shard.size
    5
    """

    path: str
    size: int
    _version: str | None = field(default=None, repr=False, compare=False)
    _catalog: Catalog | None = field(default=None, repr=False, compare=False)
    _address: str | Secret[str] = field(default="", repr=False)
    _seen: LastSeen = field(default_factory=LastSeen, repr=False, compare=False)

    def open(self) -> BinaryIO:
        """Open the file as a binary stream, wherever it is stored.

        >>> import pathlib, shardpipes as sp
        >>> _ = pathlib.Path("note.txt").write_text("hello")
        >>> with sp.list_shards("note.txt").peek().open() as file:
        ...     file.read()
        b'hello'
        """
        if is_command(self):
            if not settings_of(self).allow_commands:
                raise UsageError(f"{self.path} runs a shell command; pass allow_commands=True")
            command = address_of(self).removeprefix(COMMAND)
            return io.BufferedReader(CommandStream(command, self.path), _BUFFER_BYTES)
        if is_url(self.path):
            return RemoteReader(RemoteStream(_object(self)), _BUFFER_BYTES)
        return io.BufferedReader(LocalStream(_open_local(self, False, False)), _BUFFER_BYTES)

    def __fspath__(self) -> str:
        return self.path


def distant_shard(address: str, size: int, version: str | None, catalog: Catalog) -> Shard:
    """Make the shard for a URL or a command."""
    return Shard(redact(address), size, version, catalog, _guarded(address))


def _guarded(address: str) -> str | Secret[str]:
    return Secret(address) if holds_secret(address) else address


def address_of(shard: Shard) -> str:
    """Return the shard's path, URL or command, including any secrets."""
    return revealed(shard._address) or shard.path


def local_shard(path: str, catalog: Catalog | None) -> Shard | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    return Shard(path, status.st_size, version_of(status), catalog, _seen=LastSeen(status.st_dev))


def is_command(shard: Shard) -> bool:
    """Whether `shard` is the output of a command, which can be read only from front to back."""
    return shard.path.startswith(COMMAND)


def is_local(shard: Shard) -> bool:
    return not is_url(shard.path) and not is_command(shard)


def is_distant(shard: Shard) -> bool:
    """Whether each request may wait for a server, so that several should be made at once."""
    return not is_local(shard) or not _mount(shard).is_disk


def map_shards(fn: Callable[[Shard], T], shards: Collection[Shard]) -> Iterator[T]:
    """Call `fn` on each shard, in order. Use threads where each call may wait for a server."""
    waits = len(shards) > 1 and any(map(is_distant, shards))
    return ordered_map(fn, shards, REMOTE_THREADS if waits else 0)


def settings_of(shard: Shard) -> Settings:
    return catalog_of(shard).settings


def cache_bytes_of(shard: Shard) -> float:
    """How many bytes fit into the cache through which `shard` is read."""
    return settings_of(shard).cache().limit if is_url(shard.path) else math.inf


def held_bytes_of(shard: Shard) -> float:
    """Return how many bytes of `shard` a process may read ahead into its own memory."""
    if not is_local(shard) or _mount(shard).takes_advice or wants_map(shard):
        return math.inf
    return HELD_BYTES


def wants_map(shard: Shard) -> bool:
    access = settings_of(shard).access
    return _mount(shard).is_disk if access == "auto" else access == "map"


def open_file(shard: Shard, *, checksummed: bool = False, mapped: bool = True) -> File:
    """Open `shard` for reads by byte range.

    With `checksummed`, the caller verifies the bytes itself whenever the `stamp` changes. With
    `mapped=False`, a storage fault raises an error and cannot crash the process.
    """
    if is_command(shard):
        raise UsageError(
            f"{shard.path} is a stream, which only read_tar can read. Name the file by its path "
            "or URL instead."
        )
    if is_url(shard.path):
        return RemoteFile(_object(shard))
    return _open_local(shard, checksummed, mapped and wants_map(shard) and has_room(shard.size))


def _open_local(shard: Shard, checksummed: bool, mapped: bool) -> LocalFile:
    listed = ListedFile(shard.path, shard.size, shard._version or "", shard._seen, checksummed)
    try:
        descriptor = Descriptor(shard.path)
    except OSError as error:
        raise unreadable(shard.path, error) from error
    if mapped:
        with contextlib.suppress(OSError):
            return MappedFile(listed, _mount(shard), descriptor.number)
    return ReadFile(listed, _mount(shard), descriptor)


def _mount(shard: Shard) -> Mount:
    if not shard._seen.device:  # the shard did not come from a listing
        with contextlib.suppress(OSError):
            shard._seen.device = os.stat(shard.path).st_dev
    listing = shard._catalog.settings.listing if shard._catalog else ""
    return mount_of(shard.path, shard._seen.device, listing)


def name_of(shard: Shard) -> str:
    """Return the last part of the shard's path. For a command, it may hold secrets."""
    if is_command(shard):  # checkpoints hold a hash of this text, so no argument is hidden
        return os.path.basename(without_queries(address_of(shard)))
    return split_url(shard.path)[1] if is_url(shard.path) else os.path.basename(shard.path)


def parent_of(shard: Shard) -> Shard:
    """Return the shard's folder as a `Shard`. It cannot be read, but has a name and siblings."""
    address = _guarded(split_url(address_of(shard))[0]) if is_url(shard.path) else ""
    return replace(shard, path=shard.path.rpartition("/")[0], _address=address)


def sibling(shard: Shard, name: str, size: int | None = None) -> Shard | None:
    """Find the file `name`, relative to the folder of `shard`. None if it does not exist.

    A name that leads out of the folder raises a DataError. If a manifest gives the `size`, no
    remote request is made.
    """
    if is_command(shard):
        return None
    name = check_name(name, shard.path)
    if not is_url(shard.path):
        return local_shard(os.path.join(os.path.dirname(shard.path), name), shard._catalog)
    catalog = catalog_of(shard)
    url = join_url(split_url(address_of(shard))[0], name)
    if size is not None and not catalog.knows(url):
        return distant_shard(url, size, None, catalog)
    try:
        facts = catalog.find(url)
    except RefusedError:  # a bucket that may be read but not listed refuses a missing file
        return None
    return distant_shard(url, *facts, catalog) if facts else None


def catalog_of(shard: Shard) -> Catalog:
    return shard._catalog or Catalog(settings_from(None))


def _object(shard: Shard) -> Object:
    settings = settings_of(shard)
    url = address_of(shard)
    return Object(
        url, shard.size, shard._version, settings.options, settings.cache(), settings.listing
    )
