"""Describe a dataset: its fields, counts and sizes, and whether it is finished.

It reads headers and manifests; `verify` checks the data. The exit code is 1 if it finds a problem.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from .. import writing
from ..errors import DataError
from ..formats import mds
from ..formats.paged import MANIFEST, UNFINISHED
from ..formats.registry import find_shards
from ..storage import list_files
from ..storage.names import is_url
from ..storage.shard import name_of
from . import inputs, options
from .report import in_bytes, print_problems, print_table

_MARKERS = (MANIFEST, UNFINISHED, mds.INDEX)


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_options(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if _is_paged(args):
        found = writing.info(args.sources[0], storage_options=args.storage_options)
        facts = {"format": "paged", **found}
        if found["manifest"] == "good" and not found["problems"]:
            facts["problems"] = _missing_shards(args)
    else:
        facts = _describe(inputs.open_input(args))
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)
    return 1 if facts["problems"] else 0


def _is_paged(args: argparse.Namespace) -> bool:
    """Whether the source is one paged dataset, even one that no reader would open."""
    source, *others = args.sources
    if others or not (is_url(source) or Path(source).expanduser().exists()):
        return False
    if (folder := Path(source).expanduser()).is_dir():
        names = [path.name for path in folder.iterdir()]
    else:
        storage = {"storage_options": args.storage_options}
        names = list(map(name_of, list_files(source, markers=_MARKERS, storage=storage)))
    return any(name in (MANIFEST, UNFINISHED) or name.endswith(".pages") for name in names)


def _missing_shards(args: argparse.Namespace) -> list[dict[str, Any]]:
    try:
        find_shards(args.sources, storage={"storage_options": args.storage_options})
    except DataError as error:
        return [{"file": MANIFEST, "cause": str(error), "page": None, "fields": [], "samples": []}]
    return []


def _describe(source: inputs.Input) -> dict[str, Any]:
    shards, images = source.data.shards, source.image_fields
    return {
        "format": source.format,
        "samples": source.count,
        "shards": len(shards) or None,
        "bytes": sum(shard.size for shard in shards) or None,
        "fields": [
            {"name": name, "description": _type_of(value), "kind": "image" * (name in images)}
            for name, value in source.examples.items()
        ],
        "classes": source.classes,
        "streamed": getattr(source.data, "why", None),
        "problems": [],
    }


def _type_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape}"
    return "unknown" if value is None else type(value).__name__


def _print(facts: dict[str, Any]) -> None:
    rows = {"format": facts["format"]}
    if "finished" in facts:
        rows["state"] = "finished" if facts["finished"] else "unfinished"
        rows["state"] += ", with another write begun" * (facts["finished"] and facts["writing"])
    count = facts["samples"]
    rows["samples"] = f"unknown: {facts['streamed']}" if count is None else f"{count:,}"
    if facts["shards"]:
        rows |= {"shards": f"{facts['shards']:,}", "size": in_bytes(facts["bytes"] or 0)}
    if facts.get("classes"):
        rows["classes"] = f"{len(facts['classes']):,}"
    print_table(rows.items())
    if facts["fields"]:
        print()
        sized = "bytes" in facts["fields"][0]
        print_table(
            [
                ("field", "type" if sized else "first value", "size" * sized),
                *map(_row, facts["fields"]),
            ]
        )
    if facts["problems"]:
        print()
        print_problems(facts["problems"])


def _row(field: dict[str, Any]) -> tuple[str, str, str]:
    kind = f" ({field['kind']})" if field["kind"] else ""
    size = in_bytes(field["bytes"]) if "bytes" in field else ""
    return field["name"], field["description"] + kind, size
