"""The CPU time of ordinary jobs: plain code's over ours. Above 1, we win."""

import argparse
import cProfile
import gc
import pstats
import time
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import shardpipes as sp

from .. import command, machine
from ..workloads import photo_files
from . import media, others, samples, tables, writing  # noqa: F401  (they fill JOBS)
from .job import JOBS, Contenders, Epoch, Inputs

OURS = ("DataLoader", "pipe.loader()")


def parse() -> argparse.Namespace:
    parser = command.parser(__spec__.parent, __doc__)
    add = parser.add_argument
    add("--only", metavar="JOB,...", type=job_names, default=list(JOBS), help=" ".join(JOBS))
    add("--rounds", type=int, metavar="N", default=3)
    add("--profile", action="store_true", help="print where our time goes")
    return parser.parse_args()


def job_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in JOBS]:
        raise argparse.ArgumentTypeError(f"no job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    return text.split(",")


def epochs_of(contenders: Contenders) -> dict[str, Epoch]:
    epochs, ours = {"plain": contenders.plain}, contenders.ours
    if not isinstance(ours, sp.Pipe):
        return epochs | {OURS[0]: ours}
    loaders = DataLoader(ours, batch_size=None), ours.loader()
    return epochs | {name: loader.__iter__ for name, loader in zip(OURS, loaders, strict=True)}


def check(name: str, epochs: dict[str, Epoch]) -> None:
    """Run one epoch of each, which also warms the caches, and compare their labels."""
    labels = [
        sorted(n for batch in epoch() for n in np.ravel(batch["label"]).tolist())
        for epoch in epochs.values()
    ]
    if not labels[0] or any(each != labels[0] for each in labels):
        raise SystemExit(f"{name}: the contenders deliver different samples")


def cpu_seconds(epoch: Epoch) -> float:
    start = time.process_time()
    for _ in epoch():
        pass
    return time.process_time() - start


def measure(name: str, inputs: Inputs, options: argparse.Namespace) -> dict[str, Any]:
    epochs = epochs_of(JOBS[name].build(inputs))
    check(name, epochs)
    gc.freeze()  # or a collection's cost, which is that of the imports, falls on any contender
    rounds = [
        {who: cpu_seconds(epoch) for who, epoch in epochs.items()} for _ in range(options.rounds)
    ]
    gc.unfreeze()
    if options.profile:
        (profile := cProfile.Profile()).runcall(cpu_seconds, epochs[OURS[0]])
        pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(18)
    line = {"Job": name, "Against": JOBS[name].against, "Samples": inputs.count}
    line["Its CPU µs a sample"] = 1e6 * median(each["plain"] for each in rounds) / inputs.count
    for who in OURS:
        ratios = sorted(each["plain"] / each[who] for each in rounds if who in each)
        line[who] = f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})" if ratios else ""
    return line


def main() -> None:
    options = parse()
    machine.pin()
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count against plain code
    photos = photo_files(options.data, options.photos)
    lines = [
        measure(name, Inputs(options.data, JOBS[name].count * times, photos), options)
        for name in options.only
        for times in ([1] if options.quick else [1, 10])
    ]
    command.publish("jobs", {"Ordinary jobs": lines}, options)


if __name__ == "__main__":
    main()
