"""The first batch after resuming at 99% of an epoch, and after many changes of the ranks."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from torch.utils.data import DataLoader

import shardpipes as sp

from . import command, machine, synthetic
from .contenders import ours
from .isolated import first_batch_seconds
from .workloads import CROP, workloads

WORLD_SIZES = [1024, 1000, 896, 1016] * 5 + [1024]


def compare(make_pipe: Callable[[], sp.Pipe], workers: int, rounds: int) -> dict[str, Any]:
    def loader(share: float) -> DataLoader:
        pipe = make_pipe()
        if share:
            # The last batch is spared, lest a small epoch resume with a short one.
            pipe.resume(3, min(int(share * len(pipe)), len(pipe) - 2))
        return DataLoader(pipe, batch_size=None, num_workers=workers)

    times = [[first_batch_seconds(partial(loader, at)) for at in (0, 0.99)] for _ in range(rounds)]
    ratios = [resumed / fresh for fresh, resumed in times]
    return {
        "Workers": workers,
        "Fresh, ms": round(1000 * median(fresh for fresh, _ in times)),
        "Resumed, ms": round(1000 * median(resumed for _, resumed in times)),
        "Ratio": median(ratios),
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
    }


def elastic(folder: Path, times: int | None, worlds: list[int]) -> dict[str, Any]:
    """Restore on each of `worlds` in turn, ten steps apart, all within one pass."""
    state, seconds = None, []
    for world in worlds:
        began = time.perf_counter()
        share = sp.list_shards(folder).shuffle_shards().split_by_rank(rank=1, world_size=world)
        samples = share.split_by_worker().read_paged().shuffle(50_000)
        pipe = (samples.repeat(times) if times else samples).batch(4).limit_epoch(5000)
        if state:
            pipe.restore(state)
        next(iter(pipe))
        seconds.append(time.perf_counter() - began)
        state = json.loads(json.dumps(pipe.checkpoint(0, (state["step"] if state else 0) + 10)))
    return {
        "Chain": f"with repeat({times})" if times else "plain",
        "Changes": len(worlds) - 1,
        "Median, ms": round(1000 * median(seconds[1:])),
        "Slowest, ms": round(1000 * max(seconds[1:])),
    }


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    machine.pin()
    workload = workloads(options.data, options.photos, options.quick)["photos"]
    write = partial(ours.write, workload, encode=True, workers=2)
    photos = synthetic.kept(workload.folder / "paged-encoded", write)
    count = 100_000 if options.quick else 100_000_000
    frames = synthetic.frames(options.data, count)
    crop = {"image": sp.RandomResizedCrop(CROP, flip=True)}
    pipes = {
        f"{workload.count:,} {'photos' if options.photos else 'drawn photos'}": lambda: (
            synthetic.chain(photos).shuffle(50_000).decode(crop).batch(16)
        ),
        f"{count:,} small samples": lambda: synthetic.chain(frames).shuffle(50_000).batch(256),
    }
    lines = [
        {"Data": name, **compare(make_pipe, workers, 1 if options.quick else 5)}
        for name, make_pipe in pipes.items()
        for workers in (0, 2)
    ]
    worlds = [8, 7, 8] if options.quick else WORLD_SIZES
    changes = [elastic(frames, times, worlds) for times in (None, 2)]
    tables = {
        "First batch after resuming at 99%": lines,
        f"First batch after each change among {max(worlds):,} ranks": changes,
    }
    command.publish("resume", tables, options)


if __name__ == "__main__":
    main()
