"""JSON Lines: text files with one JSON object on each line."""

from ..format import Format
from .reader import COMPRESSED, open_jsonl

JSONL = Format(
    "jsonl",
    [".jsonl", ".ndjson"]
    + [name + ending for name in (".jsonl", ".ndjson", ".json") for ending in COMPRESSED],
    None,
    open_jsonl,
)

__all__ = ["JSONL"]
