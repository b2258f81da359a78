"""One write as a transaction: it is begun, filled shard by shard, and committed.

A marker file names the write in progress and gives it a key, which is part of every shard's name.
So writes never touch each other's shards, and a dataset changes only when its manifest does.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from .._util.wording import call_or_command, option
from ..errors import DataError, PipeError, UsageError
from ..formats.paged.classes import CLASSES, Names, pack_classes, parse_classes
from ..formats.paged.document import Damaged, natural, require, seal, text, unsealed
from ..formats.paged.manifest import MANIFEST, MAX_MANIFEST, UNFINISHED, Manifest
from ..formats.paged.shard import Footer, read_footer
from ..storage import Shard, list_files
from ..storage.folder import Folder, open_folder
from ..storage.shard import map_shards, open_file, sibling

OUR_SHARD = re.compile(r"(\d{5,15})-([0-9a-f]{12})\.pages")
_STAGED = re.compile(r"\.[0-9a-f]{32}\.tmp")  # what a killed `Folder.put` leaves
_SCRATCH = ".paged-scratch"


class Output:
    """The folder of a dataset. It can be pickled."""

    def __init__(self, location: Any, storage_options: Mapping[str, Any] | None) -> None:
        self.folder: Folder = open_folder(location, storage_options)
        self._location = self.folder.local or location
        self._storage = {"storage_options": storage_options}
        if self.folder.local and self.folder.local.is_file():
            raise UsageError(f"{self} is a file; a paged dataset is a folder")

    def __str__(self) -> str:
        return self.folder.url

    def manifest(self) -> Manifest | None:
        data = self.folder.read(MANIFEST)
        return None if data is None else Manifest.from_bytes(data, f"{self}/{MANIFEST}")

    def marker(self) -> Marker | None:
        data = self.folder.read(UNFINISHED)
        return None if data is None else Marker.from_bytes(data, f"{self}/{UNFINISHED}")

    def classes(self) -> Names:
        return parse_classes(self.folder.read(CLASSES) or b"")

    def shards(self, sizes: Mapping[str, int]) -> dict[str, Shard]:
        """Return the named files as `Shard`s for a reader, leaving out missing ones."""
        if not sizes:
            return {}
        anchor = list_files(self._location, markers=(MANIFEST,), storage=self._storage)[0]
        found = {name: sibling(anchor, name, size) for name, size in sizes.items()}
        return {name: shard for name, shard in found.items() if shard}

    def footers(self, sizes: Mapping[str, int]) -> dict[str, Footer | DataError]:
        shards = self.shards(sizes)
        return dict(zip(shards, map_shards(footer_of, shards.values()), strict=True))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the marker and the manifest against other writers, if the storage has locks.

        The kernel releases the lock when its holder dies.
        """
        if self.folder.local is None:
            yield
            return
        self.folder.local.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder.local, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):  # a child forked meanwhile would keep the lock
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@dataclass(frozen=True)
class Marker:
    """The content of paged-unfinished.json. The format calls it a "plan"."""

    fingerprint: str
    """The hash of the input and the options."""
    key: str
    first: int
    """The number of the write's first shard: above 0 when appending."""
    is_outdated: bool = False
    """True if a version that stored images without their orientation began the write."""

    @classmethod
    def new(cls, fingerprint: str, present: Iterable[str], *, append: bool) -> Marker:
        """Make a marker whose shard names differ from `present`, and agree on every machine."""
        names = sorted(name for name in present if append or _ours(name))
        key = xxhash.xxh3_64_hexdigest(repr([fingerprint, names]).encode())[:12]
        numbers = [int(match[1]) + 1 for match in map(OUR_SHARD.fullmatch, names) if match]
        return cls(fingerprint, key, max([len(names), *numbers]) if append else 0)

    def to_bytes(self) -> bytes:
        content = {"recipe": self.fingerprint, "key": self.key, "first": self.first}
        return seal("plan", content if self.is_outdated else {**content, "metadata": True})

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Marker:
        with unsealed("plan", data, path, "Delete it, and write again.") as content:
            recipe, key = text(content["recipe"]), text(content["key"])
            marker = cls(recipe, key, natural(content["first"]), "metadata" not in content)
            require(_ours(marker.name(0)), "its key is impossible")
            return marker

    def name(self, number: int) -> str:
        return f"{self.first + number:05d}-{self.key}.pages"

    def owns(self, name: str) -> bool:
        return name.endswith(f"-{self.key}.pages") and _ours(name)


