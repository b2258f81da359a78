"""kvikio in this process: its open files, and the route that their bytes really take."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from ..._util.validate import import_optional
from ...errors import DataError, PipeError, UsageError
from ...storage import File

_THREADS = 8  # kvikio's own default is one read at a time
MAX_OPEN = 32  # each holds two descriptors
_ALLOW_COMPAT_MODE = 1 << 1  # of cufile.h's CUfileDriverControlFlags
_NVME, _NVME_P2P = 4, 1 << 11  # of its CUfileDriverStatusFlags
_P2PDMA_OR_C2C = 1 << 0 | 1 << 3  # of its CUfileP2PFlags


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

_lock = threading.RLock()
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
    """Why kvikio cannot be used here, if it cannot. This starts nothing."""
    try:
        _kvikio()
        ctypes.CDLL("libcuda.so.1")  # kvikio asks the driver even about host memory
    except PipeError as error:
        return f"{error}; for CUDA 12 the extra is gds-cu12"
    except OSError:
        return "kvikio needs NVIDIA's driver, and libcuda.so.1 cannot be loaded"
    return None


def threshold(strict: bool) -> int:
    """The size under which kvikio makes a device read itself, through the host and blocking."""
    with _lock:
        defaults = start().defaults
        if strict:
            defaults.set("gds_threshold", 1)
        return int(defaults.get("gds_threshold"))


@functools.cache
def has_expandable_segments() -> bool:
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    return any("expandable_segments:True" in os.environ.get(n, "").replace(" ", "") for n in names)


def best_route(device: torch.device) -> Route:
    """The best route that this machine's set-up allows."""
    with _lock:
        kvikio = start()
        if device.type != "cuda":
            return _HOST_BUFFERS
        with torch.cuda.device(device):  # cuFile starts in the current context
            return _driver_route(kvikio)


def open_handle(file: File, device: torch.device) -> tuple[Any, Route]:
    """A kvikio handle for `file`, which closes when the last reference to it is dropped."""
    with _lock:
        route = best_route(device)
        key = (file.path, file.stamp, route)
        if key not in _files:
            try:
                _files[key] = _open(start(), file.path, route)
            except RuntimeError as error:
                raise DataError(f"{file.path} cannot be opened by kvikio: {error}") from error
            if len(_files) > MAX_OPEN:
                _files.popitem(last=False)
        _files.move_to_end(key)
        return _files[key]


def _kvikio() -> Any:
    for module in ("kvikio.defaults", "kvikio.cufile_driver"):
        import_optional(module, "gds", "GPUDirect Storage")
    return import_optional("kvikio", "gds", "GPUDirect Storage")


def start() -> Any:
    """The kvikio module. From here on it cannot be used in a forked child."""
    global _started_in
    kvikio = _kvikio()
    if _started_in is None:
        _started_in = os.getpid()
        chosen = {"KVIKIO_NTHREADS", "KVIKIO_NUM_THREADS"} & os.environ.keys()
        if not chosen and kvikio.defaults.get("num_threads") == 1:
            kvikio.defaults.set("num_threads", _THREADS)
    return kvikio


def _open(kvikio: Any, path: str, route: Route) -> tuple[Any, Route]:
    """Left to itself kvikio falls back in silence, so each mode is asked for by name."""
    if route.path == "direct":
        try:
            with kvikio.defaults.set("compat_mode", kvikio.CompatMode.OFF):
                return kvikio.CuFile(path, "r"), route
        except RuntimeError as error:
            cause = str(error).rpartition(": ")[2]
            route = Route("compat", f"cuFile refused the file or its file system: {cause}")
    with kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON):
        return kvikio.CuFile(path, "r"), route


def _driver_route(kvikio: Any) -> Route:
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
    return _cufile_route(kvikio.cufile_driver)


class _Properties(ctypes.Structure):
    """The start of cufile.h's CUfileDrvProps_t."""

    _fields_ = (
        ("nvidia_fs_version", ctypes.c_uint * 2),
        ("sizes", ctypes.c_size_t * 2),
        ("status", ctypes.c_uint),
        ("control", ctypes.c_uint),
        ("rest", ctypes.c_uint * 64),
    )


@functools.cache
def _cufile_route(cufile: Any) -> Route:
    try:
        with _keeping_stdin():
            cufile.driver_open()
    except RuntimeError as error:
        return Route("compat", f"cuFile did not start: {error}")
    # Not through kvikio, which keeps its first answer: all zeros, if the driver was not yet open.
    library, found, nvme = ctypes.CDLL("libcufile.so.0"), _Properties(), ctypes.c_uint()
    if error_code := library.cuFileDriverGetProperties(ctypes.byref(found)):
        return Route("compat", f"cuFile does not tell its set-up (error {error_code})")
    if not found.control & _ALLOW_COMPAT_MODE:
        return CERTAIN
    if hasattr(library, "cuFileDriverGetP2PFlags"):  # older versions have a bit of `status`
        library.cuFileDriverGetP2PFlags(_NVME, ctypes.byref(nvme))
    if any(found.nvidia_fs_version) or found.status & _NVME_P2P or nvme.value & _P2PDMA_OR_C2C:
        return LIKELY
    return Route(
        "compat",
        "neither the nvidia-fs kernel module nor PCI P2PDMA is set up; if GDS works here in "
        "another way, set allow_compat_mode to false in /etc/cufile.json",
    )


@contextmanager
def _keeping_stdin() -> Iterator[None]:
    """cuFile may close descriptor 0 when it cannot open nvidia-fs's devices."""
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
    global _lock
    _lock = threading.RLock()
    carried.clear()


os.register_at_fork(after_in_child=_after_fork)
