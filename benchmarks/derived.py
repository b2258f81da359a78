"""Caches, joins, CSV, lines of text and zips, each at a size and at a tenth of it."""

import argparse
import contextlib
import gc
import io
import multiprocessing
import os
import shutil
import signal
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

import shardpipes as sp

from . import command, machine
from .isolated import isolated
from .jobs.job import Epoch, Inputs, hugging_face, shuffled
from .synthetic import chain
from .workloads import photo_files

Line = dict[str, Any]
BATCH = 256


def seconds(epoch: Epoch) -> float:
    start = time.perf_counter()
    for _ in epoch():
        pass
    return time.perf_counter() - start


def ratio(times: Iterable[tuple[float, float]]) -> str:
    """Their time over ours: the median and the range."""
    ratios = sorted(theirs / ours for ours, theirs in times)
    return f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def race(what: str, count: int, ours: Epoch, others: dict[str, Epoch], rounds: int) -> Line:
    """Compare with the fastest of `others`, which the epochs that warm the caches choose."""
    warm = {name: seconds(epoch) for name, epoch in others.items()}
    best = min(warm, key=warm.__getitem__)
    seconds(ours)
    times = [(seconds(ours), seconds(others[best])) for _ in range(rounds)]
    rate = round(count / median(own for own, _ in times))
    return {
        "Job": what,
        "Samples": count,
        "Against": best,
        "Ours a second": rate,
        "Ratio": ratio(times),
    }


def numbers(inputs: Inputs) -> Path:
    return inputs.kept("numbers", lambda out: sp.write_paged({"n": np.arange(inputs.count)}, out))


def embed(columns: dict[str, Any], width: int, calls: Path | None = None) -> dict[str, Any]:
    if calls:
        with calls.open("ab") as file:
            file.write(bytes(len(columns["n"])))
    return {"z": (columns["n"][:, None] + torch.arange(width)).half(), "label": columns["n"]}


