"""The `meta` folder of a LeRobot dataset, in one form for versions 2.1 and 3."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints
from ...codecs.video.containers import MAX_PIXELS
from ...errors import DataError, UsageError
from ...storage.shard import Shard, name_of, parent_of, sibling

INFO = "meta/info.json"
RESTORE = "Download the dataset again or, if it is still being recorded, finalize it."
_EPISODES = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"
_SLOT = re.compile(r"\{(\w+)(?::(0?\d?)d)?\}")


class MissingFileError(DataError):
    """A file is not there, as opposed to storage that fails."""


@dataclass(frozen=True)
class Info:
    """The contents of `meta/info.json`."""

    folder: Shard
    """The folder `meta`. The dataset's other files are found from it."""
    is_v3: bool
    fps: float
    features: Mapping[str, Feature]
    episodes: int
    frames: int
    chunk_size: int
    templates: Mapping[str, str]

    @property
    def root(self) -> str:
        return parent_of(self.folder).path

    def find(self, name: str) -> Shard:
        if (shard := sibling(self.folder, name)) is None:
            raise MissingFileError(f"{self.root}/{name} is missing. {RESTORE}")
        return shard

    def name(self, template: str, place: Sequence[int], camera: str = "") -> str:
        """Fill in a path template with a file's chunk number and file number."""
        keys = ("chunk_index", "file_index") if self.is_v3 else ("episode_chunk", "episode_index")
        values = {**dict(zip(keys, place, strict=True)), "video_key": camera}
        # Not `str.format`, with which a template could reach attributes or fill the memory.
        with _reading(f"{self.root}/{INFO}"):
            text = self.templates[template]
            return _SLOT.sub(lambda slot: format(values[slot[1]], slot[2] or ""), text)

    def inconsistent(self, problem: str) -> DataError:
        return DataError(f"{self.root} is inconsistent: {problem}. {RESTORE}")


@dataclass(frozen=True)
class Feature:
    dtype: str
    shape: tuple[int, ...]
    is_depth: bool
    size: tuple[int, int]
    """The height and width, if it is a video."""


@dataclass(frozen=True)
class Episodes:
    """Arrays with a row for each episode. A place is a (chunk number, file number) pair."""

    numbers: Ints
    lengths: Ints
    data_places: Ints
    video_places: Mapping[str, Ints]
    video_starts: Mapping[str, NDArray[np.float64]]
    """The time in seconds at which each episode starts in its video file."""


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f"{path} has no {error}, which is needed. {RESTORE}") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, OSError) as error:
        raise DataError(f"{path} cannot be read: {error}. {RESTORE}") from error


def read_info(shards: Sequence[Shard]) -> Info:
    shard = shards[0]
    if len(shards) > 1 or name_of(shard) != "info.json":
        raise UsageError(f"a LeRobot dataset is named by its one file {INFO}, not by {shard.path}")
    with _reading(shard.path), shard.open() as file:
        stored = json.load(file)
        version, storage = stored["codebase_version"], stored.get("storage_format") or "lerobot"
        if version not in ("v2.1", "v3.0"):
            raise DataError(
                f"{shard.path} is of LeRobot's version {version!r}, and only v2.1 and v3.0 are "
                "read. Convert it with LeRobot."
            )
        if storage != "lerobot":
            raise DataError(f"{shard.path} is stored as {storage!r}; only Parquet and mp4 are read")
        if not (0 < stored["fps"] < math.inf and stored["chunks_size"] >= 1):
            raise ValueError("fps and chunks_size must be positive")
        return Info(
            folder=parent_of(shard),
            is_v3=version == "v3.0",
            fps=stored["fps"],
            features={name: _feature(each) for name, each in stored["features"].items()},
            episodes=int(stored["total_episodes"]),
            frames=int(stored["total_frames"]),
            chunk_size=int(np.int64(stored["chunks_size"])),
            templates={n: stored[n] for n in ("data_path", "video_path") if stored.get(n)},
        )


def _feature(stored: Mapping[str, Any]) -> Feature:
    details = {**(stored.get("video_info") or {}), **(stored.get("info") or {})}
    is_depth = bool(details.get("is_depth_map") or details.get("video.is_depth_map"))
    shape, size = tuple(map(int, stored["shape"])), (0, 0)
    if stored["dtype"] == "video":
        # Prefer the measured size. The shape comes from the user, with channels first or last.
        height, width = shape[1:] if shape[0] <= 4 < shape[-1] else shape[:2]
        size = int(details.get("video.height", height)), int(details.get("video.width", width))
        if min(size) < 1 or math.prod(size) > MAX_PIXELS:
            raise ValueError(f"a video must have 1 to {MAX_PIXELS:,} pixels, not {size}")
    return Feature(str(stored["dtype"]), shape, is_depth, size)


