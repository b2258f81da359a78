"""Frames of a video, by number or by time, as one array."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._util.arrays import Ints
from ...errors import DataError
from ...storage.source import Source
from ..decoder import Out, checked, is_complete, open_media
from ..image.decoder import ImageDecoder
from .containers import MAX_PIXELS
from .picture import FrameResizer
from .track import Track, part_of, track_of


def video_source(value: Any) -> Source:
    if not isinstance(source := open_media(value), Source):
        raise DataError(f"a video must be a file's bytes or a Path, not {type(value).__name__}")
    return source


def frames_at(
    video: Any,
    times: ArrayLike,
    tolerance: float,
    *,
    image: ImageDecoder | None = None,
    key: int = 0,
    out: NDArray[Any] | None = None,
    max_pixels: int = MAX_PIXELS,
    span: tuple[float, float] | None = None,
) -> NDArray[Any]:
    """Decode the (T, H, W, C) frames nearest to `times`, which may repeat and be in any order.

    Args:
        video: A `Source`, or what one takes. Unless it is in memory, its index is cached.
        times: Seconds on the file's clock, which need not start at 0.
        tolerance: A frame further away than this many seconds is a `DataError`.
        image: Crops, resizes and augments every frame alike. By default they are whole, in RGB.
        key: The key for the random numbers of `image`.
        out: Memory for the result. Each of its frames must be contiguous.
        max_pixels: Larger frames are a `DataError`.
        span: The seconds of a long video that later calls will ask for too, such as an episode's.
    """
    source, wanted = video_source(video), np.asarray(times, np.float64).reshape(-1)
    track = track_for(source, wanted, span, max_pixels)
    numbers = track.nearest(wanted)
    if not (near := abs(track.times[numbers] - wanted) <= tolerance).all():
        raise DataError(
            f"the video has no frame within {tolerance:g} s of {wanted[near.argmin()]:.5f} s; the "
            f"nearest is at {track.times[numbers[near.argmin()]]:.5f} s"
        )
    return frames_of(source, track, numbers, image, key, out)


def track_for(
    source: Source, times: Any, span: tuple[float, float] | None, max_pixels: int = MAX_PIXELS
) -> Track:
    """Return an index that holds the frames nearest to `times`."""
    if span and span[0] <= times.min() and times.max() <= span[1]:
        return checked(source, part_of, source, max_pixels, span)  # type: ignore[no-any-return]
    return checked(source, track_of, source, max_pixels)  # type: ignore[no-any-return]


def frames_of(
    source: Source, track: Track, numbers: Ints, image: ImageDecoder | None, key: int, out: Out
) -> NDArray[Any]:
    """Decode the frames `numbers` as one (T, H, W, C) array."""
    resize, in_place = (
        FrameResizer(image, key, track.packets.turn),
        image and is_complete(image.spec),
    )
    rows: dict[int, list[int]] = {}
    for row, number in enumerate(numbers.tolist()):
        rows.setdefault(number, []).append(row)
    for number, frame in track.decode(source, np.array(sorted(rows))):
        first, *repeats = rows[number]
        pixels = resize(frame, out[first] if in_place and out is not None else None)
        if out is None:
            out = np.empty((len(numbers), *pixels.shape), pixels.dtype)
        if pixels.shape != out.shape[1:]:
            raise DataError(
                f"frame {number} of the video has the shape {pixels.shape}, not {out.shape[1:]}. "
                "Give all frames one size with an image decoder, such as Resize((224, 224))."
            )
        for row in (first, *repeats):
            out[row] = pixels
    assert out is not None
    return out
