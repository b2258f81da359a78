"""Shares large planning arrays: one process computes them, and others map them from the cache."""

import json
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._util.parts import Parts
from ..storage.cache import key_of
from .node import Node
from .sources import cache_of

Arrays = Iterable[Iterable[NDArray[Any]]]
"""Flat arrays, each in one or more parts."""

_VERSION = "shared plan 1"
UNSHARED = 1 << 20  # up to this many items, each process computes its own arrays
_ALIGN = 8


def shared_plan(
    fixed: Node,
    count: int,
    inputs: Iterable[Any],
    make: Callable[[], Arrays],
    unshared: int = UNSHARED,
) -> list[NDArray[Any]]:
    """Join the arrays that `make` gives. For many items, keep them in the machine's cache.

    Args:
        fixed: The chain whose cache is used.
        count: The number of items.
        inputs: All that decides the arrays: `Parts`, and values with a whole `repr`.
        make: Runs in the first process that asks, while the others wait.
        unshared: Up to so many items, each process makes its own.
    """
    if count <= unshared:
        return [np.concatenate(list(parts)) for parts in make()]

    def write(out: BinaryIO) -> None:
        places, size = [], 0
        for parts in make():
            start = size
            for part in parts:
                size += out.write(np.ascontiguousarray(part).data)
            places.append((part.dtype.str, (size - start) // part.itemsize, start))
            size += out.write(bytes(-size % _ALIGN))
        out.write(json.dumps(places).encode() + size.to_bytes(8, "little"))

    texts = (repr(each.digest() if isinstance(each, Parts) else each) for each in inputs)
    data = cache_of(fixed).get(key_of(_VERSION, count, *texts), write).data
    places = json.loads(bytes(data[int.from_bytes(data[-8:], "little") : -8]))
    return [np.frombuffer(data, *place) for place in places]
