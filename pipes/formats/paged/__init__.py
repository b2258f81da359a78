"""The project's own format. docs/contributing/file-formats.md is its specification."""

from .manifest import MANIFEST, UNFINISHED, expand
from .reader import open_paged
from .shard import MAGIC

__all__ = ["MAGIC", "MANIFEST", "UNFINISHED", "expand", "open_paged"]
