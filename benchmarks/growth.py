"""What a table costs at ten times the size, and the memory of planning from one of its columns."""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardpipes as sp

from . import command, machine, synthetic
from .isolated import isolated

PLANS: dict[str, Callable[[sp.Pipe], Any]] = {
    "random_split": lambda rows: rows.random_split([0.9, 0.1]),
    "random_split(stratify=)": lambda rows: rows.random_split([0.9, 0.1], stratify="label"),
    "balance": lambda rows: rows.balance("label"),
    "bucket": lambda rows: rows.bucket("length", max_tokens=8192),
}


def record_batches(folder: Path, count: int) -> None:
    names = pa.array(["a", "b"] * 10 * count).dictionary_encode()
    table = pa.table({"x": np.arange(20 * count), "name": names})
    with pa.ipc.new_stream(folder / "0.arrow", table.schema) as writer:
        writer.write_table(table, 20)


def row_groups(folder: Path, count: int) -> None:
    table = pa.table({f"c{n}": np.arange(20 * count) for n in range(20)})
    pq.write_table(table, folder / "0.parquet", row_group_size=20)


def number_columns(folder: Path, count: int) -> None:
    pq.write_table(pa.table({f"c{n}": np.arange(200) for n in range(count)}), folder / "0.parquet")


def text_columns(folder: Path, count: int) -> None:
    pq.write_table(pa.table({f"c{n}": ["a"] * 200 for n in range(count)}), folder / "0.parquet")


def document_tokens(folder: Path, count: int) -> None:
    (folder / "0.jsonl").write_text(f"{json.dumps({'input_ids': list(range(count))})}\n" * 5)


SHAPES = {record_batches: 200, row_groups: 200, number_columns: 1000, text_columns: 100}
SHAPES[document_tokens] = 20_000


def first_epoch(folder: Path) -> float:
    """The CPU seconds from the listing to the end of a shuffled epoch, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.process_time()
        pipe = sp.list_shards(folder, cache_dir=cache).shuffle_shards().read()
        for _ in (pipe.pack(512) if (folder / "0.jsonl").exists() else pipe).batch(100):
            pass
        return time.process_time() - start


def growth(data: Path, write: Callable[[Path, int], None], count: int) -> dict[str, Any]:
    def seconds(size: int) -> float:
        folder = synthetic.kept(data / f"{write.__name__}-{size}", lambda out: write(out, size))
        return isolated(lambda: min(first_epoch(folder) for _ in range(2)))

    usual, large = seconds(count), seconds(10 * count)
    line = {"Of": write.__name__.replace("_", " "), "Count": count, "CPU, s": usual}
    return line | {"At ten times, s": large, "Ratio": large / usual}


def planning(data: Path, count: int) -> list[dict[str, Any]]:
    """Each plan is made by one process, and then by another that finds it in the cache."""

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        columns = {"label": rng.integers(0, 1000, count), "length": rng.integers(1, 2000, count)}
        pq.write_table(pa.table(columns), folder / "0.parquet")

    def measure(plan: Callable[[sp.Pipe], Any], cache: str) -> tuple[float, float]:
        rows = sp.list_shards(folder, cache_dir=cache).read_parquet()
        tracemalloc.start()
        start = time.process_time()
        plan(rows)
        return tracemalloc.get_traced_memory()[1] / count, time.process_time() - start

    folder, lines = synthetic.kept(data / f"planned-{count}", write), []
    for name, plan in PLANS.items():
        with tempfile.TemporaryDirectory() as cache:
            first, second = (isolated(partial(measure, plan, cache)) for _ in range(2))
        titles = ("Peak, bytes a row", "CPU, s", "In the next process, bytes a row", "Its CPU, s")
        lines.append(
            {"Rows": count, "Stage": name, **dict(zip(titles, first + second, strict=True))}
        )
    return lines


def main() -> None:
    options = command.parser(__spec__.name, __doc__).parse_args()
    machine.pin()
    part, counts = (10, [200_000]) if options.quick else (1, [2_000_000, 20_000_000])
    tables = {
        "A first epoch": [growth(options.data, write, n // part) for write, n in SHAPES.items()],
        "Planning": [line for count in counts for line in planning(options.data, count)],
    }
    command.publish("growth", tables, options)


if __name__ == "__main__":
    main()
