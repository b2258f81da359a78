"""The description of a file format."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..core.dataset import Dataset, Streamed
from ..errors import UsageError
from ..storage import Shard


@dataclass(frozen=True, eq=False)
class Format:
    """How to recognise the files of one format, and how to open them.

    Args:
        name: What `Pipe.read` and messages call it.
        suffixes: How its files' names end, such as ".h5". Case is ignored.
        magic: What its files start with, or a compiled pattern for their first 512 bytes, or
            None. It counts for more than the name.
        open: A function from a list of `Shard`s to a `Dataset`. Its other parameters are the
            format's options. If one is called `fields`, it gets the fields to read, or None.
        manifests: The names of files that list a dataset's shards, each with a function from
            such a file to those shards, or to None if the file belongs to another tool.
        sidecars: Endings of files that describe the shard of the same name, and are not data.
        claims: Given a shard and the options, whether to read it whatever its name and bytes.
        by_field: Whether `open` also takes a dict from field name to shards.

    >>> from shardpipes.extend import Format
    >>> def open_fits(shards): ...
    >>> Format("fits", [".fits", ".fit"], b"SIMPLE  =", open_fits).name
    'fits'
    """

    name: str
    suffixes: Sequence[str]
    magic: bytes | re.Pattern[bytes] | None
    open: Callable[..., Dataset | Streamed]
    _: KW_ONLY
    manifests: Mapping[str, Callable[[Shard], list[Shard] | None]] = field(default_factory=dict)
    sidecars: Sequence[str] = ()
    claims: Callable[[Shard, Mapping[str, Any]], bool] = lambda shard, options: False
    by_field: bool = False

    def __post_init__(self) -> None:
        if not all(len(suffix) > 1 and suffix[0] == "." for suffix in self.suffixes):
            raise UsageError(f"suffixes must be a list such as ['.h5'], not {self.suffixes!r}")
        if self.magic == b"" or not isinstance(self.magic, bytes | re.Pattern | None):
            raise UsageError(f"magic must be some bytes, a pattern or None, not {self.magic!r}")
