"""Checks every way to load onto a GPU against the host, and times it beside a model step."""

from __future__ import annotations

import gc
import importlib.util
import math
import mmap
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from .._util.threads import for_each
from ..device import pinned
from ..device.gds import driver
from ..errors import PipeError
from ..sources import list_shards
from ..writing.npy import write_npy

PINNED_COPY, WORKERS, DEFAULT = "to_device", "loader, 2 workers", "read_npy_gds"
_CHUNK = 16  # volumes in a file
_CHECKED = 12  # batches compared with the host's
_MATRIX = 2048
_BUSY = 50  # matrix products before a batch is used
_CAPTURE = 0.1  # seconds that a capture lasts, while the next batch loads
_BLOCK = 4 << 20


class GpuTrial:
    """Writes float32 volumes into `folder`, and reads them to `device` by each route."""

    def __init__(self, folder: Path, device: torch.device, count: int, side: int, batch: int):
        self.folder, self.device, self.count, self.batch = folder, device, count, batch
        self.volume_bytes = 4 * side**3
        noise = np.random.default_rng(0).random((_CHUNK, side, side, side), np.float32)
        for start in range(0, count, _CHUNK):
            chunk = noise[: count - start]
            # Number the volumes, so that an epoch can be checked.
            chunk[:, 0, 0, 0] = np.arange(start, start + len(chunk))
            write_npy(folder / f"{start}.npy", chunk)
        rows = _MATRIX if device.type == "cuda" else _MATRIX // 16
        self._weights = torch.empty(2, rows, rows, device=device).normal_()
        self.routes: dict[str, dict[str, Any]] = {PINNED_COPY: {}, WORKERS: {}, DEFAULT: {}}
        """For each route's name, the settings of kvikio that force it."""
        if not driver.obstacle():
            kvikio = driver.start()
            self.routes["read_npy_gds, compat"] = {"compat_mode": kvikio.CompatMode.ON}
            self.routes["read_npy_gds, host"] = {"gds_threshold": 1 << 60}

    def avoid_cufile(self) -> None:
        """Turn cuFile off permanently, since a prefetched batch may outlast a route's settings."""
        del self.routes[DEFAULT]
        if not driver.obstacle():
            kvikio = driver.start()
            kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON)

    def outputs(self, route: str) -> list[str]:
        cupy = route not in (PINNED_COPY, WORKERS) and importlib.util.find_spec("cupy")
        return ["torch", "cupy"] if cupy else ["torch"]

    def check(self, route: str, output: str) -> str:
        """Raise unless the route gives the host's bytes. Return a text on how they travelled."""
        host = self._shards().read_npy().batch(self.batch)
        expected = [batch["data"] for batch in islice(host, _CHECKED)]
        before = Counter(driver.carried)
        with torch.cuda.device(self.device), self._batches(route, output) as batches:
            for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                found = self._copies(batches, output, stream)
                for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                    if ours.device != self.device or not torch.equal(ours.cpu(), theirs):
                        raise PipeError(f"batch {number} differs from the host's")
            if route == WORKERS:
                return "from registered memory" if pinned.registered else "through a host copy"
        return "; ".join(f"{path}: {why}" for path, why in driver.carried - before)

    def check_capture(self, route: str) -> str:
        """Raise unless a CUDA graph can be captured while the route loads its next batch."""
        cuda: Any = torch.cuda
        with cuda.device(self.device), self._batches(route) as batches:
            graph, stream, epoch = cuda.CUDAGraph(), cuda.Stream(), iter(batches)
            next(epoch)
            with cuda.stream(stream):
                graph.capture_begin()
                try:
                    self._weights[1].zero_()
                    time.sleep(_CAPTURE)
                finally:
                    graph.capture_end()
            next(epoch)
        return "captured"

    def measure(
        self, prepare: Callable[[Path], None], rounds: int, limit: float = math.inf
    ) -> dict[str, Any]:
        """Measure each route's median rate, over interleaved epochs.

        Each epoch starts after a call of `prepare`, and is cut after `limit` seconds.

        A model step lasts about as long as `to_device` takes to load a batch, so that a route
        which does not overlap it leaves the GPU idle half of the time.
        """

        def rate(route: str, products: int) -> float:
            gc.collect()  # pages stay cached while an old pipe maps them
            prepare(self.folder)
            return self._bytes_a_second(route, products, limit)

        batch_bytes, product = self.batch * self.volume_bytes, self._product_seconds()
        products = math.ceil(batch_bytes / rate(PINNED_COPY, 0) / product)
        runs = [{r: (rate(r, 0), rate(r, products)) for r in self.routes} for _ in range(rounds)]
        rows = {}
        for route in self.routes:
            alone, beside = (statistics.median(run[route][n] for run in runs) for n in (0, 1))
            busy = beside / batch_bytes * products * product
            rows[route] = {"alone": alone, "with_model": beside, "gpu_busy": busy}
        return {"step_seconds": products * product, "routes": rows}

    def drive_bytes_a_second(self) -> float | None:
        """Time direct reads into host memory on 8 threads. None if O_DIRECT is refused."""
        paths = sorted(self.folder.glob("*.npy"))

        def read(number: int) -> None:
            fd = os.open(paths[number], os.O_RDONLY | os.O_DIRECT)
            with open(fd, "rb", buffering=0) as file, mmap.mmap(-1, _BLOCK) as buffer:
                while file.readinto(buffer) == _BLOCK:
                    pass

        drop_from_cache(self.folder)
        start = time.perf_counter()
        try:
            for_each(read, len(paths), 8)
        except (OSError, AttributeError):  # this file system, or this system, has no O_DIRECT
            return None
        return self.count * self.volume_bytes / (time.perf_counter() - start)

    def _shards(self) -> Any:
        return list_shards(self.folder).shuffle_shards(block=1).split_by_worker()

    @contextmanager
    def _batches(self, route: str, output: str = "torch") -> Iterator[Any]:
        gc.collect()  # a forked worker would abort if it freed a CUDA tensor
        settings, shards = self.routes[route], self._shards()
        if route in (PINNED_COPY, WORKERS):
            pipe = shards.read_npy().batch(self.batch)
            pipe = pipe.to_device(self.device) if route == PINNED_COPY else pipe
        else:
            pipe = shards.read_npy_gds(device=self.device, output=output).batch(self.batch)
        pipe.set_epoch(0)
        with driver.start().defaults.set(settings) if settings else nullcontext():
            yield pipe.loader(2, device=self.device) if route == WORKERS else pipe

    def _copies(self, batches: Any, output: str, stream: Any) -> list[torch.Tensor]:
        """Copy an epoch's first batches, all but one on a busy `stream`, then stop early."""
        copies = []
        with torch.cuda.stream(torch.cuda.current_stream()):
            for batch in islice(batches, _CHECKED):
                data = batch.pop("data")
                if isinstance(data, torch.Tensor) != (output == "torch"):
                    raise PipeError(f"a batch is a {type(data).__name__}")
                self._compute(_BUSY)  # memory that is reused too soon would change meanwhile
                copies.append((data if output == "torch" else dlpack.from_dlpack(data)).clone())
                del data
                torch.cuda.set_stream(stream)
        torch.cuda.synchronize()
        return copies

    def _bytes_a_second(self, route: str, products: int, limit: float) -> float:
        with self._batches(route) as batches:
            start, firsts, left = time.perf_counter(), [], False
            for batch in batches:
                self._compute(products)
                firsts.append(batch["data"][:, 0, 0, 0].clone())
                if left := time.perf_counter() - start > limit:
                    break
            numbers = torch.cat(firsts).tolist()  # waits for the device
            seconds = time.perf_counter() - start
        if len(set(numbers) & set(range(self.count))) != (len(numbers) if left else self.count):
            raise PipeError(f"{route} did not deliver every volume once")
        return len(numbers) * self.volume_bytes / seconds

    def _compute(self, products: int) -> None:
        for _ in range(products):
            torch.mm(self._weights[0], self._weights[0], out=self._weights[1])

    def _product_seconds(self) -> float:
        for _ in range(2):  # the first round starts the library and raises the clock rate
            start = time.perf_counter()
            self._compute(4 * _BUSY)
            self._weights[1, 0, 0].item()
        return (time.perf_counter() - start) / (4 * _BUSY)


def drop_from_cache(folder: Path) -> None:
    for path in folder.glob("*.npy"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def table(measured: dict[str, Any]) -> list[list[str]]:
    """Format the result of `GpuTrial.measure` as rows of text."""
    step = f"with a step of {measured['step_seconds'] * 1e3:.1f} ms"
    return [["", "alone", step, "GPU busy"]] + [
        [
            route,
            *(f"{row[n] / 1e9:.2f} GB/s" for n in ("alone", "with_model")),
            f"{row['gpu_busy']:.0%}",
        ]
        for route, row in measured["routes"].items()
    ]
