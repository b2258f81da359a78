"""What it takes to add a format, a decoder or a stage. docs/extending.md has an example of each."""

from .codecs import Decoder
from .core.dataset import Dataset
from .core.field import FieldSpec
from .formats.format import Format
from .formats.registry import register_format

__all__ = ["Dataset", "Decoder", "FieldSpec", "Format", "register_format"]
