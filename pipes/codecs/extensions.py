"""Decoders chosen by a field's extension, as in the webdataset package, and raw arrays."""

import functools
import gzip
import io
import json
import math
import pickle
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from .._util import validate
from ..errors import DataError, UsageError
from .decoder import BytesDecoder, Decoder, is_bad_data
from .image.decoder import FullImage

MAX_UNPACKED_BYTES = 1 << 30

_IMAGES = frozenset(
    """image jpg jpeg jpe jfif png apng webp gif bmp dib tif tiff ppm pgm pbm pnm
    jp2 j2k j2c jpc jpf jpx avif dds pcx sgi tga""".split()  # noqa: SIM905
)


def is_image(name: str) -> bool:
    """Whether a field name or a column's kind stands for image files."""
    return _extension(name) in _IMAGES


def decoder_for(name: str, *, allow_pickle: bool = False) -> Decoder | None:
    """Choose the decoder for a field name or a column's kind. None leaves the bytes as they are."""
    extension = _extension(name)
    if extension in _IMAGES:
        return FullImage()
    if extension == "gz":
        inner = _extension(name[:-3])
        decode = decoder_for(inner, allow_pickle=allow_pickle) if inner != "gz" else None
        return _ByExtension(f"{inner}.gz", functools.partial(_gunzip, decode or bytes))
    load = (allow_pickle and _PICKLED.get(extension)) or _LOADERS.get(extension)
    return _ByExtension(extension, load) if load else None


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


@dataclass(frozen=True)
class _ByExtension(BytesDecoder):
    extension: str
    parse: Callable[[bytes], Any]

    def load(self, data: Any) -> Any:
        try:
            return self.parse(data if isinstance(data, bytes) else memoryview(data).tobytes())
        except Exception as error:  # Each library has errors of its own.
            if isinstance(error, DataError) or not is_bad_data(error):
                raise
            raise DataError(f"not valid .{self.extension} data: {error}") from error

    def __repr__(self) -> str:
        return f"decoder_for({self.extension!r})"


def _text(data: bytes) -> str:
    return data.decode()


def _gunzip(decode: Callable[[bytes], Any], data: bytes) -> Any:
    file, unpacked = gzip.GzipFile(fileobj=io.BytesIO(data)), io.BytesIO()
    while block := file.read(1 << 20):
        unpacked.write(block)
        _check_unpacked(unpacked.tell())
    return decode(unpacked.getvalue())


def _check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")


def _npy(data: bytes) -> NDArray[Any]:
    # numpy allocates what the header claims before it reads, so check the claim first.
    file, npy = io.BytesIO(data), np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {dtype} of shape {shape}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _archive(data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    members = archive.infolist()
    _check_unpacked(sum(member.file_size for member in members))
    # zipfile bounds the output of these two methods only.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("its members must be stored or deflated")
    return archive


def _npz(data: bytes) -> dict[str, NDArray[Any]]:
    with _archive(data) as archive:
        return {
            member.filename.removesuffix(".npy"): _npy(archive.open(member).read(member.file_size))
            for member in archive.infolist()
        }


def _msgpack(data: bytes) -> Any:
    return validate.import_optional("msgpack", "webdataset", "Decoding MessagePack").unpackb(data)


def _tenbin(data: bytes) -> Any:
    tenbin = validate.import_optional("webdataset.tenbin", "webdataset", "Decoding .ten fields")
    return tenbin.decode_buffer(bytearray(data))


def _torch(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


_LOADERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text", "transcript"], _text),
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], int),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["mp", "msg"], _msgpack),
    **dict.fromkeys(["ten", "tb"], _tenbin),
    "npy": _npy,
    "npz": _npz,
}
_PICKLED: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["pkl", "pickle", "pyd"], pickle.loads),
    "pth": _torch,
}


@dataclass(frozen=True, init=False)
class Array(BytesDecoder):
    """Decodes raw bytes as a writable array.

    Args:
        dtype: A numpy or torch dtype, or its name; bfloat16 too.
        shape: The array's shape. One side may be -1, to fit the bytes.

    >>> import shardpipes as sp
    >>> sp.Array("float16", (-1, 4))(bytes(24)).shape
    (3, 4)
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: int | Sequence[int] = (-1,)) -> None:
        sides = shape if isinstance(shape, Sequence) else [shape]
        sides = tuple(validate.check_int("shape", side, least=-1) for side in sides)
        if sides.count(-1) > 1 or (-1 in sides and 0 in sides):
            raise UsageError(f"shape may have one -1, and then no 0, not {shape!r}")
        object.__setattr__(self, "dtype", checked_dtype(dtype))
        object.__setattr__(self, "shape", sides)

    def load(self, data: Any) -> NDArray[Any]:
        """Decode `data`, the bytes of one array.

        >>> Array("uint8").load(b"ab")
        array([97, 98], dtype=uint8)
        """
        try:
            raw = bytearray(data.tobytes() if isinstance(data, np.ndarray) else memoryview(data))
        except TypeError:
            raise DataError(f"{self} decodes bytes, not {type(data).__name__}") from None
        try:
            array = np.frombuffer(raw, self.dtype).reshape(self.shape)
        except ValueError:
            raise DataError(f"{len(raw)} bytes do not make {self}") from None
        # torch takes native byte order only.
        return array if self.dtype.isnative else array.astype(self.dtype.newbyteorder("="))

    def __repr__(self) -> str:
        return f"Array({str(self.dtype)!r}, {self.shape})"


def checked_dtype(value: Any) -> np.dtype[Any]:
    """Convert a numpy or torch dtype, or its name, to a numpy dtype."""
    name = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    try:
        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(f"dtype must be a numpy or torch dtype, not {value!r}") from None
    if value is None or dtype.hasobject or not dtype.itemsize or dtype.subdtype:
        raise UsageError(f"dtype must be a plain type of a fixed size, not {value!r}")
    return dtype
