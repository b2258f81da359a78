"""Parquet files written by `datasets`: photos, numeric columns, text rows, and memory."""

import importlib.util
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.core import chunked

from . import command, machine, synthetic
from .contenders.plain import photo_decoder
from .isolated import isolated, over_tree, rollup
from .workloads import CROP, Epochs, Workload, workloads

FILES = 4
NUMBERS_BATCH, TEXT_BATCH = 8192, 256
Field = dict[str, list[Callable[[], Epochs]]]
"""Each contender's settings."""


def write(data: datasets.Dataset, folder: Path, files: int = FILES, older: int = 0) -> None:
    """In the current layout, or in the older one with row groups of `older` rows."""
    for number in range(files):
        part, path = data.shard(files, number), folder / f"train-{number:05}.parquet"
        if older:
            pq.write_table(part.with_format("arrow")[:], path, row_group_size=older)
        else:
            part.to_parquet(path)


def photos(workload: Workload) -> datasets.Dataset:
    rows = [{**row, "image": {"bytes": row["image"], "path": None}} for row in workload]
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    return datasets.Dataset.from_list(rows, features)


def numbers(rows: int, columns: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"x{number}": rng.random(rows, np.float32) for number in range(columns)}


def table(rows: int, columns: int) -> datasets.Dataset:
    return datasets.Dataset(pa.table(numbers(rows, columns)), fingerprint="numbers")


def texts(rows: int) -> datasets.Dataset:
    rng = np.random.default_rng(0)
    words = " ".join(f"{word:x}" for word in rng.zipf(1.2, 1 << 20) % 100_000)
    cuts = zip(
        rng.integers(len(words) - 4000, size=rows), rng.integers(4000, size=rows), strict=True
    )
    return datasets.Dataset.from_dict(
        {"text": [words[at : at + n] for at, n in cuts], "id": range(rows)}
    )


def ours(
    folder: Path, buffer: int, batch: int, workers: int = 0, decode: Any = None, cache: Any = None
) -> Epochs:
    shards = sp.list_shards(folder, cache_dir=cache).shuffle_shards().split_by_rank()
    reader = "paged" if "paged" in folder.name else "parquet"
    pipe = shards.split_by_worker().read(reader).shuffle(buffer)
    pipe = (pipe.decode(decode) if decode else pipe).batch(batch)
    loader = pipe.loader(workers) if workers else pipe.loader()
    return lambda: loader


def hugging_face(folder: Path, streaming: bool, buffer: int = 1000) -> Any:
    files = sorted(map(str, folder.iterdir()))
    cache = str(folder.parent / "datasets-cache")
    data = datasets.Dataset.from_parquet(files, cache_dir=cache, streaming=streaming)
    if not streaming:
        return data
    # By default it joins up to ten files into one shard, which leaves other workers idle.
    return data.shuffle(seed=0, buffer_size=buffer, max_buffer_input_shards=1)


def hugging_face_photos(folder: Path, batch: int, streaming: bool, decoder: str) -> Epochs:
    crop = photo_decoder(decoder)
    data = hugging_face(folder, streaming).cast_column("image", datasets.Image(decode=False))

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        images = torch.stack([crop(row["image"]["bytes"]) for row in rows])
        return {"image": images, "label": torch.tensor([row["label"] for row in rows])}

    options = {"num_workers": 2, "persistent_workers": True, "shuffle": not streaming}
    loader = DataLoader(data, batch, collate_fn=collate, **options)
    return lambda: loader


def hugging_face_texts(folder: Path, workers: int, arrow: bool) -> Epochs:
    data = hugging_face(folder, True, 10_000)
    if arrow:  # Its shuffle buffer then makes no Python object for a row.
        rows = data.with_format("arrow")
        return lambda: (batch.to_pydict() for batch in rows.iter(TEXT_BATCH))
    loader = DataLoader(data, TEXT_BATCH, num_workers=workers, persistent_workers=bool(workers))
    return lambda: loader


def pyarrow_loop(folder: Path, buffer: int, threads: bool) -> Epochs:
    """Row groups in random order, joined until they fill the buffer, and shuffled in it."""
    files, rng = [pq.ParquetFile(path) for path in folder.iterdir()], np.random.default_rng(0)
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]

    def epoch() -> Iterator[dict[str, torch.Tensor]]:
        held: list[pa.Table] = []
        for left, index in zip(
            range(len(groups), 0, -1), rng.permutation(len(groups)), strict=True
        ):
            file, number = groups[index]
            held.append(file.read_row_group(number, use_threads=threads))
            if sum(map(len, held)) >= buffer or left == 1:
                rows, held = pa.concat_tables(held), []
                columns = {name: rows[name].to_numpy() for name in rows.column_names}
                order = rng.permutation(len(rows))
                for start in range(0, len(rows), NUMBERS_BATCH):
                    chosen = order[start : start + NUMBERS_BATCH]
                    yield {name: torch.from_numpy(c.take(chosen)) for name, c in columns.items()}

    return epoch


