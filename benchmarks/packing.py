"""Packing documents into rows of 8,192 tokens: the plan's cost, and tokens a second beside peers.

The peers are measured if they are installed: pip install datasets trl grain zephon
"""

import pickle
import struct
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import shardpipes as sp

from . import command, machine, synthetic
from .isolated import first_batch_seconds, isolated

LENGTH, BATCH = 8192, 8
RANKS, WORKERS = 8, 4  # of the machine whose memory is added up
Batches = Callable[[], Iterable[Any]]  # gives the ids of each batch of an epoch


def lengths_of(count: int, seed: int = 0) -> np.ndarray:
    """Like web text: a median of 600 tokens, a mean of 1,100, and 1% longer than a row."""
    return np.ceil(np.random.default_rng(seed).lognormal(np.log(600), 1.1, count)).astype("<i4")


def write_megatron(stem: Path, lengths: np.ndarray, sparse: bool) -> None:
    """Megatron's two files. Sparse tokens take no room on the disk."""
    ends, count = 2 * np.cumsum(lengths, dtype="<i8"), len(lengths)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    with open(f"{stem}.idx", "wb") as index, open(f"{stem}.bin", "wb") as tokens:
        index.writelines([head, lengths, ends - 2 * lengths, np.arange(count + 1)])
        tokens.truncate(ends[-1])
        if not sparse:
            np.random.default_rng(1).integers(1, 50_000, ends[-1] // 2, "u2").tofile(tokens)


def megatron(data: Path, count: int, sparse: bool) -> Path:
    folder = data / f"documents-{count}{'-sparse' * sparse}"
    return synthetic.kept(folder, lambda to: write_megatron(to / "web", lengths_of(count), sparse))


def rows_of(folder: Path, cache: str) -> sp.Pipe:
    shards = sp.list_shards(folder, cache_dir=cache).shuffle_shards().split_by_rank()
    return shards.split_by_worker().read_tokens().pack(LENGTH)


def chain(folder: Path, cache: str) -> sp.Pipe:
    return rows_of(folder, cache).shuffle(10_000).batch(BATCH)


def peak_bytes(fn: Callable[[], Any]) -> int:
    def traced() -> int:
        tracemalloc.start()
        fn()
        return tracemalloc.get_traced_memory()[1]

    return isolated(traced)


def planning(data: Path, count: int, rounds: int) -> dict[str, Any]:
    folder, seconds = megatron(data, count, sparse=True), []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=data) as cache:
            build = partial(chain, folder, cache)
            seconds.append([first_batch_seconds(build) for _ in ("planned", "cached")])
    with tempfile.TemporaryDirectory(dir=data) as cache:
        build = partial(rows_of, folder, cache)
        planner, other = peak_bytes(build), peak_bytes(build)
        rows, sent = isolated(lambda: len(build())), Path(cache, "pipe.pickle")
        isolated(lambda: sent.write_bytes(pickle.dumps(build())))
        worker = peak_bytes(lambda: pickle.loads(sent.read_bytes()))
        shared = sum(file.stat().st_size for file in Path(cache).rglob("*.made"))
    in_all = shared + planner + (RANKS - 1) * other + RANKS * WORKERS * worker
    return {
        "Documents": count,
        "First batch, s": median(first for first, _ in seconds),
        "With the plan cached, s": median(again for _, again in seconds),
        "Shared plan, bytes a document": shared / count,
        f"With the peaks of {RANKS} ranks of {WORKERS} workers": in_all / count,
        "Full, %": 100 * int(lengths_of(count).sum(dtype=int)) / (rows * LENGTH),
    }


def pieces(folder: Path) -> list[np.ndarray]:
    """The documents in memory, cut to fit a row: Grain and Zephon would refuse or drop the long."""
    documents = (sample["input_ids"].astype("i4") for sample in sp.open_dataset(folder))
    return [ids[at : at + LENGTH] for ids in documents for at in range(0, len(ids), LENGTH)]


def ours(folder: Path, cache: str) -> Batches:
    return lambda: (batch["input_ids"].numpy() for batch in chain(folder, cache))


