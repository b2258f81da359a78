"""Metadata calls a batch, and a cold epoch of photos on a FUSE mount at 1 ms a request.

Needs a C compiler, fuse3, libfuse3-dev and strace.
"""

import importlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader

import shardpipes as sp

from . import command, machine, page_cache, race, synthetic
from .isolated import isolated
from .rows import Contender, Row, Setting
from .workloads import Workload, workloads

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.mount import mounted

LATENCY_US = 1000
SHARDS, BATCH = 1000, 256
OURS, PEER = "shardpipes", "WebDataset"
_MARK = "/the-warm-epoch"


def many_shards(data: Path, workload: Workload, count: int, side: int) -> Path:
    """`count` photos, shrunk to at most `side` pixels, in about 1,000 shards."""

    def write(folder: Path) -> None:
        files = []
        for path in workload.photos[:250]:
            image = Image.open(path).convert("RGB")
            image.thumbnail((side, side))
            image.save(file := io.BytesIO(), "JPEG", quality=90)
            files.append(file.getvalue())
        samples = ({"image": files[n % len(files)], "label": n} for n in range(count))
        each = sum(len(file) + 16 for file in files) / len(files)
        sp.write_paged(samples, folder, shard_bytes=int(each * (count / SHARDS + 0.5)))

    return synthetic.kept(data / f"shards-{count}-{side}-{workload.folder.name}", write)


