"""Storing video so that any clip of it is cheap."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ..._util import validate
from ...errors import DataError, UsageError
from ..decoder import checked
from .clip import check_rate
from .containers import (
    CUT_SHORT,
    MAX_PIXELS,
    as_data_errors,
    check_count,
    check_frame,
    container_of,
    opened,
    pyav,
)
from .frames import video_source
from .picture import Scaler, pixels_of, upright
from .scan import turn_of

# No frame refers to a B-frame, so a clip skips those that it does not show. The rest leaves out
# what is slow to decode: arithmetic coding, deblocking and weighted prediction.
_X264 = (
    "bframes=3:b-adapt=0:b-pyramid=none:scenecut=0:ref=1:cabac=0:no-deblock=1:weightp=0:weightb=0"
)
# "experimental" allows any audio that mp4 can hold
_MP4 = {"fflags": "+bitexact", "strict": "experimental"}
_FULL_RANGE, _LIMITED_RANGE, _BT601 = 2, 1, 6


@dataclass(frozen=True)
class Video:
    """Re-encode videos as H.264 in an ordinary mp4, so that `Clip` decodes little for any clip.

    Every frame and its time are kept. Frames are turned upright, and stored with 8 bits.

    Args:
        short_side: Shrink videos whose shorter side exceeds this, keeping their proportions.
        crf: x264's quality, from 1 to 51. Each 6 more give about half the size.
        keyframes: A keyframe every this many frames.
        audio: Whether to keep the sound, which is copied, or stored as FLAC if mp4 cannot hold it.
        rate: The frames a second of an array, which has no times of its own.
        max_pixels: Larger frames are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> video = sp.Video(rate=25)(np.zeros((5, 48, 64, 3), np.uint8))
    >>> sp.Clip(5)(sp.Video(short_side=24)(video)).shape
    torch.Size([5, 3, 24, 32])
    """

    short_side: int | None = None
    _: KW_ONLY
    crf: int = 23
    keyframes: int = 32
    audio: bool = True
    rate: float | None = None
    # Not in repr: a resumed write may raise it.
    max_pixels: int = field(default=MAX_PIXELS, repr=False)

    def __post_init__(self) -> None:
        whole = ["crf", "keyframes", "max_pixels"]
        vars(self).update({name: validate.check_int(name, getattr(self, name)) for name in whole})
        if self.short_side is not None:
            vars(self)["short_side"] = validate.check_int("short_side", self.short_side, 2)
        if self.rate is not None:
            vars(self)["rate"] = check_rate(self.rate)
        if self.crf > 51:
            raise UsageError(f"crf must be at most 51, not {self.crf}")
        validate.check_choice("audio", self.audio, False, True)
        pyav()

    def __call__(self, video: Any) -> bytes:
        """Encode a file's bytes, a Path, a uint8 (T, H, W, 3) array or a (T, 3, H, W) tensor.

        >>> Video(rate=25)(np.zeros((5, 48, 64, 3), np.uint8))[4:8]
        b'ftyp'
        """
        buffer = io.BytesIO()
        with as_data_errors(), pyav().open(buffer, "w", "mp4", _MP4) as file:
            if getattr(video, "ndim", 0) == 4:
                self._from_array(video, file)
            else:
                source = video_source(video)
                checked(source, self._from_file, source, file)
        return buffer.getvalue()

    def _from_array(self, video: Any, file: Any) -> None:
        pixels = video.movedim(1, -1).numpy(force=True) if torch.is_tensor(video) else video
        if self.rate is None:
            raise UsageError("an array of frames needs their rate, as in Video(rate=30)")
        if pixels.dtype != np.uint8 or pixels.shape[3] != 3 or not pixels.size:
            raise DataError(
                "frames must be a uint8 (T, H, W, 3) array or (T, 3, H, W) tensor, not "
                f"{video.dtype} of shape {tuple(video.shape)}"
            )
        rate, new = Fraction(self.rate).limit_denominator(10_000), pyav().VideoFrame.from_ndarray
        frames = ((new(np.ascontiguousarray(each)), pts) for pts, each in enumerate(pixels))
        self._encode(frames, file.add_stream("libx264", rate), 1 / rate)

    def _from_file(self, source: Any, file: Any) -> None:
        with opened(source, container_of(source), self.max_pixels) as stream:
            rate = _fraction(stream.guessed_rate or stream.average_rate or 25)
            out, sounds = file.add_stream("libx264", rate), {}
            for name in ("color_primaries", "color_trc"):
                setattr(out.codec_context, name, getattr(stream.codec_context, name))
            if stream.sample_aspect_ratio:
                out.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
            for sound in stream.container.streams.audio if self.audio else ():
                sounds[sound.index] = _sound_writer(sound, file)
            self._encode(_timed(stream, sounds, rate), out, _fraction(stream.time_base))

    def _encode(self, frames: Iterator[tuple[Any, int]], stream: Any, time_base: Fraction) -> None:
        convert = None
        for count, (frame, pts) in enumerate(frames, 1):
            check_count(count)
            check_frame(frame.height, frame.width, self.max_pixels)
            if convert is None:
                convert = _Converter(frame, self.short_side)
                convert.describe(stream.codec_context)
                stream.time_base = stream.codec_context.time_base = time_base
                stream.codec_context.thread_count = 1  # the bytes depend on the count of threads
                keys = f"keyint={self.keyframes}:cpu-independent=1"
                options = {"crf": str(self.crf), "x264-params": f"{_X264}:{keys}"}
                stream.codec_context.options = options
            stored = convert(frame)
            stored.pts, stored.time_base = pts, time_base
            stream.container.mux(stream.encode(stored))
        if convert is None:
            raise DataError("the video has no frames")
        stream.container.mux(stream.encode(None))


def _fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def _sound_writer(sound: Any, file: Any) -> Callable[[Any], list[Any]]:
    """Add an audio stream to `file`. Return a function that converts `sound`'s packets for it."""
    if (codec := sound.codec_context) is None:  # PyAV 15 would crash
        raise DataError(
            "FFmpeg does not know the codec of its sound. To drop it, pass audio=False."
        )

    def copied(packet: Any) -> list[Any]:
        packet.stream = stream
        return [] if packet.dts is None else [packet]

    def encoded(packet: Any) -> list[Any]:
        frames = packet.decode()
        for frame in frames:
            if not stream.codec_context.is_open:
                origin[0] = round((frame.time or 0) * codec.sample_rate)
            frame.pts, frame.time_base = origin[0], Fraction(1, codec.sample_rate)
            origin[0] += frame.samples
        frames += [] if packet.size else [None]  # The last packet is empty.
        return [each for frame in frames for each in stream.encode(frame)]

    if "pcm" not in codec.name:
        with contextlib.suppress(ValueError):  # mp4 cannot hold this codec
            stream = file.add_stream_from_template(sound)
            return copied
    stream, origin = file.add_stream("flac", codec.sample_rate, layout=f"{codec.channels}c"), [0]
    stream.format = "s16" if codec.format.bytes <= 2 else "s32"
    return encoded


