"""Opening an audio file with the reader that suits it."""

import contextlib
from typing import Any

from ...errors import DataError
from ...storage.source import Source
from ..decoder import open_media
from ..video.containers import is_container
from .ffmpeg import FfmpegSound
from .flac import Flac
from .mp3 import Mp3, after_tags, first_frame
from .ogg import Ogg
from .sound import AnySound, AudioStream, Sound, UnsuitedError, cut_short
from .wav import Wav

MAX_SAMPLES = 1 << 28
RATES = range(1_000, 768_001)
_MAX_FRAMES = 1 << 36  # FLAC's own limit


def open_sound(value: Any, max_samples: int = MAX_SAMPLES) -> Sound:
    """Read the header of an audio file, whose bytes tell its format."""
    if not isinstance(source := open_media(value), Source):
        raise DataError(f"Audio decodes the bytes of a file, not {type(value).__name__}")
    try:
        sound = _seekable(source)
    except UnsuitedError:
        sound = FfmpegSound(source, max_samples)
    if sound.frames <= 0:
        raise DataError("it holds no samples. Leave it out, or pass on_error= to decode().")
    if sound.frames > _MAX_FRAMES:
        raise DataError(f"it claims {sound.frames:,} samples; the limit is {_MAX_FRAMES:,}")
    if sound.rate not in RATES:
        raise DataError(f"its rate is {sound.rate:,}; it must be 1,000 to 768,000 samples a second")
    return sound


def _seekable(source: Source) -> Sound:
    stream = AudioStream(source)
    if (head := stream.at(0, 12)).startswith(b"ID3"):
        stream = AudioStream(source, after_tags(stream, 0))
        head = stream.at(0, 12)
    if len(head) < 12:
        raise cut_short("it ends before its header does")
    for kind in (Wav, Flac, Ogg):
        if kind.magic.match(head):
            return kind(stream)
    if is_container(source):
        raise UnsuitedError
    if Mp3.magic.match(head):
        return Mp3(stream)
    if not head.startswith(b"\xff"):  # libsndfile only guesses how long MPEG audio is.
        with contextlib.suppress(UnsuitedError):
            return AnySound(stream)
    if start := first_frame(stream):
        return Mp3(AudioStream(source, source.size - stream.size + start), is_excerpt=True)
    raise UnsuitedError
