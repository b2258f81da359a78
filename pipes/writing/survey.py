"""Takes stock of a dataset that may be unfinished or damaged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from .._util.threads import ordered_map
from ..errors import DataError, UsageError
from ..formats.paged.damage import Damage, examine
from ..formats.paged.document import Damaged
from ..formats.paged.manifest import MANIFEST, UNFINISHED, read_manifest
from ..formats.paged.schema import Schema
from ..formats.paged.shard import Entry
from ..storage import Shard, list_files
from ..storage.shard import name_of, open_file, sibling
from .job import OUR_SHARD, Plan, footer_of

Options = Mapping[str, Any]


class Survey:
    """The shards that the manifest lists or, failing that, those that can be read."""

    def __init__(self, source: Any, options: Options | None) -> None:
        storage = {"storage_options": options}
        files = list_files(source, markers=(MANIFEST,), storage=storage)
        self.problems: list[dict[str, Any]] = []
        self.entries: dict[str, Entry] = {}
        self.schema: Schema | None = None
        self.shards: dict[str, Shard | None] = {}
        self.manifest = "missing"
        plan = sibling(files[0], UNFINISHED)
        self.writing = plan is not None
        if name_of(files[0]) == MANIFEST and not self._from_manifest(files[0]):
            files = list_files(source, storage=storage)
        if self.manifest != "good":
            self._from_footers(source, files, plan)
        self.finished = self.manifest != "missing" or not self.writing
        if not self.finished:
            self._note(UNFINISHED, "the dataset is unfinished; repeat the call that was writing it")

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

    def _from_footers(self, source: Any, files: list[Shard], plan: Shard | None) -> None:
        shards = {name_of(file): file for file in files if name_of(file).endswith(".pages")}
        if not shards and not plan and self.manifest == "missing":
            raise UsageError(f"{source} is not a paged dataset: it has no manifest and no shards")
        if plan and self.manifest == "damaged":  # its shards are not yet part of the dataset
            begun = Plan.from_bytes(open_file(plan).read(0, plan.size).tobytes(), plan.path)
            shards = {name: shard for name, shard in shards.items() if not begun.owns(name)}
        for name, footer in zip(shards, ordered_map(footer_of, shards.values(), 8), strict=True):
            if isinstance(footer, DataError):
                self._note(name, str(footer))
            elif self.schema not in (None, footer.schema):
                self._note(name, "its fields differ from those of the first shard")
            else:
                self.schema, self.entries[name] = footer.schema, footer.entry
                self.shards[name] = shards[name]
        if self.manifest == "missing" and not plan:
            if len(files) == 1 and str(source).endswith(name_of(files[0])):
                self.manifest = "unused"
                return
            self._note(MANIFEST, "it is missing; rebuild it with `shardpipes repair`")
        numbers = sorted(numbers_of(shards))
        for before, number in zip([-1, *numbers], numbers, strict=False):
            if number > before + 1 and not plan:
                self._note(
                    f"{before + 1:05d}-*.pages", f"shards {before + 1} to {number - 1} are missing"
                )

    def _note(self, file: str, cause: str) -> None:
        self.problems.append(problem_of(file, Damage(cause, []), 0))


def numbers_of(names: Mapping[str, object]) -> list[int]:
    return [int(match[1]) for match in map(OUR_SHARD.fullmatch, names) if match]


def problem_of(file: str, damage: Damage, first: int) -> dict[str, Any]:
    return {
        "file": file,
        "cause": damage.cause,
        "page": damage.page,
        "fields": list(damage.fields),
        "samples": [[first + start, first + stop] for start, stop in damage.rows],
    }
