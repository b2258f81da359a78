"""The names of a dataset's labels, in a text file beside its shards: line n names label n."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...errors import UsageError
from ...storage.shard import Shard, open_file, sibling

CLASSES = "paged-classes.txt"
LABEL = "label"
"""The field whose values the file names."""

Names = tuple[str, ...]


def pack_classes(names: Sequence[str]) -> bytes:
    return "".join(" ".join(name.splitlines()) + "\n" for name in names).encode(errors="replace")


def parse_classes(data: bytes) -> Names:
    return tuple(data.decode("utf-8-sig", "replace").rstrip("\r\n").splitlines())


def joined_classes(lists: Sequence[Names]) -> Names | None:
    """Return the longest list if all others are prefixes of it, and else None."""
    longest = max(lists, key=len, default=())
    return longest if all(names == longest[: len(names)] for names in lists) else None


def read_classes(shards: Iterable[Shard]) -> Names | None:
    """Read the class names of some datasets, given one shard of each."""
    files = [file for shard in shards if (file := sibling(shard, CLASSES)) and file.size]
    lists = [parse_classes(open_file(file).read(0, file.size).tobytes()) for file in files]
    if (names := joined_classes(lists)) is None:
        raise UsageError(
            f"{' and '.join(file.path for file in files)} number their classes in different ways, "
            "so one label means several things. Convert the datasets with one list of classes; "
            "or read each by itself, renumber with map(fn, field='label'), and concat() them."
        )
    return names or None
