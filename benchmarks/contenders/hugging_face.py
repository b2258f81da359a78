"""Hugging Face's `datasets`, which also writes all Parquet files here, and a loop over pyarrow."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from ..workloads import Epochs, Workload
from .plain import photo_decoder, worker_options

OLDER = ["datasets==3.6.0", "pyarrow==20.0.0", "pillow"]
_GROUP_BYTES = 100_000_000
_WRITE = """
import sys, datasets
source, folder, files, rows = *sys.argv[1:3], *map(int, sys.argv[3:])
data = datasets.Dataset.from_file(source)
for number in range(files):
    data.shard(files, number).to_parquet(f"{folder}/train-{number:05}.parquet", rows or None)
"""


def write(workload: Workload, folder: Path, *, older: bool = False, large: bool = False) -> None:
    """By this `datasets`, or by an older one in its own environment: Snappy, in small row groups.

    `large` asks the older one for a single row group in each file.
    """
    table, source = _table(workload), folder / "source.arrow"
    with pa.ipc.new_stream(source, table.schema) as writer:
        writer.write_table(table)
    files = 2 * math.ceil(table.nbytes / (2.5 * _GROUP_BYTES))  # the same number for each worker
    python = [sys.executable]
    if older:
        packages = [f"--with={name}" for name in OLDER]
        python = ["uv", "run", "--isolated", "--no-project", "-p", *python, *packages, "python"]
    arguments = map(str, (source, folder, files, workload.count * large))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([*python, "-c", _WRITE, *arguments], check=True, env=os.environ | {"PATH": path})
    source.unlink()


def _table(workload: Workload) -> pa.Table:
    if workload.arrays:
        return pa.table(workload.mapped)
    if not workload.photos:
        return pa.Table.from_pylist(list(workload))
    rows = [{**row, "image": {"bytes": row["image"], "path": None}} for row in workload]
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    return pa.Table.from_pylist(rows, features.arrow_schema)


def load(
    workload: Workload,
    folder: Path,
    *,
    streaming: bool,
    workers: int = 0,
    decoder: str = "",
    arrow: bool = False,
) -> Epochs:
    """With `arrow`, its shuffle buffer makes no Python object for a row."""
    files, cache = sorted(map(str, folder.iterdir())), str(folder.parent / "datasets-cache")
    data = datasets.Dataset.from_parquet(files, cache_dir=cache, streaming=streaming)
    if streaming:
        # By default it joins up to ten files into one shard, which leaves other workers idle.
        data = data.shuffle(seed=0, buffer_size=workload.peer_buffer, max_buffer_input_shards=1)
    if arrow:
        tables = data.with_format("arrow")
        return lambda: (batch.to_pydict() for batch in tables.iter(workload.batch))
    options = worker_options(workers)
    if workload.photos:
        data, crop = data.cast_column("image", datasets.Image(decode=False)), photo_decoder(decoder)
        options["collate_fn"] = lambda rows: {
            "image": torch.stack([crop(row["image"]["bytes"]) for row in rows]),
            "label": torch.tensor([row["label"] for row in rows]),
        }
    loader = DataLoader(data, workload.batch, shuffle=not streaming, **options)
    return lambda: loader


def pyarrow_loop(workload: Workload, folder: Path, *, threads: bool) -> Epochs:
    """Row groups in random order, joined until they fill the buffer, and shuffled in it."""
    files, rng = [pq.ParquetFile(path) for path in folder.iterdir()], np.random.default_rng(0)
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]

    def batches(rows: pa.Table) -> Iterator[dict[str, Any]]:
        columns = {name: rows[name].to_numpy() for name in rows.column_names}
        order = rng.permutation(len(rows))
        for chosen in np.split(order, range(workload.batch, len(rows), workload.batch)):
            yield {name: torch.from_numpy(c.take(chosen)) for name, c in columns.items()}

    def epoch() -> Iterator[dict[str, Any]]:
        held, count = [], 0
        for done, index in enumerate(rng.permutation(len(groups)), 1):
            file, number = groups[index]
            held.append(file.read_row_group(number, use_threads=threads))
            count += len(held[-1])
            if count >= workload.buffer or done == len(groups):
                yield from batches(pa.concat_tables(held))
                held, count = [], 0

    return epoch
