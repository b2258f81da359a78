"""Patches, windows and augmentation of volumes, by CPU time; a plate on a mount; memory.

The plate needs a C compiler, fuse3 and libfuse3-dev.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import shardpipes as sp

from .. import command
from ..isolated import first_batch_seconds, isolated, over_tree, rollup
from . import augmenting, data, reading
from .reading import CACHED, OURS, Contenders

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.mount import mounted

Table = list[dict[str, Any]]
PARTS = ("blosc", "plain", "windows", "augment", "plate", "memory")


def milliseconds(contender: Callable[[], int]) -> float:
    """CPU time for an item, on one core. tensorstore cannot be forked once it has run."""

    def timed() -> float:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        start = time.process_time()
        count = contender()
        return 1000 * (time.process_time() - start) / count

    return isolated(timed)


def race(name: str, contenders: Contenders, rounds: int) -> dict[str, Any]:
    gc.freeze()
    times = [{who: milliseconds(run) for who, run in contenders.items()} for _ in range(rounds)]
    typical = {who: median(each[who] for each in times) for who in contenders}
    line: dict[str, Any] = {"Job": name, "Ours, ms": typical[OURS]}
    if peers := [who for who in contenders if who not in (OURS, CACHED)]:
        best = min(peers, key=typical.__getitem__)
        line["Faster by"] = median(each[best] / each[OURS] for each in times)
        line["Peers, ms"] = ", ".join(
            f"{who} {typical[who]:.3g}" for who in contenders if who != OURS
        )
    print(line, file=sys.stderr)
    return line


def jobs(part: str, folder: Path, quick: bool) -> Iterator[tuple[str, Contenders]]:
    side = 32 if quick else 256
    size = (16, side, side)

    def patches(codec: str, width: int, chunks: str, volumes: int, count: int) -> Any:
        shape = (32, width * side, width * side)
        layout = {"a volume": shape, "a plane": (1, *shape[1:]), "a patch": size}[chunks]
        found = reading.patches(folder, codec, shape, layout, size, volumes, count)
        isolated(partial(reading.check, data.stack(folder, codec, shape, layout, volumes), size))
        return f"{codec}, chunks of {chunks}, {count} of each volume", found

    if part == "blosc":
        yield from (patches("Blosc zstd", 8, c, 96, 1) for c in ("a volume", "a plane", "a patch"))
        yield from (patches("Blosc lz4", 8, chunks, 96, 1) for chunks in ("a plane", "a patch"))
    elif part == "plain":
        for codec in ("zstd", "gzip"):
            yield patches(codec, 4, "a volume", 8, 1)
            yield patches(codec, 4, "a patch", 8, 1)
            yield patches(codec, 4, "a volume", 8, 16)
            yield patches(codec, 4, "a patch", 8, 16)
    elif part == "windows":
        yield "Zarr, windows of 8 times", reading.weather(folder, 128, 128 * side, 8)
        for compression in ("gzip", None):
            name = f"HDF5 episodes, {compression or 'uncompressed'}, windows of 16"
            yield name, reading.episodes(folder, side // 2, compression, 16)
    else:
        for planar, name in [(False, "About three axes"), (True, "Within planes")]:
            yield name, augmenting.contenders(side // 2, planar, quick)


def plate(folder: Path, quick: bool) -> Table:
    positions = 300 if quick else 10_000
    source = data.plate(folder, positions)
    with tempfile.TemporaryDirectory() as cache, mounted(source, latency_us=1000) as mount:

        def pipe() -> sp.Pipe:
            shards = sp.list_shards(mount.path, cache_dir=cache).shuffle_shards()
            return shards.read_zarr(patch=(16, 128, 128)).shuffle(1000).batch(4)

        first, *later = (first_batch_seconds(pipe) for _ in range(4))
    return [{"Positions": positions, "First run, s": first, "Later runs, s": median(later)}]


def anonymous_bytes(fn: Callable[[], Any]) -> int:
    """The peak beyond the imports. Mapped pages of the cache's files belong to the page cache."""

    def size(process: psutil.Process) -> int:
        return rollup(process).get("Anonymous", 0)

    seen = [imports := size(psutil.Process())]
    isolated(fn, lambda pid: seen.extend(over_tree(pid, size)))
    return max(seen) - imports


def memory(folder: Path, quick: bool) -> Table:
    side = 256 if quick else 2048
    shape, lines = (60, side, side), []
    for codec in ("Blosc zstd", "zstd", "gzip"):
        path, line = data.stack(folder, codec, shape, shape, 2), {"Codec": codec}
        for count, cache_bytes in [(1, 0), (16, None)]:
            patch = sp.Patch((16, 256, 256), count=count)
            most = anonymous_bytes(partial(reading.ours, path, 2 * count, cache_bytes, patch=patch))
            line[f"{count} of each volume, MB"] = round(most / 1e6)
        lines.append(line)
    return lines


def main() -> None:
    parser = command.parser(__spec__.parent, __doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, metavar="N", default=3)
    options: argparse.Namespace = parser.parse_args()
    tables, rounds = {}, 1 if options.quick else options.rounds
    for part in options.only:
        if part in ("plate", "memory"):
            tables[part] = {"plate": plate, "memory": memory}[part](options.data, options.quick)
        else:
            found = jobs(part, options.data, options.quick)
            tables[part] = [race(name, contenders, rounds) for name, contenders in found]
    command.publish("volumes", tables, options)


if __name__ == "__main__":
    main()
