"""Examines the file system under a path for `doctor`, without writing to it."""

import contextlib
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from .._util.threads import ordered_map
from ..errors import UsageError
from ..storage import Shard, descriptors
from ..storage.listing import list_files
from ..storage.local import LocalFile, unreadable
from ..storage.mounts import kind_of
from ..storage.names import local_path
from ..storage.read_buffers import THREADS
from ..storage.shard import local_shard, open_file, settings_of
from .report import in_bytes

_LOOKED_AT = 256  # how many files are looked at; the largest is measured
_SMALL, _LARGE = 4096, 1 << 20
_TRIES, _SECONDS, _MOST_BYTES = 32, 0.5, 256 << 20


def examine(source: str) -> dict[str, Any]:
    path = local_path(source)
    if not os.path.exists(path):
        raise UsageError(f"there is no file or folder {path}")
    kind, point = kind_of(path)
    facts: dict[str, Any] = {"kind": kind, "mount_point": point}
    shards = filter(None, (local_shard(name, None) for name in _files_at(path)))
    shard = max(itertools.islice(shards, _LOOKED_AT), key=lambda each: each.size, default=None)
    if shard is None or not shard.size:
        return facts
    file = open_file(*list_files(shard.path))  # a new listing looks up the mount again
    assert isinstance(file, LocalFile)
    facts |= {"file": shard.path, "direct_io": file.mount.direct}
    facts |= {"access": "map" if file.address else "read", "reason": _reason(shard, file)}
    facts["reads_ahead_into"] = (
        "page cache" if file.address or file.mount.takes_advice else "memory"
    )
    facts["descriptors"] = descriptors.most_kept()
    try:
        return facts | _measure(shard)
    except OSError as error:
        raise unreadable(shard.path, error) from error


def _files_at(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, _, names in itertools.islice(os.walk(path), _LOOKED_AT):
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in names))


def _reason(shard: Shard, file: LocalFile) -> str:
    access = settings_of(shard).access
    if not file.address and (access == "map" or (access == "auto" and file.mount.is_disk)):
        return "the file cannot be mapped, or `ulimit -v` leaves no room for it"
    if access != "auto":
        return f"SHARDPIPES_ACCESS={access}"
    return "it is a local disk" if file.address else "a failed read of a map would kill the process"


def _measure(shard: Shard) -> dict[str, Any]:
    """Time a few reads. The page cache is not dropped, since a running job may need it."""
    rng = random.Random()
    with open(shard.path, "rb", buffering=0) as file:

        def read(size: int) -> int:
            start = rng.randrange(max(1, shard.size // size)) * size
            return len(os.pread(file.fileno(), size, start))

        def rate(threads: int) -> int:
            began, total = time.perf_counter(), 0
            reads = ordered_map(read, itertools.repeat(_LARGE), threads)
            with contextlib.closing(reads):  # type: ignore[type-var]
                while time.perf_counter() - began < _SECONDS and total < _MOST_BYTES:
                    total += next(reads)
            return round(total / (time.perf_counter() - began))

        return {
            "stat_ms": _milliseconds(lambda: os.stat(shard.path)),
            "open_ms": _milliseconds(lambda: os.close(os.open(shard.path, os.O_RDONLY))),
            "small_read_ms": _milliseconds(lambda: read(_SMALL)),
            "bytes_a_second": rate(0),
            "bytes_a_second_in_parallel": rate(THREADS),
        }


def _milliseconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _TRIES and sum(times) < _SECONDS:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return round(1e3 * statistics.median(times), 3)


def rows(facts: dict[str, Any]) -> dict[str, str]:
    direct = ", with direct_io" if facts.get("direct_io") else ""
    place = f" at {facts['mount_point']}" if facts["mount_point"] else ""
    found = {"file system": f"{facts['kind']}{place}{direct}"}
    if "file" not in facts:
        return found | {"files are": "not measured: name a file, or a folder that holds one"}
    way = "mapped" if facts["access"] == "map" else f"read by position, {THREADS} at a time"
    own = facts["reads_ahead_into"] == "memory"
    return found | {
        "files are": f"{way}: {facts['reason']}",
        "read ahead into": "each process's own memory" if own else "the page cache",
        "measured on": f"{facts['file']}, cached or not as it was",
        "a request takes": "stat {stat_ms} ms, open {open_ms} ms, 4 KiB {small_read_ms} ms".format(
            **facts
        ),
        "reads of 1 MiB": f"{in_bytes(facts['bytes_a_second'])} a second one by one, "
        f"{in_bytes(facts['bytes_a_second_in_parallel'])} with {THREADS} at a time",
    }
