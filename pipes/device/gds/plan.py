"""Plans the aligned reads that a batch needs, and the offsets of its rows in the buffer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..._util.arrays import Ints, starts_of
from ...storage import Spans
from ..pinned import WORDS

ALIGN = 4096
_GAP = 16 << 10  # reading this many unwanted bytes costs less than another request


@dataclass(frozen=True)
class ReadPlan:
    reads: Spans
    """The reads, in file order. Each starts on a 4 KiB boundary, and ends on one or at EOF."""
    targets: Ints
    """The offset of each read in the buffer, followed by the buffer's size."""
    rows: Ints
    """The offset of each wanted range in the filled buffer."""
    width: int

    @classmethod
    def of(cls, spans: Spans) -> ReadPlan:
        """Plan for one or more ranges of equal, positive size."""
        runs = spans.coalesced(gap=_GAP, align=ALIGN)
        limit = np.array([spans.files.shards[number].size for number in runs.file.tolist()])
        stride = int((runs.offset + runs.size).max()) + 1
        starts = runs.file * stride + runs.offset
        run = np.searchsorted(starts, spans.file * stride + spans.offset, side="right") - 1
        for bad in np.flatnonzero((spans.offset < 0) | (spans.offset + spans.size > limit[run])):
            file = spans.files[int(spans.file[bad])]
            raise file.out_of_bounds(int(spans.offset[bad]), int(spans.size[bad]))
        targets = starts_of(runs.size)
        # kvikio treats a read past the end of a file as an error.
        reads = Spans(
            runs.files, runs.file, runs.offset, np.minimum(runs.size, limit - runs.offset)
        )
        rows = targets[run] + spans.offset - runs.offset[run]
        return cls(reads, targets, rows, int(spans.size[0]))

    def gather(self, buffer: torch.Tensor) -> torch.Tensor:
        """Copy the wanted bytes, in order, out of the filled buffer, on its own device."""
        word = int(np.gcd.reduce(self.rows, initial=np.gcd(self.width, 8)))
        # A view in which a row starts at every word makes this a single indexing kernel.
        matrix = buffer.view(WORDS[word]).unfold(0, self.width // word, 1)
        rows = matrix[torch.from_numpy(self.rows // word).to(buffer.device)]
        return rows.reshape(-1).view(torch.uint8)
