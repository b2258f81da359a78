"""The folders in which `cache()` keeps its datasets when it is given no path."""

import contextlib
import fcntl
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

from .locks import lock
from .space import Space


def stores_in(space: Space) -> Path:
    return Path(space.root, "datasets")


def hold_store(folder: Path, owner: object) -> None:
    """Mark a store as just used, and keep it from eviction for as long as `owner` lives."""
    descriptor = _open_lock(folder)
    weakref.finalize(owner, os.close, descriptor)
    lock(descriptor, fcntl.LOCK_SH)
    os.utime(folder)


def _open_lock(folder: Path) -> int:
    return os.open(folder / "held.lock", os.O_RDWR | os.O_CREAT, 0o600)


def stores(space: Space) -> Iterator[tuple[float, int, Path]]:
    """Yield (last use, bytes, folder) for each store."""
    for folder in stores_in(space).glob("*/"):
        with contextlib.suppress(OSError):
            sizes = (file.stat().st_size for file in folder.iterdir())
            yield folder.stat().st_mtime, sum(sizes), folder


def evict_stores(space: Space, room: int) -> int:
    """Delete the oldest stores that no job holds until the rest fits. Return the freed bytes."""
    found = sorted(stores(space))
    left = total = sum(size for _, size, _ in found)
    for _, size, folder in found:
        if left > room:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := _open_lock(folder))
                lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
                left -= size
    return total - left
