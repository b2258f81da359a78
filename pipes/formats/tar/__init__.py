"""WebDataset shards: tar files in which the members that share a key make up a sample."""

import re

from ...storage.shard import is_command
from ..format import Format
from .catalog import index_tar
from .reader import open_tar

TAR = Format(
    "tar",
    ".tar .tar.gz .tar.bz2 .tar.xz .tar.zst .tar.zstd .tgz .tbz .tbz2 .txz .tzst".split(),  # noqa: SIM905
    re.compile(rb".{257}ustar(?:\x0000|  \0)", re.DOTALL),
    open_tar,
    sidecars=["_stats.json", ".parquet", ".json", ".md5", ".sha256"],
    claims=lambda shard, options: is_command(shard),
)

__all__ = ["TAR", "index_tar", "open_tar"]
