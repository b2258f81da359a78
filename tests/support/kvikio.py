"""Lets the real kvikio run on a machine without NVIDIA's driver."""

import subprocess
from pathlib import Path

# What else kvikio and torch look up. These fail as "not initialised".
_UNUSED = {
    "libcuda.so.1": """
        cuCtxCreate cuCtxCreate_v2 cuCtxCreate_v4 cuCtxDestroy cuCtxDestroy_v2
        cuCtxPopCurrent cuCtxPushCurrent cuDeviceGetAttribute cuDeviceGetCount
        cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2
        cuEventCreate cuEventDestroy cuEventDestroy_v2 cuEventQuery cuEventRecord cuEventSynchronize
        cuGetErrorName cuGetErrorString cuMemGetAddressRange cuMemHostRegister cuMemcpyBatchAsync
        cuMemcpyAsync cuMemcpyDtoHAsync cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync
        cuStreamDestroy cuStreamDestroy_v2 cuStreamGetCtx cuStreamWaitEvent
        cuCtxGetDevice cuLaunchHostFunc cuMemcpyHtoDAsync_v2
    """,
    "libcufile.so.0": """
        cuFileWrite cuFileBufRegister cuFileBufDeregister cuFileDriverClose
        cuFileDriverClose_v2 cuFileDriverSetPollMode cuFileDriverSetMaxCacheSize
        cuFileDriverSetMaxPinnedMemSize cuFileBatchIOSetUp cuFileBatchIOSubmit
        cuFileBatchIOGetStatus cuFileBatchIOCancel cuFileBatchIODestroy cuFileReadAsync
        cuFileWriteAsync cuFileStreamRegister cuFileStreamDeregister
    """,
}
_FAILING = 'int {0}(void) {{ return note("{0}", 0, 0), 3; }}\n'


def build_stand_ins(folder):
    """Compile stand_in_cuda.c into `folder`. Returns the value for LD_PRELOAD."""
    for name, unused in _UNUSED.items():
        source = Path(__file__).with_name("stand_in_cuda.c").read_text()
        source += "".join(_FAILING.format(function) for function in unused.split())
        options = ["-shared", "-fPIC", f"-Wl,-soname,{name}", *["-DCUFILE"] * ("file" in name)]
        command = ["cc", *options, "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source.encode(), check=True)
    return ":".join(str(folder / name) for name in _UNUSED)