def cached(inputs: Inputs, rounds: int) -> Iterator[Line]:
    """Each round fills a new cache, and times its second epoch."""
    for width, count in ((64, inputs.count), (4096, inputs.count // 10)):
        source, fn = numbers(Inputs(inputs.data, count, ())), partial(embed, width=width)
        folder, times = inputs.data / "cached", []
        shutil.rmtree(folder, ignore_errors=True)
        sp.write_paged(sp.list_shards(source).read_paged().map_batches(fn), folder)
        # As one writes samples that are at hand, in shards of the usual size.
        sp.write_paged(sp.list_shards(folder).read_paged(), folder, overwrite=True)
        for _ in range(rounds):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            samples = chain(source).map_batches(fn).cache(folder / "cache"), chain(folder)
            ours, theirs = (s.shuffle(50_000).batch(BATCH).loader().__iter__ for s in samples)
            seconds(ours), seconds(theirs)
            times.append((seconds(ours), seconds(theirs)))
        shutil.rmtree(folder)
        what, rate = (
            f"Cached rows of {2 * width:,} bytes",
            round(count / median(t[0] for t in times)),
        )
        line = {"Job": f"{what}, second epoch", "Samples": count, "Against": "`write_paged`"}
        yield line | {"Ours a second": rate, "Ratio": ratio(times)}


def texts(inputs: Inputs, rounds: int) -> Iterator[Line]:
    def write(folder: Path, kind: str) -> None:
        rng = np.random.default_rng(0)
        words = " ".join(f"{word:x}" for word in rng.zipf(1.2, 1 << 16) % 100_000)
        spans = rng.integers([0, 20], [len(words) - 400, 400], (inputs.count, 2)).tolist()
        with (folder / f"a.{kind}").open("w") as file:
            file.write("label,price,weight,city,text\n" * (kind == "csv"))
            for n, (start, size) in enumerate(spans):
                text = words[start : start + size]
                row = f'{n},{n % 977 / 4},{size / 8},city{n % 50},"{text}"'
                file.write((row if kind == "csv" else text) + "\n")

    for what, kind, reader in (("CSV rows", "csv", "csv"), ("Lines of text", "txt", "lines")):
        folder = inputs.kept(kind, partial(write, kind=kind))
        theirs = hugging_face(folder, kind.replace("txt", "text"))
        streamed = theirs.to_iterable_dataset(num_shards=64).shuffle(buffer_size=50_000)
        others = {
            "`datasets`, shuffled batches": lambda rows=theirs: rows.shuffle().iter(BATCH),
            "`datasets`, numpy": lambda r=theirs: r.shuffle().with_format("numpy").iter(BATCH),
            "`datasets`, streaming": lambda rows=streamed: rows.iter(BATCH),
        }
        ours = shuffled(folder, reader).batch(BATCH).loader().__iter__
        yield race(f"{what}, shuffled", inputs.count, ours, others, rounds)


def zipped(inputs: Inputs, rounds: int) -> Iterator[Line]:
    def write(folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            tar = stack.enter_context(tarfile.open(folder / "a.tar", "w"))
            zips = [
                stack.enter_context(zipfile.ZipFile(folder / f"{n}.zip", "w", n)) for n in (0, 8)
            ]
            for number in range(inputs.count):
                data = inputs.photos[number % len(inputs.photos)].read_bytes()
                for name, content in ((f"{number}.jpg", data), (f"{number}.cls", b"%d" % number)):
                    (info := tarfile.TarInfo(name)).size = len(content)
                    tar.addfile(info, io.BytesIO(content))
                    for archive in zips:
                        archive.writestr(name, content)

    def epoch(name: str, reader: str) -> Epoch:
        samples = shuffled(inputs.kept("archives", write) / name, reader)
        crop = sp.RandomResizedCrop(224, flip=True)
        return samples.decode({"jpg": crop}).batch(64).loader().__iter__

    tar = {"Ours from a tar": epoch("a.tar", "tar")}
    for what, name in (("stored", "0.zip"), ("deflated", "8.zip")):
        yield race(f"Photos from a zip, {what}", inputs.count, epoch(name, "zip"), tar, rounds)


def calls(inputs: Inputs, rounds: int) -> Iterator[Line]:
    """Two ranks of two workers are killed in the middle of the first epoch, and run again."""
    source, folder, steps = numbers(inputs), inputs.data / "killed", inputs.count // 128
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    def rank(number: int, last_step: int) -> None:
        os.setsid()
        os.environ.update(RANK=str(number), WORLD_SIZE="2")
        samples = chain(source).map_batches(partial(embed, width=64, calls=folder / "calls"))
        pipe = samples.cache(folder / "cache").shuffle(50_000).batch(64)
        for _ in range(2):
            for step, _ in enumerate(DataLoader(pipe, batch_size=None, num_workers=2)):
                if step == last_step:
                    os.killpg(0, signal.SIGKILL)

    for last_step, code in ((steps // 2, -signal.SIGKILL), (-1, 0)):
        fork = multiprocessing.get_context("fork")
        for job in (jobs := [fork.Process(target=rank, args=(n, last_step)) for n in range(2)]):
            job.start()
        if [job.join() or job.exitcode for job in jobs] != [code, code]:
            raise SystemExit("a rank ended in another way than planned")
    stored = sp.list_shards(folder / "cache").read_paged().column("label")
    if not np.array_equal(stored, np.arange(inputs.count)):
        raise SystemExit("the cache holds other samples")
    each = (folder / "calls").stat().st_size / inputs.count
    yield {"Samples": inputs.count, "Calls a sample": f"{each:.4f}"}


def joins(inputs: Inputs, rounds: int) -> Iterator[Line]:
    """Both inputs have all keys, in different orders. The machine's cache starts empty."""

    def write(folder: Path) -> None:
        for side in range(2):
            ids = np.random.default_rng(side).permutation(inputs.count)
            names = pc.binary_join_element_wise("photo", pa.array(ids).cast("string"), "_")
            table = pa.table({"Integer": ids, "Text": names, f"value{side}": ids})
            pq.write_table(table, folder / f"{side}.parquet")

    def build(key: str) -> float:
        shutil.rmtree(cache := inputs.data / "join-cache", ignore_errors=True)
        start, files = time.perf_counter(), [folder / f"{side}.parquet" for side in range(2)]
        left, right = (
            sp.list_shards(file, cache_dir=cache).read_parquet([key, f"value{side}"])
            for side, file in enumerate(files)
        )
        joined, spent = left.join(right, key), time.perf_counter() - start
        batch = joined.batch(BATCH).peek()
        assert torch.equal(batch["value0"], batch["value1"])
        return spent

    def private(pid: int) -> int:
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - memory.shared)

    folder = inputs.kept("keys", write)
    for key in ("Integer", "Text"):
        sizes: list[int] = []
        spent = isolated(partial(build, key), lambda pid, to=sizes: to.append(private(pid)))
        line = {"Keys": inputs.count, "Type": key, "Built in, s": spent}
        yield line | {"Peak private bytes a key": (max(sizes) - sizes[0]) / inputs.count}


PARTS: dict[str, tuple[str, Callable[[Inputs, int], Iterator[Line]], int]] = {
    "calls": ("Calls of a cached function, on 2 ranks of 2 workers with a kill", calls, 100_000),
    "join": ("Joins", joins, 10_000_000),
    "cache": ("Speed", cached, 500_000),
    "text": ("Speed", texts, 300_000),
    "zip": ("Speed", zipped, 3000),
}


def main() -> None:
    parser: argparse.ArgumentParser = command.parser(__spec__.name, __doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=int, metavar="N", default=3)
    options, tables = parser.parse_args(), dict[str, list[Line]]()
    machine.pin()
    torch.set_num_threads(1)
    gc.freeze()
    photos = photo_files(options.data, options.photos)
    for title, measure, count in (PARTS[name] for name in PARTS if name in options.only):
        for divisor in [100] if options.quick else [10, 1]:
            lines = measure(Inputs(options.data, count // divisor, photos), options.rounds)
            tables.setdefault(title, []).extend(lines)
    command.publish("derived", tables, options)


if __name__ == "__main__":
    main()
