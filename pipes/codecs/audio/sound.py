"""An audio file as libsndfile reads it. Each format adds its own checks."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..._util.validate import import_optional
from ...errors import DataError
from ...storage.source import Source

Samples = NDArray[np.float32]

_WINDOW, _MAX_WINDOW = 1 << 15, 1 << 22
_NOT_RECOGNISED = 1  # libsndfile's number of that error
_WRONG_SIZE = re.compile(r"(?:SSND|data|Data Size|riff) *: (\d+) \(should be (\d+)\)")  # in its log
_UNKNOWN_SIZE = 0x7F000000  # Programs that write to a pipe put a larger size in the header.
_BLOCK = 1 << 17  # values decoded at once, so that they are mixed while still in the CPU cache


class UnsuitedError(Exception):
    """The file may be valid, but only FFmpeg can tell."""


class AudioStream:
    """A source from `start` on, which libsndfile reads as a file, in many small pieces."""

    def __init__(self, source: Source, start: int = 0) -> None:
        self._source, self._start, self.size = source, start, max(0, source.size - start)
        self._position, self._window_start, self._window = 0, 0, memoryview(b"")
        self.ahead = _WINDOW
        """How many bytes are fetched at once."""
        self.error: BaseException | None = None
        self._head = self.view(0, min(256, self.size)).tobytes()

    def at(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes from `offset` on."""
        if offset + size <= len(self._head):
            return self._head[offset : offset + size]
        size = min(size, self.size - offset)
        return self.view(offset, size).tobytes() if size > 0 else b""

    def view(self, offset: int, size: int) -> memoryview:
        at = offset - self._window_start
        if at < 0 or at + size > len(self._window):
            self._window = self._source.read_at(self._start + offset, max(size, self.ahead)).data
            self._window_start, at = offset, 0
        return self._window[at : at + size]

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> None:
        self._position = max(0, offset + (0, self._position, self.size)[whence])

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self.size - self._position)) <= 0 or self.error:
            return 0
        try:
            buffer[:size] = self.view(self._position, size)
        except BaseException as error:  # It cannot propagate through C, so it is raised later.
            self.error = error
            return 0
        self._position += size
        return size


def cut_short(cause: str) -> DataError:
    return DataError(f"the file is cut short or damaged: {cause}. Restore it from a copy.")


class Sound:
    """An open audio file. It is read once."""

    magic: ClassVar[re.Pattern[bytes]]
    start_time: float | None = None
    """The time of the first sample, on the clock of a container that may also hold a video."""

    def __init__(self, stream: AudioStream) -> None:
        self._stream = stream
        with self._errors():
            self._file = sound_file()(stream)
        self.rate: int = self._file.samplerate
        self.channels: int = self._file.channels
        self.frames: int = self._file.frames
        """The number of samples in one channel."""

    def read(self, start: int, out: Samples) -> None:
        """Fill `out`, of (channels, samples), from sample `start`. A single row gets the mean."""
        self.read_on(start - self._seek(start) if start else 0, out)

    def _seek(self, sample: int) -> int:
        """Seek if the codec can, and return the number of the next sample."""
        with self._errors():
            return int(self._file.seek(sample)) if self._file.can_seek() else 0

    def read_on(self, skipped: int, out: Samples) -> None:
        """Decode and drop this many samples, then fill `out`."""
        share = self._stream.size * (skipped + out.shape[1]) // max(1, self.frames)
        self._stream.ahead = min(share + _WINDOW, _MAX_WINDOW)
        with self._errors():
            for _ in self._blocks(skipped):
                pass
            if self.channels == 1:
                return self._decode_into(out[0])
            done = 0
            for block in self._blocks(out.shape[1]):
                put_channels(block, out[:, done : done + len(block)])
                done += len(block)

    def _blocks(self, count: int) -> Iterator[Samples]:
        step = _BLOCK // self.channels
        buffer = np.empty((min(step, count), self.channels), np.float32)
        for done in range(0, count, step):
            self._decode_into(block := buffer[: count - done])
            yield block

    def _decode_into(self, block: Samples) -> None:
        if self._file.buffer_read_into(block, "float32") < len(block):
            raise cut_short("it holds fewer samples than its header says")
        if self._file.subtype in ("FLOAT", "DOUBLE"):
            check_finite(block)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise cut_short(getattr(error, "error_string", str(error)).rstrip(".")) from error
        finally:
            if self._stream.error:
                raise self._stream.error


class AnySound(Sound):
    """A file of any other format that libsndfile knows, such as AIFF, AU, CAF or SPHERE."""

    def __init__(self, stream: AudioStream) -> None:
        try:
            super().__init__(stream)
        except DataError as error:
            if getattr(error.__cause__, "code", None) == _NOT_RECOGNISED:
                raise UnsuitedError from error
            raise
        if self._file.format == "MP3":  # whose length libsndfile only guesses
            raise UnsuitedError
        for claimed, found in _WRONG_SIZE.findall(self._file.extra_info):
            if int(found) + 8 < int(claimed) < _UNKNOWN_SIZE:
                raise cut_short(f"its header counts {int(claimed):,} bytes, not {int(found):,}")


def check_finite(samples: Samples) -> Samples:
    if not np.isfinite(samples).all():
        raise DataError("some of its samples are NaN or infinite. Write the file again.")
    return samples


def put_channels(block: Samples, out: Samples) -> None:
    """Copy (samples, channels) into (channels, samples), or their mean into one row."""
    channels = block.shape[1]
    if len(out) == channels:
        out[...] = block.T
        return
    mean = np.add(block[:, 0], block[:, 1], out=out[0])  # many times quicker than `block.mean(1)`
    for channel in range(2, channels):
        mean += block[:, channel]
    mean *= np.float32(1 / channels)


@functools.cache
def sound_file() -> Any:
    base: Any = import_optional("soundfile", "audio", "Decoding audio").SoundFile

    class SoundFile(base):  # type: ignore[misc]
        # The lock only guards the text of an error. A fork could leave it held forever.
        _sf_error_lock = contextlib.nullcontext()
        can_seek = base.seekable

        def seekable(self) -> bool:
            return False  # else soundfile seeks after each read: slow, and bad for lossy codecs

    return SoundFile
