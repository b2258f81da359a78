"""The protocols that each kind of remote storage implements."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from .objects import Object, SizeAndVersion


class Store(Protocol):
    """One server or bucket, with one set of `storage_options`. Many threads use it at once.

    A method makes one attempt. It raises `Unavailable` for a temporary failure, `MissingError` for
    a missing file, and another `PipeError` for anything else.
    """

    def stat(self, url: str) -> SizeAndVersion:
        """Return the size and version of a file."""

    def get(self, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
        """Yield a byte range of this version of the object, in parts. They may end early."""


class ListingStore(Store, Protocol):
    def list(self, url: str, deep: bool) -> dict[str, SizeAndVersion]:
        """List the files in a folder, or with `deep` all below it, by relative name.

        Each page is `retried` by itself, so that a fault does not start a long listing again.
        """


class WritableStore(ListingStore, Protocol):
    def read(self, url: str) -> bytes:
        """Read a whole file, whatever its version."""

    def put(self, url: str, data: bytes | Path, exclusive: bool) -> bool | None:
        """Store a file, and return whether it was stored. None if `exclusive` is unsupported."""

    def delete(self, url: str) -> None: ...
