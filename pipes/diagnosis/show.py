"""A few samples of any chain, as a picture or a table."""

from __future__ import annotations

import html
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from PIL import Image

from .._util.threads import serial_torch
from ..core.collate import uncollate
from ..core.field import classes_in
from ..core.plan import Context
from ..errors import DataError, UsageError
from ..stages.node import Node
from .drawing import as_text, sheet_of, tiles_of

_WIDTH = 60  # of a column in the text


@dataclass(frozen=True)
class Shown:
    """The result of `Pipe.show`. A notebook draws it, and `print` gives its table."""

    rows: list[dict[str, str]]
    """The fields of each sample, as text."""
    image: Image.Image | None
    """The samples' pictures, if they have any."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an image file."""
        if self.image is None:
            raise UsageError("these samples hold no images; print() gives their table")
        self.image.save(path)

    def __repr__(self) -> str:
        columns = [
            [_printable(cell) for cell in column] for column in zip(*self._table(), strict=True)
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))

    def _repr_png_(self) -> bytes | None:
        if self.image is None:
            return None
        self.image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def _repr_html_(self) -> str | None:
        if self.image is not None:  # notebooks prefer HTML to a picture
            return None
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for number, row in enumerate(self._table())
            for tag in ["td" if number else "th"]
        )
        # MathJax would take text between dollar signs for a formula.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'

    def _table(self) -> list[list[str]]:
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        rows = ([str(n), *(row.get(name, "") for name in names)] for n, row in enumerate(self.rows))
        return [["#", *names], *rows]


def show(chain: Node, ctx: Context, count: int, side: int) -> Shown:
    for stage in chain.nodes():
        stage.check(ctx)
    with serial_torch():  # ranks are often forked next, and would hang in torch's threads
        items = (element.item for element in chain.stream(ctx, ctx.epoch))
        samples = list(islice(samples_in(items, chain.traits.batched), count))
        if not samples:
            raise DataError("there is nothing to show: the pipe is empty")
        classes: Sequence[str] = classes_in(chain.traits.fields.values()) or []
        tiles = [tiles_of(sample, f"#{n}", classes, side) for n, sample in enumerate(samples)]
        rows = [{str(n): as_text(str(n), v, classes) for n, v in s.items()} for s in samples]
    flat = [tile for each in tiles for tile in each]
    return Shown(rows, sheet_of(flat, side, max(map(len, tiles))) if flat else None)


def samples_in(items: Iterable[Any], batched: bool) -> Iterator[Mapping[Any, Any]]:
    """Give each sample as a dict. A batch that has no rows, as from `Jagged`, counts as one."""
    for item in items:
        samples = [item]
        with suppress(DataError):
            samples = uncollate(item) if batched else samples
        for sample in samples:
            is_tuple = isinstance(sample, tuple)
            yield (
                sample
                if isinstance(sample, Mapping)
                else dict(enumerate(sample if is_tuple else [sample]))
            )


def _printable(text: str) -> str:
    """Shorten a cell, and escape its control characters."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."
