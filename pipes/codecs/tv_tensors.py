"""Supports torchvision's tensor classes. torchvision is imported only when they are used."""

import importlib
from typing import Any

import torch

from ..core.collate import wrap_like

_IN_PLACE = ("GaussianBlur", "GaussianNoise", "JPEG", "Normalize", "RandomErasing", "ToDtype")


def is_tv(value: Any) -> bool:
    return type(value).__module__.startswith("torchvision.tv_tensors")


def is_target(value: Any) -> bool:
    return is_tv(value) and type(value).__name__ in ("BoundingBoxes", "KeyPoints", "Mask")


def wrap(result: Any, kind: str, source: Any, **metadata: Any) -> Any:
    """Give `result` the class of `source` if that is torchvision's, or else the class `kind`."""
    if isinstance(result, dict):
        return {name: wrap(view, kind, source) for name, view in result.items()}
    if not isinstance(result, torch.Tensor):
        return result
    if is_tv(source):
        wrapped = wrap_like(result, source)
        if "canvas_size" in metadata:
            vars(wrapped)["canvas_size"] = metadata["canvas_size"]
        return wrapped
    return getattr(importlib.import_module("torchvision.tv_tensors"), kind)(result, **metadata)


def keeps_pixels_in_place(function: Any) -> bool:
    """Whether `function` is one of torchvision's transforms that only change values."""
    package, _, module = type(function).__module__.rpartition(".")
    if package != "torchvision.transforms.v2":
        return False
    if module == "_container":
        return all(map(keeps_pixels_in_place, function.transforms))
    name = type(function).__name__
    return module in ("_color", "_type_conversion") or name in _IN_PLACE