def _timed(stream: Any, sounds: dict[int, Any], rate: Fraction) -> Iterator[tuple[Any, int]]:
    """Decode all frames, and yield them with increasing times. Copy the audio meanwhile."""
    latest, held = None, []
    has_times = stream.container.format.name != "avi"  # AVI packets have only decoding times
    period = max(1, round(1 / (rate * _fraction(stream.time_base))))
    for packet in stream.container.demux():
        if packet.stream.index in sounds:
            held.append(packet)  # until the encoder is set up, which takes a frame
        elif packet.stream.index == stream.index:
            if packet.is_corrupt:
                raise DataError(CUT_SHORT)
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise DataError("the video is damaged. Restore it.")
                due = 0 if latest is None else latest + period
                pts = frame.pts if has_times and frame.pts is not None else due
                latest = pts if latest is None else max(pts, latest + 1)
                yield frame, latest
        while held and latest is not None:
            for each in sounds[held[0].stream.index](held.pop(0)):
                each.stream.container.mux(each)


class _Converter:
    """Makes every frame of a video upright, of one size, and of 8-bit YUV."""

    def __init__(self, first: Any, short_side: int | None) -> None:
        self._turn, self._scaler = turn_of(first), Scaler()
        sides = [first.height, first.width]
        if short_side and min(sides) > short_side:
            sides = [2 * round(side * short_side / min(sides) / 2) for side in sides]
        self._size = height, width = sides
        is_rgb = first.format.is_rgb or first.format.has_palette
        is_full = first.color_range == _FULL_RANGE and not is_rgb
        # Subsampled chroma needs even sides. "yuvj" is how FFmpeg's scaler is told of a full range.
        family = "yuvj" if first.format.name.startswith("yuvj") else "yuv"
        self._format = family + ("444p" if height % 2 or width % 2 else "420p")
        self._range = _FULL_RANGE if is_full else _LIMITED_RANGE
        self._colorspace = _BT601 if is_rgb else first.colorspace

    def describe(self, encoder: Any) -> None:
        encoder.height, encoder.width = self._size[:: -1 if self._turn.transpose else 1]
        encoder.pix_fmt, encoder.color_range = self._format, self._range
        encoder.colorspace = self._colorspace
        if self._turn.transpose and (ratio := encoder.sample_aspect_ratio):
            encoder.sample_aspect_ratio = 1 / _fraction(ratio)

    def __call__(self, frame: Any) -> Any:
        height, width = self._size
        options = {"src_color_range": frame.color_range, "dst_color_range": self._range}
        if frame.format.is_rgb or frame.format.has_palette:
            options["dst_colorspace"] = "ITU601"
        scaled = self._scaler(
            frame,
            height=height,
            width=width,
            format=self._format,
            interpolation="BICUBIC",
            **options,
        )
        # A new frame has none of the old one's type and side data, which the encoder would obey.
        result = pyav().VideoFrame(*self._size[:: 1 if self._turn.transpose else -1], self._format)
        for plane, out in zip(scaled.planes, result.planes, strict=True):
            pixels_of(out)[...] = upright(pixels_of(plane), self._turn)
        return result