def read_episodes(info: Info, videos: Sequence[str]) -> Episodes:
    if info.episodes < 1:
        raise DataError(f"{info.root} has no episodes. {RESTORE}")
    episodes = (_episodes_of_v3 if info.is_v3 else _episodes_of_v2)(info, videos)
    if (np.diff(episodes.numbers) <= 0).any() or (episodes.lengths < 1).any():
        raise info.inconsistent("its list of episodes is out of order, or has one without frames")
    counts = len(episodes.numbers), sum(episodes.lengths.tolist())
    if counts != (info.episodes, info.frames):
        raise info.inconsistent(
            f"{INFO} counts {info.episodes} episodes of {info.frames} frames in all, but its list "
            f"of episodes has {counts[0]} of {counts[1]}"
        )
    return episodes


def _episodes_of_v2(info: Info, videos: Sequence[str]) -> Episodes:
    shard = info.find("meta/episodes.jsonl")
    with _reading(shard.path):
        rows = sorted((row["episode_index"], row["length"]) for row in _lines(shard))
        numbers, lengths = np.array(rows, np.int64).reshape(-1, 2).T
    places = np.stack([numbers // info.chunk_size, numbers], axis=1)
    starts = dict.fromkeys(videos, np.zeros(len(numbers)))
    return Episodes(numbers, lengths, places, dict.fromkeys(videos, places), starts)


def _episodes_of_v3(info: Info, videos: Sequence[str]) -> Episodes:
    files = ["data", *(f"videos/{name}" for name in videos)]
    types: dict[str, type] = {f"videos/{name}/from_timestamp": float for name in videos}
    types |= {f"{file}/{part}_index": int for file in files for part in ("chunk", "file")}
    types |= dict.fromkeys(["episode_index", "length", "dataset_from_index"], int)
    parts: dict[str, list[NDArray[Any]]] = {name: [] for name in types}
    info.find(_EPISODES.format(0, 0))
    for shard in numbered_files(info, lambda place: _EPISODES.format(*place)):
        with _reading(shard.path):
            for name, values in _columns(shard, list(types)).items():
                parts[name].append(np.fromiter(map(types[name], values), types[name]))
        if sum(map(len, parts["length"])) >= info.episodes:
            break
    found = {name: np.concatenate(each) for name, each in parts.items()}
    numbers, lengths = found["episode_index"], found["length"]
    if (wrong := np.diff(found["dataset_from_index"]) != lengths[:-1]).any():
        number = numbers[wrong.argmax()]
        raise info.inconsistent(f"by meta/episodes, episode {number} does not end where one starts")
    data, *places = (
        np.stack([found[f"{f}/chunk_index"], found[f"{f}/file_index"]], 1) for f in files
    )
    starts = {name: found[f"videos/{name}/from_timestamp"] for name in videos}
    return Episodes(numbers, lengths, data, dict(zip(videos, places, strict=True)), starts)


def numbered_files(info: Info, name: Callable[[Sequence[int]], str]) -> Iterator[Shard]:
    """Find files by trying `name((chunk, file))` in order, since a web server cannot list them."""
    chunk, file, seen = 0, 0, set()
    while True:
        path = name((chunk, file))
        if path not in seen and (shard := sibling(info.folder, path)):
            seen.add(path)  # a template may lack a number
            yield shard
            file += 1
        elif file:
            chunk, file = chunk + 1, 0
        else:
            return


def read_tasks(info: Info) -> dict[int, str]:
    shard = info.find("meta/tasks.parquet" if info.is_v3 else "meta/tasks.jsonl")
    with _reading(shard.path):
        if info.is_v3:
            # The texts are the index of a pandas table, which early releases left unnamed.
            found = _columns(shard, None)
            texts = found.get("__index_level_0__") or found["task"]
            rows = list(zip(found["task_index"], texts, strict=True))
        else:
            rows = [(row["task_index"], row["task"]) for row in _lines(shard)]
        tasks = {int(number): str(text) for number, text in rows}
        if len(tasks) < len(rows):
            raise ValueError("two tasks have the same task_index")
    return tasks


def _lines(shard: Shard) -> Iterator[Any]:
    with shard.open() as file:
        yield from (json.loads(line) for line in file if line.strip())


def _columns(shard: Shard, names: list[str] | None) -> dict[str, list[Any]]:
    """Read only the columns `names`: an episode's row also holds kilobytes of statistics."""
    import pyarrow.parquet as pq

    with shard.open() as file:
        try:
            found = pq.ParquetFile(file).read(names, use_threads=False).to_pydict()
        except NotImplementedError as error:
            raise ValueError(error) from error
    return {name: found[name] for name in names or found}
