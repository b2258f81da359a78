"""Check every byte of a paged dataset against its checksums.

It names each damaged page and its samples, and changes nothing. The exit code is 1 if the dataset
is damaged or unfinished. Of Parquet, Arrow and JSON Lines it reads every value, and names the first
fault of each file.
"""

import argparse
import json
import shlex
import tempfile
from typing import Any

from .. import writing
from .._util.wording import counted
from ..errors import DataError, UsageError
from ..formats.paged import MANIFEST, UNFINISHED
from ..formats.registry import find_shards, format_of, open_any
from ..formats.text import CSV, LINES
from ..formats.zip import ZIP
from ..sources import list_shards
from ..storage.names import redact
from . import options
from .report import print_problems

_READ_THROUGH = (
    "parquet",
    "arrow",
    "jsonl",
    "csv",
    "lines",
    "zip",
    "zarr",
    "hdf5",
    "tiff",
    "nifti",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder, a URL or one file")
    options.add_json(parser)
    options.add_storage(parser)


def run(args: argparse.Namespace) -> int:
    try:
        report = writing.verify(args.dataset, storage_options=args.storage_options)
    except UsageError:
        shards = find_shards(args.dataset, storage={"storage_options": args.storage_options})
        claiming = (each.name for each in (CSV, LINES, ZIP) if each.claims(shards[0], {}))
        format = format_of(shards[0]) or next(claiming, None)
        if format not in _READ_THROUGH:
            raise
        report = _read_through(args, format)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_verdict(report, args.dataset)
    return 0 if report["ok"] else 1


def _read_through(args: argparse.Namespace, format: str) -> dict[str, Any]:
    samples, problems = 0, []
    # Use an empty cache, or cached bytes would not be read from the source again.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        storage = {"storage_options": args.storage_options, "cache_dir": cache}
        for shard in (shards := find_shards(args.dataset, storage=storage)):
            try:
                rows = list_shards(shard, **storage).read(format)
                samples += sum(1 for _ in rows.split_by_rank(rank=0, world_size=1))
            except DataError as error:
                problems.append({"file": shard.path, "cause": str(error), "samples": []})
        if not problems:
            open_any(shards, format)  # checks that the files agree with each other
    return {"ok": not problems, "shards": len(shards), "samples": samples, "problems": problems}


def print_verdict(report: dict[str, Any], dataset: str) -> None:
    print_problems(report["problems"])
    size = f"{counted(report['samples'], 'sample')} in {counted(report['shards'], 'shard')}"
    if report["ok"]:
        print(f"OK: {size}.")
    elif "lost" not in report:
        print(f"Damaged: {len(report['problems']):,} of {counted(report['shards'], 'file')}.")
    elif all(problem["file"] in (MANIFEST, UNFINISHED) for problem in report["problems"]):
        print(f"Not ready to read, but the {size} that are there are whole.")
    else:
        print(
            f"Damaged: {counted(len(report['problems']), 'problem')}, "
            f"{report['lost']:,} lost of {size}."
        )
        print(
            "Restore the files from a copy, or save the good samples with\n"
            f"  shardpipes repair {shlex.quote(redact(dataset))} --salvage NEW_FOLDER"
        )
