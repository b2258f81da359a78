"""Counts the members that belong to no sample, and warns about them."""

import logging
from collections.abc import Mapping

REASONS = {
    "dotless": "without an extension",
    "hidden": "hidden, or named like __metadata__",
    "dangling": "linked to no file in the archive",
    "special": "neither file nor link",
    "unindexed": "missing from the index, as links are from old ones (run `shardpipes index`)",
    "unchecked": "perhaps, in gaps of this index that were not checked (run `shardpipes index`)",
}


class LeftOut(dict[str, tuple[int, str]]):
    """For each key of `REASONS`, a count of members and the name of the first."""

    def add(self, reason: str, name: str, count: int = 1) -> None:
        before, first = self.get(reason, (0, name))
        self[reason] = before + count, first


class Reporter:
    """Warns about left-out members, once per file.

    For many files it logs totals, ever more rarely.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()
        self._paths: set[str] = set()
        self._total = LeftOut()
        self._reported = 0

    def report(self, files: Mapping[str, LeftOut]) -> None:
        reasons, latest = len(self._total), None
        for path, left_out in files.items():
            if left_out.keys() == {"hidden"}:  # such as the ._* files that macOS adds
                continue
            for reason, (count, name) in left_out.items():
                if (path, reason) not in self._seen:
                    self._seen.add((path, reason))
                    self._paths.add(latest := path)
                    self._total.add(reason, name, count)
        if latest and (len(self._paths) >= 2 * self._reported or len(self._total) > reasons):
            self._reported = len(self._paths)
            others = f" and {self._reported - 1} more so far" if self._reported > 1 else ""
            counts = "; ".join(
                f"{count} {REASONS[reason]}, such as {name!r:.200}"
                for reason, (count, name) in sorted(self._total.items())
            )
            logging.getLogger("shardpipes").warning(
                "%s%s: members are left out: %s", latest, others, counts
            )
