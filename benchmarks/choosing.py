"""How long choosing takes while the chain is built, and what a chosen sample then costs."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import shardpipes as sp

from . import command, machine, synthetic
from .isolated import isolated

CLASSES = 1000
BATCH = 1024
Choice = Callable[[sp.Pipe], sp.Pipe]


def labelled(data: Path, count: int) -> Path:
    """Each sample's number, and an int64 label. Low labels are the more common."""

    def write(folder: Path) -> None:
        shares = np.random.default_rng(0).random(count, np.float32)
        labels = (shares**2 * CLASSES).astype(np.int64)
        sp.write_paged({"number": np.arange(count, dtype=np.int32), "label": labels}, folder)

    return synthetic.kept(data / f"labelled-{count}", write)


def where(pipe: sp.Pipe) -> sp.Pipe:
    return pipe.where(lambda columns: columns["label"] < CLASSES // 4, fields=["label"])


def measure(folder: Path, choice: Choice, batches: int) -> tuple[float, float, float]:
    """Seconds and CPU seconds from the listing to the chosen pipe, and CPU seconds a sample."""
    began, cpu = time.perf_counter(), time.process_time()
    pipe = choice(synthetic.chain(folder))
    built = time.perf_counter() - began, time.process_time() - cpu
    items = iter(pipe.shuffle(50_000).batch(BATCH))
    next(items)
    cpu = time.process_time()
    samples = sum(len(batch["label"]) for batch in islice(items, batches))
    return *built, (time.process_time() - cpu) / samples


def lines(
    folder: Path, count: int, choices: dict[str, Choice], rounds: int
) -> list[dict[str, Any]]:
    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in choices}
    for _ in range(rounds):
        for name, choice in choices.items():
            runs[name].append(isolated(partial(measure, folder, choice, 2000)))
    medians = {name: list(map(median, zip(*each, strict=True))) for name, each in runs.items()}
    return [
        {
            "Samples": count,
            "Stage": name,
            "Built in, s": seconds,
            "CPU, s": cpu,
            "CPU a sample, ns": round(1e9 * each),
            "Against the whole": each / medians["none"][2],
        }
        for name, (seconds, cpu, each) in medians.items()
    ]


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    machine.pin()
    count, rounds = (1_000_000, 1) if options.quick else (100_000_000, 3)
    choices: dict[str, Choice] = {"none": lambda pipe: pipe, "where": where}
    others: dict[str, Choice] = {
        "random_split": lambda pipe: pipe.random_split([0.9, 0.1])[0],
        "balance": lambda pipe: pipe.balance("label"),
    }
    table = lines(labelled(options.data, count // 10), count // 10, choices | others, rounds)
    table += lines(labelled(options.data, count), count, choices, rounds)
    command.publish("choosing", {"Choosing by a label": table}, options)


if __name__ == "__main__":
    main()
