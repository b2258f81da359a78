"""numpy's npy and npz files, and files of bare numbers."""

from ..format import Format
from .header import MAGIC
from .reader import open_npy

NPY = Format(
    "npy",
    [".npy", ".npz"],
    MAGIC,
    open_npy,
    claims=lambda shard, options: options.get("dtype") is not None,
    by_field=True,
)

__all__ = ["NPY", "open_npy"]
