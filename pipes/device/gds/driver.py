"""kvikio in this process: its open files, and the route that their bytes really take."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import Counter, OrderedDict
from typing import Any, NamedTuple

from ..._util.validate import import_optional
from ...errors import DataError, PipeError, UsageError
from ...storage import File

_THREADS = 8  # kvikio's own default is one read at a time
_MAX_OPEN = 32  # each holds two descriptors


class Route(NamedTuple):
    path: str
    reason: str


CERTAIN = Route("direct", "cuFile accepted the file, and its compatibility mode is off")
LIKELY = Route(
    "direct",
    "nvidia-fs is loaded and cuFile accepted the file, but cuFile may still fall back unseen; "
    "to rule that out, set allow_compat_mode to false in /etc/cufile.json",
)
_HOST_BUFFERS = Route("compat", "device='cpu' reads into host memory")

carried: Counter[Route] = Counter()
"""The bytes that each route has delivered in this process."""

_lock = threading.RLock()
_files: OrderedDict[tuple[str, int, bool], tuple[Any, Route]] = OrderedDict()
_started_in: int | None = None


def count(route: Route, size: int) -> None:
    with _lock:
        carried[route] += size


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
        defaults = _start().defaults
        if strict:
            defaults.set("gds_threshold", 1)
        return int(defaults.get("gds_threshold"))


def open_handle(file: File, cuda: bool) -> tuple[Any, Route]:
    """A kvikio handle for `file`, which closes when the last reference to it is dropped."""
    key = (file.path, file.stamp, cuda)
    with _lock:
        if key not in _files:
            try:
                _files[key] = _open(_start(), file.path, cuda)
            except RuntimeError as error:
                raise DataError(f"{file.path} cannot be opened by kvikio: {error}") from error
            if len(_files) > _MAX_OPEN:
                _files.popitem(last=False)
        _files.move_to_end(key)
        return _files[key]


def _kvikio() -> Any:
    for module in ("kvikio.defaults", "kvikio.cufile_driver"):
        import_optional(module, "gds", "GPUDirect Storage")
    return import_optional("kvikio", "gds", "GPUDirect Storage")


def _start() -> Any:
    global _started_in
    kvikio = _kvikio()
    if _started_in is None:
        _started_in = os.getpid()
        chosen = {"KVIKIO_NTHREADS", "KVIKIO_NUM_THREADS"} & os.environ.keys()
        if not chosen and kvikio.defaults.get("num_threads") == 1:
            kvikio.defaults.set("num_threads", _THREADS)
    return kvikio


def _open(kvikio: Any, path: str, cuda: bool) -> tuple[Any, Route]:
    """Left to itself kvikio falls back in silence, so each mode is asked for by name."""
    route = _driver_route(kvikio) if cuda else _HOST_BUFFERS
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
    """The best route that this machine's set-up allows."""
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


@functools.cache
def _cufile_route(cufile: Any) -> Route:
    try:
        cufile.driver_open()  # until then its properties read as zero
        if not cufile.get("allow_compat_mode"):
            return CERTAIN
        if cufile.get("is_gds_available"):
            return LIKELY
    except RuntimeError as error:
        return Route("compat", f"cuFile did not start: {error}")
    return Route("compat", "the nvidia-fs kernel module is not loaded")


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    carried.clear()


os.register_at_fork(after_in_child=_after_fork)
