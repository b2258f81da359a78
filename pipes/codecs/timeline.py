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
        """Find the second of an audio file at which the clip starts. None if it is not the video's.

        Args:
            key: The sample's key.
            duration: Of the sound.
            clock: When it starts on its container's clock, if it has one.
        """
        times = self.track.times
        if abs(times[-1] - times[0] - duration) > max(1, duration / 10):
            return None
        start = times[self.clip._first_frame(self.track, key, self.seconds)]
        return max(0.0, float(start - (times[0] if clock is None else clock)))


@dataclass(frozen=True)
class Timed:
    """What is decoded in place of a video or an audio file that shares a `Timeline`."""

    source: Any
    timeline: Timeline


def on_one_timeline(
    clips: Mapping[str, Leader], sounds: Mapping[str, float], sample: Mapping[str, Any]
) -> dict[str, Timed]:
    """Wrap the fields of `clips`, and those of `sounds`, which has their segments' seconds."""
    names, (leader, clip) = [*clips, *sounds], next(iter(clips.items()))
    if any(name not in sample or isinstance(sample[name], list) for name in names):
        return {}
    sources = {name: open_media(sample[name]) for name in names}
    timeline = Timeline(clip, sources[leader], max(sounds.values()))
    return {name: Timed(source, timeline) for name, source in sources.items()}
