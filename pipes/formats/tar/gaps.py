"""Finds the members that an index omits, for indexes that do not say: DALI's and our version 1."""

from itertools import takewhile

import numpy as np

from ...storage import File
from ...storage.local import LocalFile
from .index import TarSummary, cells_of
from .left_out import LeftOut
from .members import BLOCK, Member, members, reader_of
from .names import split_name, why_no_sample

_LOCAL_GAPS, _REMOTE_GAPS = 4096, 16  # the most gaps that are read in one tar


def unlisted(tar: File, index: File, summary: TarSummary) -> LeftOut:
    """Count the unlisted members, from the headers between and after the listed ones."""
    cells = cells_of(index, summary, *summary.fields[1:])
    cells = np.sort(cells[cells["size"] >= 0], order="offset")
    starts = np.append(0, cells["offset"] - (-cells["size"] // BLOCK) * BLOCK)
    stops = np.append(cells["offset"] - BLOCK, tar.size)
    read = reader_of(tar)

    def within(gap: int) -> list[Member]:
        found = members(read, tar.path, int(starts[gap]))
        return list(takewhile(lambda member: member.offset <= stops[gap], found))

    gaps = np.flatnonzero(stops > starts)
    # Some writers put a PAX header before every member. If the usual gap holds no member, check
    # only the gaps of other sizes.
    sizes = (stops - starts)[gaps]
    usual = sizes == np.median(sizes)
    if 2 * usual.sum() > len(cells) and not within(gaps[usual.argmax()]):
        gaps = gaps[~usual]
    limit = _LOCAL_GAPS if isinstance(tar, LocalFile) else _REMOTE_GAPS
    left_out = LeftOut()
    for member in (member for gap in gaps[:limit] for member in within(gap)):
        if not split_name(member.name, summary.dotted_keys):
            left_out.add(why_no_sample(member.name), member.name)
        else:
            left_out.add("special" if member.type == "special" else "unindexed", member.name)
    if len(gaps) > limit:
        left_out.add("unchecked", f"offset {starts[gaps[limit]]}", len(gaps) - limit)
    return left_out
