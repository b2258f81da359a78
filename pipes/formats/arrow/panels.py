"""Columns of single numbers, unpacked so that those of a row are side by side.

A shuffled batch then costs a cache miss for every 64 bytes of a row, and not for every value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints, distinct, groups, place, renumbered, starts_of
from ...core.collate import to_tensor
from ...core.field import FieldSpec
from ...core.lazy import Table, batch_groups
from ...memory import pool
from ...storage.gather import gather_columns
from .groups import TableFiles, Unpacking
from .schema import bits, stored_numbers

_WIDEST = 64
_TOGETHER = 1 << 16  # values gathered at once for small batches and single samples
_FEWEST_ROWS = 1024  # fewest rows gathered at once for single samples
_BLOCK_ROWS = 4096  # rows of a panel transposed at once, to stay in the CPU cache


class _Panel(NamedTuple):
    """Columns of one item size. A row of them is padded to `width`, a power of two."""

    width: int
    size: int
    names: list[str]


class Panels(Unpacking):
    """Unpacks scalar columns as panels. A cache entry holds them widest first, for alignment.

    If the group has nulls, a boolean for each value follows, column by column: true for a null.
    """

    def __init__(self, files: TableFiles, specs: Mapping[str, FieldSpec]) -> None:
        super().__init__("panels 1", files, specs)
        self.panels: list[_Panel] = []
        for size in (8, 4, 2, 1):
            names = [name for name, spec in specs.items() if np.dtype(spec.dtype).itemsize == size]
            for at in range(0, len(names), _WIDEST // size):
                some = names[at : at + _WIDEST // size]
                self.panels.append(_Panel(size << (len(some) - 1).bit_length(), size, some))
        self.panels.sort(key=lambda panel: -panel.width)
        self.offsets = starts_of([panel.width for panel in self.panels])
        """The byte offset of each panel in an entry, divided by the group's number of rows."""

    def unpack(self, number: int, out: BinaryIO) -> None:
        rows = len(self.place(number)[2])
        nulls: dict[str, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(rows, bool))
        for panel, first, arrays in self.pieces(number, [panel.names for panel in self.panels]):
            (width, size, names), count = self.panels[panel], len(arrays[0])
            columns = [stored_numbers(array, np.dtype(f"u{size}")) for array in arrays]
            block = np.zeros((min(count, _BLOCK_ROWS), width // size), f"u{size}")
            for at in range(0, count, _BLOCK_ROWS):
                for column, values in enumerate(columns):
                    block[: count - at, column] = values[at : at + _BLOCK_ROWS]
                out.write(block[: count - at].data)
            for name, array in zip(names, arrays, strict=True):
                if array.null_count:
                    nulls[name][first : first + count] = bits(array, 0) == 0
        for name in self.specs if nulls else ():
            out.write((nulls.pop(name) if name in nulls else np.zeros(rows, bool)).data)


class PanelNumbers(Table):
    def __init__(self, panels: Panels) -> None:
        self.groups, self.specs = panels, panels.specs
        self._order = {name: number for number, name in enumerate(self.specs)}
        self._listed = {name for name, spec in self.specs.items() if spec.ragged}
        self._places = {
            name: (number, column)
            for number, panel in enumerate(panels.panels)
            for column, name in enumerate(panel.names)
        }

    def values(self, name: str, ids: Ints) -> Iterator[Any]:
        step = max(_FEWEST_ROWS, _TOGETHER // len(self.specs))
        batches = (self.stack([name], ids[at : at + step])[0] for at in range(0, len(ids), step))
        return chain.from_iterable(b if isinstance(b, list) else b.tolist() for b in batches)

    def prefetch(self, names: Sequence[str], ids: Ints) -> bool:
        return self.groups.read_ahead(ids)

    def stacks(self, names: Sequence[str], ids: Ints, bounds: Sequence[int]) -> Iterator[list[Any]]:
        for some in batch_groups(bounds, _TOGETHER // len(names)):
            joined = self.stack(names, ids[some[0] : some[-1]])
            if len(some) == 2:
                yield joined
            elif sum(isinstance(values, list) for values in joined) > len(self._listed & {*names}):
                yield from super().stacks(
                    names, ids, some
                )  # there are nulls that no footer reported
            else:
                columns = [values if type(values) is list else values.numpy() for values in joined]
                for start, stop in pairwise(bound - some[0] for bound in some):
                    parts = (values[start:stop] for values in columns)
                    yield [p if isinstance(p, list) else to_tensor(p.copy()) for p in parts]

    def stack(self, names: Sequence[str], ids: Ints) -> list[Any]:
        """Return a tensor for each field, or a list if the column has a null anywhere."""
        if not len(ids):
            return [[] for _ in names]
        batches, nulls = self.read(names, ids)
        if nulls is not None:
            for column in np.flatnonzero(nulls.any(axis=1)).tolist():
                values = np.where(nulls[column], np.array(None), batches[column].numpy())
                batches[column] = values.tolist()
        for column, name in enumerate(names) if self._listed else ():
            if name in self._listed and not isinstance(batches[column], list):
                batches[column] = batches[column].tolist()
        return batches

    def read(self, names: Sequence[str], ids: Ints) -> tuple[list[Any], NDArray[np.bool_] | None]:
        """Return a tensor per field, and a (fields, rows) mask if these groups have nulls."""
        starts = self.groups.starts
        part, row = place(starts, ids)
        numbers = distinct(part)
        part, opened = renumbered(part, numbers), self.groups.open(numbers)
        addresses, sizes = np.array([(file.address, file.size) for file in opened]).T
        counts = starts[1:][numbers] - starts[numbers]
        batches = self._gather(
            names, addresses + self.groups.offsets[:-1, None] * counts, part, row
        )
        ends = self.groups.offsets[-1] * counts
        if not (sizes > ends).any():
            return batches, None
        # A group without nulls has no marks, so its first bytes are read and then ignored.
        columns, has_nulls = np.array([[self._order[name]] for name in names]), sizes > ends
        marks = np.empty((len(names), len(ids)), np.uint8)
        gather_columns(addresses + (ends + columns * counts) * has_nulls, part, row, marks)
        return batches, (marks > 0) & has_nulls.take(part)

    def _gather(self, names: Sequence[str], bases: Ints, part: Ints, row: Ints) -> list[Any]:
        """Gather a tensor for each field. `bases` has the address of each panel in each part."""
        panel_of, column_of = np.array([self._places[name] for name in names]).T
        sizes = np.array([panel.size for panel in self.groups.panels])[panel_of]
        batches: list[Any] = [None] * len(names)
        for size, alike in groups(sizes):
            alike = alike[panel_of[alike].argsort(kind="stable")]
            out = pool.empty((len(alike), len(row)), f"u{size}")
            for panel, where in groups(panel_of[alike]):
                width, wanted = self.groups.panels[panel].width, column_of[alike[where]]
                target = out[where[0] : where[-1] + 1]
                in_order = np.array_equal(wanted, np.arange(len(wanted)))
                block = np.empty((1, min(len(row), _BLOCK_ROWS)), f"V{width}")
                for at in range(0, len(row), _BLOCK_ROWS):
                    some, rows = slice(at, at + _BLOCK_ROWS), block[:, : len(row) - at]
                    gather_columns(bases[panel, None], part[some], row[some], rows)
                    columns = rows[0, :, None].view(out.dtype).T
                    target[:, some] = columns[: len(wanted)] if in_order else columns[wanted]
            small = len(row) * size < pool.SMALL  # copy, so a kept field holds no others
            for number, values in zip(alike.tolist(), out, strict=True):
                dtype = np.dtype(self.specs[names[number]].dtype)
                batches[number] = to_tensor((values.copy() if small else values).view(dtype))
        return batches