def count(batches: Iterable[dict[str, Any]]) -> int:
    return sum(len(next(iter(batch.values()))) for batch in batches)


def rates(make: Callable[[], Epochs], rows: int) -> tuple[float, float]:
    """The rows a second, and a second of CPU time, over whole epochs."""

    def cpu() -> float:
        return sum(over_tree(os.getpid(), lambda process: sum(process.cpu_times()[:2])))

    epochs = make()
    count(itertools.islice(epochs(), 2))
    start, used, done = time.perf_counter(), cpu(), 0
    while time.perf_counter() - start < 0.5:
        if (delivered := count(epochs())) != rows:
            raise ValueError(f"an epoch had {delivered} rows, not {rows}")
        done += rows
    return done / (time.perf_counter() - start), done / max(cpu() - used, 0.01)


def race(field: Field, rows: int, rounds: int) -> list[dict[str, Any]]:
    """Interleaved turns. After the first round, each contender keeps its best setting."""
    if not rounds:
        return [{"Prepared": name} for name in field]
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in field}
    for number in range(rounds):
        for name in reversed(field) if number % 2 else field:
            tried = [isolated(partial(rates, make, rows)) for make in field[name]]
            field[name] = [field[name][tried.index(max(tried))]]
            results[name].append(max(tried))
    medians = {
        name: [median(each) for each in zip(*found, strict=True)] for name, found in results.items()
    }
    first = next(iter(medians.values()))
    return [
        {
            "Loader": name,
            "Rows a second": round(wall),
            "First / this": first[0] / wall,
            "By CPU time": first[1] / cpu,
        }
        for name, (wall, cpu) in medians.items()
    ]


def warmed(make: Callable[..., Epochs]) -> Callable[[], Epochs]:
    """Ours, once the machine's cache holds its row groups."""
    isolated(lambda: count(make(decode=None)()))
    return make


def uncached(make: Callable[..., Epochs], cache: Path) -> Epochs:
    """Ours, unpacking every row group anew in each epoch."""

    def epoch() -> Iterator[Any]:
        with tempfile.TemporaryDirectory(dir=cache) as empty:
            chunked._mapped = chunked.Recent()
            yield from make(cache=empty)()

    return epoch


def photo_rows(data: Path, workload: Workload, rounds: int) -> list[dict[str, Any]]:
    def kept(name: str, make: Callable[[Path], Any]) -> Path:
        return synthetic.kept(data / f"{workload.folder.name}-{name}", make)

    current = kept("current", lambda folder: write(photos(workload), folder))
    older = kept("older", lambda folder: write(photos(workload), folder, older=100))
    paged = kept("paged", lambda folder: sp.write_paged(workload, folder))
    crop = {"image": sp.RandomResizedCrop(CROP, flip=True)}
    own = partial(ours, buffer=workload.buffer, batch=workload.batch, decode=crop)
    theirs = partial(hugging_face_photos, batch=workload.batch, decoder="torchvision")
    field: Field = {
        "shardpipes, Parquet": [warmed(partial(own, current))],
        "shardpipes, older Parquet (Snappy)": [warmed(partial(own, older))],
        "shardpipes, older Parquet, empty cache": [partial(uncached, partial(own, older), data)],
        "shardpipes, paged": [partial(own, paged)],
        "datasets, map-style": [partial(theirs, current, streaming=False)],
        "datasets, streaming": [partial(theirs, each, streaming=True) for each in (current, older)],
    }
    if importlib.util.find_spec("litdata"):
        from .contenders import litdata

        chunks = kept("litdata", partial(litdata.write, workload))
        field["LitData"] = [
            partial(litdata.load, workload, chunks, workers=2, decoder="torchvision")
        ]
    return race(field, workload.count, rounds)


