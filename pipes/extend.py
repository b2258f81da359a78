"""What it takes to add a format, a decoder or a stage. docs/extending.md has an example of each."""

from .codecs import Decoder
from .core.chunked import ChunkedColumn
from .core.columns import ArrayColumn, BlobColumn
from .core.dataset import Column, Dataset
from .core.field import FieldSpec
from .formats.format import Format
from .formats.registry import register_format
from .robots import open_lerobot
from .stages.samplers import BatchSampler, IndexedStage, Pass, Sampler
from .storage import Files, Spans
from .storage.source import Source

__all__ = [
    "ArrayColumn",
    "BatchSampler",
    "BlobColumn",
    "ChunkedColumn",
    "Column",
    "Dataset",
    "Decoder",
    "FieldSpec",
    "Files",
    "Format",
    "IndexedStage",
    "Pass",
    "Sampler",
    "Source",
    "Spans",
    "open_lerobot",
    "register_format",
]
