"""JSON Lines: text files with one JSON object on each line."""

from ..compressed import ENDINGS
from ..format import Format
from .reader import open_jsonl

JSONL = Format(
    "jsonl",
    [".jsonl", ".ndjson"]
    + [name + ending for name in (".jsonl", ".ndjson", ".json") for ending in ENDINGS],
    None,
    open_jsonl,
)

__all__ = ["JSONL"]
