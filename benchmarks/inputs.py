"""What a mix of many inputs costs, and what a rank with lanes fetches from object storage."""

import itertools
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import shardpipes as sp

from . import command, synthetic

BATCH, RANKS, LANES = 256, 8, 64


def records(data: Path, count: int, width: int) -> Path:
    def write(folder: Path) -> None:
        sp.write_paged({"x": np.ones((count, width), np.uint8), "y": np.arange(count)}, folder)

    return synthetic.kept(data / f"rows-{count}-{width}", write)


def mixes(folder: Path, counts: list[int], batches: int, rounds: int) -> list[dict[str, Any]]:
    """CPU time from `iter()` on, so that planning ahead counts. Each input is opened by itself."""

    def build(count: int) -> sp.Pipe:
        shards = sp.list_shards(folder).shuffle_shards()
        pipes = [shards.read_paged().shuffle(1000) for _ in range(count)]
        return (sp.mix(pipes) if count > 1 else pipes[0]).repeat().batch(BATCH)

    def cost(pipe: sp.Pipe) -> float:
        began = time.process_time()
        done = sum(1 for _ in itertools.islice(pipe, batches))
        return (time.process_time() - began) / done

    pipes = list(map(build, [1, *counts]))
    times = np.array([list(map(cost, pipes)) for _ in range(rounds)])
    return [
        {
            "Inputs": count,
            "Batches": batches,
            "CPU a batch, µs": round(1e6 * median(own)),
            "Times one input": median(ratios := own / times[:, 0]),
            "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        }
        for count, own in zip([1, *counts], times.T, strict=True)
    ]


def fetched(folder: Path, count: int, width: int) -> dict[str, Any]:
    """The bytes that a server sends to one rank with an empty cache, in one epoch."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.servers import file_server

    share = sum(shard.size for shard in sp.list_shards(folder)) / RANKS
    with file_server(folder.parent) as server, tempfile.TemporaryDirectory() as cache:
        shards = sp.list_shards(f"{server.url}/{folder.name}", cache_dir=cache).shuffle_shards()
        own = shards.split_by_rank(lanes=LANES, rank=3, world_size=RANKS).split_by_worker()
        for _ in own.read_paged().shuffle(50_000).batch(BATCH):
            pass
        return {
            "Samples": count,
            "Bytes a sample": width,
            "Share, MB": share / 1e6,
            "Times its share": server.fetched() / share,
        }


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    torch.set_num_threads(1)
    small = records(options.data, 30_000, 128)
    counts, sizes, rounds = ([2, 50], [50], 1) if options.quick else ([2, 50, 500], [4000, 1000], 3)
    totals = [10**7] if options.quick else [10**9, 10**8]
    shapes = [(total // width, width) for width in (1000, 100_000) for total in totals]
    tables = {
        "A mix of small records": [
            line for batches in sizes for line in mixes(small, counts, batches, rounds)
        ],
        f"One of {RANKS} ranks with lanes={LANES}, from object storage": [
            fetched(records(options.data, *shape), *shape) for shape in shapes
        ],
    }
    command.publish("inputs", tables, options)


if __name__ == "__main__":
    main()
