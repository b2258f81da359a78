"""Start-up time, memory and open files on large datasets, and on a tenth of each."""

import argparse
import itertools
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.formats.paged import open_paged
from shardpipes.formats.registry import find_shards

from . import command, confined, machine, synthetic
from .contenders import ours
from .isolated import first_batch_seconds, isolated, private_bytes
from .synthetic import EPISODE, chain
from .workloads import workloads

Lines = Iterator[dict[str, Any]]

SECONDS, MEGABYTES = 2, 100
FRAMES, SPARSE_BYTES, SHARDS = 100_000_000, 600_000_000_000, 10_000


def sizes(full: int, options: argparse.Namespace) -> list[int]:
    return [full // 100] if options.quick else [full // 10, full]


def start_up(options: argparse.Namespace) -> Lines:
    """A shuffled first batch, and private memory a process over the first 400 batches"""
    for name, read in _large_readers(options):
        for workers in (0, 2 if options.quick else 8):
            loader = partial(_loader, read, workers)
            seconds = first_batch_seconds(loader)
            megabytes = round(private_bytes(partial(_consume, loader, 400)) / 1e6)
            yield {
                "Data": name,
                "Workers": workers,
                "First batch, s": seconds,
                "Private MB": megabytes,
                f"Under {SECONDS} s and {MEGABYTES} MB": seconds < SECONDS
                and megabytes < MEGABYTES,
            }


def _large_readers(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], sp.Pipe]]]:
    for count in sizes(FRAMES, options):
        folder = synthetic.frames(options.data, count)
        yield f"{count:,} paged samples", partial(chain, folder)
        name = f"clips of 16 from {count:,} frames, in episodes of {EPISODE}"
        for how, within in {"a field": "episode", "boundaries": range(0, count, EPISODE)}.items():
            yield f"{name} given by {how}", partial(_clips, folder, within)
    for size in sizes(SPARSE_BYTES, options):
        folder = synthetic.sparse_npy(options.data, size)
        yield f"a sparse npy of {size // 10**9} GB", partial(chain, folder, "npy")


def _clips(folder: Path, within: Any) -> sp.Pipe:
    return chain(folder, window=sp.Window(16, within=within))


def _loader(read: Callable[[], sp.Pipe], workers: int) -> DataLoader:
    return DataLoader(read().shuffle(50_000).batch(256), batch_size=None, num_workers=workers)


def _consume(make_loader: Callable[[], DataLoader], batches: int) -> None:
    for _ in itertools.islice(make_loader(), batches):
        pass


def open_files(options: argparse.Namespace) -> Lines:
    """A whole epoch under `ulimit -n 256`"""

    def epoch(folder: Path, workers: int) -> dict[str, Any]:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        start = time.perf_counter()
        batches = _loader(partial(chain, folder), workers)
        numbers = [number for batch in batches for number in batch["number"].tolist()]
        seconds = time.perf_counter() - start
        whole = sorted(numbers) == list(range(len(sp.open_dataset(folder))))
        return {"Samples": len(numbers), "Seconds": seconds, "Each sample once": whole}

    for shards, workers in itertools.product(sizes(SHARDS, options), (0, 8)):
        folder = synthetic.many_shards(options.data, shards)
        found = len(list(folder.glob("*.pages")))
        yield {"Shards": found, "Workers": workers, **isolated(partial(epoch, folder, workers))}


def one_rank(options: argparse.Namespace) -> Lines:
    """The epoch of one rank among many"""

    def epoch(folder: Path, ranks: int) -> dict[str, Any]:
        paths: list[str] = []
        sys.addaudithook(lambda event, args: event == "open" and paths.append(str(args[0])))
        start = time.perf_counter()
        shards = sp.list_shards(folder).shuffle_shards()
        pipe = shards.split_by_rank(rank=ranks // 3, world_size=ranks).read_paged().shuffle(50_000)
        batches = iter(pipe.batch(8))
        numbers = next(batches)["number"].tolist()
        seconds = time.perf_counter() - start
        numbers += [number for batch in batches for number in batch["number"].tolist()]
        opened = len({path for path in paths if path.endswith(".pages")})
        starts = open_paged(find_shards(folder)).starts
        read = len(set(np.searchsorted(starts, numbers, "right")))
        return {
            "Shards": len(starts) - 1,
            "Ranks": ranks,
            "First batch, s": seconds,
            "Shards read": read,
            "Shards opened": opened,
            f"Under {SECONDS} s, opening no others": seconds < SECONDS and opened == read,
        }

    for shards, ranks in zip(sizes(SHARDS, options), sizes(4096, options), strict=True):
        yield isolated(partial(epoch, synthetic.many_shards(options.data, shards), ranks))


def containers(options: argparse.Namespace) -> Lines:
    """As in a container"""
    paged = synthetic.frames(options.data, sizes(FRAMES, options)[0])
    npy = synthetic.sparse_npy(options.data, sizes(SPARSE_BYTES, options)[0])
    yield {"Case": "paged files on a read-only mount", "Result": confined.read_only(paged, "paged")}
    yield {"Case": "npy on a read-only mount", "Result": confined.read_only(npy, "npy")}
    yield {
        "Case": "/dev/shm of 64 MB, 32 MiB a batch",
        "Result": confined.small_shm(npy, "npy", 8192),
    }


def writer(options: argparse.Namespace) -> Lines:
    """The writer's private memory a process"""

    def write(source: Callable[[], Any], workers: int) -> None:
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            sp.write_paged(source(), folder, workers=workers)

    sources: dict[str, Callable[[], Any]] = {}
    for count in sizes(FRAMES, options):
        arrays = synthetic.frame_arrays(options.data, count)
        sources[f"{count:,} rows of arrays"] = lambda files=arrays: sp.list_shards(files).read_npy()
    for count in sizes(20_000, options):
        sources[f"{count:,} samples of 55 KB"] = partial(synthetic.Blobs, count)
    for (name, source), workers in itertools.product(sources.items(), (0, 2)):
        megabytes = round(private_bytes(partial(write, source, workers)) / 1e6)
        yield {"Input": name, "Workers": workers, "Private MB": megabytes}


def overhead(options: argparse.Namespace) -> Lines:
    """Padding and index, beyond the bytes of the photos that are read back"""

    def photo_bytes(folder: Path) -> int:
        return sum(len(sample["image"]) for sample in sp.list_shards(folder).read_paged())

    workload = workloads(options.data, options.photos, options.quick)["photos"]
    for name, store in {"untouched": "paged", "by sp.Jpeg": "paged-encoded"}.items():
        write = partial(ours.write, workload, encode=store != "paged", workers=2)
        folder = synthetic.kept(workload.folder / store, write)
        stored = sum(path.stat().st_size for path in folder.iterdir())
        percent = 100 * (stored / isolated(partial(photo_bytes, folder)) - 1)
        kind = "photos" if options.photos else "drawn photos"
        yield {"Data": f"{workload.count:,} {kind}, {name}", "%": percent, "Under 2%": percent < 2}


PARTS = {f.__name__: f for f in (start_up, open_files, one_rank, containers, writer, overhead)}


def main() -> None:
    parser = command.parser(__spec__.name, __doc__)
    parser.add_argument("--only", choices=PARTS, help="one part, saved under its own name")
    options = parser.parse_args()
    machine.pin()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    parts = [PARTS[options.only]] if options.only else PARTS.values()
    tables = {str(part.__doc__): list(part(options)) for part in parts}
    command.publish(f"scale-{options.only}" if options.only else "scale", tables, options)


if __name__ == "__main__":
    main()
