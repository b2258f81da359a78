"""Local files, and the checks that they have not changed since they were listed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import xxhash

from .._util.randomness import derive
from ..errors import DataError
from .file import File
from .mounts import Mount
from .watch import Mark, changes, mark, watch, written_since

_SAMPLE = 4096
_WHOLE = 64 << 10  # files up to this size are sampled whole
_ASK_SECONDS, _ASK_EVERY = 0.5, 16  # a batch makes a few checks
_ASKED_AN_ITERATION = 8


@dataclass
class LastSeen:
    """What a listed file looked like when it was last opened. Workers get a copy."""

    device: int = 0
    times: tuple[int, int] | None = None
    starts: tuple[int, ...] = ()
    """The offsets of the bytes that `sample` hashes."""
    sample: int = 0
    mark: Mark | None = None
    """Detects writes since then that the sampled bytes would miss."""
    path: str = ""
    """The path of the file that `mark` watches."""
    written: bool = False
    """Whether the process that pickled this had detected a write since `mark`."""

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot use its parent's inotify queue, so pickle the result instead.
        state = vars(self).copy()
        if self.mark:
            with contextlib.suppress(OSError), open(self.path, "rb", buffering=0) as file:
                state["written"] = self.was_written(file.fileno(), os.fstat(file.fileno()))
        return state

    def was_written(self, descriptor: int, status: os.stat_result) -> bool:
        return self.written or written_since(self.mark, descriptor, status)


def version_of(status: os.stat_result) -> str:
    return str(status.st_mtime_ns)


def unreadable(path: str, error: OSError) -> DataError:
    fix = "Check the disk or the mount that holds it."
    if isinstance(error, FileNotFoundError | PermissionError):
        fix = "Restore it or its permissions."
    return DataError(f"{path} cannot be read: {error.strerror}. {fix}")


@dataclass(frozen=True)
class ListedFile:
    """A file as it was listed. With `checksummed`, its reader notices any change of its bytes."""

    path: str
    size: int
    version: str
    seen: LastSeen
    checksummed: bool


class LocalFile(File):
    """The base of mapped and unmapped local files. It detects changes since the listing."""

    fragile = False
    """Whether reading the file after it was truncated would crash the process."""

    def __init__(self, listed: ListedFile, mount: Mount) -> None:
        self.path, self.size, self.mount = listed.path, listed.size, mount
        self._listed, self._changes, self._asked = listed, 0, 0.0
        self._status: tuple[int | str, ...] = ()

    def check(self) -> None:
        _CheckSchedule.checks += 1
        is_due = _CheckSchedule.checks >= _ASK_EVERY or self._asked < _CheckSchedule.began
        if is_due or self._changes != changes():
            check_all((self,))

    def examine(self, descriptor: int | None = None) -> None:
        """Check the file with `stat`, by its path or by a descriptor that was just opened."""
        count, self._asked = changes(), time.monotonic()
        # A watch that has not fired is still set; setting it again costs a lookup.
        if descriptor is None:
            watched = count == self._changes or watch(self.path)
        else:
            watched = watch(f"/proc/self/fd/{descriptor}")
        try:
            status = os.stat(self.path if descriptor is None else descriptor)
            if status.st_size != self.size:
                raise self.changed(f"then {self.size} bytes, now {status.st_size}")
            # Some mounts give a file another inode number each time.
            place = f"{status.st_dev} {status.st_ino}" if self.mount.is_disk else self.path
            now = place, self.size, status.st_mtime_ns, status.st_ctime_ns
            if now != self._status:
                self._compare(status, descriptor)
                if self._status:
                    self._forget()
                if not (self._status and self.fragile and place != self._status[0]):
                    # A map keeps the bytes of a file that was replaced, and so it keeps its stamp.
                    self.stamp = derive(*now, self._listed.seen.sample)
                self._status = now
        except OSError as error:
            raise unreadable(self.path, error) from error
        self._changes = count if watched or not self.fragile else 0

    def changed(self, how: str) -> DataError:
        return DataError(
            f"{self.path} has changed since it was listed ({how}). Restore it, or build the pipe "
            "again to read the new file."
        )

    def _forget(self) -> None:
        """Drop everything cached for this file, since its times have changed."""

    def _compare(self, status: os.stat_result, descriptor: int | None) -> None:
        """Raise if the file's bytes have changed. `chmod`, `rsync` and new links do not count."""
        listed, seen = self._listed, self._listed.seen
        times = status.st_mtime_ns, status.st_ctime_ns
        if times == seen.times and not self._status:
            return
        if descriptor is None:
            with open(self.path, "rb", buffering=0) as file:
                return self._compare(status, file.fileno())
        sample = self._sample(descriptor)
        if seen.times and sample != seen.sample:
            raise self.changed("it has other bytes")
        if not (listed.checksummed or (seen.times and self.size <= _WHOLE)):
            before = str(seen.times[0]) if seen.times else listed.version
            if before not in ("", version_of(status)) and self._keeps_times(status):
                raise self.changed("it has a new modification time, and no checksums to go by")
            if seen.times != times and seen.was_written(descriptor, status):
                raise self.changed("it was written to")
            seen.path = self.path
            seen.mark = mark(descriptor, status) if self.size > _WHOLE else None
        seen.sample, seen.times = sample, times

    def _keeps_times(self, status: os.stat_result) -> bool:
        """Whether modification times are stable. Some FUSE mounts give a new one on each `stat`."""
        is_fuse = self.mount.kind.startswith("fuse")
        return not is_fuse or os.stat(self.path).st_mtime_ns == status.st_mtime_ns

    def _sample(self, descriptor: int) -> int:
        """Hash a few parts of the file. For a checksummed file, its end is enough."""
        if self.size <= _WHOLE:
            return xxhash.xxh3_64_intdigest(os.pread(descriptor, self.size, 0))
        seen, last = self._listed.seen, self.size - _SAMPLE
        seen.starts = seen.starts or ((last,) if self._listed.checksummed else (0, last // 2, last))
        parts = (os.pread(descriptor, _SAMPLE, start) for start in seen.starts)
        return xxhash.xxh3_64_intdigest(b"".join(parts))


class _CheckSchedule:
    """The schedule of periodic checks, since inotify misses changes from other machines."""

    due = 0.0
    began = 0.0
    credit = 0
    checks = 0


def begin_iteration() -> None:
    """Have the first few files checked again, since data is often replaced between epochs."""
    _CheckSchedule.began, _CheckSchedule.credit = time.monotonic(), _ASKED_AN_ITERATION


def check_all(files: Collection[File]) -> None:
    """Call `check` on these files, with at most one `stat` unless one of them has changed."""
    count, local = changes(), []
    for file in files:
        if not isinstance(file, LocalFile):
            file.check()
            continue
        local.append(file)
        if file._changes != count:
            file.examine()
        elif _CheckSchedule.credit > 0 and file._asked < _CheckSchedule.began:
            _CheckSchedule.credit -= 1
            file.examine()
    _CheckSchedule.checks += 1
    if not local or _CheckSchedule.checks < _ASK_EVERY:
        return
    _CheckSchedule.checks = 0
    if (now := time.monotonic()) > _CheckSchedule.due:
        _CheckSchedule.due = now + _ASK_SECONDS
        oldest = min(local, key=attrgetter("_asked"))
        if now - oldest._asked > _ASK_SECONDS:
            oldest.examine()
