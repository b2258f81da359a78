"""Class folders of images inside a zip, as such datasets are downloaded."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec
from ...errors import UsageError
from ...storage import list_files
from ...storage.patterns import tree_of
from ..tar.names import KEY
from ..tar.patterns import ChosenColumn
from ..zip import open_members
from .folders import ImageTree

IN_ZIP = re.compile(r"(.+?\.zip)(?:/(.*?)/?)?", re.IGNORECASE)
"""Matches the path of a zip, optionally followed by a folder inside it."""


@dataclass(frozen=True)
class ZippedTree(ImageTree):
    """An `ImageTree` whose `root` matches `IN_ZIP`."""

    @cached_property
    def _members(self) -> Dataset:
        (shard, *_) = list_files(self._parts[0])
        return open_members(shard)

    @property
    def _parts(self) -> tuple[str, ...]:
        match = IN_ZIP.fullmatch(self.root)
        assert match is not None
        return match.groups("")

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """Each member's number, by its path from the folder that holds the classes."""
        names = self._members.columns[KEY].read(np.arange(len(self._members))).tolist()
        tree, top = tree_of(names), self._parts[1]
        if top not in tree:
            raise UsageError(f"{self._parts[0]} has no folder {top!r}, only {sorted(tree[''])[:9]}")

        def folders_in(folder: str) -> list[str]:
            return [
                path for name in tree[folder] if (path := f"{folder}/{name}".lstrip("/")) in tree
            ]

        # Archives usually wrap everything in one folder.
        while len(inner := folders_in(top)) == 1 and folders_in(inner[0]):
            top = inner[0]
        prefix = top and f"{top}/"
        return {name[len(prefix) :]: n for n, name in enumerate(names) if name.startswith(prefix)}

    @cached_property
    def _tree(self) -> dict[str, set[str]]:
        return dict(tree_of(self._numbers))

    def _list(self, folder: str) -> list[tuple[str, bool]]:
        names = self._tree[folder]
        return [(name, f"{folder}/{name}".lstrip("/") in self._tree) for name in names]

    def _dataset(self, names: list[str], columns: dict[str, Column], identity: int) -> Dataset:
        numbers = np.array([self._numbers[name] for name in names])
        members = self._members
        image = ChosenColumn(members.columns["data"], numbers, FieldSpec(ragged=True, kind="image"))
        return _ZippedImages(
            members.shards,
            np.array([0, len(names)]),
            {"image": image, **columns},
            members.shards[0].size,
            identity,
            paths=ChosenColumn(members.columns[KEY], numbers, FieldSpec(ragged=True)),
        )


@dataclass(frozen=True, kw_only=True)
class _ZippedImages(Dataset):
    paths: Column

    def describe(self, sample: int) -> str:
        return f"{self.locate(sample)[0]} (sample {sample})"

    def locate(self, sample: int) -> tuple[str | None, int]:
        (path,) = self.paths.read(np.array([sample]))
        return f"{self.shards[0].path}/{path}", 0
