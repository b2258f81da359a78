"""How well blocks and a buffer mix class-sorted photos, and what smaller blocks cost in reading.

Only labels are stored for the mixing, which depends on the block's length and not on its bytes.
The default length is the one that the reader gives a real dataset of 55 KB samples.
"""

import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import shardpipes as sp
from shardpipes.formats.paged import open_paged
from shardpipes.formats.registry import find_shards

from . import command, machine, page_cache, synthetic
from .isolated import isolated

CLASSES = 1000
BATCH = 256
STEPS = 500
BUFFERS = (1_000, 5_000, 10_000, 50_000, 200_000)


def distinct(batches: Any) -> float:
    return float(np.mean([len(np.unique(labels)) for labels in batches]))


def classes_a_batch(labels: Path, block: int, buffer: int, ranks: int) -> float:
    shards = sp.list_shards(labels).shuffle_shards(block=block)
    pipe = shards.split_by_rank(rank=0, world_size=ranks).split_by_worker().read_paged()
    pipe = pipe.shuffle(buffer).batch(BATCH, drop_last=True).limit_epoch(STEPS)
    return distinct(batch["episode"].numpy() for batch in pipe)


def cold_megabytes_a_second(folder: Path, block: int) -> float:
    def read() -> float:
        page_cache.drop(folder)
        start = time.perf_counter()
        pipe = sp.list_shards(folder).shuffle_shards(block=block).read_paged().shuffle(1000)
        count = sum(len(batch["blob"]) for batch in pipe.batch(BATCH))
        return count * synthetic.PHOTO_BYTES / (time.perf_counter() - start) / 1e6

    return isolated(read)


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    machine.pin()
    each, rounds = (100, 1) if options.quick else (1000, 3)
    labels = synthetic.frames(options.data, CLASSES * each, episode=each)
    photos = synthetic.blobs(options.data, 16 * each)
    default = isolated(lambda: open_paged(find_shards(photos)).block_size())
    blocks = sorted({1, 4, default, 64, 256, 1024})
    speeds = [[cold_megabytes_a_second(photos, block) for block in blocks] for _ in range(rounds)]

    order = np.random.default_rng(0).permutation(CLASSES * each) // each
    ideal = distinct(order[: len(order) // BATCH * BATCH].reshape(-1, BATCH))

    def share(block: int, buffer: int, ranks: int = 1) -> float:
        return round(100 * classes_a_batch(labels, block, buffer, ranks) / ideal, 1)

    example = [
        {"Ranks": ranks, "Block": default, "% of a permutation's": found, "90%": found >= 90}
        for ranks in (1, 8)
        for found in [share(default, 50_000, ranks)]
    ]
    trade = [
        {
            "Block": f"{block} (default)" if block == default else block,
            "Cold read, MB/s": round(median(speed)),
            **{f"shuffle({buffer:_})": f"{share(block, buffer)}%" for buffer in BUFFERS},
        }
        for block, speed in zip(blocks, zip(*speeds, strict=True), strict=True)
    ]
    title = f"Distinct classes in a batch of {BATCH}, where a true permutation gives {ideal:.1f}"
    command.publish("mixing", {title: example, "By block and buffer": trade}, options)


if __name__ == "__main__":
    main()
