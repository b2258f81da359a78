"""Index tar files, for exact splits, a known length and instant resume.

Each index is written beside its tar as NAME.tar.sp.idx; the tars do not change. The exit code is 1
if any of them cannot be indexed.
"""

import argparse

from tqdm import tqdm

from .._util.threads import ordered_map
from .._util.wording import counted
from ..errors import PipeError, UsageError
from ..formats.registry import find_shards, format_of
from ..formats.tar import index_tar
from ..storage import Shard
from . import options
from .report import note


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="tar files, folders, patterns or URLs")
    add("--dotted-keys", action="store_true", help="a key ends at the last dot, not the first")
    add(
        "--threads",
        type=options.at_least(1, 256),
        default=4,
        metavar="N",
        help="how many files to scan at once (default: 4)",
    )
    options.add_storage(parser)


def run(args: argparse.Namespace) -> int:
    def index(shard: Shard) -> int | PipeError | OSError:
        try:
            if (format := format_of(shard)) != "tar":
                why = f"{format} files need no index" if format else "it is not a tar file"
                raise UsageError(f"{shard.path}: {why}")
            return index_tar(
                shard, dotted_keys=args.dotted_keys, storage_options=args.storage_options
            )
        except (PipeError, OSError) as error:
            return error

    shards = find_shards(args.sources, storage={"storage_options": args.storage_options})
    counts = []
    results = ordered_map(index, shards, args.threads)
    for result in tqdm(results, "indexing", len(shards), unit=" files", disable=None):
        if isinstance(result, int):
            counts.append(result)
        else:
            note(f"shardpipes: error: {result}")
    print(
        f"Indexed {len(counts):,} of {counted(len(shards), 'file')}: "
        f"{counted(sum(counts), 'sample')}."
    )
    return 0 if len(counts) == len(shards) else 1
