"""Concatenates the `Spans` of several datasets, so that a batch of them takes one copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .._util.arrays import Ints, distinct, groups, renumbered, starts_of
from .file import File
from .spans import Files, Spans


def joined(parts: Sequence[Spans]) -> Spans:
    """Concatenate spans."""
    file = np.concatenate([part.file for part in parts])
    offset = np.concatenate([part.offset for part in parts])
    size = np.concatenate([part.size for part in parts])
    if all(part.files is parts[0].files for part in parts):
        return Spans(parts[0].files, file, offset, size)
    firsts = starts_of([len(part.files.shards) for part in parts])
    file += np.repeat(firsts[:-1], [len(part) for part in parts])
    used = distinct(file)
    owner = firsts.searchsorted(used, "right") - 1
    files = _JoinedFiles([part.files for part in parts], owner, used - firsts[owner])
    return Spans(files, renumbered(file, used), offset, size)


class _JoinedFiles(Files):
    """The files of several `Files`. File `i` is `parts[owner[i]][numbers[i]]`.

    Each part still opens and verifies its own files.
    """

    def __init__(self, parts: Sequence[Files], owner: Ints, numbers: Ints) -> None:
        self._parts, self._owner, self._numbers = parts, owner, numbers
        self._places: list[tuple[Files, int]] = [
            (parts[o], n) for o, n in zip(owner.tolist(), numbers.tolist(), strict=True)
        ]
        super().__init__([files.shards[number] for files, number in self._places])

    def __getitem__(self, number: int) -> File:
        files, own = self._places[number]
        return files[own]

    def verify(self, spans: Spans) -> None:
        for part in self._split(spans):
            part.files.verify(part)

    def prefetch(self, spans: Spans) -> None:
        for part in self._split(spans):
            part.files.prefetch(part)

    def _split(self, spans: Spans) -> Iterator[Spans]:
        numbers = self._numbers[spans.file]
        for owner, at in groups(self._owner[spans.file]):
            yield Spans(self._parts[owner], numbers[at], spans.offset[at], spans.size[at])
