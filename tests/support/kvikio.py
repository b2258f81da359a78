"""Lets the real kvikio read into host memory on a machine without NVIDIA's driver."""

import ctypes
import subprocess

# What kvikio looks up in libcuda. Each answers "not initialised", so every buffer counts as host.
_FUNCTIONS = """
    cuInit cuCtxCreate cuCtxCreate_v2 cuCtxCreate_v4 cuCtxDestroy cuCtxDestroy_v2 cuCtxGetCurrent
    cuCtxGetDevice cuCtxPopCurrent cuCtxPopCurrent_v2 cuCtxPushCurrent cuCtxPushCurrent_v2
    cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount cuDevicePrimaryCtxRelease
    cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuEventCreate cuEventDestroy
    cuEventDestroy_v2 cuEventQuery cuEventRecord cuEventSynchronize cuGetErrorName
    cuGetErrorString cuMemFreeHost cuMemGetAddressRange cuMemGetAddressRange_v2 cuMemHostAlloc
    cuMemHostRegister cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyAsync cuMemcpyBatchAsync
    cuMemcpyBatchAsync_v2 cuMemcpyDtoHAsync cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync
    cuMemcpyHtoDAsync_v2 cuPointerGetAttribute cuPointerGetAttributes cuStreamCreate
    cuStreamDestroy cuStreamDestroy_v2 cuStreamGetCtx cuStreamSynchronize cuStreamWaitEvent
    cuLaunchHostFunc
"""


def build_stand_in(folder):
    """Compile a libcuda.so.1 into `folder`, unless the real one is there. Returns what to load."""
    try:
        return ctypes.CDLL("libcuda.so.1")._name
    except OSError:
        pass
    source = "int cuDriverGetVersion(int *version) { *version = 0; return 0; }\n"
    source += "".join(f"int {name}(void) {{ return 3; }}\n" for name in _FUNCTIONS.split())
    library = str(folder / "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source.encode(), check=True)
    return library
