"""Mosaic Streaming's MDS shards, version 2."""

from ..format import Format
from .index import INDEX, expand, expand_if_mds
from .reader import open_mds
from .unpack import CODECS

MDS = Format(
    "mds",
    [".mds", *(f".mds.{codec}" for codec in CODECS)],
    None,
    open_mds,
    manifests={INDEX: expand_if_mds},
)

__all__ = ["INDEX", "MDS", "expand", "open_mds"]
