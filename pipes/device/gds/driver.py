"""Manages kvikio in this process: its open files, and the route that their bytes really take."""

from __future__ import annotations

import functools
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch

from ..._util.validate import import_optional
from ...errors import DataError, PipeError, UsageError
from ...storage import File
from ..streams import libcuda, working_on
from . import cufile

_THREADS = 8  # kvikio's own default is one read at a time
MAX_OPEN = 32  # each holds up to two descriptors


class Route(NamedTuple):
    path: str
    reason: str


CERTAIN = Route("direct", "cuFile accepted the file, and its compatibility mode is off")
LIKELY = Route(
    "direct",
    "GDS is set up and cuFile accepted the file, but cuFile may still fall back unseen; "
    "to rule that out, set allow_compat_mode to false in /etc/cufile.json",
)
_HOST_BUFFERS = Route("compat", "device='cpu' reads into host memory")

carried: Counter[Route] = Counter()
"""The bytes that each route has delivered in this process."""

_lock = threading.Lock()
_opening = threading.Lock()  # separate, so that a slow open does not hold up the training thread
_files: OrderedDict[tuple[str, int, Route], tuple[Any, Route]] = OrderedDict()
_started_in: int | None = None


def count(sizes: Counter[Route]) -> None:
    with _lock:
        carried.update(sizes)


def refuse_fork(owner: int) -> None:
    """Raise in a process that was forked from `owner`, or from one that had started kvikio."""
    if {owner, _started_in or owner} != {os.getpid()}:
        raise UsageError(
            "GPUDirect reads cannot run in a forked process, such as a DataLoader's worker: CUDA "
            "and kvikio do not survive a fork. Use num_workers=0, as the reads already run in "
            "the background, or multiprocessing_context='spawn'."
        )


def obstacle() -> str | None:
    """Return why kvikio cannot be used here, if it cannot. This starts nothing."""
    try:
        _kvikio()
    except PipeError as error:
        return f"{error}; for CUDA 12 the extra is gds-cu12"
    if not libcuda():  # kvikio asks the driver even about host memory
        return "kvikio needs NVIDIA's driver, and libcuda.so.1 cannot be loaded"
    return None


def threshold() -> int:
    """Return the size under which kvikio expects a direct read to be slower than a host read."""
    return int(start().defaults.get("gds_threshold"))


@functools.cache
def has_expandable_segments() -> bool:
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    return any("expandable_segments:True" in os.environ.get(n, "").replace(" ", "") for n in names)


def open_handle(file: File, device: torch.device) -> tuple[Any, Route]:
    """Open `file` on the best route. The handle closes when its last reference is dropped."""
    with _opening, working_on(device) if device.type == "cuda" else nullcontext():
        kvikio = start()
        try:
            route = _best_route(kvikio, device)
            key = (file.path, file.stamp, route)
            if key not in _files:
                _files[key] = _open(kvikio, file.path, route)
        except RuntimeError as error:
            raise DataError(f"{file.path} cannot be opened by kvikio: {error}") from error
        _files.move_to_end(key)
        if len(_files) > MAX_OPEN:
            _files.popitem(last=False)
        return _files[key]


def _kvikio() -> Any:
    for module in ("kvikio.defaults", "kvikio.cufile_driver"):
        import_optional(module, "gds", "GPUDirect Storage")
    return import_optional("kvikio", "gds", "GPUDirect Storage")


def start() -> Any:
    """Import and start kvikio. After this, a forked child cannot use it."""
    global _started_in
    kvikio = _kvikio()
    with _lock:
        if _started_in is None:
            _started_in = os.getpid()
            chosen = {"KVIKIO_NTHREADS", "KVIKIO_NUM_THREADS"} & os.environ.keys()
            if not chosen and kvikio.defaults.get("num_threads") == 1:
                kvikio.defaults.set("num_threads", _THREADS)
    return kvikio


def _open(kvikio: Any, path: str, route: Route) -> tuple[Any, Route]:
    if route.path == "direct":
        try:
            return cufile.DirectFile(path, kvikio.defaults.get("num_threads")), route
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", error)
            route = Route("compat", f"cuFile refused the file or its file system: {cause}")
    # Avoid changing a setting that other threads use.
    if kvikio.defaults.is_compat_mode_preferred():
        return kvikio.CuFile(path, "r"), route
    with kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON):
        return kvikio.CuFile(path, "r"), route


def _best_route(kvikio: Any, device: torch.device) -> Route:
    if device.type != "cuda":
        return _HOST_BUFFERS
    if kvikio.defaults.get("compat_mode") == kvikio.CompatMode.ON:
        return Route("compat", "kvikio's compatibility mode is switched on (KVIKIO_COMPAT_MODE)")
    if kvikio.defaults.is_compat_mode_preferred():
        return Route(
            "compat",
            "kvikio cannot use cuFile: libcufile is missing, this is WSL, or /run/udev cannot be "
            "read (in a container, mount it)",
        )
    if os.environ.get("CUFILE_FORCE_COMPAT_MODE", "").lower() == "true":
        return Route("compat", "CUFILE_FORCE_COMPAT_MODE is set")
    cufile.bind(device)  # cuFile starts, and registers files, in the current context
    return _cufile_route(kvikio.cufile_driver)


@functools.cache
def _cufile_route(cufile_driver: Any) -> Route:
    try:
        with _keeping_stdin():
            cufile_driver.driver_open()
        found = cufile.set_up()
    except RuntimeError as error:
        return Route("compat", f"cuFile did not start: {error}")
    if not found.may_fall_back:
        return CERTAIN
    if found.has_gds:
        return LIKELY
    return Route(
        "compat",
        "neither the nvidia-fs kernel module nor PCI P2PDMA is set up; if GDS works here in "
        "another way, set allow_compat_mode to false in /etc/cufile.json",
    )


@contextmanager
def _keeping_stdin() -> Iterator[None]:
    """Protect descriptor 0, which cuFile may close when it cannot open nvidia-fs's devices."""
    saved = None
    with suppress(OSError):
        saved = os.dup(0)
    try:
        yield
    finally:
        if saved is not None:
            try:
                os.fstat(0)
            except OSError:
                os.dup2(saved, 0)
            os.close(saved)


def _after_fork() -> None:
    global _lock, _opening
    _lock, _opening = threading.Lock(), threading.Lock()
    carried.clear()


os.register_at_fork(after_in_child=_after_fork)
