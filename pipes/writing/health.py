"""`info`, `verify` and `repair`. Each returns plain data that `json` can write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from .._util.arrays import Range, merge_ranges, starts_of
from .._util.wording import call_or_command
from ..errors import DataError, UsageError
from ..formats.paged.classes import read_classes
from ..formats.paged.damage import Damage, examine
from ..formats.paged.document import Damaged
from ..formats.paged.manifest import MANIFEST, UNFINISHED, Manifest, read_manifest
from ..formats.paged.pages import PagedFiles
from ..formats.paged.reader import assemble
from ..formats.paged.schema import Schema
from ..formats.paged.shard import ShardEntry
from ..stages.selection import Select
from ..stages.sources import Read
from ..storage import Shard, list_files
from ..storage.shard import map_shards, name_of, open_file, sibling
from .inputs import ChainSource
from .paged import write_paged
from .transaction import OUR_SHARD, Marker, Output, footer_of

Options = Mapping[str, Any]


def info(source: Any, *, storage_options: Options | None = None) -> dict[str, Any]:
    """Describe a paged dataset, finished or not, without reading its samples.

    Args:
        source: The dataset's folder or URL, or one shard.
        storage_options: For the storage library, when `source` is a URL.

    >>> import shardpipes as sp
    >>> _ = sp.write_paged({"x": [1, 2, 3]}, "described")
    >>> found = sp.writing.info("described")
    >>> found["finished"], found["samples"], found["fields"][0]["description"]
    (True, 3, 'int64')
    """
    found = DatasetStatus(source, storage_options)
    entries = found.entries.values()
    fields = [
        {
            **field.to_json(),
            "description": str(field),
            "bytes": sum(e.regions[n].data_size + e.regions[n].offsets_size for e in entries),
        }
        for n, field in enumerate(found.schema.fields if found.schema else ())
    ]
    return {
        "finished": found.finished,
        "writing": found.writing,
        "manifest": found.manifest,
        "samples": sum(entry.count for entry in entries),
        "shards": len(entries),
        "bytes": sum(entry.size for entry in entries),
        "fields": fields,
        "problems": found.problems,
    }


def verify(source: Any, *, storage_options: Options | None = None) -> dict[str, Any]:
    """Check every byte of a paged dataset. Each problem names its file, page and samples.

    Args:
        source: The dataset's folder or URL, or one shard.
        storage_options: For the storage library, when `source` is a URL.

    >>> import shardpipes as sp
    >>> _ = sp.write_paged({"x": [1, 2, 3]}, "verified")
    >>> sp.writing.verify("verified")
    {'ok': True, 'shards': 1, 'samples': 3, 'lost': 0, 'problems': []}
    """
    found = DatasetStatus(source, storage_options)
    return _report(found, dict(found.examine()))


def repair(
    source: Any, salvage: Any = None, *, storage_options: Options | None = None
) -> dict[str, Any]:
    """Rebuild a lost or damaged manifest, or else copy the good samples to the folder `salvage`.

    The answer is that of `verify` for the source, with `rebuilt` and `salvaged` added.

    Args:
        source: The dataset's folder or URL.
        salvage: A folder or URL for a new dataset. With it, `source` is left as it is.
        storage_options: For the storage library, when either is a URL.

    >>> import os
    >>> import shardpipes as sp
    >>> _ = sp.write_paged({"x": [1, 2, 3]}, "repaired")
    >>> os.remove("repaired/paged-manifest.json")
    >>> sp.writing.repair("repaired")["rebuilt"]
    True
    """
    found = DatasetStatus(source, storage_options)
    damage = dict(found.examine())
    rebuild = salvage is None and found.manifest in ("missing", "damaged")
    if rebuild:
        _rebuild(found, Output(source, storage_options))
        found.problems = [problem for problem in found.problems if problem["file"] != MANIFEST]
    salvaged = 0
    if salvage is not None:
        good = _good_samples(found, damage)
        salvaged = write_paged(good, salvage, storage_options=storage_options).samples
    return {**_report(found, damage), "rebuilt": rebuild, "salvaged": salvaged}


class DatasetStatus:
    """The shards of a dataset that may be unfinished or damaged, and its problems.

    The shards are those that the manifest lists or, without one, those that can be read.
    """

    def __init__(self, source: Any, options: Options | None) -> None:
        storage = {"storage_options": options}
        files = list_files(source, markers=(MANIFEST,), storage=storage)
        self.problems: list[dict[str, Any]] = []
        self.entries: dict[str, ShardEntry] = {}
        self.schema: Schema | None = None
        self.shards: dict[str, Shard | None] = {}
        self.manifest = "missing"
        marker = sibling(files[0], UNFINISHED)
        self.writing = marker is not None
        if name_of(files[0]) == MANIFEST and not self._from_manifest(files[0]):
            files = list_files(source, storage=storage)
        if self.manifest != "good":
            self._from_footers(source, files, marker)
        self.finished = self.manifest != "missing" or not self.writing
        if not self.finished:
            self._note(
                UNFINISHED,
                f"the dataset is unfinished; repeat the {call_or_command()} that was writing it",
            )

    def examine(self) -> Iterator[tuple[str, list[Damage]]]:
        with tqdm(self.entries.items(), "verifying", unit=" shards", disable=None) as entries:
            for name, entry in entries:
                shard = self.shards[name]
                if shard and self.schema:
                    yield name, examine(shard, self.schema, entry)
                else:
                    yield name, [Damage("it is missing", [(0, entry.count)])]

    def _from_manifest(self, file: Shard) -> bool:
        try:
            manifest = read_manifest(file)
        except Damaged as error:
            self.manifest = "damaged"
            self._note(MANIFEST, str(error))
            return False
        self.manifest, self.schema, self.entries = "good", manifest.schema, {**manifest.entries}
        self.shards = {name: sibling(file, name, e.size) for name, e in self.entries.items()}
        return True

    def _from_footers(self, source: Any, files: list[Shard], marker: Shard | None) -> None:
        shards = {name_of(file): file for file in files if name_of(file).endswith(".pages")}
        if not shards and not marker and self.manifest == "missing":
            raise UsageError(f"{source} is not a paged dataset: it has no manifest and no shards")
        if marker and self.manifest == "damaged":  # skip the unfinished write's shards
            begun = Marker.from_bytes(open_file(marker).read(0, marker.size).tobytes(), marker.path)
            shards = {name: shard for name, shard in shards.items() if not begun.owns(name)}
        for name, footer in zip(shards, map_shards(footer_of, shards.values()), strict=True):
            if isinstance(footer, DataError):
                self._note(name, str(footer))
            elif self.schema not in (None, footer.schema):
                self._note(name, "its fields differ from those of the first shard")
            else:
                self.schema, self.entries[name] = footer.schema, footer.entry
                self.shards[name] = shards[name]
        if self.manifest == "missing" and not marker:
            if len(files) == 1 and str(source).endswith(name_of(files[0])):
                self.manifest = "unused"
                return
            self._note(MANIFEST, "it is missing; rebuild it with `shardpipes repair`")
        numbers = sorted(_numbers_of(shards))
        for before, number in zip([-1, *numbers], numbers, strict=False):
            if number > before + 1 and not marker:
                self._note(
                    f"{before + 1:05d}-*.pages", f"shards {before + 1} to {number - 1} are missing"
                )

    def _note(self, file: str, cause: str) -> None:
        self.problems.append(_problem(file, Damage(cause, []), 0))


def _numbers_of(names: Mapping[str, object]) -> list[int]:
    return [int(match[1]) for match in map(OUR_SHARD.fullmatch, names) if match]


def _problem(file: str, damage: Damage, first: int) -> dict[str, Any]:
    return {
        "file": file,
        "cause": damage.cause,
        "page": damage.page,
        "fields": list(damage.fields),
        "samples": [[first + start, first + stop] for start, stop in damage.rows],
    }


def _report(found: DatasetStatus, damage: dict[str, list[Damage]]) -> dict[str, Any]:
    starts = starts_of([entry.count for entry in found.entries.values()]).tolist()
    problems = found.problems + [
        _problem(name, each, first)
        for name, first in zip(found.entries, starts, strict=False)
        for each in damage[name]
    ]
    lost = merge_ranges((start, stop) for problem in problems for start, stop in problem["samples"])
    return {
        "ok": not problems,
        "shards": len(found.entries),
        "samples": starts[-1],
        "lost": sum(stop - start for start, stop in lost),
        "problems": problems,
    }


def _rebuild(found: DatasetStatus, output: Output) -> None:
    if not found.finished:
        raise UsageError(
            f"{output} is unfinished, so it has no manifest yet. Repeat the {call_or_command()} "
            "that was writing it, or salvage the finished shards into another folder."
        )
    if found.schema is None:
        raise DataError(f"{output} holds no shard that can be read. Restore it from a copy.")
    numbers = _numbers_of(found.entries)
    if len(set(numbers)) < len(numbers):
        raise UsageError(
            f"{output} holds shards of several writes with the same numbers. Move away those that "
            "do not belong (the part of the name after the dash tells them apart), and try again."
        )
    with output.locked():
        output.folder.put(MANIFEST, Manifest(found.schema, found.entries).to_bytes())


class _Examined(PagedFiles):
    """Shards that `examine` has already identified, so that a damaged footer is no error."""

    def identify(self, number: int) -> None:
        pass


def _good_samples(found: DatasetStatus, damage: dict[str, list[Damage]]) -> ChainSource:
    shards, entries, first = [], [], 0
    good: list[Range] = []
    for name, entry in found.entries.items():
        lost = merge_ranges(rows for each in damage[name] for rows in each.rows)
        edges = [first + row for rows in [(0,), *lost, (entry.count,)] for row in rows]
        ranges = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        if ranges and (shard := found.shards[name]):
            shards.append(shard)
            entries.append(entry)
            good += ranges
            first += entry.count
    if not good or found.schema is None:
        raise DataError("no sample can be salvaged. Restore the dataset from a copy.")
    dataset = assemble(_Examined(shards, entries, found.schema.page), found.schema, entries, None)
    mask = np.zeros(len(dataset), bool)
    for start, stop in good:
        mask[start:stop] = True
    source = ChainSource(
        Select.of(Read(dataset), "select(...)", mask), identity=str(dataset.identity)
    )
    source.schema, source.classes = found.schema, read_classes(shards[:1])
    return source
