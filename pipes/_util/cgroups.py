"""The limits that a container or a scheduler sets, in either version of control groups."""

import contextlib
import math
import os
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self/cgroup")


def cpu_quotas() -> list[int]:
    """List the CPU quotas that apply to this process, in cores."""
    quotas = []
    for old, new in _folders("cpu"):
        v1 = _limits(old / "cpu.cfs_quota_us") + _limits(old / "cpu.cfs_period_us")
        pairs = (pair for pair in (v1, _limits(new / "cpu.max")) if len(pair) == 2)
        quotas += [math.ceil(quota / period) for quota, period in pairs]
    return quotas


def memory() -> int:
    """Get the memory limit of this process in bytes, page cache included."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for old, new in _folders("memory"):
        for file in (old / "memory.limit_in_bytes", new / "memory.max", new / "memory.high"):
            limits += _limits(file)
    return min(limits)


def _folders(controller: str) -> list[tuple[Path, Path]]:
    """List this process's groups and their parents, as (cgroup v1, cgroup v2) folders."""
    groups = {Path()}  # a container may see its own group as the root
    with contextlib.suppress(OSError):
        for line in _OWN.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    return [(_ROOT / controller / group, _ROOT / group) for group in groups]


def _limits(file: Path) -> list[int]:
    """Read the numbers in a file. Skip "max" and -1, which mean no limit."""
    try:
        return [int(word) for word in file.read_text().split() if word.isdigit() and int(word)]
    except OSError:
        return []
