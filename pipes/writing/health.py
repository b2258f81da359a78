"""`info`, `verify` and `repair`. Each returns plain data that `json` can write."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._util.arrays import Ints, place, starts_of
from ..core.dataset import Dataset
from ..core.lazy import Lazy
from ..errors import DataError, UsageError
from ..formats.paged.damage import Damage, Range, merged
from ..formats.paged.manifest import MANIFEST, Manifest
from ..formats.paged.pages import PagedFiles
from ..formats.paged.reader import assemble
from .job import Output
from .paged import write_paged
from .sources import Indexed
from .survey import Options, Survey, numbers_of, problem_of


def info(source: Any, *, storage_options: Options | None = None) -> dict[str, Any]:
    """Describe a paged dataset, finished or not, without reading its samples."""
    found = Survey(source, storage_options)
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
    """Check every byte of a paged dataset. Each problem names its file, page and samples."""
    found = Survey(source, storage_options)
    return _report(found, dict(found.examine()))


def repair(
    source: Any, salvage: Any = None, *, storage_options: Options | None = None
) -> dict[str, Any]:
    """Rebuild a lost or damaged manifest, or else copy the good samples to the folder `salvage`.

    The answer is that of `verify` for the source, with `rebuilt` and `salvaged` added.
    """
    found = Survey(source, storage_options)
    damage = dict(found.examine())
    rebuild = salvage is None and found.manifest in ("missing", "damaged")
    if rebuild:
        _rebuild(found, Output(source, storage_options))
        found.problems = [problem for problem in found.problems if problem["file"] != MANIFEST]
    salvaged = 0
    if salvage is not None:
        survivors = _survivors(found, damage)
        salvaged = write_paged(survivors, salvage, storage_options=storage_options).samples
    return {**_report(found, damage), "rebuilt": rebuild, "salvaged": salvaged}


def _report(found: Survey, damage: dict[str, list[Damage]]) -> dict[str, Any]:
    starts = starts_of([entry.count for entry in found.entries.values()]).tolist()
    problems = found.problems + [
        problem_of(name, each, first)
        for name, first in zip(found.entries, starts, strict=False)
        for each in damage[name]
    ]
    lost = merged((start, stop) for problem in problems for start, stop in problem["samples"])
    return {
        "ok": not problems,
        "shards": len(found.entries),
        "samples": starts[-1],
        "lost": sum(stop - start for start, stop in lost),
        "problems": problems,
    }


def _rebuild(found: Survey, output: Output) -> None:
    if not found.finished:
        raise UsageError(
            f"{output} is unfinished, so it has no manifest yet. Repeat the call that was writing "
            "it, or salvage the finished shards into another folder."
        )
    if found.schema is None:
        raise DataError(f"{output} holds no shard that can be read. Restore it from a copy.")
    numbers = numbers_of(found.entries)
    if len(set(numbers)) < len(numbers):
        raise UsageError(
            f"{output} holds shards of several writes with the same numbers. Move away those that "
            "do not belong (the part of the name after the dash tells them apart), and try again."
        )
    with output.locked():
        output.folder.put(MANIFEST, Manifest(found.schema, found.entries).to_bytes())


class _Examined(PagedFiles):
    """Shards that `examine` has identified, if need be without their footers."""

    def identify(self, number: int) -> None:
        pass


@dataclass(frozen=True)
class _Survivors:
    """Ranges of a dataset's samples, one after another."""

    dataset: Dataset
    firsts: Ints
    starts: Ints
    kinds: dict[str, str]
    fingerprint: str

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, start: int, stop: int) -> Lazy:
        run, step = place(self.starts, np.arange(start, stop))
        ids = self.firsts[run] + step
        return self.dataset.take(ids, ids.astype(np.uint64))


def _survivors(found: Survey, damage: dict[str, list[Damage]]) -> Indexed:
    shards, entries, first = [], [], 0
    good: list[Range] = []
    for name, entry in found.entries.items():
        lost = merged(rows for each in damage[name] for rows in each.rows)
        edges = [first + row for rows in [(0,), *lost, (entry.count,)] for row in rows]
        ranges = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        if ranges and (shard := found.shards[name]):
            shards.append(shard)
            entries.append(entry)
            good += ranges
            first += entry.count
    if not good or found.schema is None:
        raise DataError("no sample can be salvaged. Restore the dataset from a copy.")
    dataset = assemble(_Examined(shards, entries, found.schema.page), found.schema, entries)
    firsts, stops = np.array(good).T
    survivors = _Survivors(dataset, firsts, starts_of(stops - firsts), {}, str(dataset.identity))
    return Indexed(survivors, found.schema)
