"""How well `shuffle_shards()` and `shuffle(10_000)` mix data that is sorted by class.

The order depends on the size of a sample and not on its bytes, so the files are sparse.
"""

from itertools import islice
from pathlib import Path

import numpy as np

import shardpipes as sp

from . import command, synthetic

CLASSES, BATCH, STEPS = 100, 256, 200
SAMPLE_BYTES = (100, 4_000, 55_000, 1_000_000)
RANKS = (1, 8, 64)


def sorted_data(data: Path, count: int, size: int) -> dict[str, Path]:
    def write(folder: Path) -> None:
        np.lib.format.open_memmap(folder / "x.npy", "w+", np.uint8, (count, size))
        np.save(folder / "label.npy", np.arange(count) * CLASSES // count)

    folder = synthetic.kept(data / f"sorted-{count}-{size}", write)
    return {name: folder / f"{name}.npy" for name in ("x", "label")}


def percent_mixed(sources: dict[str, Path], ranks: int) -> float:
    """The distinct classes in a batch of the first rank, against those of a true shuffle."""
    shards = sp.list_shards(sources).shuffle_shards().split_by_rank(rank=0, world_size=ranks)
    batches = shards.read_npy(fields=["label"]).shuffle(10_000).batch(BATCH, drop_last=True)
    found = np.mean([len(batch["label"].unique()) for batch in islice(batches, STEPS)])
    return round(100 * found / (CLASSES * (1 - (1 - 1 / CLASSES) ** BATCH)), 1)


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    count = 100_000 if options.quick else 1_000_000
    lines = [
        {"Bytes a sample": size, **{f"{n} ranks": percent_mixed(sources, n) for n in RANKS}}
        for size in SAMPLE_BYTES
        for sources in [sorted_data(options.data, count, size)]
    ]
    command.publish("mixing", {f"{count:,} samples, % of a true shuffle": lines}, options)


if __name__ == "__main__":
    main()
