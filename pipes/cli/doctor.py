"""Report what this machine offers a data loader, and what to change.

It shows cores, shared memory, file limits, JPEG speed, optional packages, and whether a trial read
really goes through GPUDirect Storage. Advice does not change the exit code.

With DATA it also names that file system, times a few reads there, and says how it will be read.

With --gpu it then checks that every route to a GPU gives the host's bytes, and times each beside a
model step. That writes 1 GiB into a temporary folder in DATA. A failed check gives exit code 1.
"""

import argparse
import json
import os
import platform
import resource
import shutil
import time
from typing import Any

import numpy as np
from PIL import Image

from .._util.threads import cores
from ..codecs import Jpeg, RandomResizedCrop
from ..device.gds import gds_status
from ..storage.names import is_url
from . import doctor_files, doctor_gpu, options
from .report import in_bytes, print_table, version_of

_CORE = ("shardpipes", "torch", "numpy", "pillow", "simplejpeg")
_OPTIONAL = ("obstore", "webdataset", "backports.zstd", "cramjam", "torchdata")
_LITTLE_SHARED_MEMORY = 1 << 30
_FEW_FILES = 256
_MANY_SHARDS = 1024
_TRIAL_SECONDS = 0.5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="DATA",
        help="a file or folder on the disk or mount that holds your data",
    )
    parser.add_argument("--gpu", action="store_true", help="check and time every route to the GPU")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    files = doctor_files.examine(args.source) if args.source and not is_url(args.source) else None
    gpu = doctor_gpu.examine(args.source) if args.gpu else None
    trial = files.get("file") if files else args.source  # a folder may hold only other folders
    gds = gpu.pop("status") if gpu else gds_status(trial)
    facts: dict[str, Any] = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: version_of(name) for name in (*_CORE, *_OPTIONAL)},
        "cores": cores(),
        "machine_cores": os.cpu_count(),
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "crops_a_second": _crops_a_second(),
        "gds": {"path": gds.path, "reason": gds.reason},
    }
    if files:
        facts["files"] = files
    facts["advice"] = _advice(facts)
    if gpu:
        facts["gpu"] = gpu
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)
    return int(bool(gpu and gpu["failures"]))


def _crops_a_second() -> int:
    """Measure crops a second on one core, from a synthetic picture that is like a photo."""
    noise = np.random.default_rng(0).integers(0, 256, (75, 100, 3), np.uint8)
    data = Jpeg()(Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC))
    crop, count = RandomResizedCrop(224, flip=True), 0
    crop.decode(data)
    start = time.thread_time()
    while (spent := time.thread_time() - start) < _TRIAL_SECONDS:
        crop.decode(data, count)
        count += 1
    return round(count / spent)


def _advice(facts: dict[str, Any]) -> list[str]:
    advice = []
    if facts["shared_memory"] is not None and facts["shared_memory"] < _LITTLE_SHARED_MEMORY:
        advice.append(
            "/dev/shm is small. On Linux a pipe's batches go around it, but those of other "
            "DataLoaders do not: start the container with --shm-size=8g."
        )
    if 0 <= facts["open_files"] < _FEW_FILES:
        advice.append("Few files may be open at once. Raise the limit with `ulimit -n 4096`.")
    files = facts.get("files", {})
    if files.get("access") == "read" and files["descriptors"] < _MANY_SHARDS:
        advice.append(
            f"A process keeps {files['descriptors']} files open here. If a shuffle buffer spans "
            "more, they are opened again and again: raise the hard limit of `ulimit -n`."
        )
    return advice


def _print(facts: dict[str, Any]) -> None:
    packages, shared = facts["packages"], facts["shared_memory"]
    rows = {
        "python": f"{facts['python']} on {facts['platform']}",
        "packages": ", ".join(f"{name} {version}" for name, version in packages.items() if version),
        "not installed": ", ".join(name for name in packages if not packages[name]),
        "cores": f"{facts['cores']} usable, of {facts['machine_cores']}",
        "shared memory": "no /dev/shm" if shared is None else f"{in_bytes(shared)} free",
        "open files": "no limit" if facts["open_files"] < 0 else f"at most {facts['open_files']:,}",
        "JPEG speed": f"{facts['crops_a_second']:,} crops a second on one core (500 x 375 to 224)",
        "GPUDirect Storage": "{path}: {reason}".format(**facts["gds"]),
    }
    rows |= doctor_files.rows(facts["files"]) if "files" in facts else {}
    print_table(row for row in rows.items() if row[1])
    for advice in facts["advice"]:
        print(f"\n{advice}")
    if "gpu" in facts:
        doctor_gpu.report(facts["gpu"])
