"""Check every byte of a paged dataset against its checksums.

It names each damaged page and its samples, and changes nothing. The exit code is 1 if the dataset
is damaged or unfinished.
"""

import argparse
import json
import shlex
from typing import Any

from .. import writing
from .._util.wording import counted
from ..formats.paged import MANIFEST, UNFINISHED
from ..storage.names import redact
from . import options
from .report import print_problems


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder, a URL or one .pages file")
    options.add_json(parser)
    options.add_storage(parser)


def run(args: argparse.Namespace) -> int:
    report = writing.verify(args.dataset, storage_options=args.storage_options)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_verdict(report, args.dataset)
    return 0 if report["ok"] else 1


def print_verdict(report: dict[str, Any], dataset: str) -> None:
    print_problems(report["problems"])
    size = f"{counted(report['samples'], 'sample')} in {counted(report['shards'], 'shard')}"
    if report["ok"]:
        print(f"OK: {size}.")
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
