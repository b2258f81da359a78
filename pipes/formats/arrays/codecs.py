"""The codecs that chunks may have, and reading a box of a chunk through them."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Bytes
from ..._util.validate import import_optional
from ...core.boxes import Array, copy_box, pieces
from ...storage import File
from ..compressed import ZSTD_MODULE, decompressed
from . import blosc

WHOLE_BYTES = 32 << 20
"""Larger chunks are decoded as a stream, if their codec allows."""
PIECE_BYTES = 4 << 20
_GROWTH = 8  # the largest factor by which a filter widens values
_ZSTD_MAGIC, _ZSTD_CHECKSUM = b"\x28\xb5\x2f\xfd", 0x04
_STREAMS = {"gzip": "gz", "zlib": "zlib", "zstd": "zstd", "bz2": "bz2"}
_INTO_BUFFER = {"gzip": "gzip", "zlib": "deflate", "zstd": "zstd", "lzf": "lzf"}
_PICTURES = ("imagecodecs_jpeg2k", "imagecodecs_jpegxl", "imagecodecs_png")
_NUMCODECS = [
    "adler32",
    "astype",
    "bitround",
    "crc32",
    "delta",
    "fixedscaleoffset",
    "packbits",
    "quantize",
]
_OTHERS = ("blosc", "crc32c", "fletcher32", "lz4", "shuffle")
ALLOWED = frozenset([*_STREAMS, *_INTO_BUFFER, *_PICTURES, *_NUMCODECS, *_OTHERS])
"""The codecs that a file may name. numcodecs would also allow pickle."""


class Codec(NamedTuple):
    name: str
    config: Mapping[str, Any] = {}
    """The codec's settings. A format may put its own decoding function under "decode"."""


class Chunk(NamedTuple):
    """Stored bytes, with their codecs in the order in which they are undone."""

    file: File
    start: int
    size: int
    codecs: tuple[Codec, ...] = ()
    skip: int = 0
    """How many decoded bytes come before the values."""


def is_seekable(codecs: Sequence[Codec]) -> bool:
    """Whether a box can be read without decoding the rest of its chunk."""
    return [codec.name for codec in codecs if codec.name != "crc32c"] in ([], ["blosc"])


def read_box(
    chunk: Chunk, nbytes: int, offset: int, strides: Sequence[int], dtype: np.dtype[Any], out: Array
) -> None:
    """Fill `out` from a chunk that decodes to `nbytes`. Strides must be in descending order."""
    if chunk.codecs and chunk.codecs[0].name == "crc32c" and len(chunk.codecs) < 3:
        chunk = _without_crc32c(chunk)
    file, start, size, codecs, skip = chunk
    if codecs and codecs[-1] == ("shuffle", {"elementsize": dtype.itemsize}):
        return _read_shuffled(
            chunk._replace(codecs=codecs[:-1]), nbytes, offset, strides, dtype, out
        )
    if len(codecs) == 1 and codecs[0].name == "blosc":
        frame = blosc.Frame(file, start, size, nbytes)
        if frame.raw_start is None:
            return frame.read_box(offset, strides, dtype, out)
        start, size, codecs = frame.raw_start, nbytes, ()
    if not codecs:
        if size != nbytes:
            raise ValueError(f"it has {size} bytes, not {nbytes}")
        for first, reach, part in pieces(start + offset, strides, dtype.itemsize, out):
            copy_box(file.read(first, reach), 0, strides, dtype, part)
        return None
    offset, nbytes = offset + skip, nbytes + skip
    if nbytes > WHOLE_BYTES and (stream := _DecodedBytes.of(chunk, nbytes)):
        parts = pieces(offset, strides, dtype.itemsize, out, lambda n, _: n <= PIECE_BYTES)
        for first, reach, part in parts:
            copy_box(stream.read(first, reach), 0, strides, dtype, part)
        return stream.finish()
    needed = (
        offset + dtype.itemsize + sum(s * (n - 1) for s, n in zip(strides, out.shape, strict=True))
    )
    copy_box(_decode(chunk, nbytes, needed), offset, strides, dtype, out)
    return None


