"""The part of `shardpipes doctor` that needs a GPU."""

import os
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..device.gds import gds_status
from ..diagnosis.gpu import DEFAULT, GpuTrial, drop_from_cache, table
from ..errors import PipeError, UsageError
from .report import note, print_table, version_of

_SIZES = {"count": 128, "side": 128, "batch": 4}
_ROUNDS = 3
_EPOCH_SECONDS = 1.5
_PACKAGES = ("kvikio-cu13", "kvikio-cu12", "cupy-cuda13x", "cupy-cuda12x")
_SETTINGS = ("KVIKIO_", "CUFILE_", "PYTORCH_", "CUDA_VISIBLE_DEVICES")


def examine(source: str | None) -> dict[str, Any]:
    """Check and time each route to the GPU. A failed check does not stop the other checks."""
    place = Path(source or tempfile.gettempdir())
    if not place.exists():
        raise UsageError(f"{source} is not a local file or folder; name one on the disk to try")
    if not torch.cuda.is_available():
        raise PipeError(
            f"--gpu needs a CUDA device, and torch {torch.__version__} sees none. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES."
        )
    # Use the last GPU and never make it current, so that a stray context on the first shows.
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    place = place if place.is_dir() else place.parent
    facts: dict[str, Any] = {
        "device": f"{device}, {torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}",
        "packages": {name: version for name in _PACKAGES if (version := version_of(name))},
        "settings": {name: v for name, v in os.environ.items() if name.startswith(_SETTINGS)},
        "folder": str(place.resolve()),
        "checks": {},
        "captures": {},
        "failures": {},
    }

    def attempt(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        note(f"{name}...")
        try:
            return function(*arguments)
        except Exception:
            facts["failures"][name] = traceback.format_exc()
            return None

    with tempfile.TemporaryDirectory(prefix="shardpipes-", dir=place) as folder:
        trial = GpuTrial(Path(folder), device, **_SIZES)
        status = facts["status"] = gds_status(folder, device=device)
        # cuFile could hang or end this process, and lose the report.
        if status.path == "unavailable":
            facts["failures"][DEFAULT] = f"{status.reason}\n"
            trial.avoid_cufile()
        for route in trial.routes:
            for output in trial.outputs(route):
                name = f"{route}, as {output}"
                facts["checks"][name] = attempt(name, trial.check, route, output)
        if not facts["failures"]:
            facts["drive"] = trial.drive_bytes_a_second()
            arguments = drop_from_cache, _ROUNDS, _EPOCH_SECONDS
            facts["timing"] = attempt("timing", trial.measure, *arguments)
        for route in trial.routes:  # last, since CUDA may not work after a failed capture
            if not facts["failures"]:
                name = f"{route}, during a capture"
                facts["captures"][route] = attempt(name, trial.check_capture, route)
    facts["contexts"] = [n for n in range(device.index + 1) if torch._C._cuda_hasPrimaryContext(n)]
    return facts


def report(facts: dict[str, Any]) -> None:
    rows = {
        "GPU": facts["device"],
        "packages": ", ".join(map(" ".join, facts["packages"].items())) or "no kvikio, no cupy",
        "settings": " ".join(map("=".join, facts["settings"].items())) or "none",
        "folder": facts["folder"],
        "contexts": ", ".join(f"cuda:{number}" for number in facts["contexts"]),
    }
    print()
    print_table(rows.items())
    print("\nThe host's bytes, with a busy stream and an early exit:")
    print_table(
        (name, "FAILED" if how is None else "same", how or "")
        for name, how in facts["checks"].items()
    )
    if facts.get("timing"):
        print("\nShuffled epochs, each after dropping its files from the page cache:")
        print_table(table(facts["timing"]))
        if drive := facts["drive"]:
            share = facts["timing"]["routes"][DEFAULT]["alone"] / drive
            print(
                f"A plain direct read: {drive / 1e9:.2f} GB/s; read_npy_gds has {share:.0%} of it"
            )
        else:
            print("A plain direct read is refused here")
    if facts["captures"]:
        print("\nA CUDA graph, while the next batch loads:")
        print_table((route, how or "FAILED") for route, how in facts["captures"].items())
    for name, failure in facts["failures"].items():
        print(f"\n{name} FAILED:\n{failure}", end="")
