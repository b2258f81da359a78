"""The field names and conventions that transformers uses for language models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._util.arrays import Ints
from .._util.threads import serial_torch

IGNORED = -100
"""The label that cross_entropy skips."""
MASKS = ("attention_mask", "loss_mask", "label_mask", "completion_mask", "assistant_masks")
"""Fields that are 0 on the tokens that must not be learned."""
BOUNDARY_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")
"""Fields of a packed batch that describe all its rows together."""


def starts_in(positions: torch.Tensor) -> Ints:
    """Find where each document starts in the flattened rows, followed by the end of the last."""
    return np.append(np.flatnonzero(positions.numpy(force=True) == 0), positions.numel())


def boundaries(starts: Ints, as_tensors: bool = True) -> dict[str, Any]:
    """Make the arguments with which a model keeps the documents of packed rows apart.

    FlashAttention finds documents by their positions only in a single row, so it needs their
    lengths. The other kinds of attention find them only without a cache.

    Args:
        as_tensors: Give numbers as tensors too, for loops that move every field to a device.
    """
    bounds = torch.from_numpy(starts.astype(np.int32))
    longest: Any = int((starts[1:] - starts[:-1]).max(initial=0))
    cache: Any = False
    if as_tensors:
        longest, cache = torch.from_numpy(np.array([longest])), torch.from_numpy(np.array([cache]))
    return dict(zip(BOUNDARY_FIELDS, (bounds, bounds, longest, longest, cache), strict=True))


def with_boundaries(batch: Any) -> Any:
    """Add `boundaries` to a batch of packed rows. Return any other batch as it is."""
    if isinstance(batch, dict) and "cu_seq_lens_q" not in batch and has_positions(batch):
        return batch | boundaries(starts_in(batch["position_ids"]))
    return batch


def without_boundaries(batch: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Drop the `boundaries` from a batch, leaving the fields that have a value for each row."""
    if "cu_seq_lens_q" not in batch:
        return batch
    return {name: value for name, value in batch.items() if name not in BOUNDARY_FIELDS}


def has_positions(batch: Mapping[str, Any]) -> bool:
    return isinstance(positions := batch.get("position_ids"), torch.Tensor) and positions.ndim == 2


def has_packed_rows(batch: Mapping[str, Any]) -> bool:
    """Whether `position_ids` restart within a row, apart from its padding."""
    if not has_positions(batch):
        return False
    positions, mask = batch["position_ids"], batch.get("attention_mask")
    with serial_torch():
        unmasked = mask.sum(1) if mask is not None and mask.ndim == 2 else positions.shape[1]
        lengths = batch.get("position_ids_length", unmasked)
        return bool(((positions != 0).sum(1) < lengths - 1).any())
