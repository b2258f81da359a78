"""Making the clips and the segments of audio of one sample start at one moment."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .decoder import checked, open_media


class Leader(Protocol):
    def _index(self, video: Any) -> Any: ...

    def _first_frame(self, track: Any, key: int, seconds: float) -> int: ...


@dataclass(frozen=True)
class Timeline:
    """A video whose clip sets the start, and the longest segment of audio that goes with it."""

    clip: Leader
    video: Any
    seconds: float

    @functools.cached_property
    def track(self) -> Any:
        return checked(self.video, self.clip._index, self.video)

    def start(self, key: int, duration: float, clock: float | None) -> float | None:
        """Find the time in an audio file at which the clip starts.

        Return None if the audio's duration does not match the video's.

        Args:
            key: The sample's key.
            duration: The length of the audio in seconds.
            clock: When the audio starts on its container's clock, if it has one.
        """
        times = self.track.times
        if abs(times[-1] - times[0] - duration) > max(1, duration / 10):
            return None
        start = times[self.clip._first_frame(self.track, key, self.seconds)]
        return max(0.0, float(start - (times[0] if clock is None else clock)))


@dataclass(frozen=True)
class Timed:
    """Wraps a video or an audio file with the `Timeline` that it shares."""

    source: Any
    timeline: Timeline


def on_one_timeline(
    clips: Mapping[str, Leader], sounds: Mapping[str, float], sample: Mapping[str, Any]
) -> dict[str, Timed]:
    """Wrap the fields of `clips` and `sounds` with one shared `Timeline`.

    `sounds` maps each audio field to the length of its segment in seconds.
    """
    names, (leader, clip) = [*clips, *sounds], next(iter(clips.items()))
    if any(name not in sample or isinstance(sample[name], list) for name in names):
        return {}
    sources = {name: open_media(sample[name]) for name in names}
    timeline = Timeline(clip, sources[leader], max(sounds.values()))
    return {name: Timed(source, timeline) for name, source in sources.items()}
