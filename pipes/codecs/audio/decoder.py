"""`Audio`: choosing a segment, resampling it and padding it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, Literal

import numpy as np

from ..._util import validate
from ..._util.arrays import Ints
from ..._util.randomness import derive
from ...core.field import UNKNOWN, FieldSpec
from ...errors import DataError, UsageError
from ...storage.source import Source
from ..decoder import Decoder, Spec, checked
from ..timeline import Timed, Timeline
from .files import MAX_SAMPLES, RATES, open_sound
from .sound import Samples, Sound, sound_file
from .wav import Wav

HEADERS = "sound-headers-v2"  # the key of the measure of each file's length and rate
_QUICK_BYTES = 1 << 18
_REACH = 128  # the resampler's filter radius, in samples of the lower rate


@dataclass(frozen=True, repr=False)
class Audio(Decoder):
    """Decodes an audio file, or the audio of a video, as float32 of (channels, samples).

    Args:
        rate: Resample to this many samples a second. By default all files of a pipe must have
            one rate. With "keep", each keeps its own.
        seconds: Read and decode only a segment of this length. By default, up to the file's end.
        start: Where the segment starts: "random", "center", or a time in seconds. Beside a
            `Clip` of its video, it starts with that.
        mono: Give the mean of the channels, as one channel.
        pad: What follows a file that is shorter than the segment: "zeros", the default, or
            "repeat" to loop it.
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

    rate: int | Literal["keep"] | None = None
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

        put("_rates", None)
        if self.rate not in (None, "keep"):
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
        size = round((self.seconds or 0) * self._new_rate)
        if size > limit:
            raise UsageError(f"seconds={self.seconds} passes the limit of max_samples={limit:,}")
        shape = (1, size) if size and self.mono and not self.lengths else None
        put("spec", FieldSpec(np.dtype(np.float32), shape, self.seconds is None, "audio"))
        put("is_random", self.seconds is not None and self.start == "random")
        _load_libraries()

    @property
    def _new_rate(self) -> int:
        return self.rate if isinstance(self.rate, int) else 0

    def at(self, epoch: int) -> Audio:
        """Return a copy for one iteration of `epoch`, which notices files of different rates.

        >>> Audio().at(epoch=0)
        Audio()
        """
        decoder = copy.copy(self)
        vars(decoder)["_rates"] = {} if self.rate is None else None
        return decoder

    def is_quick(self, source: Any) -> bool:
        """Whether `source` is a short WAV file whose samples need only be copied.

        >>> Audio().is_quick(b"not a file")
        False
        """
        if type(source) is not Source or source.size > _QUICK_BYTES:
            return False
        head = source.read_at(0, 28).tobytes()
        return bool(Wav.magic.match(head)) and self._new_rate in (
            0,
            int.from_bytes(head[24:], "little"),
        )

    def decode(self, source: Any, key: int, out: Samples | None = None) -> Any:
        if isinstance(source, list):  # a window of files
            return [self(part, key) for part in source]
        if isinstance(source, Timed):
            return checked(source.source, self._decode, source.source, key, out, source.timeline)
        return self._decode(source, key, out)

    def _decode(
        self, source: Any, key: int, out: Samples | None, timeline: Timeline | None = None
    ) -> Any:
        sound = open_sound(source, self.max_samples)
        self._check_rate(sound.rate)
        rate = self._new_rate or sound.rate
        total = max(1, _resampled(sound.frames, sound.rate, rate))
        start = 0 if isinstance(self.start, str) else round(self.start * rate)
        size = total - start if self.seconds is None else round(self.seconds * rate)
        if timeline and (time := timeline.start(key, total / rate, sound.start_time)) is not None:
            start = min(round(time * rate), total - 1)
        elif isinstance(self.start, str) and (room := total - size) > 0:
            start = room // 2 if self.start == "center" else derive(key, "audio") * (room + 1) >> 64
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
            repeats = self.pad == "repeat"
            out[:, length:] = out[:, np.arange(length, size) % length] if repeats else 0
        return {"samples": out, "length": length} if self.lengths else out

    def _check_rate(self, rate: int) -> None:
        seen: dict[str, int] | None = vars(self)["_rates"]
        if seen is not None and (first := seen.setdefault("first", rate)) != rate:
            raise UsageError(
                f"{self} meets files of {first:,} and of {rate:,} samples a second, and nothing "
                f"would tell them apart. Give it one rate, as in Audio({min(first, rate)}); or "
                'Audio("keep"), if you know the rate of each.'
            )

    @property
    def measures(self) -> Mapping[str | None, Callable[[Ints], Ints]]:  # type: ignore[override]
        return {HEADERS: self._measured}

    def _measured(self, files: Ints) -> Ints:
        """Compute the results' lengths and rates from those of the files. Bad files get zeros."""
        own_rate = np.maximum(1, files[:, 1])
        rate = np.full_like(own_rate, self._new_rate) if self._new_rate else own_rate
        size = np.rint((self.seconds or 0) * rate).astype(np.int64)
        if self.seconds is None:
            start = np.rint((0 if isinstance(self.start, str) else self.start) * rate)
            size = np.maximum(1, _resampled(files[:, 0], own_rate, rate)) - start.astype(np.int64)
        return np.where(((files[:, 1] > 0) & (size > 0))[:, None], np.stack([size, rate], 1), 0)

    def spec_for(self, source: Any) -> Spec:
        """Return the spec of the result for one value. It is unknown for a list of files.

        >>> Audio(16_000, seconds=1).spec_for(b"a file").shape
        (1, 16000)
        """
        return UNKNOWN if isinstance(source, list) else self.spec

    def __repr__(self) -> str:
        given = [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        texts = [f"{name}={getattr(self, name)!r}" for name in given if name != "max_samples"]
        return f"Audio({', '.join([str(self.rate)] * bool(self._new_rate) + texts)})"


def _resampled(frames: Any, own_rate: Any, rate: Any) -> Any:
    """Count the samples of a file, or of each of some files, at another rate."""
    return (2 * frames * rate + own_rate) // (2 * own_rate)


def _is_time(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 1e9


def _load_libraries() -> Any:
    """Import the libraries early, so that no fork happens during a thread's import. Return soxr."""
    sound_file()
    return validate.import_optional("soxr", "audio", "Resampling audio")


def _resample(sound: Sound, rate: int, start: int, out: Samples) -> None:
    """Fill `out` from sample `start` on, with the same result as resampling the whole file."""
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
