"""Builds a `Dataset` of frames from a LeRobot dataset's files."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from ..._util.arrays import Ints, place, starts_of
from ..._util.randomness import derive
from ..._util.threads import ordered_map
from ..._util.validate import check_int
from ...core.dataset import Column, Dataset
from ...core.view import view
from ...core.window import Window
from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.shard import REMOTE_THREADS, is_local, name_of
from ..arrow.parquet import ParquetFiles
from ..arrow.reader import open_tables
from ..arrow.schema import tensor_feature
from .cameras import Camera
from .columns import Checked, OfEpisodes, Padding, Tasks, with_torch_dtype
from .meta import (
    INFO,
    Episodes,
    Info,
    MissingFileError,
    numbered_files,
    read_episodes,
    read_info,
    read_tasks,
)

_ALWAYS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_PIXELS_A_BYTE = 16  # in a video, roughly
_FARTHEST = 1 << 31  # the largest offset, in frames


class _MisplacedError(DataError):
    """The data files do not hold the episodes that the metadata lists under them."""


@dataclass(frozen=True, kw_only=True)
class _FrameDataset(Dataset):
    root: str
    numbers: Ints

    def describe(self, sample: int) -> str:
        assert self.block_starts is not None
        episode, frame = place(self.block_starts, np.array([sample]))
        return f"{self.root}, episode {self.numbers[episode[0]]}, frame {frame[0]}"


def open_frames(
    shards: Sequence[Shard],
    features: Sequence[str] | None,
    delta_timestamps: Mapping[str, Iterable[float]],
    chosen: Iterable[int] | None,
    tolerance: float,
) -> Dataset:
    if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
        raise UsageError(f"tolerance_s must be a number of seconds, not {tolerance!r}")
    info = read_info(shards)
    names = _names(info, features)
    offsets = _offsets(info, names, delta_timestamps, tolerance)
    videos = [
        name for name in names if name not in _ALWAYS and info.features[name].dtype == "video"
    ]
    episodes = read_episodes(info, videos)
    which = _positions(info, episodes, chosen)
    for name in videos:
        _check_own_frames(info, episodes, which, name, tolerance)
    tables, rows = _tables(info, episodes, which, [name for name in names if name not in videos])
    starts, numbered = starts_of(episodes.lengths[which]), episodes.numbers[which]

    columns = {name: with_torch_dtype(column) for name, column in tables.columns.items()}
    if starts[-1] < len(tables) or (rows != starts[:-1]).any():
        columns = {name: OfEpisodes(column, starts, rows) for name, column in columns.items()}
    columns |= {name: Camera(info, name, episodes, which, columns["timestamp"]) for name in videos}
    stored = columns["episode_index"]
    columns["episode_index"] = Checked(stored, stored.spec, info, starts, numbered)
    columns["task"] = Tasks(columns["task_index"], read_tasks(info), info)

    files = (f"{name_of(shard)} {shard.size}" for shard in tables.shards)
    layout = xxhash.xxh3_64_intdigest(np.concatenate([starts, numbered]).astype("<i8").tobytes())
    # Videos are not opened yet, so their size is a guess. It decides how far to read ahead.
    nbytes = sum(shard.size for shard in tables.shards) / len(tables)
    for name in videos:
        nbytes += math.prod(info.features[name].size) / _PIXELS_A_BYTE
    frames = _FrameDataset(
        shards=tables.shards,
        starts=starts[np.searchsorted(np.sort(rows), tables.starts)],
        columns=columns,
        nbytes=int(nbytes * starts[-1]),
        identity=derive("lerobot", layout, str(info.fps), str(sorted(offsets.items())), *files),
        block_starts=starts,
        root=info.root,
        numbers=numbered,
    )
    return _with_windows(frames, offsets)


def _names(info: Info, features: Sequence[str] | None) -> list[str]:
    known = [*info.features, *_ALWAYS]
    wanted = [features] if isinstance(features, str) else known if features is None else features
    if unknown := [name for name in wanted if name not in [*known, "task"]]:
        raise UsageError(
            f"{info.root} has no feature {unknown[0]!r}; choose from {[*info.features]}"
        )
    names = [name for name in dict.fromkeys(known) if name in wanted or name in _ALWAYS]
    if depth := [name for name, each in info.features.items() if each.is_depth and name in names]:
        raise UsageError(
            f"{depth[0]!r} of {info.root} is a depth map, which is not read. Leave it out with "
            "features=."
        )
    return names


def _offsets(info: Info, names: list[str], deltas: Any, tolerance: float) -> dict[str, list[int]]:
    """Convert `delta_timestamps` from seconds to frames."""
    wrong = UsageError(
        "delta_timestamps must give each of some features a list of seconds that is not empty, as "
        f"in {{'action': [0.0, 0.1]}}, not {deltas!r:.200}"
    )
    try:
        frames = {name: np.fromiter(each, float) * info.fps for name, each in deltas.items()}
    except (AttributeError, TypeError, ValueError):
        raise wrong from None
    for name, exact in frames.items():
        if name not in names or name == "episode_index":
            choices = [each for each in names if each != "episode_index"]
            raise UsageError(f"delta_timestamps names {name!r}; choose from {choices}")
        if not (len(exact) and (abs(exact) < _FARTHEST).all()):
            raise wrong
        if (between := abs(exact - exact.round()) / info.fps > tolerance).any():
            raise UsageError(
                f"delta_timestamps gives {name!r} {exact[between][0] / info.fps:g} s, which lies "
                f"between two frames of {info.root}. Use multiples of 1 / {info.fps}."
            )
    return {name: exact.round().astype(int).tolist() for name, exact in frames.items()}


def _positions(info: Info, episodes: Episodes, chosen: Iterable[int] | None) -> Ints:
    """Find the positions of the chosen episodes among all, in rising order."""
    known = episodes.numbers
    if chosen is None:
        return np.arange(len(known))
    if not isinstance(chosen, Iterable):
        raise UsageError(f"episodes must be a list of numbers, such as range(50), not {chosen!r}")
    left, positions = {number: n for n, number in enumerate(known.tolist())}, []
    for number in (check_int("each of episodes", each, None) for each in chosen):
        if number not in left:
            problem = (
                " twice" if number in known else f", and {info.root} has {known[0]} to {known[-1]}"
            )
            raise UsageError(f"episodes names {number}{problem}")
        positions.append(left.pop(number))
    if not positions:
        raise UsageError("episodes is empty; pass None for all")
    return np.sort(positions)


def _tables(info: Info, episodes: Episodes, which: Ints, names: list[str]) -> tuple[Dataset, Ints]:
    """Open the files that hold these episodes, and find the row at which each episode starts."""
    try:
        return _listed_tables(info, episodes, which, names)
    except (MissingFileError, _MisplacedError):
        # LeRobot itself reads all files, and its converter has listed episodes under wrong ones.
        if info.is_v3 and (shards := list(numbered_files(info, partial(info.name, "data_path")))):
            tables = _open(info, shards, names)
            if len(tables) == info.frames:
                return tables, starts_of(episodes.lengths)[which]
        raise


def _listed_tables(
    info: Info, episodes: Episodes, which: Ints, names: list[str]
) -> tuple[Dataset, Ints]:
    """Open only the files that the metadata names for these episodes."""
    places, file = np.unique(episodes.data_places, axis=0, return_inverse=True)
    used = np.unique(file[which])
    paths = [info.name("data_path", each) for each in places[used].tolist()]
    shards = list(ordered_map(info.find, paths, 0 if is_local(info.folder) else REMOTE_THREADS))
    tables = _open(info, shards, names)
    counts, listed = np.diff(tables.starts), np.bincount(file, episodes.lengths)[used].astype(int)
    if (wrong := counts != listed).any():
        at = wrong.argmax()
        problem = (
            f"{paths[at]} has {counts[at]} frames, and its episodes in the metadata {listed[at]}"
        )
        raise _MisplacedError(info.inconsistent(problem))
    held = np.flatnonzero(np.isin(file, used))
    held = held[np.argsort(file[held], kind="stable")]
    rows = np.empty(len(file), np.int64)
    rows[held] = starts_of(episodes.lengths[held])[:-1]
    # If episodes have equal lengths, the counts can be right although episodes are listed under the
    # wrong file. Only the first file is safe from that.
    if info.is_v3 and used[0]:
        (stored,) = tables.columns["episode_index"].read(rows[which[:1]]).ravel()
        if stored != (number := episodes.numbers[which[0]]):
            raise _MisplacedError(info.inconsistent(f"episode {number} is not in {paths[0]}"))
    return tables, rows[which]


def _open(info: Info, shards: Sequence[Shard], names: list[str]) -> Dataset:
    declared = {
        name: {"_type": "Image"} if f.dtype == "image" else tensor_feature(f.shape)
        for name, f in info.features.items()
        if f.shape
    }
    try:
        return open_tables(ParquetFiles, shards, names, declared).only(names)
    except UsageError as error:
        raise info.inconsistent(f"{INFO} lists a feature that is not stored: {error}") from error


def _check_own_frames(
    info: Info, episodes: Episodes, which: Ints, camera: str, tolerance: float
) -> None:
    """Raise if a chosen episode shares frames of a video with another, as after a faulty merge."""
    places, starts = episodes.video_places[camera], episodes.video_starts[camera]
    order = np.lexsort((starts, *places.T))
    first, second = order[:-1], order[1:]
    room = (starts[second] - starts[first] + 2 * tolerance) * info.fps
    shared = episodes.lengths[first] > room + 0.5
    shared &= (places[first] == places[second]).all(axis=1)
    if (shared := shared & (np.isin(first, which) | np.isin(second, which))).any():
        one, other = episodes.numbers[[first[shared][0], second[shared][0]]]
        raise DataError(
            f"{info.root} gives the episodes {one} and {other} the same frames of "
            f"{info.name('video_path', places[first[shared][0]].tolist(), camera)}. Correct their "
            "from_timestamp in meta/episodes, or leave both out with episodes=."
        )


def _with_windows(frames: _FrameDataset, offsets: dict[str, list[int]]) -> Dataset:
    """Add the `delta_timestamps` fields and their pad masks."""
    if not offsets:
        return frames
    window = Window(1, within=frames.block_starts, mask="real", offsets=offsets)
    runs = view(frames, list(offsets), window=window).columns
    columns: dict[str, Column] = dict(frames.columns)
    for name in offsets:
        real = runs[f"{name}_real"]
        columns |= {name: runs[name], f"{name}_is_pad": Padding(real, real.spec)}
    return replace(frames, columns=columns)
