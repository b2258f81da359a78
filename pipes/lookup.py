"""Samples by key, for users' own functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ._util.arrays import Ints
from ._util.parts import id_parts
from .core.plan import Context, Plan
from .errors import DataError
from .stages.key_index import KeyIndex, hashes_of_keys


class Lookup(Mapping[Any, Any]):
    """A read-only mapping from keys to samples, which are read when they are asked for.

    A list, an array or a tensor of keys gives a list of samples, which are read together.
    """

    def __init__(self, index: KeyIndex) -> None:
        self._index = index

    def __getstate__(self) -> dict[str, Any]:
        return {"_index": self._index}

    def __getitem__(self, key: Any) -> Any:
        is_array = isinstance(key, np.ndarray | torch.Tensor) and key.ndim > 0
        keys = key.tolist() if is_array else key if isinstance(key, list) else [key]
        if len(lost := np.flatnonzero((found := self._find(keys)) < 0)):
            raise KeyError(keys[lost.item(0)])
        samples = self._plan.select(found).items if keys else ()
        return list(samples) if is_array or isinstance(key, list) else next(iter(samples))

    def __contains__(self, key: Any) -> bool:
        try:
            return bool(self._find([key])[0] >= 0)
        except DataError:  # it is no text or integer
            return False

    def __iter__(self) -> Iterator[Any]:
        for ids in id_parts(self._index.count):
            keys = self._index.keys_at(ids)
            yield from (key for key, at in zip(keys, self._find(keys), strict=True) if at >= 0)

    def __len__(self) -> int:
        return self._index.key_count

    def __repr__(self) -> str:
        return f"<{len(self):,} samples by {self._index.name!r}>"

    def _find(self, keys: list[Any]) -> Ints:
        return self._index.find(hashes_of_keys(keys))

    @cached_property
    def _plan(self) -> Plan:
        return self._index.chain.plan(self._index.chain.seeded(Context()))
