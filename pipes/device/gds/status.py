"""Reports which route GPU reads take, and why."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...core.columns import Arrays
from ...errors import PipeError, UsageError
from ...storage import Files, Shard, Spans, list_files
from ...storage.names import is_url
from . import driver
from .reader import REMOTE, Reader
from .target import choose

_PROBE_BYTES = 1 << 20


@dataclass(frozen=True)
class GdsStatus:
    """The route by which bytes reach the GPU, and the reason for it."""

    path: str
    """The route's name. If several routes were used, the one that carried the most bytes.

    It is "direct", "compat" (kvikio reads into pinned memory), "host" (a host read and a pinned
    copy) or "unavailable".
    """
    reason: str
    carried: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """The bytes that this process has read, by path and reason. Empty after a trial."""

    def __str__(self) -> str:
        lines = [f"{path}, {size:,} bytes: {why}" for (path, why), size in self.carried.items()]
        return "\n".join(lines) or f"{self.path}: {self.reason}"


def gds_status(source: Any = None, *, device: Any = "cuda", timeout: float = 60) -> GdsStatus:
    """Tell the path that this process's GPU reads have taken, or else try one.

    A trial runs in a new process, so it starts no CUDA here and leaves no log.

    Args:
        source: Try a read from the largest of these files. By default, from a temporary file.
        device: The device to read to.
        timeout: The most seconds that a trial may take.

    >>> import shardpipes as sp
    >>> sp.gds_status().path in ("direct", "compat", "host", "unavailable")
    True
    """
    if source is None and driver.carried:
        carried = dict(driver.carried.most_common())
        return GdsStatus(*next(iter(carried)), {(p, why): n for (p, why), n in carried.items()})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if source is None:
            source = Path(folder, "trial")
            source.write_bytes(os.urandom(_PROBE_BYTES))
        shard = max(list_files(source), key=lambda shard: shard.size)
        if is_url(shard.path):
            return GdsStatus(*REMOTE)
        if not shard.size:
            raise UsageError(f"{shard.path} is empty; name a file with data in it")
        return _run_trial(
            shard, f"cuda:{device}" if isinstance(device, int) else device, folder, timeout
        )


def _run_trial(shard: Shard, device: Any, folder: str, timeout: float) -> GdsStatus:
    code = f"import sys, {__name__} as status; status._trial(*sys.argv[1:])"
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    log, answer = Path(folder, "stderr"), Path(folder, "answer")
    with log.open("wb") as errors:
        process = subprocess.Popen(
            [sys.executable, "-c", code, shard.path, str(device), answer],
            cwd=folder,  # cuFile writes its log where it starts
            env={**os.environ, "PYTHONPATH": paths},
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
        )
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        return GdsStatus("unavailable", f"a trial read did not finish within {timeout} s")
    finally:
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver outlives a kill
            process.wait(2)
    if answer.exists():
        return GdsStatus(*json.loads(answer.read_text()))
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return GdsStatus("unavailable", f"a trial read ended with status {process.returncode}: {last}")


def _trial(path: str, device: str, answer: str) -> None:
    files = Files(list_files(path))
    size = min(files.shards[0].size, _PROBE_BYTES)
    spans = Spans(files, np.array([0]), np.array([0]), np.array([size]))
    values = Arrays(spans, 1, np.dtype(np.uint8), (size,))
    try:
        batch = Reader(choose(device), "torch", fallback=True, verify=False).start(values)()
        result: tuple[str, str] = next(iter(driver.carried))
        if not np.array_equal(batch.cpu().numpy(), values.read()):
            result = ("unavailable", f"a trial by the {result[0]} path gave wrong bytes")
    except PipeError as error:
        result = ("unavailable", str(error))
    Path(answer).write_text(json.dumps(result))
