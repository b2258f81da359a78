"""Caches the listings of remote folders, to save requests."""

import contextlib
from collections import Counter
from typing import Any

from ..names import is_web, split_url
from ..settings import Settings
from . import link
from .objects import RefusedError, SizeAndVersion

_PROBES = 32  # after this many lookups in one folder, listing it is likely to be quicker


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._folders: dict[str, dict[str, SizeAndVersion]] = {}
        self._probes: Counter[str] = Counter()

    def list(self, folder: str) -> dict[str, SizeAndVersion]:
        """List the files directly inside a folder of a bucket."""
        folder = folder.rstrip("/")
        if folder not in self._folders:
            self._folders[folder] = self._list_folder(folder, deep=False)
        return self._folders[folder]

    def walk(self, folder: str) -> dict[str, SizeAndVersion]:
        """List all files below a folder of a bucket."""
        return self._list_folder(folder, deep=True)

    def _list_folder(self, folder: str, deep: bool) -> dict[str, SizeAndVersion]:
        found: dict[str, SizeAndVersion] = link.call(
            "list_folder", folder, self.settings.options, deep
        )
        return found

    def knows(self, url: str) -> bool:
        """Whether `find` needs no request."""
        return split_url(url)[0] in self._folders

    def find(self, url: str) -> SizeAndVersion | None:
        folder, name = split_url(url)
        self._probes[folder] += 1
        if self._probes[folder] == _PROBES and not is_web(url):
            with contextlib.suppress(RefusedError):
                self.list(folder)
        if folder in self._folders:
            return self._folders[folder].get(name)
        facts: SizeAndVersion | None = link.call("stat", url, self.settings.options)
        return facts

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self.settings,), {"_way": link.FetcherSocket()}
