"""Rebuild a paged dataset's manifest, or salvage its good samples.

Without --salvage, a missing or damaged manifest is rebuilt from the shards, and the exit code is 1
if damage remains. With it, the dataset stays as it is, and every sample that is whole is copied.
"""

import argparse
import json

from .. import writing
from .._util.wording import counted
from ..errors import UsageError
from ..formats.paged import MANIFEST
from ..storage.folder import open_folder
from . import options
from .report import print_problems
from .verify import print_verdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or a URL")
    parser.add_argument("--salvage", metavar="OUT", help="write the good samples as a new dataset")
    options.add_json(parser)
    options.add_storage(parser)


def run(args: argparse.Namespace) -> int:
    if args.salvage and open_folder(args.salvage, args.storage_options).read(MANIFEST):
        raise UsageError("--salvage needs a new folder, and that one holds a dataset")
    report = writing.repair(args.dataset, args.salvage, storage_options=args.storage_options)
    if args.json:
        print(json.dumps(report, indent=2))
    elif args.salvage:
        print_problems(report["problems"])
        print(
            f"Saved {counted(report['salvaged'], 'sample')} of {report['samples']:,} "
            f"in {args.salvage}."
        )
    else:
        print("Rebuilt the manifest." if report["rebuilt"] else "The manifest needs no repair.")
        print_verdict(report, args.dataset)
    return 0 if report["ok"] or args.salvage else 1
