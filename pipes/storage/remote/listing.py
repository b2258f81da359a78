"""Expands URLs of files, folders and globs into lists of files."""

import re
from collections.abc import Iterator, Sequence

from ..._util.threads import ordered_map
from ...errors import UsageError
from ..names import is_hub, is_web, join_url, redact
from ..patterns import glob, holds_only_markers, natural, tree_of, visible
from ..shard import Shard, distant_shard
from . import link
from .catalog import Catalog
from .hub_catalog import HubCatalog, open_hub
from .objects import RefusedError, SizeAndVersion

_THREADS = 16
_IN_PARTITION = re.compile(r"([^/=]+=[^/]*/)+[^/=]+")


def list_urls(urls: Sequence[str], markers: Sequence[str], catalog: Catalog) -> list[Shard]:
    """The files that these URLs of files, folders and globs name, in their order."""
    if not urls:
        return []
    link.refresh()
    threads = _THREADS if len(urls) > 1 else 0
    sources = [(url, catalog) for url in urls]
    if any(map(is_hub, urls)):
        hub = open_hub(catalog.settings, not all(is_hub(url) or is_web(url) for url in urls))
        sources = [(hub.pin(url), hub) if is_hub(url) else (url, catalog) for url in urls]

    def shards(source: tuple[str, Catalog]) -> list[Shard]:
        files = _list(source[0], markers, source[1])
        return [distant_shard(url, *facts, source[1]) for url, facts in files.items()]

    return [shard for found in ordered_map(shards, sources, threads) for shard in found]


def _list(url: str, markers: Sequence[str], catalog: Catalog) -> dict[str, SizeAndVersion]:
    url = url.replace(" ", "%20") if is_web(url) else url
    if isinstance(catalog, HubCatalog) and (files := dict(catalog.split(url, markers))):
        return files
    refusal = None
    # Without permission to list, a missing file is refused too. So try every interpretation.
    for reading in (_as_file, _as_glob, _as_folder, _as_marked_folder):
        try:
            if files := dict(reading(url, markers, catalog)):
                return files
        except RefusedError as error:
            refusal = refusal or error
    hint = (
        " (404, or a web page). A web server cannot list a folder: give one that holds a "
        "manifest, or name the files, as in shard-{000..123}.tar"
    )
    raise refusal or UsageError(f"no file matches {redact(url)}{hint if is_web(url) else ''}")


def _as_file(
    url: str, markers: Sequence[str], catalog: Catalog
) -> Iterator[tuple[str, SizeAndVersion]]:
    if url.endswith("/") or ("*" in url and not is_web(url)):
        return
    facts = catalog.find(url)
    # Some stores show a folder as an empty object.
    if facts and (facts[0] or is_web(url) or not catalog.list(url)):
        yield url, facts


def _as_glob(
    url: str, markers: Sequence[str], catalog: Catalog
) -> Iterator[tuple[str, SizeAndVersion]]:
    # Brackets in the leading folders are first taken as they stand.
    for wildcard in () if is_web(url) else (r"[*?]", r"[*?[]"):
        if first := re.search(wildcard, url):
            folder = url[: url.rindex("/", 0, first.start())]
            if "//" not in folder:
                raise UsageError(f"{url} has a wildcard in the name of its bucket; write it out")
            pattern = url[len(folder) + 1 :]
            deep = "/" in pattern or pattern == "**"
            files = catalog.walk(folder) if deep else catalog.list(folder)
            tree = tree_of(files)
            fitting = glob("", pattern, tree.__getitem__)
            # Some stores show a folder as an empty object.
            names = [
                name for name in fitting if name in files and (files[name][0] or not tree[name])
            ]
            yield from ((join_url(folder, name), files[name]) for name in names)
            if names:
                return


def _as_folder(
    url: str, markers: Sequence[str], catalog: Catalog
) -> Iterator[tuple[str, SizeAndVersion]]:
    files = {} if is_web(url) else catalog.list(url)
    names = [name for name in markers if name in files][:1]
    if not (names or is_web(url)) and holds_only_markers(files):
        below = catalog.walk(url.rstrip("/"))
        parts = (key for key in below if _IN_PARTITION.fullmatch(key) and below[key][0])
        names = sorted((key for key in parts if visible([key.split("/")[-1]])), key=natural)
        files = below if names else files
    for name in names or visible(files):
        yield join_url(url, name), files[name]


def _as_marked_folder(
    url: str, markers: Sequence[str], catalog: Catalog
) -> Iterator[tuple[str, SizeAndVersion]]:
    refusal = None
    for marker in markers:
        try:
            if facts := catalog.find(join_url(url, marker)):
                yield join_url(url, marker), facts
                return
        except RefusedError as error:
            refusal = error
    if refusal:
        raise refusal
