"""Finds the kind of file system that a file is on, which decides how it is read."""

import contextlib
import errno
import functools
import mmap
import os
import re
from dataclasses import dataclass

# Any other kind may sit behind a network, where a failed page fault kills the process.
_DISKS = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|reiserfs|nilfs2|vfat|exfat|ntfs3|hfsplus|iso9660"
    r"|udf|squashfs|erofs|overlay|aufs|tmpfs|ramfs|rootfs|unknown"
)
_QUICK_SECONDS, _QUICK_RATE = 1e-4, 1e9  # a read from the page cache takes less


@dataclass
class Mount:
    """One file system, and what this process has measured about it."""

    kind: str
    point: str
    direct: bool
    """Whether reads bypass the page cache, as on FUSE with `direct_io`."""
    _waits: float = 1.0

    @property
    def is_disk(self) -> bool:
        return bool(_DISKS.fullmatch(self.kind)) and not self.direct

    @property
    def takes_advice(self) -> bool:
        """Whether the kernel can be asked to read ahead, into memory that all processes share."""
        return not self.direct and hasattr(os, "posix_fadvise")

    @property
    def is_slow(self) -> bool:
        """Whether enough of the last reads had to wait that threads are worth their cost."""
        return self.direct or self._waits > 1 / 8

    def note_read(self, size: int, seconds: float) -> None:
        self._waits += ((seconds > _QUICK_SECONDS + size / _QUICK_RATE) - self._waits) / 16


def mount_of(path: str, device: int, listing: str = "") -> Mount:
    """Find a file's mount. It is cached for one listing only, as device numbers are reused."""
    known = _known(listing)
    if device not in known:
        kind, point = kind_of(path)
        known[device] = Mount(kind, point, kind.startswith("fuse") and _is_direct(path))
    return known[device]


@functools.lru_cache(256)
def _known(listing: str) -> dict[int, Mount]:
    return {}


def kind_of(path: str) -> tuple[str, str]:
    """Return the type of the file system at `path`, and its mount point."""
    inside, found = os.path.realpath(path) + "/", ("unknown", "")
    with contextlib.suppress(OSError), open("/proc/self/mounts", "rb") as table:
        for line in table:
            _, escaped, kind, *_ = line.split(b" ")
            point = os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), escaped))
            if inside.startswith(point.rstrip("/") + "/") and len(point) >= len(found[1]):
                found = os.fsdecode(kind), point
    return found


def _is_direct(path: str) -> bool:
    """Detect FUSE's `direct_io`, which shows only by refusing a shared map."""
    try:
        with open(path, "rb", buffering=0) as file:
            mmap.mmap(file.fileno(), 1, mmap.MAP_SHARED, mmap.PROT_READ).close()
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) == errno.ENODEV
    return False
