"""Reads planned values into a batch on the device, by the best available route."""

from __future__ import annotations

import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..._util.executor import Executor
from ...core.collate import to_tensor
from ...core.columns import Arrays
from ...core.lazy import Lazy
from ...errors import PipeError
from ...storage.local import LocalFile
from .. import pinned
from ..streams import numbered, side_stream, started
from . import driver
from .driver import Route
from .plan import ReadPlan
from .target import hand_over
from .transfer import Transfer

STRIDED = Route(
    "host",
    "compressed, padded, interleaved or Fortran samples, and those of varying shape, are no ranges",
)
REMOTE = Route("host", "the files are not on a local file system")
_SMALL = Route("host", "the ranges are under kvikio's gds_threshold, where one copy is faster")
_COMPAT_BYTES = 512 << 10  # shorter reads by kvikio are slower than the host's own gather

_Loaded = tuple[torch.Tensor | list[torch.Tensor], Counter[Route]]
"""A batch on the device, and the bytes that each route carried for it."""


class Reader:
    """Reads one dataset's batches. It starts CUDA and kvikio on first use, in the using process.

    One thread issues reads and another finishes batches, so the drive works on the next batch
    meanwhile, and the caller waits for no stream.
    """

    def __init__(self, device: torch.device, output: str, fallback: bool, verify: bool) -> None:
        self._target, self._output, self._fallback, self._verify = device, output, fallback, verify
        self._owner = os.getpid()
        self._obstacle = driver.obstacle()
        self.uses_page_cache = self._obstacle is not None
        self._issuer = Executor(1)
        self._finisher = Executor(1)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker starts on the first GPU, whichever its parent has chosen by now.
        return Reader, (numbered(self._target), self._output, self._fallback, self._verify)

    @functools.cached_property
    def _device(self) -> torch.device:
        if self._output == "cupy" and get_worker_info():
            warnings.warn(
                "cupy arrays leave a worker through host memory, which undoes the direct read. "
                "Use num_workers=0, or output='torch'.",
                stacklevel=1,
            )
        return started(self._target)

    def announce(self, path: str) -> None:
        """Warn or raise now if kvikio is unavailable."""
        if self._obstacle:
            self.admit(Route("host", self._obstacle), path)
            warnings.warn(f"reading through host memory: {self._obstacle}", stacklevel=4)

    def admit(self, route: Route, path: str) -> None:
        """Refuse anything but a direct read, if fallbacks are forbidden."""
        if not self._fallback and route != driver.CERTAIN:
            raise PipeError(
                f"{path} may not be read by GPUDirect Storage, and fallback=False: "
                f"{route.reason}. Mend that, or pass fallback=True."
            )
        self.uses_page_cache |= route.path != "direct"

    def check_process(self) -> None:
        driver.refuse_fork(self._owner)

    def start(self, values: Lazy) -> Callable[[], Any]:
        """Start reading. Return a function, to be called once, that waits and returns the batch."""
        self.check_process()
        issued = self._issuer.start(self._issue, values, self._device)
        return functools.partial(self._deliver, self._finisher.start(self._finish, issued, values))

    def _issue(self, values: Lazy, device: torch.device) -> Transfer | Route:
        """Start the reads, or return the reason why the host must read."""
        if not isinstance(values, Arrays):
            return STRIDED
        spans = values.spans
        if self._obstacle or not spans.size.any():
            return Route("host", self._obstacle or "there is nothing to read")
        for number in np.unique(spans.file).tolist():
            if not isinstance(spans.files[number], LocalFile):
                self.admit(REMOTE, spans.files.shards[number].path)
                return REMOTE
        plan = ReadPlan.of(spans)
        mean = plan.reads.size.mean()
        if self._fallback and mean < driver.threshold():
            return _SMALL
        if device.type == "cuda" and mean < _COMPAT_BYTES:
            file = spans.files[int(spans.file[0])]
            _, route = driver.open_handle(file, device)
            if route.path == "compat":
                self.admit(route, file.path)
                return Route("host", f"{route.reason}; for short ranges one copy is then faster")
        return Transfer(plan, device, self.admit).start()

    def _finish(self, issued: Future[Transfer | Route], values: Lazy) -> _Loaded:
        transfer = issued.result()
        if isinstance(transfer, Route):
            return _through_host(values, transfer, self._device)
        assert isinstance(values, Arrays)
        data, dtype = transfer.result(), values.dtype
        if self._verify:
            values.spans.files.verify(values.spans)
        if not dtype.isnative:
            with side_stream(self._device):
                data = data.view(-1, dtype.itemsize // (2 if dtype.kind == "c" else 1)).flip(1)
            dtype = dtype.newbyteorder("=")
        batch = data.view(-1).view(to_tensor(np.empty(0, dtype)).dtype)
        return batch.view(len(values), *values.shape), transfer.carried

    def _deliver(self, job: Future[_Loaded]) -> Any:
        batch, carried = job.result()
        driver.count(carried)
        if isinstance(batch, list):
            return [hand_over(tensor, self._output) for tensor in batch]
        return hand_over(batch, self._output)


def _through_host(values: Lazy, route: Route, device: torch.device) -> _Loaded:
    with pinned.batches_for(device):
        batch = values.stack()
    tensors = batch if isinstance(batch, list) else [batch]
    with side_stream(device):
        moved = [pinned.upload(tensor, device) for tensor in tensors]
    carried = Counter({route: sum(tensor.nbytes for tensor in tensors)})
    return moved if tensors is batch else moved[0], carried
