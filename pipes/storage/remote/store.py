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
        """The size and version of a file."""

    def get(self, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
        """These bytes of this version, in parts. They may end early."""


class ListingStore(Store, Protocol):
    def list(self, url: str, deep: bool) -> dict[str, SizeAndVersion]:
        """The files in a folder, or with `deep` all below it, by relative name.

        Each page is `retried` by itself, so that a fault does not start a long listing again.
        """


class WritableStore(ListingStore, Protocol):
    def read(self, url: str) -> bytes:
        """A whole file, of whatever version."""

    def put(self, url: str, data: bytes | Path, exclusive: bool) -> bool | None:
        """Whether it was stored, or None if the store cannot make a write `exclusive`."""

    def delete(self, url: str) -> None: ...