def trl(folder: Path, cache: str, *, ahead: bool) -> Batches:
    import datasets
    import pyarrow as pa
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    datasets.disable_progress_bars()
    documents = datasets.Dataset(pa.table({"input_ids": pieces(folder)}))
    pack = partial(pack_dataset, documents, LENGTH, "bfd")
    packed, collate = pack() if ahead else None, DataCollatorForLanguageModeling(0)

    def batches() -> Iterator[Any]:
        rows = (packed or pack()).with_format("numpy")  # its fastest

        def listed(samples: list[dict[str, Any]]) -> Any:
            return collate([{**s, "seq_lengths": s["seq_lengths"].tolist()} for s in samples])

        for batch in DataLoader(rows, BATCH, shuffle=True, collate_fn=listed):
            yield batch["input_ids"].numpy()

    return batches


def grain(folder: Path, cache: str) -> Batches:
    import grain

    source = grain.MapDataset.source([{"ids": ids} for ids in pieces(folder)]).shuffle(seed=0)
    documents = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = grain.experimental.BestFitPackIterDataset(
        documents, length_struct={"ids": LENGTH}, num_packing_bins=128
    )
    return lambda: (batch["ids"] for batch in rows.batch(BATCH))


def zephon(folder: Path, cache: str) -> Batches:
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    shard = InMemoryShard([{"input_ids": ids} for ids in pieces(folder)])

    def batches() -> Iterator[Any]:
        work = StaticMixtureWorkSource([Dataset.from_dict("web", {0: shard})], {"web": 1.0}, 500)
        rows = Pipeline(work).pack_flat(LENGTH, num_bins=128, algorithm="best_fit", pad_token_id=0)
        for batch in rows.batch(BATCH):
            yield batch.to_training()["input_ids"].numpy()

    return batches


CONTENDERS = {
    "shardpipes": ("shardpipes", ours),
    "datasets with TRL": ("trl", partial(trl, ahead=False)),
    "datasets with TRL, packed beforehand": ("trl", partial(trl, ahead=True)),
    "Grain": ("grain", grain),
    "Zephon": ("zephon", zephon),
}


def epoch(batches: Batches) -> tuple[int, float, float]:
    """The tokens of one epoch without padding, and its seconds by the clock and of CPU."""
    began = time.perf_counter(), time.process_time()
    tokens = sum(np.count_nonzero(ids) for ids in batches())
    return int(tokens), time.perf_counter() - began[0], time.process_time() - began[1]


def throughput(data: Path, count: int, rounds: int, peers: bool) -> list[dict[str, Any]]:
    folder, total = megatron(data, count, sparse=False), int(lengths_of(count).sum())
    with tempfile.TemporaryDirectory(dir=data) as cache:
        ready = {
            name: prepare(folder, cache)
            for name, (package, prepare) in CONTENDERS.items()
            if name == "shardpipes" or (peers and find_spec(package))
        }
        runs = np.array([[epoch(batches) for batches in ready.values()] for _ in range(rounds)])
    tokens, by_clock, by_cpu = runs[..., 0], *(runs[..., 0] / runs[..., n] for n in (1, 2))
    return [
        {
            "Documents": count,
            "Loader": name,
            "Delivered, %": 100 * median(tokens[:, n]) / total,
            "Million tokens a second": median(by_clock[:, n]) / 1e6,
            "shardpipes is faster by": median(by_clock[:, 0] / by_clock[:, n]),
            "By CPU time": median(by_cpu[:, 0] / by_cpu[:, n]),
        }
        for n, name in enumerate(ready)
    ]


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    machine.pin()
    torch.set_num_threads(1)  # as in a worker
    planned, read, rounds = (100_000, 2000, 1) if options.quick else (10_000_000, 50_000, 3)
    plans = [planning(options.data, count, rounds) for count in (planned // 10, planned)]
    rates = [throughput(options.data, n, rounds, not options.quick) for n in (read // 10, read)]
    tables = {
        f"Best-fit packing to {LENGTH:,} tokens": plans,
        "One epoch of packed tokens, in one process": [line for lines in rates for line in lines],
    }
    command.publish("packing", tables, options)


if __name__ == "__main__":
    main()