def _read_shuffled(
    chunk: Chunk, nbytes: int, offset: int, strides: Sequence[int], dtype: np.dtype[Any], out: Array
) -> None:
    """Read a box of a byte-shuffled chunk, as an array whose first axis is the byte of a value."""
    width = dtype.itemsize
    planes = np.empty((width, *out.shape), np.uint8)
    steps = [nbytes // width, *(stride // width for stride in strides)]
    read_box(chunk, nbytes, offset // width, steps, planes.dtype, planes)
    values = np.empty((*out.shape, width), np.uint8)
    for byte, plane in enumerate(planes):
        values[..., byte] = plane
    out[...] = values.view(dtype)[..., 0]


def unpacked(chunk: Chunk, nbytes: int) -> Iterator[Any]:
    """Yield a chunk's decoded bytes, a few megabytes at a time if its codec allows."""
    if chunk.codecs and chunk.codecs[0].name == "crc32c":
        chunk = _without_crc32c(chunk)
    stop = chunk.skip + nbytes
    starts = range(chunk.skip, stop, PIECE_BYTES)
    if is_seekable(chunk.codecs):
        for start in starts:
            out = np.empty(min(PIECE_BYTES, stop - start), np.uint8)
            read_box(chunk, nbytes, start, [1], out.dtype, out)
            yield out
    elif stream := _DecodedBytes.of(chunk, stop):
        yield from (stream.read(start, min(PIECE_BYTES, stop - start)) for start in starts)
        stream.finish()
    else:
        yield _decode(chunk, stop, stop)[chunk.skip :]


def _decode(chunk: Chunk, nbytes: int, needed: int) -> Bytes:
    """Decode at least the first `needed` bytes of a chunk."""
    data = chunk.file.read(chunk.start, chunk.size)
    if needed < 0.9 * nbytes and _may_stop_early(chunk):
        zstd = import_optional(ZSTD_MODULE, "volumes", "zstd")
        if len(head := zstd.ZstdDecompressor().decompress(data, needed)) == needed:
            return np.frombuffer(head, np.uint8)
    for left, codec in zip(range(len(chunk.codecs), 0, -1), chunk.codecs, strict=True):
        most = nbytes if left == 1 and not chunk.skip else _GROWTH * nbytes + 4096
        result = _undo(codec, data, most)
        data = result if isinstance(result, np.ndarray) else np.frombuffer(result, np.uint8)
        data = data.reshape(-1).view(np.uint8)
    if len(data) < nbytes or (len(data) > nbytes and not chunk.skip):
        raise ValueError(f"it holds {len(data)} bytes, not {nbytes}")
    return data


def _undo(codec: Codec, data: Bytes, most: int) -> Any:
    name, config = codec
    if name not in ALLOWED:
        return config["decode"](data)
    if name in _NUMCODECS:
        return numcodec(codec).decode(data)
    imagecodecs = import_optional("imagecodecs", "volumes", name)
    if name in _INTO_BUFFER:
        decode = getattr(imagecodecs, f"{_INTO_BUFFER[name]}_decode")
        return decode(data, out=np.empty(most, np.uint8))
    if name in _STREAMS:
        return decompressed(io.BytesIO(data.data), _STREAMS[name])[0].read(most + 1)
    if name in _PICTURES:
        return getattr(imagecodecs, name.removeprefix("imagecodecs_") + "_decode")(data)
    if name == "blosc":
        blosc.checked_header(data, len(data), None)
        return blosc.decode(data, np.empty(most, np.uint8))
    if name == "lz4":
        return imagecodecs.lz4_decode(data, header=True, out=np.empty(most, np.uint8))
    if name == "shuffle":
        whole = len(data) - len(data) % (width := config["elementsize"])
        return np.concatenate([data[:whole].reshape(width, -1).T.ravel(), data[whole:]])
    if name == "fletcher32":
        _compare(imagecodecs.h5checksum_fletcher32(data[:-4]), data[-4:])
    else:
        _compare(_crc32c()(0, data[:-4].tobytes()), data[-4:])
    return data[:-4]


def numcodec(codec: Codec) -> Any:
    numcodecs = import_optional("numcodecs", "volumes", codec.name)
    return numcodecs.get_codec({**codec.config, "id": codec.name})


def codec_named(name: Any, config: Mapping[str, Any], itemsize: int) -> Codec:
    """Build the codec that a file names. Raise ValueError unless it is allowed."""
    if name not in ALLOWED:
        raise ValueError(
            f"it has the codec {name!r:.80}; only {', '.join(sorted(ALLOWED))} are read"
        )
    if config.get("planar") or (config.get("location", "end") != "end" and name == "crc32c"):
        raise ValueError(f"its codec {name!r} has settings that are not read")
    if name == "shuffle":
        return Codec(name, {"elementsize": max(1, int(config.get("elementsize", itemsize)))})
    codec = Codec(name, dict(config) if name in _NUMCODECS else {})
    if name in _NUMCODECS:
        numcodec(codec)
    return codec


@functools.cache
def _crc32c() -> Any:
    return import_optional("google_crc32c", "volumes", "CRC32C").extend


def _without_crc32c(chunk: Chunk) -> Chunk:
    file, start, size = chunk.file, chunk.start, max(0, chunk.size - 4)
    checksum = 0
    for at in range(start, start + size, PIECE_BYTES):
        checksum = _crc32c()(checksum, file.read(at, min(PIECE_BYTES, start + size - at)).tobytes())
    _compare(checksum, file.read(start + size, 4))
    return chunk._replace(size=size, codecs=chunk.codecs[1:])


def _compare(checksum: int, stored: Bytes) -> None:
    if checksum.to_bytes(4, "little") != stored.tobytes():
        raise ValueError("its checksum is wrong")


def _may_stop_early(chunk: Chunk) -> bool:
    """Whether decoding may stop before the chunk's end: true for zstd without a checksum."""
    if len(chunk.codecs) > 1 or chunk.codecs[0].name != "zstd" or chunk.size < 5:
        return False
    head = chunk.file.read(chunk.start, 5).tobytes()
    return head[:4] == _ZSTD_MAGIC and not head[4] & _ZSTD_CHECKSUM


class _DecodedBytes:
    """Decodes a chunk as a stream. Reads must come at increasing offsets."""

    def __init__(self, chunk: Chunk, nbytes: int) -> None:
        self._chunk, self._nbytes, self._position = chunk, nbytes, 0
        stored = io.BufferedReader(_StoredBytes(chunk), PIECE_BYTES // 4)
        self._inflated = decompressed(stored, _STREAMS[chunk.codecs[0].name])[0]

    @staticmethod
    def of(chunk: Chunk, nbytes: int) -> _DecodedBytes | None:
        streams = len(chunk.codecs) == 1 and chunk.codecs[0].name in _STREAMS
        return _DecodedBytes(chunk, nbytes) if streams else None

    def read(self, offset: int, size: int) -> bytes:
        while self._position < offset:
            self._next(min(PIECE_BYTES // 4, offset - self._position))
        return self._next(size)

    def finish(self) -> None:
        """Decode to the end of the chunk, to verify its checksum if it has one."""
        if self._position == self._nbytes or not _may_stop_early(self._chunk):
            self.read(self._nbytes, 0)
            if self._inflated.read(PIECE_BYTES) and not self._chunk.skip:
                raise ValueError(f"it holds more than {self._nbytes} bytes")

    def _next(self, size: int) -> bytes:
        data = self._inflated.read(size) if size else b""
        self._position += len(data)
        if len(data) < size:
            raise ValueError(f"it holds {self._position} bytes, not {self._nbytes}")
        return data


class _StoredBytes(io.RawIOBase):
    def __init__(self, chunk: Chunk) -> None:
        self._file, self._position, self._stop = chunk.file, chunk.start, chunk.start + chunk.size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._stop - self._position)
        if self._file.address is None:
            ahead = min(8 * PIECE_BYTES, self._stop - self._position)
            if not self._position // len(buffer) % 8:
                self._file.prefetch(np.array([self._position]), np.array([ahead]))
        buffer[:size] = self._file.read(self._position, size).data
        self._position += size
        return size
