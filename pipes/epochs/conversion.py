"""A quicker form of the step in which a stock DataLoader turns arrays into tensors.

With `batch_size=None`, torch visits and copies every string, list and dict of a batch. For text,
that takes as long as reading it.
"""

from itertools import chain
from typing import Any

import torch
from torch.utils.data import default_convert

_LEAVES = frozenset({str, bytes, int, float, bool, type(None), torch.Tensor})


def convert(batch: Any) -> Any:
    """Give the result of `default_convert`, but leave lists alone that hold nothing to convert."""
    if type(batch) is dict:
        return {name: convert(value) for name, value in batch.items()}
    if type(batch) is torch.Tensor or (type(batch) is list and _is_plain(batch)):
        return batch
    return default_convert(batch)  # type: ignore[no-untyped-call]


def _is_plain(values: list[Any]) -> bool:
    """Whether a list holds nothing to convert. For speed, check a nesting level at a time."""
    kinds = set(map(type, values))
    if kinds <= _LEAVES:
        return True
    if kinds == {list}:
        return _is_plain([*chain.from_iterable(values)])
    if kinds == {dict}:
        return _is_plain([*chain.from_iterable(map(dict.values, values))])
    return kinds - _LEAVES <= {list, dict} and all(
        _is_plain([value for value in values if type(value) is kind]) for kind in (list, dict)
    )