@dataclass(frozen=True)
class Transaction:
    """A write that has begun. It can be pickled, and any number of processes may work on it."""

    output: Output
    marker: Marker
    classes: Names = ()

    def finished_shards(self, numbers: range) -> dict[int, Footer]:
        """Find the shards among `numbers` that are already written, and remove damaged ones."""
        sizes = {n: size for n, size in self.output.folder.list().items() if self.marker.owns(n)}
        number = {name: int(name.partition("-")[0]) - self.marker.first for name in sizes}
        footers = self.output.footers(
            {n: size for n, size in sizes.items() if number[n] in numbers}
        )
        for name, footer in footers.items():
            if isinstance(footer, Damaged):
                self.output.folder.delete(name)
        return {number[name]: f for name, f in footers.items() if isinstance(f, Footer)}

    def scratch_file(self, number: int) -> Path:
        """Name a temporary file for a shard, on the output's own disk if that is local."""
        local = self.output.folder.local
        scratch = local / _SCRATCH if local else Path(tempfile.gettempdir())
        scratch.mkdir(exist_ok=True)
        return scratch / f"{self.marker.name(number)}.{uuid.uuid4().hex}.tmp"

    def store(self, number: int, path: Path) -> None:
        """Commit the shard built at `path`. If another writer was quicker, its copy stays."""
        name, folder = self.marker.name(number), self.output.folder
        try:
            folder.put(name, path, exclusive=True)
        except FileNotFoundError:
            if name not in folder.list():
                raise
        finally:
            path.unlink(missing_ok=True)
        for stale in path.parent.glob(f"{name}.*.tmp") if folder.local else ():
            stale.unlink(missing_ok=True)
        if not self.is_current():
            if not self.is_committed():
                folder.delete(name)
            raise self.taken_over()

    def leave(self) -> None:
        """Remove the scratch folder, if this writer recreated it after another had cleaned up."""
        with self.output.locked(), contextlib.suppress(OSError):
            if self.output.folder.local and self.output.folder.read(UNFINISHED) is None:
                (self.output.folder.local / _SCRATCH).rmdir()

    def is_current(self) -> bool:
        return self.output.folder.read(UNFINISHED) == self.marker.to_bytes()

    def is_committed(self) -> bool:
        try:
            manifest = self.output.manifest()
        except Damaged:  # a damaged manifest is about to be overwritten
            return False
        return manifest is not None and self.marker.name(0) in manifest.entries

    def taken_over(self) -> PipeError:
        return PipeError(f"another writer has taken over {self.output}, so this one has stopped")

    def commit(self, shards: int) -> bool:
        """Write the manifest if all `shards` are there. Tell whether the dataset is finished."""
        with self.output.locked():
            present = self.output.folder.list()
            if not self.is_committed():
                names = [self.marker.name(number) for number in range(shards)]
                if not self.is_current():
                    return self._committed_by_another()
                if not all(name in present for name in names):
                    return False
                if self.marker.name(shards) in present:
                    raise other_input(self.output, "more samples")
                manifest = self._manifest({name: present[name] for name in names})
                if not self.is_current():
                    return self._committed_by_another()
                if MANIFEST in present and not self.marker.first:
                    self._remove_other_classes()
                self.output.folder.put(MANIFEST, manifest)
            self.clean_up(present)
            return True

    def clean_up(self, present: Iterable[str]) -> None:
        """After the commit: store the class names, remove unused files, and then the marker."""
        folder, manifest = self.output.folder, self.output.manifest()
        if manifest is None or not self.is_current():
            return
        if self.classes and self.classes != self.output.classes():
            folder.put(CLASSES, pack_classes(self.classes))
        for name in present:
            if _STAGED.fullmatch(name) or (_ours(name) and name not in manifest.entries):
                folder.delete(name)
        if folder.local:
            shutil.rmtree(folder.local / _SCRATCH, ignore_errors=True)
        folder.delete(UNFINISHED)

    def _remove_other_classes(self) -> None:
        """Delete the class names of a replaced dataset, which would not match the new labels."""
        if self.output.classes() != self.classes:
            self.output.folder.delete(CLASSES)

    def _committed_by_another(self) -> bool:
        if not self.is_committed():
            raise self.taken_over()
        return True

    def _manifest(self, sizes: dict[str, int]) -> bytes:
        old = self.output.manifest() if self.marker.first else None
        footers = self.output.footers(sizes)
        if len(footers) < len(sizes) or (self.marker.first and old is None):
            raise PipeError(f"files were removed from {self.output} while it was being written")
        schemas, entries = ({old.schema}, {**old.entries}) if old else (set(), {})
        for name, footer in footers.items():
            if isinstance(footer, DataError):
                raise footer
            schemas.add(footer.schema)
            entries[name] = footer.entry
        if len(schemas) > 1:
            raise other_input(self.output, "other fields")
        if len(data := Manifest(schemas.pop(), entries).to_bytes()) > MAX_MANIFEST:
            raise UsageError(f"{self.output} has too many shards; raise {option('shard_bytes')}")
        return data


