"""Compressed files, read in pieces so that the caller can bound what they unpack to."""

import bz2
import gzip
import io
import lzma
import zlib
from typing import Any, BinaryIO

from .._util.validate import import_optional
from ..errors import DataError

MAGIC = {b"\x1f\x8b\x08": "gz", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_ERRORS: tuple[type[Exception], ...] = (OSError, EOFError, MemoryError, zlib.error, lzma.LZMAError)


def codec_of(head: bytes) -> str | None:
    """The compression that a file's first six bytes announce."""
    return next((codec for magic, codec in MAGIC.items() if head.startswith(magic)), None)


class Inflated:
    """The bytes inside a stream of one of the codecs of `MAGIC`."""

    def __init__(self, stream: BinaryIO | io.BufferedIOBase, codec: str, path: str) -> None:
        self._codec, self._path = codec, path
        self._errors = _ERRORS
        self._inner: Any
        if codec == "zstd":
            zstandard = import_optional("zstandard", "mds", f"{path}, compressed with zstd,")
            self._errors += (zstandard.ZstdError,)
            self._inner = zstandard.ZstdDecompressor().stream_reader(
                stream, read_across_frames=True, closefd=False
            )
        else:
            openers: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
            self._inner = openers[codec](stream)

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self._inner.read(size)
        except self._errors as error:
            raise undecodable(self._path, self._codec, error) from error
        return data


def undecodable(path: str, codec: str, cause: object) -> DataError:
    return DataError(
        f"{path} cannot be decompressed as {codec}: {cause}. It is cut short or damaged; restore "
        "it from a copy."
    )
