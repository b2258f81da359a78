"""Keeps the documents of packed rows apart in a model, and finds the models that cannot."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..core.tokens import boundaries, has_packed_rows, has_positions, starts_in, without_boundaries
from ..errors import UsageError

_PROBE = 8  # tokens in each document of the test


def refusal(model: Any, cause: str) -> UsageError:
    return UsageError(
        f"{type(model).__name__} cannot keep the documents of a packed row apart: {cause}. Give "
        "it padded batches, as bucket('input_ids', max_tokens=, collate=sp.Pad()) makes them. If "
        "documents may see each other, remove position_ids with map()."
    )


def takes(model: Any, name: str) -> bool:
    """Whether the model, or the one inside an adapter of PEFT, accepts this argument."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = inspect.signature(model.forward).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class Separator:
    """Adds document boundaries to a model's packed batches, and tests it at its first step."""

    def __init__(self, model: Any, scatters: bool) -> None:
        """Wrap `model`. With `scatters`, DataParallel splits tensors, so lengths are not passed."""
        self._model, self._cause = model, ""
        self._tested = not hasattr(model, "get_input_embeddings")  # skip the test for custom models
        names = boundaries(starts_in(torch.zeros(1)))
        self._names = [n for n in names if takes(model, n) and (n == "use_cache" or not scatters)]

    def inputs(self, wrapped: Any, batch: Any, device: torch.device) -> Any:
        """Prepare a batch for one step of `wrapped`, the model as the trainer calls it."""
        if not (isinstance(batch, Mapping) and has_positions(batch) and "input_ids" in batch):
            return batch
        if not self._tested:  # all ranks test at once, even if their rows are not packed
            self._tested, self._cause = True, self._test(wrapped, batch, device)
        # A mask for each pair of tokens keeps the documents apart by itself.
        if not has_packed_rows(batch) or getattr(batch.get("attention_mask"), "ndim", 0) > 2:
            return batch
        if self._cause:
            raise refusal(self._model, self._cause)
        return self._apart(batch)

    def _apart(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        kept = {n: v for n, v in without_boundaries(batch).items() if n != "attention_mask"}
        found = boundaries(starts_in(batch["position_ids"]), as_tensors=False)
        return kept | {name: found[name] for name in self._names}

    def _test(self, wrapped: Any, batch: Mapping[str, Any], device: torch.device) -> str:
        """Test whether a document's logits depend on the one before it. If so, return why."""
        rows, was_training = min(2, len(batch["input_ids"])), wrapped.training
        second = torch.arange(2 * _PROBE).repeat(rows, 1) // _PROBE
        positions = torch.arange(_PROBE).repeat(rows, 2)
        logits = []
        try:
            for first in (1, 2):
                probe = {"input_ids": torch.where(second > 0, positions + 3, first)}
                probe |= {"position_ids": positions}
                probe |= {"seq_idx": second.int()} if "seq_idx" in batch else {}
                inputs = {n: _moved(v, device) for n, v in self._apart(probe).items()}
                with torch.no_grad():
                    logits.append(wrapped.eval()(**inputs)[0][:, _PROBE:].float())
        except Exception as error:
            return f"it fails on them with {error!r}"
        finally:
            wrapped.train(was_training)
        change = (logits[0] - logits[1]).norm() / logits[0].norm()
        return "they change each other's logits" if change > self._noise() else ""

    def _noise(self) -> float:
        """Return the tolerance: experts get other tokens in the two runs, and round differently."""
        if not any("expert" in name for name, _ in self._model.named_parameters()):
            return 1e-5
        return 1e-3 if self._model.device.type == "cpu" else 3e-2


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
