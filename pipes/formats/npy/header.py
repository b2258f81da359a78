"""Locates the arrays in one npy, npz or headerless file."""

from __future__ import annotations

import functools
import io
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ..._util.wording import option
from ...core.boxes import c_strides
from ...errors import DataError, UsageError
from ...storage import File, Shard

MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
MAX_HEADER = 256 << 10  # numpy itself stops at 10,000 bytes
_MAX_AXES = 32
_MAX_EXTENT = 1 << 48  # an empty axis must not let the others grow without bound
_MAX_ZIP_DIRECTORY = 4 << 20
_ZIP_ENTRY = 30  # bytes of a member's local header, before its name


@dataclass(frozen=True, slots=True)
class StoredArray:
    """An array in a file. `offset` and `strides` count bytes."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def fields(self, name: str = "") -> Iterator[tuple[str, StoredArray]]:
        """Yield the plain arrays inside a structured one, by dotted name, or else this array."""
        if self.dtype.subdtype:
            dtype, shape = self.dtype.subdtype
            strides = self.strides + c_strides(shape, dtype.itemsize)
            yield from StoredArray(self.offset, dtype, self.shape + shape, strides).fields(name)
        elif self.dtype.names and self.dtype.fields:
            for part in self.dtype.names:
                dtype, offset = self.dtype.fields[part][:2]
                inner = replace(self, offset=self.offset + offset, dtype=dtype)
                yield from inner.fields(dotted(name, part))
        else:
            yield name, self


def dotted(*names: str) -> str:
    return ".".join(filter(None, names))


def read_npy(file: File, start: int, stop: int, where: str) -> StoredArray:
    """Parse the npy header between two offsets of `file`. Errors name the array as `where`."""
    lead = file.read(start, min(12, stop - start)).tobytes()
    if not lead.startswith(MAGIC):
        raise DataError(
            f"{where} does not start with an npy header. If it holds bare numbers, such as "
            "tokens, name their type: read_npy(dtype='uint16')."
        )
    if len(lead) < 12:
        raise _cut_short(where, 12, stop - start)
    if lead[6] not in (1, 2, 3) or lead[7]:
        raise DataError(f"{where} has npy version {lead[6]}.{lead[7]}; only 1.0 to 3.0 are known.")
    text_start = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:text_start], "little")
    if length > MAX_HEADER:
        raise DataError(f"{where} claims a header of {length} bytes; the limit is {MAX_HEADER}.")
    if start + text_start + length > stop:
        raise _cut_short(where, text_start + length, stop - start)
    text = file.read(start + text_start, length).tobytes()
    try:
        array = _parse(text, "utf-8" if lead[6] == 3 else "latin-1")
    except Exception as error:  # Python's and numpy's parsers raise a dozen types between them
        raise DataError(
            f"{where} has a damaged npy header ({str(error)[:200]}). Restore it from a copy."
        ) from error
    if array.dtype.hasobject:
        raise DataError(
            f"{where} holds Python objects, which are pickled and cannot be read by range. Save "
            "arrays of a numeric dtype, or store ragged data with write_paged."
        )
    needed = text_start + length + math.prod(array.shape) * array.dtype.itemsize
    if start + needed > stop:
        raise _cut_short(where, needed, stop - start)
    return StoredArray(start + text_start + length, array.dtype, array.shape, array.strides)


def bare_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Check and parse the `dtype` argument for files without a header."""
    if dtype is None:
        return None
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise UsageError(f"dtype must be a numpy type such as 'uint16', not {dtype!r}") from error
    if parsed.hasobject or not parsed.itemsize:
        raise UsageError(f"dtype must have a fixed size and hold no objects, unlike {dtype!r}")
    return parsed


