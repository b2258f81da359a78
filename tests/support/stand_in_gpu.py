"""Two GPUs made of host memory, for a process that has loaded stand_in_cuda.c.

They replace the calls of torch and cupy that need a driver, and add them to that library's log.
Work is done at once, so the log shows what was asked for, and not what a GPU would do with it.
"""

import ctypes
import functools
import importlib.machinery
import itertools
import mmap
import os
import re
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

_ARENA = 16 << 30  # of address space, which is never used twice
_PID = os.getpid()
_pinned = []
_numbers = itertools.count(1)
_empty, _empty_like, _to = torch.empty, torch.empty_like, torch.Tensor.to


class Call(NamedTuple):
    thread: int
    name: str
    a: int
    b: int


def note(name, a=0, b=0):
    if name in ("allocate", "blocking_copy", "pin", "synchronize"):
        ctypes.CDLL("libcuda.so.1").unsafe_in_capture()
    with open(os.environ["STAND_IN_LOG"], "a") as log:
        log.write(f"{threading.get_native_id()} {name} {int(a)} {int(b)}\n")


def calls(*names):
    """The calls with these names, or all."""
    lines = Path(os.environ["STAND_IN_LOG"]).read_text()
    found = re.findall(rf"^(\d+) ({'|'.join(names) or '[^ ]+'}) (\d+) (\d+)\n", lines, re.M)
    return [Call(int(thread), name, int(a), int(b)) for thread, name, a, b in found]


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


current = _Current()


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current.device if index is None else index


def set_device(device):
    """As cudaSetDevice, which creates a context."""
    previous, current.device = current.device, _index(device)
    if current.device != previous:
        note("context", current.device)
    return previous


def _restore_device(index):
    current.device = index


class Stream:
    """In the log, a default stream is 0."""

    def __init__(self, device=None, priority=0, number=None):
        self.device = torch.device("cuda", _index(device))
        self.number = next(_numbers) if number is None else number

    def synchronize(self):
        note("synchronize", self.number)

    def wait_stream(self, other):
        note("wait_stream", self.number, other.number)


_DEFAULT = [Stream(index, number=0) for index in range(2)]


def current_stream(device=None):
    return current.streams.get(_index(device), _DEFAULT[_index(device)])


def set_stream(stream):
    set_device(stream.device)
    current.streams[current.device] = stream


class CUDAGraph:
    """A capture fails if any other thread has made a call that is unsafe during one."""

    def capture_begin(self):
        pass

    def capture_end(self):
        if {call.thread for call in calls("breaks_capture")} - {threading.get_native_id()}:
            raise RuntimeError("operation failed due to a previous error during capture")


class OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return self.place

    @property
    def __cuda_array_interface__(self):
        return self.plain().numpy().__array_interface__

    def plain(self):
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def cpu(self):
        return self.plain().clone()

    def numpy(self):
        raise TypeError("a CUDA tensor is no numpy array")

    def tolist(self):
        return self.plain().tolist()

    def record_stream(self, stream):
        note("record_stream", stream.number, self.data_ptr())

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        if function.__name__ == "copy_":
            note("copy", current_stream(first.device).number, is_pinned(args[1]))
        elif function.__name__ == "__getitem__" and isinstance(args[1], torch.Tensor):
            note("gather", current_stream(first.device).number)
        return _placed(result, first.device) if type(result) is torch.Tensor else result


def _placed(tensor, device):
    tensor = tensor.as_subclass(OnGpu)
    tensor.place = torch.device("cuda", _index(device))
    return tensor


def _is_gpu(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _pin(tensor):
    note("pin", tensor.nbytes, current.device)
    _pinned.append(tensor)
    return tensor


def is_pinned(tensor):
    pointer = tensor.data_ptr()
    if any(0 <= pointer - kept.data_ptr() < kept.nbytes for kept in _pinned):
        return True
    sizes = {call.a: call.b for call in calls("cuMemHostRegister", "cuMemHostUnregister")}
    return any(0 <= pointer - start < size for start, size in sizes.items())


def to(tensor, *args, non_blocking=False, **kwargs):
    if not (args and _is_gpu(args[0])):
        return _to(tensor, *args, **kwargs)
    if tensor.is_cuda:
        return tensor
    note(
        "copy" if non_blocking else "blocking_copy",
        current_stream(args[0]).number,
        is_pinned(tensor),
    )
    return _placed(tensor.clone(), args[0])


def empty_like(tensor, pin_memory=False, **kwargs):
    if pin_memory:
        note("staged", tensor.nbytes)
    like = _empty_like(tensor, **kwargs)
    return _pin(like) if pin_memory else like


@functools.cache
def install():
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    arena = np.frombuffer(mmap.mmap(-1, _ARENA, flags), np.uint8)
    driver, lock, used = ctypes.CDLL("libcuda.so.1"), threading.Lock(), 0
    ctypes.c_size_t.in_dll(driver, "device_start").value = arena.ctypes.data
    ctypes.c_size_t.in_dll(driver, "device_size").value = _ARENA

    def empty(*shape, device=None, pin_memory=False, **kwargs):
        nonlocal used
        if not _is_gpu(device):
            tensor = _empty(*shape, device=device, **kwargs)
            return _pin(tensor) if pin_memory else tensor
        like = _empty(*shape, device="meta", **kwargs)
        with lock:
            start, used = used, used + -(-like.nbytes // 512) * 512
        note("allocate", current_stream(device).number, like.nbytes)
        memory = torch.from_numpy(arena[start : start + like.nbytes])
        return _placed(memory.view(like.dtype).view(like.shape), device)

    torch.empty, torch.empty_like = empty, empty_like
    torch.Tensor.to, torch.Tensor.is_pinned = to, is_pinned
    torch.from_dlpack = torch.utils.dlpack.from_dlpack = lambda a: getattr(a, "tensor", a)
    torch._C._cuda_hasPrimaryContext = lambda index: index in {c.a for c in calls("context")}
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        Stream=Stream,
        _exchange_device=set_device,
        _maybe_exchange_device=_restore_device,
        current_device=lambda: current.device,
        current_stream=current_stream,
        default_stream=lambda device=None: _DEFAULT[_index(device)],
        device_count=lambda: 2,
        get_device_name=lambda device: "stand-in",
        init=lambda: None,
        is_available=lambda: True,
        is_initialized=lambda: os.getpid() == _PID,
        set_device=set_device,
        set_stream=set_stream,
        synchronize=lambda: note("synchronize", 0),
        _sleep=lambda cycles: None,
    )
    cupy = sys.modules["cupy"] = ModuleType("cupy")
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    cupy.cuda = SimpleNamespace(
        Device=nullcontext, get_current_stream=lambda: SimpleNamespace(ptr=0)
    )
    array = type("ndarray", (SimpleNamespace,), {"__module__": "cupy"})
    cupy.from_dlpack = lambda tensor: array(tensor=tensor)
