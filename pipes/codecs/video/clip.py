"""The decoder of clips."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from ..._util import validate
from ..._util.arrays import Ints
from ..._util.wording import typed_repr
from ...core.field import FieldSpec
from ...errors import DataError, UsageError
from ..decoder import Decoder, Spec, checked
from ..image.decoder import ImageDecoder
from ..image.operation import Draws
from ..timeline import Timed, Timeline
from .containers import MAX_FRAMES, MAX_PIXELS, pyav
from .frames import frames_of, video_source
from .track import Track, track_of


@dataclass(frozen=True, repr=False)
class Clip(Decoder):
    """Some frames of a video, as uint8 (T, 3, H, W). Only what they need is read and decoded.

    Args:
        frames: How many.
        step: Take every `step`-th frame.
        rate: Instead take this many frames a second: for each time, the nearest.
        start: "random", "center", or the number of the first frame.
        image: An image decoder, with any augmentations. It draws once for all frames.
        mask: Give a dict of `frames` and `mask`. A video that is too short repeats its last
            frame, and `mask` is false there.
        max_pixels: Larger frames are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> video = sp.Video(rate=25)(np.zeros((5, 48, 64, 3), np.uint8))
    >>> sp.Clip(2, step=2, image=sp.RandomResizedCrop(32))(video).shape
    torch.Size([2, 3, 32, 32])
    >>> sp.Clip(4, step=2, mask=True)(video)["mask"].tolist()
    [True, True, True, False]
    """

    releases_gil = channels_last = seeks = True

    frames: int
    _: KW_ONLY
    step: int = 1
    rate: float | None = None
    start: Literal["random", "center"] | int = "random"
    image: ImageDecoder | None = None
    mask: bool = False
    # Not in repr: a resumed job may raise it.
    max_pixels: int = field(default=MAX_PIXELS, repr=False)

    def __post_init__(self) -> None:
        whole = ["frames", "step", "max_pixels"]
        vars(self).update({name: validate.check_int(name, getattr(self, name)) for name in whole})
        if isinstance(self.start, str):
            validate.check_choice("start", self.start, "random", "center")
        else:
            vars(self)["start"] = validate.check_int("start", self.start, 0)
        if (self.frames - 1) * self.step >= MAX_FRAMES:
            raise UsageError(f"a clip may span at most {MAX_FRAMES:,} frames")
        if self.rate is not None:
            vars(self)["rate"] = check_rate(self.rate)
            if self.step != 1:
                raise UsageError("pass step= or rate=, not both")
        if not isinstance(self.image, ImageDecoder | None):
            raise UsageError(
                f"image takes an image decoder, such as RandomResizedCrop(224); not {self.image!r}"
            )
        validate.check_choice("mask", self.mask, False, True)
        pyav()

    __repr__ = typed_repr

    @functools.cached_property
    def spec(self) -> Spec:  # type: ignore[override]
        one = self.image.spec if self.image else FieldSpec(np.dtype(np.uint8))
        frames = FieldSpec(one.dtype, one.shape and (self.frames, *one.shape))
        mask = FieldSpec(np.dtype(bool), (self.frames,))
        return {"frames": frames, "mask": mask} if self.mask else frames

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.start == "random" or bool(self.image and self.image.is_random)

    @property
    def functions(self) -> Sequence[Any]:  # type: ignore[override]
        return self.image.functions if self.image else []

    def decode(self, source: Any, key: int, out: Any = None) -> Any:
        if isinstance(source, Timed):
            return checked(source.source, self._decode, source.source, key, out, source.timeline)
        return self._decode(source, key, out)

    def _decode(self, source: Any, key: int, out: Any, timeline: Timeline | None = None) -> Any:
        track = timeline.track if timeline and source is timeline.video else self._index(source)
        source = video_source(source)
        wanted, valid = self._choose(
            track, self._first_frame(track, key, timeline.seconds if timeline else 0)
        )
        if not self.mask:
            return frames_of(source, track, wanted, self.image, key, out)
        frames = frames_of(source, track, wanted, self.image, key, out and out["frames"])
        if out is None:
            return {"frames": frames, "mask": valid}
        out["mask"][:] = valid
        return out

    def _index(self, video: Any) -> Track:
        return track_of(video_source(video), self.max_pixels)

    def _choose(self, track: Track, first: int) -> tuple[Ints, Any]:
        """Return the clip's frame numbers, and a mask of those that are not padding."""
        if self.rate is None:
            wanted = first + self.step * np.arange(self.frames)
            return np.minimum(wanted, len(track) - 1), wanted < len(track)
        start, offsets = track.times[first], np.arange(self.frames) / self.rate
        return track.nearest(start + offsets), start <= _end(track, 0.5) - offsets

    def _first_frame(self, track: Track, key: int, seconds: float) -> int:
        """Choose a frame from which the whole clip fits, and `seconds` of audio too."""
        count, fitting = len(track), functools.partial(track.times.searchsorted, side="right")
        choices = count - self.step * (self.frames - 1)
        if self.rate is not None:  # The last frame is the nearest for half a frame more.
            choices = int(fitting(_end(track, 0.5) - (self.frames - 1) / self.rate))
        if seconds:
            choices = min(choices, int(fitting(_end(track, 1) - seconds)))
        if self.start == "random":
            return Draws(int(key), b"clip start").below(max(1, choices))
        if self.start == "center":
            return max(0, choices - 1) // 2
        if self.start >= count:
            raise DataError(f"the video has {count:,} frames, so it ends before start={self.start}")
        return self.start


def _end(track: Track, frames: float) -> float:
    """Return the time of the last frame, plus the duration of `frames` more frames."""
    times = track.times
    return float(times[-1] + (times[-1] - times[-2] if len(times) > 1 else 0) * frames + 1e-9)


def check_rate(rate: Any) -> float:
    if (
        isinstance(rate, bool)
        or not isinstance(rate, numbers.Real)
        or not 1e-4 <= float(rate) <= 1e4
    ):
        raise UsageError(f"rate counts frames a second, 0.0001 to 10,000; not {rate!r}")
    return float(rate)