def read_bare(file: File, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> StoredArray:
    """Describe a headerless file, from `offset` on, as an array with rows of `shape`."""
    row, size = math.prod(shape) * dtype.itemsize, file.size - offset
    if size < 0:
        raise DataError(f"{file.path} has {file.size} bytes, fewer than offset={offset}. Lower it.")
    if size % row:
        raise DataError(
            f"{file.path} has {size} bytes{' after the offset' * bool(offset)}, which is no whole "
            f"number of {row}-byte rows of {dtype} {shape}. It is cut short, or {option('dtype')} "
            "or shape= is wrong."
        )
    shape = (size // row, *shape)
    return StoredArray(offset, dtype, shape, c_strides(shape, dtype.itemsize))


def npz_members(file: Shard) -> dict[str, zipfile.ZipInfo]:
    """List the arrays of an npz file, under the names that `np.load` gives them."""
    try:
        with _Bounded(cast(Any, file.open())) as stream, zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError) as error:
        raise DataError(
            f"{file.path} is not a whole npz file ({error}). Restore it from a copy."
        ) from error
    members = {e.filename[:-4]: e for e in entries if e.filename.endswith(".npy")}
    if not members:
        raise DataError(f"{file.path} is a zip file without npy arrays. Unpack it first.")
    return members


def read_member(file: File, entry: zipfile.ZipInfo) -> StoredArray:
    where = f"{file.path}, member {entry.filename},"
    if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
        raise DataError(
            f"{where} is compressed or encrypted, so its rows cannot be read by range. Save it "
            "with np.savez in place of np.savez_compressed: np.savez(new, **np.load(old))"
        )
    local = file.read(entry.header_offset, _ZIP_ENTRY).tobytes()
    name, extra = (int.from_bytes(local[at : at + 2], "little") for at in (26, 28))
    start = entry.header_offset + _ZIP_ENTRY + name + extra
    if not local.startswith(ZIP_MAGICS[0]) or start + entry.file_size > file.size:
        raise DataError(f"{where} is not where the zip directory says. Restore it from a copy.")
    return read_npy(file, start, start + entry.file_size, where)


def retyped(array: StoredArray, dtype: np.dtype[Any], path: str) -> StoredArray:
    """Give `array` the type `dtype`, if its header agrees or says only "bytes", as for bfloat16."""
    if array.dtype not in (dtype, np.dtype(f"V{dtype.itemsize}")):
        raise UsageError(
            f"{path} holds {array.dtype}, not {dtype}. {option('dtype')} describes files without a "
            "header and converts nothing: leave it out, and convert with map."
        )
    return replace(array, dtype=dtype)


@functools.lru_cache(maxsize=16)  # chunks mostly share one header
def _parse(raw: bytes, encoding: str) -> StoredArray:
    # numpy has no public reader for version 3, which is version 2 in UTF-8.
    text = raw.decode(encoding).encode("latin-1", "backslashreplace")
    stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream, max_header_size=len(text))
    if any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"the shape is {shape!r}")
    _check_extent(shape, 1)
    order = -1 if fortran else 1
    array = StoredArray(0, dtype, shape, c_strides(shape[::order], dtype.itemsize)[::order])
    for _, part in array.fields():
        _check_extent(part.shape, part.dtype.itemsize)
    return array


def _check_extent(shape: tuple[int, ...], itemsize: int) -> None:
    if len(shape) > _MAX_AXES:
        raise ValueError(f"{len(shape)} axes; the limit is {_MAX_AXES}")
    if not 0 < itemsize * math.prod(n or 1 for n in shape) <= _MAX_EXTENT:
        raise ValueError(f"shape {shape} of {itemsize}-byte elements is out of range")


def _cut_short(where: str, needed: int, found: int) -> DataError:
    return DataError(
        f"{where} is cut short: it needs {needed} bytes and has {found}. Restore it from a copy."
    )


class _Bounded(io.BufferedReader):
    """A stream that limits each read, since `zipfile` trusts the size of the directory."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MAX_ZIP_DIRECTORY:
            raise ValueError(f"its directory passes the limit of {_MAX_ZIP_DIRECTORY} bytes")
        return super().read(size)
