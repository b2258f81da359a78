"""Writes npy files with page-aligned data, for direct and GPU reads."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.collate import to_array
from ..errors import UsageError
from ..formats.npy.header import MAGIC, MAX_HEADER

_ALIGN = 4096
_BLOCK_BYTES = 8 << 20


def write_npy(path: str | os.PathLike[str], array: Any) -> None:
    """Save an array or tensor as `np.save` does, with its data at a multiple of 4 KiB.

    It is written in C order a block at a time, so it may be a memory map larger than memory.
    The file appears whole or not at all, and replaces any other of that name.

    Args:
        path: A local file. Its folder is made if need be.
        array: An array, a tensor, or anything that `np.asarray` takes.

    >>> import numpy as np, shardpipes as sp
    >>> sp.write_npy("counts.npy", np.arange(3))
    >>> np.load("counts.npy")
    array([0, 1, 2])
    """
    if "://" in os.fspath(path):
        raise UsageError(f"write_npy writes local files; write one and upload it to {path}")
    values = to_array(array.cpu()) if isinstance(array, torch.Tensor) else np.asarray(array)
    if values.dtype.hasobject:
        raise UsageError(f"{path}: Python objects cannot be read by range; use a numeric dtype")
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(_header(values))
            for block in _blocks(values):
                file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _header(array: NDArray[Any]) -> bytes:
    descr = np.lib.format.dtype_to_descr(array.dtype)
    fields = repr({"descr": descr, "fortran_order": False, "shape": array.shape})
    text = fields.encode()
    if len(text) + _ALIGN > MAX_HEADER:
        raise UsageError(f"this dtype needs a header above the limit of {MAX_HEADER} bytes")
    version, width = (1, 2) if fields.isascii() and len(text) < 60_000 else (3, 4)
    lead = MAGIC + bytes([version, 0])
    text += b" " * (-(len(lead) + width + len(text) + 1) % _ALIGN) + b"\n"
    return lead + len(text).to_bytes(width, "little") + text


def _blocks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield views of bounded size that make up `array` in C order."""
    if array.nbytes <= _BLOCK_BYTES or not array.ndim:
        yield array
    elif rows := _BLOCK_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for index in range(len(array)):
            yield from _blocks(array[index, ...])
