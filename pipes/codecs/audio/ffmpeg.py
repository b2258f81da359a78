"""Audio that only FFmpeg decodes, such as AAC, and the audio of videos."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import DataError
from ...storage.source import Source
from ..video import containers
from .sound import Samples, Sound, check_finite, cut_short, put_channels

# None of these formats can refer to other files, as playlists do.
_FORMATS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,wav,mp3,aac,ac3,eac3,amr,wv,ape,tta"
_LEAD_SECONDS = 1  # decoded before a segment, so that the decoder settles


class FfmpegSound(Sound):
    """The first stream of audio in a file. Unless it is an MP4, all of it is decoded at once."""

    def __init__(self, source: Source, max_samples: int) -> None:
        self._source, self._samples = source, None
        with self._opened() as stream:
            frames = stream.container.decode(stream)
            if (first := next(frames, None)) is None:
                raise DataError("it holds no samples. Leave it out, or pass on_error= to decode().")
            self.rate, self.channels = first.sample_rate, first.layout.nb_channels
            self.start_time = first.time or 0.0
            is_exact = stream.duration and stream.time_base * self.rate == 1
            if is_exact and stream.container.format.name.startswith("mov"):
                self.frames, self._first = stream.duration, first.pts
                return
            blocks, count = [], 0
            for block in self._converted(itertools.chain([first], frames)):
                blocks.append(block)
                if (count := count + block.size) > max_samples:
                    raise DataError(
                        f"its container cannot be read in part, and it has over {max_samples:,} "
                        "samples. Convert it to FLAC, or raise max_samples="
                    )
        self._samples = np.concatenate(blocks)
        self.frames = len(self._samples)

    def read(self, start: int, out: Samples) -> None:
        if self._samples is not None:
            return put_channels(self._samples[start : start + out.shape[1]], out)
        stop = start + out.shape[1]
        with self._opened() as stream:
            if (lead := start - _LEAD_SECONDS * self.rate) > 0:
                stream.container.seek(self._first + lead, stream=stream)
            frames = stream.container.decode(stream)
            first = next(frames, None)
            if first is None or (at := first.pts - self._first) > start:
                raise cut_short("a part of its sound is missing")
            for block in self._converted(itertools.chain([first], frames)):
                part, done = block[max(0, start - at) : stop - at], max(0, at - start)
                put_channels(part, out[:, done : done + len(part)])
                if (at := at + len(block)) >= stop:
                    return
        if stop - at > self.rate // 4:  # An index may be off by a few packets.
            raise cut_short("it holds fewer samples than its index says")
        out[:, max(0, at - start) :] = 0

    def _converted(self, frames: Iterator[Any]) -> Iterator[Samples]:
        """Yield each frame as float32 of (samples, channels)."""
        convert = containers.pyav().AudioResampler("flt")
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise DataError("its rate or its channels change on the way. Encode it again.")
            for each in convert.resample(frame):
                block = np.frombuffer(each.planes[0], np.float32, each.samples * self.channels)
                yield check_finite(block).reshape(-1, self.channels)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        av, file = containers.pyav(), None
        try:
            with containers.open_file(self._source, _FORMATS) as file:
                if not file.streams.audio or not file.streams.audio[0].codec_context:
                    raise DataError("the file has no sound that FFmpeg can decode")
                file.streams.audio[0].codec_context.thread_count = 1
                yield file.streams.audio[0]
        except (av.FFmpegError, EOFError) as error:
            if file is not None:
                raise cut_short(str(getattr(error, "strerror", error))) from error
            raise DataError(
                "neither libsndfile nor FFmpeg reads it as sound, so it is damaged or of another "
                f"kind. It starts with {self._source.read_at(0, 12).tobytes()!r}"
            ) from error
