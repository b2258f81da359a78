"""From planned values to a batch on the device, by the best route that is open."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...core.collate import to_tensor
from ...core.columns import Arrays
from ...core.lazy import Lazy
from ...errors import PipeError
from ...storage.local import LocalFile
from . import driver
from .device import Device
from .driver import Route
from .plan import ReadPlan
from .transfer import Transfer

STRIDED = Route("host", "samples in Fortran order, interleaved or of varying shape are no ranges")
REMOTE = Route("host", "the files are not on a local file system")
_SMALL = Route("host", "the ranges are under kvikio's gds_threshold, where one copy is faster")


class Reader:
    """The settings of one dataset. It starts CUDA and kvikio on first use, in the using process."""

    def __init__(self, device: torch.device, output: str, fallback: bool, verify: bool) -> None:
        self._settings = (device, output, fallback, verify)
        self._target, self._output, self._fallback, self._verify = self._settings
        self._owner = os.getpid()
        self._obstacle = driver.obstacle()
        self.uses_page_cache = self._obstacle is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, self._settings

    @functools.cached_property
    def _device(self) -> Device:
        return Device(self._target)

    def announce(self, path: str) -> None:
        """Say now if kvikio is out of reach."""
        if self._obstacle:
            self.admit(Route("host", self._obstacle), path)
            warnings.warn(f"reading through host memory: {self._obstacle}", stacklevel=4)

    def admit(self, route: Route, path: str) -> None:
        """Refuse anything but a direct read, if fallbacks are forbidden."""
        if not self._fallback and route != driver.CERTAIN:
            raise PipeError(
                f"{path} cannot surely be read by GPUDirect Storage, and fallback=False: "
                f"{route.reason}. Mend that, or pass fallback=True."
            )
        self.uses_page_cache |= route.path != "direct"

    def check_process(self) -> None:
        driver.refuse_fork(self._owner)

    def start(self, values: Lazy) -> Callable[[], Any]:
        """Start to read. The function that is returned waits, once, and gives the batch."""
        self.check_process()
        plan = self._plan(values)
        if isinstance(plan, Route):
            return functools.partial(self._through_host, values, plan)
        assert isinstance(values, Arrays)
        if self._verify:
            values.spans.files.verify(values.spans)
        return functools.partial(self._finish, Transfer(plan, self._device, self.admit), values)

    def _plan(self, values: Lazy) -> ReadPlan | Route:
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
        small = plan.reads.size.mean() < driver.threshold(strict=not self._fallback)
        return _SMALL if small else plan

    def _finish(self, transfer: Transfer, values: Arrays) -> Any:
        data, dtype = transfer.result(), values.dtype
        if not dtype.isnative:
            with self._device.working():
                data = data.view(-1, dtype.itemsize // (2 if dtype.kind == "c" else 1)).flip(1)
            dtype = dtype.newbyteorder("=")
        batch = data.view(-1).view(to_tensor(np.empty(0, dtype)).dtype)
        return self._device.hand_over(batch.view(len(values), *values.shape), self._output)

    def _through_host(self, values: Lazy, route: Route) -> Any:
        def move(tensor: torch.Tensor) -> Any:
            driver.count(route, tensor.nbytes)
            return self._device.hand_over(self._device.upload(tensor), self._output)

        batch = values.stack()
        return [move(tensor) for tensor in batch] if isinstance(batch, list) else move(batch)
