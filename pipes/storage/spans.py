"""Many byte ranges of many files, read at once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import numpy as np

from .._util.arrays import Bytes, Ints, distinct, groups, merged, place
from .file import File
from .gather import Copy, copier
from .local import check_all
from .mapped import trim
from .reads import SMALL, ReadFile, read_rows
from .shard import Shard, open_file

_MAX_OPEN = 16_384  # a process may hold 65,530 maps, and a mapped file takes no descriptor
_GAP = 4096  # a gap this small is cheaper to read than to skip
_FEW = 4
_PROBES = 16
_AHEAD, _AHEAD_BYTES = 2048, 256 << 10  # what is made of them should stay in the CPU's cache


def check(files: Collection[File]) -> None:
    """Raise a DataError if one of the files that are about to be read has changed."""
    check_all(files)
    trim()


class Files:
    """The files of one dataset, by number, opened on first use.

    Args:
        shards: The files, local or remote.
        opener: Opens one of them.

    >>> import pathlib, shardpipes as sp
    >>> from shardpipes.extend import Files
    >>> _ = pathlib.Path("abc.bin").write_bytes(b"abc")
    >>> Files(list(sp.list_shards("abc.bin")))[0].read(offset=1, size=2).tobytes()
    b'bc'
    """

    def __init__(self, shards: Sequence[Shard], opener: Callable[[Shard], File] = open_file):
        self.shards = shards
        self._opener = opener
        self._open: dict[int, File] = {}

    def __getitem__(self, number: int) -> File:
        file = self._open.get(number)
        if file is None:
            if len(self._open) >= _MAX_OPEN:
                self._open = {}
            # Two threads may open it at once, and what one reads ahead must serve the other.
            file = self._open.setdefault(number, self._opener(self.shards[number]))
        return file

    def verify(self, spans: Spans) -> None:
        """Raise a DataError if these bytes are damaged. Formats with checksums override this."""

    def prefetch(self, spans: Spans) -> None:
        """Start to load these bytes. An override adds what `verify` will read."""
        runs = spans.coalesced(gap=_GAP)
        for number, where in groups(runs.file):
            self[number].prefetch(runs.offset[where], runs.size[where])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}


@dataclass(frozen=True)
class Spans:
    """Byte ranges, as three flat arrays of equal length.

    Args:
        files: The dataset's files.
        file: For each range, the number of its file.
        offset: Where it starts.
        size: Its length in bytes.

    >>> import pathlib, numpy as np, shardpipes as sp
    >>> from shardpipes.extend import Files, Spans
    >>> _ = pathlib.Path("abc.bin").write_bytes(b"abc")
    >>> files = Files(list(sp.list_shards("abc.bin")))
    >>> spans = Spans(files, np.array([0, 0]), np.array([2, 0]), np.array([1, 2]))
    >>> [view.tobytes() for view in spans.views()]
    [b'c', b'ab']
    """

    files: Files
    file: Ints
    offset: Ints
    size: Ints

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, index: slice | Ints) -> Spans:
        return Spans(self.files, self.file[index], self.offset[index], self.size[index])

    def views(self) -> Iterator[Bytes]:
        """The verified bytes of each range, read-only and perhaps not copied."""
        opened = self._validate(request=True)
        for number, offset, size in self._rows():
            yield opened[number].read(offset, size)

    def memoryviews(self) -> Iterator[memoryview]:
        """Like `views`, and several times as fast for small ranges of mapped files."""
        opened = self._validate(request=True)
        ends, sizes = self.offset + self.size, {n: file.size for n, file in opened.items()}
        is_mapped = opened and all(file.is_mapped for file in opened.values())
        if not is_mapped or ((self.offset < 0) | (ends > self._of_file(sizes))).any():
            return (opened[number].read(at, size).data for number, at, size in self._rows())
        whole = {number: data.data for number, data in self._mappings(opened, ends).items()}
        slices = map(slice, self.offset.tolist(), ends.tolist())
        views: Any = map(whole.__getitem__, self.file.tolist())
        return map(getitem, views, slices)

    def count_ahead(self) -> int:
        """How many ranges to read at a time, since each read has a cost of its own.

        It is 0 for files that are not mapped, where no batch must wait for the bytes of later ones.
        """
        if not len(self) or not self.files[self.file.item(0)].is_mapped:
            return 0
        return max(1, min(_AHEAD, _AHEAD_BYTES * len(self) // max(1, int(self.size.sum()))))

    def gather(self, out: Bytes) -> None:
        """Copy the verified bytes of ranges of one size into the rows of `out`."""
        if out.size:
            width = out.shape[1]
            self._copier(self._validate(request=width < SMALL), width)(0, len(self), out)

    def copier(self, width: int) -> Copy:
        """Prepare to `gather` these ranges a slice at a time."""
        # With remote files, no batch waits for the bytes of later ones.
        if any(self.files[number].address is None for number in distinct(self.file)):
            return lambda start, stop, out: self[start:stop].gather(out)
        opened = self._validate(request=False)
        stamps = {number: file.stamp for number, file in opened.items()}
        prepared = self._copier(opened, width)

        def copy(start: int, stop: int, out: Bytes) -> None:
            numbers = opened if len(opened) <= _FEW else distinct(self.file[start:stop])
            check([opened[number] for number in numbers])
            if any(opened[number].stamp != stamps[number] for number in numbers):
                return self[start:stop].gather(out)
            return prepared(start, stop, out)

        return copy

    def _copier(self, opened: dict[int, File], width: int) -> Copy:
        # The copy trusts its addresses, so first check every range against its file's size.
        limits = self._of_file({number: file.size - width for number, file in opened.items()})
        if (outside := (self.offset < 0) | (self.offset > limits)).any():
            first = outside.argmax()
            raise opened[self.file[first]].out_of_bounds(self.offset[first], width)
        mapped = {number: file.address for number, file in opened.items() if file.address}
        if len(mapped) == len(opened):
            return copier(self._of_file(mapped) + self.offset, width, opened)
        if all(file.is_mapped for file in opened.values()):
            whole = self._mappings(opened, self.offset + width)
            mapped = {number: data.ctypes.data for number, data in whole.items()}
            return copier(self._of_file(mapped) + self.offset, width, whole)
        if width >= SMALL and any(isinstance(file, ReadFile) for file in opened.values()):
            return lambda a, b, out: read_rows(opened, self.file[a:b], self.offset[a:b], out)
        runs = replace(self, size=np.full(len(self), width)).coalesced(gap=_GAP)
        parts = [opened[number].read(offset, size) for number, offset, size in runs._rows()]
        stride = int(self.offset.max()) + 1
        run, _ = place(runs.file * stride + runs.offset, self.file * stride + self.offset)
        origins = np.array([part.ctypes.data for part in parts]) - runs.offset
        return copier(origins[run] + self.offset, width, parts)

    def _mappings(self, opened: dict[int, File], ends: Ints) -> dict[int, Bytes]:
        """View the whole of each mapped file, to read these ranges up to `ends` from it."""
        if all(file.address for file in opened.values()):
            return {number: file.read(0, file.size) for number, file in opened.items()}
        return {n: opened[n].mapping(self.offset[at], ends[at]) for n, at in groups(self.file)}

    def _of_file(self, values: dict[int, int]) -> Ints:
        """For each range, the value that belongs to its file."""
        table = np.empty(max(values) + 1, np.int64)
        table[list(values)] = list(values.values())
        return table.take(self.file)

    def _rows(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.file.tolist(), self.offset.tolist(), self.size.tolist(), strict=True)

    def prefetch(self) -> bool:
        """Start to load these bytes, unless a sample of them shows that they are cached."""
        sample = self[:: -(-len(self) // _PROBES) or 1]
        if all(self.files[number].is_cached(offset) for number, offset, _ in sample._rows()):
            return True
        self.files.prefetch(self)
        return False

    def coalesced(self, *, gap: int = 0, align: int = 1) -> Spans:
        """The fewest ranges that cover these, in file order, bridging gaps of up to `gap` bytes.

        Each is widened to multiples of `align`, so a file's last range may pass its end.
        """
        spans = self[np.flatnonzero(self.size > 0)]
        if not len(spans):
            return spans
        # One axis for all files, with room between them, lets one sort and one scan do the work.
        stride = (int((spans.offset + spans.size).max()) + gap) // align * align + 2 * align
        start = spans.file * stride + spans.offset
        start, stop = merged(start // align * align, -(-(start + spans.size) // align) * align, gap)
        return Spans(self.files, *np.divmod(start, stride), stop - start)

    def _validate(self, *, request: bool) -> dict[int, File]:
        """Open and verify the files. Without `request`, do not buffer the bytes of local ones."""
        opened = {number: self.files[number] for number in distinct(self.file)}
        check(opened.values())
        distant = [file for file in opened.values() if not file.is_mapped]
        if distant and (request or not all(isinstance(file, ReadFile) for file in distant)):
            for number, where in groups(self.file):
                opened[number].request(self.offset[where], self.size[where])
        self.files.verify(self)
        return opened