def begin(
    output: Output, fingerprint: str, classes: Names, *, overwrite: bool, append: bool, part: bool
) -> Transaction | None:
    """Start or join the write with this fingerprint. Return None if it is already complete."""
    with output.locked():
        present = output.folder.list()
        marker = output.marker()
        if (
            marker and Transaction(output, marker).is_committed()
        ):  # its writer died while cleaning up
            same = marker.fingerprint == fingerprint
            Transaction(output, marker, classes if same else ()).clean_up(present)
            if same:
                return None
            marker, present = None, output.folder.list()
        if not overwrite and not append and output.folder.read(MANIFEST) is not None:
            if (
                part
                and Transaction(output, Marker.new(fingerprint, (), append=False)).is_committed()
            ):
                return None
            raise UsageError(
                f"{output} already holds a finished dataset. Pass {option('overwrite', True)} to "
                f"replace it, {option('append', True)} to add to it, or choose another folder."
            )
        if marker is None or (
            overwrite and (marker.fingerprint != fingerprint or marker.is_outdated)
        ):
            manifest = output.manifest() if append else None
            if not overwrite and manifest is None and any(map(_ours, present)):
                raise UsageError(
                    f"{output} holds shards but no manifest. Rebuild that with `shardpipes "
                    f"repair`, or pass {option('overwrite', True)} to replace them."
                )
            new = Marker.new(
                fingerprint, manifest.entries if manifest else present, append=bool(manifest)
            )
            stored = output.folder.put(UNFINISHED, new.to_bytes(), exclusive=marker is None)
            marker = new if stored else output.marker()
        if marker and marker.is_outdated:
            raise UsageError(
                f"{output} holds an unfinished write by a version that stored images without their "
                f"orientation, so it cannot go on. Pass {option('overwrite', True)} to start "
                "again, or copy its finished shards with `shardpipes repair --salvage`."
            )
        if marker is None or marker.fingerprint != fingerprint:
            raise other_input(output, "other input or options")
        return Transaction(output, marker, classes)


def other_input(output: Output, what: str) -> UsageError:
    return UsageError(
        f"{output} holds an unfinished write with {what}. Repeat that {call_or_command()} to "
        f"finish it, or pass {option('overwrite', True)} to replace all that is there. To give up "
        f"an append, delete {UNFINISHED}."
    )


def _ours(name: str) -> bool:
    return OUR_SHARD.fullmatch(name) is not None


def footer_of(shard: Shard) -> Footer | DataError:
    try:
        return read_footer(open_file(shard))
    except DataError as error:
        return error
