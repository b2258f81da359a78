"""The device that reads go to, and the library whose arrays they become."""

from __future__ import annotations

from typing import Any

import torch

from ..._util.validate import import_optional
from ...errors import UsageError
from ..streams import numbered


def choose(device: Any) -> torch.device:
    """Check that `device` exists, without starting CUDA."""
    try:
        chosen = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device must be like 'cuda' or 'cuda:1', not {device!r}") from error
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise UsageError(f"GPUDirect Storage reads to CUDA devices, not to {device!r}")
    count = torch.cuda.device_count()
    if (chosen.index or 0) >= count:
        raise UsageError(
            f"reading to {chosen} needs that GPU, and torch sees {count or 'none'}. Check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or use read_npy or read_paged on the CPU."
        )
    return numbered(chosen)


def import_cupy() -> Any:
    return import_optional("cupy", "gds", "output='cupy'")


def hand_over(tensor: torch.Tensor, output: str) -> Any:
    """Return `tensor` as the chosen library's array, safe to use on the caller's stream."""
    if not tensor.is_cuda:
        return tensor
    device = tensor.device
    tensor.record_stream(torch.cuda.current_stream(device))
    if output == "torch":
        return tensor
    cupy = import_cupy()
    with torch.cuda.device(device), cupy.cuda.Device(device.index):
        pointer = cupy.cuda.get_current_stream().ptr
        tensor.record_stream(
            torch.cuda.ExternalStream(pointer, device)  # type: ignore[no-untyped-call]
            if pointer
            else torch.cuda.default_stream(device)
        )
        return cupy.from_dlpack(tensor)
