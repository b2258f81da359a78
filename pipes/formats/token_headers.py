"""Recognises the headers of token files, so that no reader mistakes them for tokens."""

import re
import struct
from typing import Any

import numpy as np

from ..errors import DataError
from ..storage import File

MEGATRON_MAGIC = b"MMIDIDX\0\0"
LLMC_BYTES = 1024
_LLMC_TYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (20240520, 1): np.dtype("<u2"),
    (20240801, 7): np.dtype("<u4"),
}
LLMC_MAGIC = re.compile(b"|".join(re.escape(struct.pack("<i", m)) for m, _ in _LLMC_TYPES))


def llmc_dtype(file: File) -> np.dtype[Any]:
    """Return the token dtype from llm.c's header. Raise if the file's size disagrees with it."""
    if file.size < LLMC_BYTES:
        raise DataError(f"{file.path} ends within llm.c's header. Restore it from a copy.")
    magic, version, count = struct.unpack("<iiI", file.read(0, 12).tobytes())
    if (dtype := _LLMC_TYPES.get((magic, version))) is None:
        raise DataError(
            f"{file.path} has version {version} of llm.c's header, which is not known. If you know "
            f"its type, use read_npy(dtype=, offset={LLMC_BYTES})."
        )
    if (size := LLMC_BYTES + count * dtype.itemsize) != file.size:
        raise DataError(
            f"{file.path} has {file.size} bytes, but the {count} tokens of its llm.c header make "
            f"{size}. Restore it from a copy."
        )
    return dtype


def refuse_header(path: str, head: bytes) -> None:
    """Raise if a file that would be read as bare numbers has a Megatron or llm.c header."""
    if head.startswith(MEGATRON_MAGIC):
        raise DataError(f"{path} is Megatron's index. List its .bin file, and use read_tokens().")
    if LLMC_MAGIC.match(head):
        raise DataError(
            f"{path} starts with llm.c's header, which would pass for tokens. Use read_tokens(), "
            f"or pass offset={LLMC_BYTES}."
        )
