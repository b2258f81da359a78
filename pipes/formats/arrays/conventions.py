"""What the attributes of NetCDF and xarray say about arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .array import Scale

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def scale_of(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Scale | None:
    """How packed and missing values become floats. Integers that are not packed are kept."""
    if dtype.kind not in "iuf":
        return None
    given = {n: np.ravel(attributes[n]) for n in ATTRIBUTES if attributes.get(n) is not None}
    packing = [given[name] for name in ATTRIBUTES[:2] if name in given]
    missing = [m for name in ATTRIBUTES[2:] for m in given.get(name, ()) if not np.isnan(m)]
    if not packing and not (missing and dtype.kind == "f"):
        return None
    factor, offset = given.get("scale_factor", [1])[0], given.get("add_offset", [0])[0]
    result = np.result_type(dtype, np.float32, *packing)
    return Scale(result, factor, offset, tuple(np.array(missing).astype(dtype).tolist()))


def along_samples(arrays: Mapping[str, tuple[Sequence[int], Sequence[Any]]]) -> list[str]:
    """Of arrays with these shapes and dimensions, those that start as the largest one does.

    That leaves out coordinates such as latitudes, even if there are as many as times.
    """
    largest = max(arrays.values(), key=lambda array: math.prod(array[0]), default=((), ()))[1]
    if not largest or largest[0] is None:
        return list(arrays)
    return [name for name, (_, names) in arrays.items() if names and names[0] == largest[0]]
