"""A bounded cache of open file descriptors."""

import contextlib
import fcntl
import os
import resource

_MOST = 4096
_SHARE = 4  # keep at most a quarter of the process's limit
_SELECTABLE = 1024  # `select` fails on higher numbers, so lower ones are left to other code


class Descriptor:
    """A descriptor that closes with its last reference, and so never during a read."""

    number = -1

    def __init__(self, path: str, flags: int = 0, folder: int | None = None) -> None:
        self.number = os.open(path, os.O_RDONLY | flags, dir_fd=folder)

    def __del__(self, close: object = os.close) -> None:
        if self.number >= 0:
            try:  # noqa: SIM105 - modules may be gone by now
                close(self.number)  # type: ignore[operator]
            except OSError:
                pass


_kept: dict[int, Descriptor] = {}
kept = _kept.get


def most_kept() -> int:
    """Return how many descriptors may be kept. `keep` raises a low soft limit to fit them."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return _MOST if hard < 0 else max(1, min(_MOST, hard // _SHARE))


def keep(key: int, descriptor: Descriptor) -> None:
    """Cache a descriptor, and drop the oldest if there are too many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft // _SHARE <= len(_kept) and soft < (wanted := _SHARE * most_kept()):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    if descriptor.number in range(_SELECTABLE // _SHARE, _SELECTABLE) and soft > _SELECTABLE:
        with contextlib.suppress(OSError):
            low = descriptor.number
            descriptor.number = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _SELECTABLE)
            os.close(low)
    while len(_kept) >= (_MOST if soft < 0 else max(1, min(_MOST, soft // _SHARE))):
        with contextlib.suppress(RuntimeError, StopIteration):  # another thread was quicker
            drop(next(iter(_kept)))
    _kept[key] = descriptor


def drop(key: int) -> None:
    _kept.pop(key, None)
