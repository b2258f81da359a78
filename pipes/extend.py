"""What it takes to add a format, a decoder or a stage. docs/extending.md has an example of each."""

from .core.dataset import Dataset
from .formats.format import Format
from .formats.registry import register_format

__all__ = ["Dataset", "Format", "register_format"]
