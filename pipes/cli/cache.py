"""Show what this machine's cache holds, or clear it.

Running jobs are not harmed by --clear: what they have in use stays, and they fetch or unpack the
rest again.
"""

import argparse
import json

from tqdm import tqdm

from .._util.wording import counted
from ..errors import PipeError
from ..storage.cache.stores import evict_stores, stores
from ..storage.settings import settings_from
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", metavar="FOLDER", help="as given to list_shards")
    parser.add_argument("--clear", action="store_true", help="delete all that is not in use")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    cache = settings_from({"cache_dir": args.cache_dir}).cache()
    if cache.problem:
        raise PipeError(cache.problem)
    cleared = cache.clear() + evict_stores(cache, 0) if args.clear else 0
    held = cache.contents()
    if sizes := [size for _, size, _ in stores(cache)]:
        held["results of cache()"] = {"files": len(sizes), "bytes": sum(sizes)}
    total = sum(kind["bytes"] for kind in held.values())
    if args.json:
        facts = {"folder": cache.root, "limit": cache.limit, "bytes": total, "cleared": cleared}
        print(json.dumps({**facts, "kinds": held}, indent=2))
        return 0
    if args.clear:
        print(f"Cleared {_size(cleared)}.")
    print(f"{cache.root} holds {_size(total)}, and may hold {_size(cache.limit)}.")
    for name, kind in held.items():
        print(f"  {name}: {_size(kind['bytes'])} in {counted(kind['files'], 'file')}")
    return 0


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B") if count else "nothing"
