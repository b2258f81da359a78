"""A fast and exact data loader for PyTorch, built from small chained stages."""

import sys as _sys

if _sys.platform == "win32":
    raise ImportError("shardpipes needs Linux or macOS. On Windows, run it under WSL 2.")

from . import augment
from .codecs import (
    Array,
    Audio,
    Boxes,
    ByEpoch,
    CenterCrop,
    Clip,
    FullImage,
    InstanceMasks,
    Jpeg,
    Keypoints,
    Mask,
    Pixels,
    RandomResizedCrop,
    Resize,
    ResizeAndPad,
    ScaleJitter,
    Video,
    Views,
)
from .core.jagged import Jagged
from .core.pad import Pad
from .core.patch import Patch
from .core.window import Window
from .device.gds import gds_status
from .errors import DataError, PipeError, UsageError
from .formats.tar import index_tar
from .map_style import open_dataset
from .pipe import Pipe
from .sources import concat, file_list, from_iterable, image_folder, list_shards, mix, zip
from .stages.packed_rows import flatten_packed
from .storage import Shard
from .writing import write_paged
from .writing.npy import write_npy
from .writing.tar import write_tar

__version__ = "0.2.0"

__all__ = [
    "Array",
    "Audio",
    "Boxes",
    "ByEpoch",
    "CenterCrop",
    "Clip",
    "DataError",
    "FullImage",
    "InstanceMasks",
    "Jagged",
    "Jpeg",
    "Keypoints",
    "Mask",
    "Pad",
    "Patch",
    "Pipe",
    "PipeError",
    "Pixels",
    "RandomResizedCrop",
    "Resize",
    "ResizeAndPad",
    "ScaleJitter",
    "Shard",
    "UsageError",
    "Video",
    "Views",
    "Window",
    "augment",
    "concat",
    "file_list",
    "flatten_packed",
    "from_iterable",
    "gds_status",
    "image_folder",
    "index_tar",
    "list_shards",
    "mix",
    "open_dataset",
    "write_npy",
    "write_paged",
    "write_tar",
    "zip",
]
