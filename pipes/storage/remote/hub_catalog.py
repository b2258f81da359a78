"""Listing datasets of the Hugging Face Hub, at one commit for all ranks."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from ..._util import ranks
from ..._util.validate import import_optional
from ..._util.wording import option
from ...errors import UsageError
from ..cache import key_of
from ..names import is_hub
from ..settings import Settings, with_options
from ..shard import Shard
from . import link
from .catalog import Catalog
from .hub_names import HubPath
from .hub_splits import split_files
from .objects import SizeAndVersion

_CHOICE = re.compile(r"(.*?)(\?(?:split|config)=.*)?", re.DOTALL)


class HubCatalog(Catalog):
    """Lists files on the Hub. Its URLs name commits, so every listing can be cached."""

    def __init__(self, settings: Settings, endings: dict[str, str] | None = None) -> None:
        super().__init__(settings)
        self.endings = endings or {}
        """For each repository, what followed its name in the source, for messages."""
        self._commits: dict[HubPath, str] = {}

    def knows(self, url: str) -> bool:
        return True  # one listing serves all files of a folder

    def find(self, url: str) -> SizeAndVersion | None:
        place = HubPath.parse(url)
        folder, _, name = place.path.rpartition("/")
        return self.list(str(replace(place, path=folder))).get(name) if name else None

    def _list_folder(self, folder: str, deep: bool) -> dict[str, SizeAndVersion]:
        found: dict[str, SizeAndVersion] = self._ask("files_of", folder, deep)
        return found

    def _ask(self, question: str, url: str, *more: Any) -> Any:
        options, cache = self.settings.options, self.settings.cache()
        return link.call("ask_hub", question, url, options, *more, cache)

    def pin(self, url: str) -> str:
        """Replace the revision in `url` with its commit."""
        address, choice = _CHOICE.fullmatch(url).groups("")  # type: ignore[union-attr]
        place = HubPath.parse(address)
        root, ending = replace(place, path=""), f"/{place.path}".rstrip("/") + choice
        if root not in self._commits:
            self._commits[root] = root.revision if root.pinned else self._agreed_commit(root)
        self.endings[root.repository] = "/..." if root.repository in self.endings else ending
        return f"{replace(root, revision=self._commits[root])}{ending}"

    def split(self, url: str, markers: Sequence[str]) -> Iterator[tuple[str, SizeAndVersion]]:
        """Yield the files of the split that a pinned `url` names, or nothing if it names a path."""
        address, query = _CHOICE.fullmatch(url).groups("")  # type: ignore[union-attr]
        place, choice = HubPath.parse(address), dict(parse_qsl(query[1:], keep_blank_values=True))
        if choice and (place.path or choice.keys() - {"split", "config"}):
            raise UsageError(f"{url}: give either a path, or ?split=NAME&config=NAME without one")
        if choice or not (place.path or self.list(address).keys() & markers):
            card, files = self._ask("card_of", address), self.walk(address)
            dataset, converted = f"hf://datasets/{place.repository}", self._converted(place)
            for name in split_files(dataset, card, files, converted, **choice):
                yield f"{address}/{name}", files[name]

    def _converted(self, place: HubPath) -> bool:
        """Guess from a revision's name whether it may be the Hub's conversion to Parquet."""
        roots = (root for root, commit in self._commits.items() if commit == place.revision)
        return any(root.pinned or root.revision == "refs/convert/parquet" for root in roots)

    def _agreed_commit(self, root: HubPath) -> str:
        """Get the commit that the first rank saw. No rank waits for another."""
        commit: str = self._ask("commit_of", str(root))
        if (agreed := ranks.first_value(str(root), commit)) is None:
            warnings.warn(
                f"the ranks cannot agree on a commit of {root.repository}, as torch.distributed "
                "has not started. A push while they start would give them different data. Start "
                f"it first, or write {replace(root, revision=commit)} in the source.",
                stacklevel=1,
            )
        return agreed or commit

    def __reduce__(self) -> tuple[Any, ...]:
        return HubCatalog, (self.settings, self.endings), {"_way": link.FetcherSocket()}


def open_hub(settings: Settings, beside_buckets: bool) -> HubCatalog:
    """Make a catalog for the Hub. The fetcher finds the login, so that no pipe holds it."""

    def resolved(options: dict[str, Any]) -> dict[str, Any]:
        if beside_buckets and options.keys() & {"token", "endpoint"}:
            raise UsageError(
                f"a token or endpoint in {option('storage_options')} would go to both the Hub and "
                "a bucket. Call list_shards() for each, and join them with concat()."
            )
        if misplaced := options.keys() & {"revision", "config", "split"}:
            raise UsageError(
                f"the {min(misplaced)} belongs in the address, not in {option('storage_options')}: "
                "hf://datasets/OWNER/NAME@REVISION?config=NAME&split=NAME"
            )
        found = {"endpoint": os.environ.get("HF_ENDPOINT")}
        if "google.colab" in sys.modules:  # only the notebook's own process can read its secrets
            found["token"] = import_optional("huggingface_hub", "hub", "hf://").get_token()
        return found | {name: value for name, value in options.items() if value is not None}

    return HubCatalog(with_options(settings, resolved))


def commits_of(shards: Sequence[Shard]) -> dict[str, str]:
    """Map each commit among these files to a hash of their content. Checkpoints store this."""
    files: dict[str, list[str]] = {}
    for shard in shards:
        if is_hub(shard.path):
            place = HubPath.parse(shard.path)
            root = f"{place.repository}@{place.revision}"
            files.setdefault(root, []).append(f"{place.path} {shard._version}")
    return {root: f"{key_of(*sorted(names)):032x}" for root, names in files.items()}


def moved_from(saved: dict[str, str], shards: Sequence[Shard]) -> str | None:
    """Return the checkpoint's address, if these files are another commit of its dataset."""
    ours = commits_of(shards)
    catalogs = (shard._catalog for shard in shards if isinstance(shard._catalog, HubCatalog))
    endings = {name: end for catalog in set(catalogs) for name, end in catalog.endings.items()}
    for root, content in saved.items():
        repository = root.partition("@")[0]
        if repository in endings and root not in ours and content not in ours.values():
            return f"hf://datasets/{root}{endings[repository]}"
    return None