def number_rows(data: Path, rows: int, rounds: int) -> list[dict[str, Any]]:
    folders = {
        "Parquet": synthetic.kept(data / f"numbers-{rows}", lambda f: write(table(rows, 30), f)),
        "older Parquet": synthetic.kept(
            data / f"numbers-{rows}-older", lambda f: write(table(rows, 30), f, older=1000)
        ),
        "paged": synthetic.kept(
            data / f"numbers-{rows}-paged", lambda f: sp.write_paged(numbers(rows, 30), f)
        ),
    }
    buffer = rows // FILES
    own = partial(ours, buffer=buffer, batch=NUMBERS_BATCH)
    field: Field = {f"shardpipes, {n}": [warmed(partial(own, f))] for n, f in folders.items()}
    field["shardpipes, Parquet, empty cache"] = [
        partial(uncached, partial(own, folders["Parquet"]), data)
    ]
    for name in ("Parquet", "older Parquet"):
        loops = [partial(pyarrow_loop, folders[name], buffer, threads) for threads in (False, True)]
        field[f"pyarrow loop, {name}"] = loops
    return race(field, rows, rounds)


def text_rows(data: Path, rows: int, rounds: int) -> list[dict[str, Any]]:
    field: Field = {}
    for name, older in (("Parquet", 0), ("older Parquet", 1000)):
        folder = synthetic.kept(
            data / f"texts-{rows}-{older}", lambda f, n=older: write(texts(rows), f, older=n)
        )
        own = partial(ours, folder, 10_000, TEXT_BATCH)
        field[f"shardpipes, {name}"] = [warmed(own)]
        field[f"shardpipes, {name}, empty cache"] = [partial(uncached, own, data)]
        settings = [(0, False), (2, False), (0, True)]
        field[f"datasets, streaming {name}"] = [
            partial(hugging_face_texts, folder, *setting) for setting in settings
        ]
    return race(field, rows, rounds)


def memory(data: Path, size: int, workload: Workload, workers: int) -> list[dict[str, Any]]:
    """Two row groups of `size` bytes, from an empty cache."""
    many = replace(workload, count=2 * size // len(workload[0]["image"]))
    kinds = {
        "30 columns": (lambda f: write(table(size // 60, 30), f, 2), NUMBERS_BATCH),
        "1,000 columns": (lambda f: write(table(size // 2000, 1000), f, 2), 2048),
        "text": (lambda f: write(texts(size // 1000), f, 2), TEXT_BATCH),
        "photos": (lambda f: write(photos(many), f, 2), 64),
        "photos, Snappy": (lambda f: write(photos(many), f, 2, many.count), 64),
    }

    def run(folder: Path, batch: int) -> list[int]:
        with tempfile.TemporaryDirectory(dir=data) as cache:
            pipe = sp.list_shards(folder, cache_dir=cache).shuffle_shards().split_by_worker()
            pipe = pipe.read_parquet().shuffle(50_000).batch(batch)
            loader = DataLoader(pipe, None, num_workers=workers, persistent_workers=True)
            ends = []
            for _ in range(3):
                count(loader)
                ends.append(max(over_tree(os.getpid(), lambda p: rollup(p)["Anonymous"])))
            return ends

    lines = []
    for number, (name, (make, batch)) in enumerate(kinds.items()):
        folder = synthetic.kept(data / f"memory-{size}-{number}", make)
        imports, peaks = rollup(psutil.Process())["Anonymous"], [0]

        def watch(pid: int, peaks: list[int] = peaks) -> None:
            peaks.extend(over_tree(pid, lambda process: rollup(process).get("Anonymous", 0)))

        ends = isolated(partial(run, folder, batch), watch)
        line = {"Data": name, "Peak, MB": (max(peaks) - imports) >> 20}
        lines.append(
            line | {f"After epoch {n}": (end - imports) >> 20 for n, end in enumerate(ends, 1)}
        )
    return lines


def main() -> None:
    parser = command.parser(__spec__.name, __doc__)
    parser.add_argument("--only", default="photos,numbers,text,memory", metavar="A,B")
    parser.add_argument("--rounds", type=int, default=1, help="0 only writes the data")
    options = parser.parse_args()
    machine.pin()
    datasets.disable_progress_bars()
    data, less = options.data / "tables", 16 if options.quick else 1
    data.mkdir(parents=True, exist_ok=True)
    os.environ["SHARDPIPES_CACHE_DIR"] = str(data / "cache")
    workload = workloads(options.data, options.photos, options.quick)["photos"]
    figures = {
        "photos": ("Photos: shuffle, crop and flip", photo_rows, workload, options.rounds),
        "numbers": ("30 numeric columns, shuffled", number_rows, 2_000_000 // less, options.rounds),
        "text": ("Text rows, shuffled", text_rows, 40_000 // less, options.rounds),
        "memory": (
            "Private memory of the largest process, beyond its imports",
            memory, 100_000_000 // less, workload, 2 if options.quick else 8,
        ),
    }  # fmt: skip
    chosen = [figures[name] for name in options.only.split(",")]
    command.publish("tables", {title: run(data, *rest) for title, run, *rest in chosen}, options)


if __name__ == "__main__":
    main()
