"""`Audio`: choosing a segment, resampling it and padding it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..._util import validate
from ..._util.arrays import Ints
from ..._util.randomness import derive
from ...core.field import UNKNOWN, FieldSpec
from ...errors import DataError, UsageError
from ...storage.source import Source, as_source
from ..decoder import Decoder, Spec
from .flac import Flac
from .mp3 import Mp3, after_tags
from .ogg import Ogg
from .sound import Samples, Sound, Stream, cut_short, sound_file
from .wav import Wav

MAX_SAMPLES = 1 << 28
HEADERS = "sound-headers-v2"  # the key of the measure of each file's length and rate
RATES = range(1_000, 768_001)
_MAX_FRAMES = 1 << 36  # as in FLAC
_REACH = 128  # of the resampler's filter to each side, in samples of the lower rate


@dataclass(frozen=True, repr=False)
class Audio(Decoder):
    """Decodes WAV, FLAC, MP3, Ogg Vorbis or Opus as float32 of (channels, samples).

    Args:
        rate: Resample to this many samples a second. By default each file keeps its own rate.
        seconds: Read and decode only a segment of this length. By default, up to the file's end.
        start: Where the segment starts: "random", "center", or a time in seconds.
        mono: Give the mean of the channels, as one channel.
        pad: What follows a file that is shorter than the segment: "zeros", or "repeat" to loop
            it. By default zeros do, with a warning unless `lengths` is set.
        lengths: Give a dict of the segment's `samples`, and its `length` before the padding.
        max_samples: Refuse to decode more at once, counted over all channels.

    >>> import io, numpy as np, soundfile, shardpipes as sp
    >>> soundfile.write(file := io.BytesIO(), np.zeros((88_200, 2)), 44_100, format="FLAC")
    >>> sp.Audio(16_000, seconds=0.5)(file.getvalue()).shape
    torch.Size([1, 8000])
    >>> sp.Audio(16_000, seconds=5, lengths=True)(file.getvalue())["length"]
    32000
    """

    releases_gil = True
    seeks = as_tensors = True

    rate: int | None = None
    _: KW_ONLY
    seconds: float | None = None
    start: Literal["random", "center"] | float = "random"
    mono: bool = True
    pad: Literal["zeros", "repeat"] | None = None
    lengths: bool = False
    max_samples: int = MAX_SAMPLES

    def __post_init__(self) -> None:
        def put(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if self.rate is not None:
            put("rate", validate.check_int("rate", self.rate))
            if self.rate not in RATES:
                raise UsageError(f"rate counts samples a second, 1,000 to 768,000; not {self.rate}")
        if self.seconds is not None and not (_is_time(self.seconds) and self.seconds >= 0.001):
            raise UsageError(f"seconds must be a number of at least 0.001, not {self.seconds!r}")
        if not (_is_time(self.start) or self.start in ("random", "center")):
            raise UsageError(f"start must be 'random', 'center' or seconds, not {self.start!r}")
        validate.check_choice("pad", self.pad, "zeros", "repeat", None)
        if self.seconds is None and (self.pad or self.lengths):
            raise UsageError(
                "pad= and lengths= need seconds=. To pad whole files, use Pad(axis=-1)"
            )
        limit = validate.check_int("max_samples", self.max_samples)
        size = round(self.seconds * self.rate) if self.seconds and self.rate else 0
        if size > limit:
            raise UsageError(f"seconds={self.seconds} passes the limit of max_samples={limit:,}")
        shape = (1, size) if size and self.mono and not self.lengths else None
        put("spec", FieldSpec(np.dtype(np.float32), shape, self.seconds is None, "audio"))
        put("is_random", self.seconds is not None and self.start == "random")
        _load_libraries()

    def decode(self, source: Any, key: int, out: Samples | None = None) -> Any:
        if isinstance(source, list) and source:  # as a window holds
            return [self(part, key) for part in source]
        sound = open_sound(source)
        total, size, rate = map(int, self._measure(*np.array([sound.frames, sound.rate])))
        start = self._start(total - size, rate, key)
        if start >= total:
            raise DataError(
                f"it lasts {total / rate:g} seconds, so it ends before start={self.start}"
            )
        length = min(size, total - start)
        count = max(size, length * sound.rate // rate) * sound.channels
        if count > self.max_samples:
            raise DataError(
                f"decoding it takes {count:,} samples, and the limit is {self.max_samples:,}. Take "
                "a segment with seconds=, or raise max_samples="
            )
        if out is None:
            out = np.empty((1 if self.mono else sound.channels, size), np.float32)
        if rate == sound.rate:
            sound.read(start, out[:, :length])
        else:
            _resample(sound, rate, start, out[:, :length])
        if length < size:
            self._pad(out, length)
        return {"samples": out, "length": length} if self.lengths else out

    def _measure(self, frames: Ints, own_rate: Ints) -> tuple[Ints, Ints, Ints]:
        """The samples of such files once resampled, those of the results, and the results' rate."""
        rate = own_rate * 0 + self.rate if self.rate else own_rate
        total = np.maximum(1, (2 * frames * rate + own_rate) // (2 * own_rate))
        if self.seconds is not None:
            return total, np.rint(self.seconds * rate).astype(np.int64), rate
        start = 0 if isinstance(self.start, str) else self.start
        return total, total - np.rint(start * rate).astype(np.int64), rate

    @property
    def measures(self) -> Mapping[str | None, Callable[[Ints], Ints]]:  # type: ignore[override]
        return {HEADERS: self._measured}

    def _measured(self, files: Ints) -> Ints:
        """The results' lengths and rates, from those of the files. Bad ones have zeros."""
        _, size, rate = self._measure(files[:, 0], np.maximum(1, files[:, 1]))
        return np.stack([size, rate], 1) * ((files[:, 1] > 0) & (size > 0))[:, None]

    def _start(self, room: int, rate: int, key: int) -> int:
        if not isinstance(self.start, str):
            return round(self.start * rate)
        room = max(0, room)
        return room // 2 if self.start == "center" else derive(key, "audio") * (room + 1) >> 64

    def _pad(self, out: Samples, length: int) -> None:
        if self.pad == "repeat":
            out[:, length:] = out[:, np.arange(length, out.shape[1]) % length]
            return
        out[:, length:] = 0
        if not (self.pad or self.lengths):
            warnings.warn(
                f"{self} pads a file that is too short with zeros. Pass lengths=True to learn "
                "where each one ends, or pad='zeros' if you need not know.",
                stacklevel=1,
            )

    def spec_for(self, source: Any) -> Spec:
        """The spec of the result for one value. That of a list of files is not known.

        >>> Audio(16_000, seconds=1).spec_for(b"a file").shape
        (1, 16000)
        """
        return UNKNOWN if isinstance(source, list) else self.spec

    def __repr__(self) -> str:
        given = [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        texts = [f"{name}={getattr(self, name)!r}" for name in given if name != "max_samples"]
        return f"Audio({', '.join([str(self.rate)] * bool(self.rate) + texts)})"


def _is_time(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 1e9


def _load_libraries() -> Any:
    """Early, so that a missing one is reported at once, and no fork meets a thread's import."""
    sound_file()
    return validate.import_optional("soxr", "audio", "Resampling audio")


def open_sound(value: Any) -> Sound:
    """Read the header of a file of any of the formats, which its first bytes tell."""
    if isinstance(value, dict) and "bytes" in value:  # as `datasets.Audio(decode=False)` gives
        value = value["bytes"] or Path(value["path"])
    if not isinstance(source := as_source(value), Source):
        raise DataError(f"Audio decodes the bytes of a file, not {type(value).__name__}")
    stream = Stream(source, after_tags(Stream(source), 0))
    if len(head := stream.at(0, 12)) < 12:
        raise cut_short("it ends before its header does")
    kind = next((kind for kind in (Flac, Mp3, Wav, Ogg) if kind.magic.match(head)), None)
    if kind is None:
        raise DataError(
            f"it is not WAV, FLAC, MP3, Ogg Vorbis or Opus, but starts with {head!r}. Convert it "
            "to one of those with ffmpeg."
        )
    sound = kind(stream)
    if sound.frames <= 0:
        raise DataError("it holds no samples. Leave it out, or pass on_error= to decode().")
    if sound.frames > _MAX_FRAMES:
        raise DataError(f"it claims {sound.frames:,} samples; the limit is {_MAX_FRAMES:,}")
    if sound.rate not in RATES:
        raise DataError(f"its rate is {sound.rate:,}; it must be 1,000 to 768,000 samples a second")
    return sound


def _resample(sound: Sound, rate: int, start: int, out: Samples) -> None:
    """Fill `out` with what resampling the whole file gives from sample `start` on."""
    # The excerpt starts where both rates have a sample, and holds all that the filter reaches.
    period = sound.rate // math.gcd(sound.rate, rate)
    reach = _REACH * -(-sound.rate // rate)
    first = max(0, start * sound.rate // rate - reach) // period * period
    size = (start + out.shape[1]) * sound.rate // rate + reach - first
    excerpt, stored = np.empty((len(out), size), np.float32), min(size, sound.frames - first)
    sound.read(first, excerpt[:, :stored])
    excerpt[:, stored:] = 0
    skipped, soxr = start - first * rate // sound.rate, _load_libraries()
    for row, channel in zip(out, excerpt, strict=True):
        row[:] = soxr.resample(channel, sound.rate, rate)[skipped : skipped + len(row)]
