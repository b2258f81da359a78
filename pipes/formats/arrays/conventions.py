"""Interprets the array attributes of NetCDF and xarray."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .array import Scale

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def scale_of(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Scale | None:
    """Make the `Scale` that turns packed and missing values into floats, if one is needed.

    Integers that are not packed stay as they are.
    """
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
    """Name the arrays whose first dimension is the same as the largest array's.

    `arrays` gives each array's shape and dimension names. This leaves out coordinates such as
    latitudes, even if there are as many latitudes as times.
    """
    largest = max(arrays.values(), key=lambda array: math.prod(array[0]), default=((), ()))[1]
    if not largest or largest[0] is None:
        return list(arrays)
    return [name for name, (_, names) in arrays.items() if names and names[0] == largest[0]]
