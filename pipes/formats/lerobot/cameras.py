"""Video cameras: maps each frame to a video file and a time in it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints, Keys, groups, place, starts_of
from ..._util.threads import for_each
from ...codecs.video.frames import track_for
from ...core.dataset import Column
from ...core.field import FieldSpec
from ...errors import DataError, PipeError
from ...storage import Files, Shard
from ...storage.shard import REMOTE_THREADS, is_local
from ...storage.source import Source, UnreadableError
from .meta import Episodes, Info, MissingFileError

_AT_ONCE = 256


class _Videos(Sequence[Shard]):
    """A camera's files. Each is looked for when it is first needed, as there may be thousands."""

    def __init__(self, info: Info, camera: str, places: Ints) -> None:
        self._info, self._camera, self._places = info, camera, places
        self._name(0)  # raise for a wrong template now, not as an error of one video

    def _name(self, number: int) -> str:
        return self._info.name("video_path", self._places[number].tolist(), self._camera)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: Any) -> Any:
        return self._info.find(self._name(number))


class Camera(Column):
    """A column with a `Moment` for each frame of the episodes `which`."""

    spec = FieldSpec(ragged=True)

    def __init__(
        self, info: Info, name: str, episodes: Episodes, which: Ints, timestamps: Column
    ) -> None:
        places, lengths = episodes.video_places[name][which], episodes.lengths[which]
        places, self._file_of = np.unique(places, axis=0, return_inverse=True)
        self._files = Files(_Videos(info, name, places))
        self._starts, self._timestamps = starts_of(lengths), timestamps
        self.seconds = episodes.video_starts[name][which]
        self._ends = self.seconds + lengths / info.fps if info.is_v3 else None
        self.is_local = is_local(info.folder)

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        for start in range(0, len(ids), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            episodes, seconds = self._times(ids[part], keys[part])
            # Fetch together, or the decoder's threads would each wait in turn.
            if not self.is_local:
                self.fetch(episodes, seconds, urgent=True)
            yield from map(functools.partial(Moment, self), episodes.tolist(), seconds.tolist())

    def prefetch(self, ids: Ints, keys: Keys) -> bool:
        cached = self._timestamps.take(ids, keys).prefetch()
        if self.is_local:  # reading from a disk is quicker than decoding a frame
            return cached
        with contextlib.suppress(PipeError):
            self.fetch(*self._times(ids, keys), urgent=False)
        return False

    def _times(self, ids: Ints, keys: Keys) -> tuple[Ints, NDArray[np.float64]]:
        """Return each frame's episode, and its time in seconds in that episode's video."""
        episodes = place(self._starts, ids)[0]
        stored = np.asarray(self._timestamps.take(ids, keys).stack(), np.float64).ravel()
        return episodes, self.seconds[episodes] + stored

    def open(self, episode: int) -> tuple[str, Source]:
        """Open an episode's video. Return its path and a `Source` of its bytes."""
        try:
            file = self._files[self._file_of.item(episode)]
            file.check()
        except MissingFileError:
            raise
        except DataError as error:
            raise UnreadableError(str(error)) from error
        return file.path, Source._within(file, 0, file.size)

    def span(self, episode: int) -> tuple[float, float] | None:
        """Return an episode's start and end time in its video, if videos hold several episodes."""
        return None if self._ends is None else (self.seconds[episode], self._ends[episode])

    def fetch(self, episodes: Ints, seconds: NDArray[np.float64], urgent: bool) -> None:
        """Start loading the bytes of these frames. Errors are left for the decoder to raise."""
        by_file = [where for _, where in groups(self._file_of[episodes])]

        def fetch_file(number: int) -> None:
            for episode, where in groups(episodes[by_file[number]]):
                times = seconds[by_file[number][where]]
                with contextlib.suppress(PipeError):
                    _, video = self.open(episode)
                    track = track_for(video, times, self.span(episode))
                    load = video._file.request if urgent else video._file.prefetch
                    load(*track.extents(np.unique(track.nearest(times))))

        # Each file's index takes a few round trips.
        for_each(fetch_file, len(by_file), REMOTE_THREADS)


class Moment(NamedTuple):
    camera: Camera
    episode: int
    second: float
    """The frame's time in the episode's video file."""
