"""The hardware and the versions that a figure was measured with."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

CORES = 2
PEERS = ["ffcv", "nvidia-dali-cuda130", "webdataset", "mosaicml-streaming", "litdata", "spdl"]
PEERS += ["av", "timm", "torchcodec", "turboloader"]
_OTHERS = ["shardpipes", "torch", "torchvision", "numpy", "pillow", "simplejpeg", "numba"]


def pin() -> None:
    """Give this process and its children two cores, so that no contender can take more."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def describe() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {(each.name or "").lower(): each.version for each in metadata.distributions()}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.release().split('-')[0]}",
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in _OTHERS + PEERS if name in installed},
    }
