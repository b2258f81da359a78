"""The field names and conventions of language models, as transformers has them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

IGNORED = -100
"""The label that cross_entropy skips."""
MASKS = ("attention_mask", "loss_mask", "label_mask", "completion_mask", "assistant_masks")
"""Fields that are 0 on the tokens that must not be learned."""


def has_packed_rows(batch: Mapping[str, Any]) -> bool:
    """Whether `position_ids` restart within a row. An attention mask would then join documents."""
    positions = batch.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return False
    if (lengths := batch.get("position_ids_length")) is None:
        return bool((positions[:, 1:] == 0).any())
    return bool(((positions != 0).sum(1) < lengths - 1).any())
