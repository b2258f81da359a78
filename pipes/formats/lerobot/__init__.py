"""LeRobot's datasets: Parquet files of frames, mp4 files of cameras, and a folder `meta`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._util.validate import import_optional
from ...core.dataset import Dataset
from ...errors import UsageError
from ...storage import Shard, list_files
from ...storage.names import is_url, join_url, redact
from ..format import Format
from .decoders import decoders_of
from .meta import INFO

__all__ = ["LEROBOT", "decoders_of", "find_info"]


def find_info(source: Any) -> list[Shard]:
    """Find a dataset's `meta/info.json`, given that file or the dataset's folder."""
    if isinstance(source, Shard) or not isinstance(source, str | os.PathLike):
        return list_files(source)
    path = os.fsdecode(source)
    if not path.partition("?")[0].endswith(INFO):
        path = join_url(path, INFO) if is_url(path) else os.path.join(path, INFO)
    try:
        return list_files(path)
    except UsageError as error:
        raise UsageError(
            f"{redact(os.fsdecode(source))} is no LeRobot dataset: {error}. Name the folder that "
            f"holds {INFO}; on the Hub, as in hf://datasets/lerobot/pusht."
        ) from error


def open_lerobot(
    shards: Sequence[Shard],
    *,
    features: Sequence[str] | None = None,
    delta_timestamps: Mapping[str, Iterable[float]] | None = None,
    episodes: Iterable[int] | None = None,
    tolerance_s: float = 1e-4,
) -> Dataset:
    import_optional("pyarrow", "parquet", "Reading a LeRobot dataset")
    from .reader import open_frames

    deltas = {} if delta_timestamps is None else delta_timestamps
    return open_frames(shards, features, deltas, episodes, tolerance_s)


LEROBOT = Format("lerobot", [], None, open_lerobot)
