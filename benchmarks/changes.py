"""A restore after a shard is lost, one is added and documents are dropped; and the cost of keep=.

The token files are sparse, so they take room only for their indexes: 20 bytes a document.
"""

import json
import shutil
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import shardpipes as sp

from . import command, machine, synthetic
from .isolated import isolated
from .packing import BATCH, LENGTH, lengths_of, write_megatron

FILES, DROPPED, USED = 100, 10, 0.75
RANKS_BEFORE, RANKS_AFTER = 64, 48


def corpus(data: Path, count: int) -> list[Path]:
    """`FILES` files that hold `count` documents, and one more."""

    def write(folder: Path) -> None:
        for number in range(FILES + 1):
            write_megatron(folder / f"{number:03}", lengths_of(count // FILES, number), sparse=True)

    return sorted(synthetic.kept(data / f"corpus-{count}", write).glob("*.bin"))


def chain(files: list[Path], cache: Path, count: int, packed: bool, changed: bool) -> sp.Pipe:
    files = [*files[:7], *files[8:]] if changed else files[:-1]
    shards = sp.list_shards(files, cache_dir=cache).shuffle_shards()
    pipe = shards.split_by_rank(rank=0, world_size=RANKS_AFTER if changed else RANKS_BEFORE)
    pipe = pipe.split_by_worker().read_tokens()
    if changed:
        mask = np.ones(count, bool)
        mask[np.random.default_rng(0).integers(0, count, DROPPED)] = False
        pipe = pipe.select(mask)
    pipe = (pipe.pack(LENGTH) if packed else pipe).shuffle(10_000)
    return pipe.batch(BATCH).allow_changes()


def first_batch(build: Callable[[], sp.Pipe], state: Any, traced: bool = False) -> dict[str, Any]:
    """Time building the chain, and then the restore and the first batch, in a new process."""

    def run() -> dict[str, Any]:
        start = time.perf_counter()
        pipe, built = build(), time.perf_counter()
        if traced:
            tracemalloc.start()
        pipe.restore(state)
        next(iter(pipe))
        end, peak = time.perf_counter(), tracemalloc.get_traced_memory()[1]
        later = pipe.checkpoint(0, state["step"] + 1)
        return {"built": built - start, "restored": end - built, "peak": peak, "later": later}

    return isolated(run)


def restoring(data: Path, count: int, packed: bool, rounds: int) -> dict[str, Any]:
    files, cache = corpus(data, count), data / f"corpus-{count}-cache"
    before, after = (partial(chain, files, cache, count, packed, each) for each in (False, True))

    def saved() -> dict[str, Any]:
        return (pipe := before()).checkpoint(0, int(USED * len(pipe)))

    state, runs = isolated(saved), []
    kept = set(cache.rglob("*"))
    for _ in range(rounds):  # the cache has the plan of the old data, and none of the new
        for path in set(cache.rglob("*")) - kept:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(True)
        runs.append(first_batch(after, state))
    return {
        "Documents": count,
        "Items": "packed rows" if packed else "documents",
        "First batch, s": median(run["built"] + run["restored"] for run in runs),
        "Of that, building the chain": median(run["built"] for run in runs),
        "Restore's peak, bytes a document": first_batch(after, state, True)["peak"] / count,
        "Checkpoint, bytes": len(json.dumps(state)),
        "A later one": len(json.dumps(runs[0]["later"])),
    }


def keeping(data: Path, count: int, rounds: int) -> list[dict[str, Any]]:
    def write(folder: Path) -> None:
        documents = (
            {"input_ids": np.ones(n, "u2"), "id": number, "weight": np.ones(n, "f4")}
            for number, n in enumerate(lengths_of(count))
        )
        sp.write_paged(documents, folder / "data")

    def seconds(keep: list[str]) -> float:
        start = time.perf_counter()
        rows = sp.list_shards(folder / "data").shuffle_shards().read_paged().pack(LENGTH, keep=keep)
        for _ in rows.shuffle(10_000).batch(BATCH):
            pass
        return time.perf_counter() - start

    folder, choices = synthetic.kept(data / f"kept-{count}", write), [[], ["id"], ["weight"]]
    times = np.array([list(map(seconds, choices)) for _ in range(rounds + 1)])[1:]
    return [
        {"Documents": count, "keep": name, "Times plain packing": median(times[:, n] / times[:, 0])}
        for n, name in enumerate(["an id for each document", "a float32 for each token"], 1)
    ]


def main() -> None:
    parser = command.parser(__spec__.name, __doc__)
    parser.add_argument("--documents", type=int, nargs="*", default=[10_000_000, 100_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    machine.pin()
    torch.set_num_threads(1)  # as in a worker
    counts, rounds = ([100_000], 1) if options.quick else (options.documents, options.rounds)
    restores = [restoring(options.data, n, p, rounds) for n in counts for p in (True, False)]
    sizes = [1000] if options.quick else [5000, 50_000]
    tables = {
        "A restore after a change of the data": restores,
        "The cost of keep=": [
            line for n in sizes for line in keeping(options.data, n, 2 * rounds + 1)
        ],
    }
    command.publish("changes", {title: lines for title, lines in tables.items() if lines}, options)


if __name__ == "__main__":
    main()