def warm_epoch(folder: Path, steps: int, workers: int, mark: Callable[[], Any]) -> None:
    """The README's chain for two epochs. `mark` is called before and after the second."""
    pipe = synthetic.chain(folder).shuffle(50_000)
    pipe = pipe.decode({"image": sp.RandomResizedCrop(32, flip=True)})
    pipe = pipe.batch(BATCH, drop_last=True).limit_epoch(steps)
    loader = DataLoader(pipe, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    pipe.set_epoch(0)
    for _ in range(2):
        assert sum(1 for _ in loader) == steps
        time.sleep(0.5)  # reading ahead may still be going on
        mark()


def calls_on_disk(folder: Path, steps: int, workers: int) -> float:
    """System calls that name a path or ask for a file's status, in all threads and workers."""
    code = (
        "import os; from benchmarks.mounts import warm_epoch; "
        f"warm_epoch({str(folder)!r}, {steps}, {workers}, lambda: os.path.exists({_MARK!r}))"
    )
    with tempfile.NamedTemporaryFile("r") as trace:
        traced = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=%file,%%stat", "-o", trace.name]
        subprocess.run([*traced, sys.executable, "-c", code], check=True)
        return len(re.findall(r"(?m)^\d+ +\w+\(", trace.read().split(_MARK)[1])) / steps


def calls_on_mount(folder: Path, steps: int, workers: int, direct_io: bool) -> float:
    """Lookups, stats, opens and listings that reach a file system which lets nothing be cached."""

    def count() -> float:
        totals: list[int] = []
        warm_epoch(mount.path, steps, workers, lambda: totals.append(mount.metadata_calls))
        return (totals[1] - totals[0]) / steps

    with mounted(folder, direct_io=direct_io) as mount:
        return isolated(count)


def metadata(folder: Path, steps: int, workers: int) -> dict[str, Any]:
    shards = list(sp.list_shards(folder))
    return {
        "Shards": len(shards),
        "MB": round(sum(shard.size for shard in shards) / 1e6),
        "Workers": workers,
        "On a disk": calls_on_disk(folder, steps, workers),
        "On a mount": calls_on_mount(folder, steps, workers, False),
        "With direct_io": calls_on_mount(folder, steps, workers, True),
    }


def contenders(quick: bool) -> list[Contender]:
    def ours(name: str, store: str, workers: int) -> Contender:
        return Contender(name, "ours", store, [{"reader": store, "workers": workers}])

    own = [ours(OURS, "paged", 0), ours(f"{OURS}, 2 workers", "paged", 2)]
    own.append(ours(f"{OURS}, the same tar files", "tar", 0))
    # More workers than cores hide its waits, and a large buffer spares it most requests.
    options = [(2, 1 << 20), (4, 1 << 20), (4, 8 << 20), (8, 1 << 20)]
    settings = [{"workers": n, "buffer": size, "decoder": "torchvision"} for n, size in options]
    return own if quick else [*own, Contender(PEER, "webdataset", "tar", settings)]


def cold_epoch(workload: Workload, contender: Contender, setting: Setting, direct: bool) -> float:
    """Samples a second on a new mount, from building the loader to its last batch."""
    load = importlib.import_module(f"{__package__}.contenders.{contender.job}").load

    def timed(folder: Path, buffer: int = -1, **options: Any) -> float:
        os.environ["GOPEN_BUFFER"] = str(buffer)
        began = time.perf_counter()
        batches = load(workload, folder, **options)()
        count = sum(len(batch.get("image", batch.get("image.jpg"))) for batch in batches)
        if count != workload.count:
            raise ValueError(f"an epoch held {count} samples, not {workload.count}")
        return count / (time.perf_counter() - began)

    knobs = {"latency_us": LATENCY_US, "direct_io": direct, "attribute_seconds": 1}
    with mounted(workload.folder / contender.store, **knobs) as mount:
        return isolated(partial(timed, mount.path, **setting))


def photos(workload: Workload, field: list[Contender], rounds: int, direct: bool) -> list[Any]:
    """Each contender at its best setting, from rounds in which every setting has one turn."""
    lanes = [(each, setting, list[float]()) for each in field for setting in each.settings]
    for number in range(rounds):
        for each, setting, rates in reversed(lanes) if number % 2 else lanes:
            rates.append(cold_epoch(workload, each, setting, direct))
            race.say(f"direct_io={direct}: {each.name} {setting}: {rates[-1]:,.0f}")
    best = {each.name: lane for each, *lane in sorted(lanes, key=lambda lane: median(lane[2]))}
    reference, lines = best[field[-1].name][1], []
    for each in field:
        setting, rates = best[each.name]
        ratios = [own / other for own, other in zip(rates, reference, strict=True)]
        lines.append(
            {
                "Loader": each.name,
                "Setting": ", ".join(f"{name}={value}" for name, value in setting.items()),
                "Samples a second": round(median(rates)),
                f"Times {field[-1].name}": median(ratios),
                "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
            }
        )
    return lines


def main() -> None:
    parser = command.parser(__spec__.name, __doc__)
    parser.add_argument("--only", choices=["metadata", "photos"])
    parser.add_argument("--rounds", type=int, default=3, help="default: 3; 0 only writes the data")
    options = parser.parse_args()
    if not (options.photos or options.quick):
        parser.error("give --photos DIR, or --quick")
    machine.pin()
    workload, tables = workloads(options.data, options.photos, options.quick)["photos"], {}
    if options.only != "photos":
        shapes = [(4000, 32)] if options.quick else [(64_000, 32), (16_000, 320)]
        folders = [many_shards(options.data, workload, *shape) for shape in shapes]
        cases = [(folders[0], 10, 0)] if options.quick else [(folders[0], 30, 2)]
        cases += [(folder, 30, 0) for folder in folders if not options.quick]
        if options.rounds:
            tables["Metadata calls a batch, in a warm epoch"] = [metadata(*case) for case in cases]
    if options.only != "metadata":
        field = contenders(options.quick)
        race.prepare(Row("photos", "photos", "first", field, []), workload)
        if not options.quick:
            importlib.import_module(f"{__package__}.contenders.transforms")  # imports are not timed
        for each in field:
            page_cache.fill(workload.folder / each.store)  # the mount's latency is the only wait
        for direct in (False, True) if options.rounds else ():
            title = f"Photos, cold, at 1 ms a request, with{'' if direct else 'out'} direct_io"
            tables[title] = photos(workload, field, options.rounds, direct)
    if tables:
        command.publish("mounts", tables, options)


if __name__ == "__main__":
    main()
