"""Robot episodes in LeRobot's formats 2.1 and 3.0, read in place.

A sample is a frame, with the fields and values of `LeRobotDataset`. Cameras are uint8.

The examples below use this dataset of three frames and no cameras:

>>> import json, pathlib, pyarrow as pa, pyarrow.parquet as pq
>>> (meta := pathlib.Path("arm/meta")).mkdir(parents=True)
>>> _ = (meta / "info.json").write_text(json.dumps({
...     "codebase_version": "v2.1", "fps": 10, "total_episodes": 1, "total_frames": 3,
...     "chunks_size": 1000, "data_path": "{episode_index}.parquet",
...     "features": {"action": {"dtype": "float32", "shape": [1]}},
... }))
>>> _ = (meta / "episodes.jsonl").write_text('{"episode_index": 0, "length": 3}')
>>> _ = (meta / "tasks.jsonl").write_text('{"task_index": 0, "task": "Wave"}')
>>> pq.write_table(pa.table({
...     "action": [5.0, 6.0, 7.0], "timestamp": [0.0, 0.1, 0.2], "index": [0, 1, 2],
...     "frame_index": [0, 1, 2], "episode_index": [0, 0, 0], "task_index": [0, 0, 0],
... }), "arm/0.parquet")
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import shardpipes as sp
from shardpipes.extend import open_lerobot

__all__ = ["frames", "train", "val"]


def train(source: Any, batch_size: int, *, shuffle: int = 100_000, **options: Any) -> sp.Pipe:
    """Every frame once, from episodes in random order.

    Args:
        source: As in `frames`.
        batch_size: The frames in a batch of one rank.
        shuffle: How many frames are mixed at a time. It should span hundreds of episodes.
        options: Those of `frames`.

    >>> from shardpipes.recipes import lerobot
    >>> pipe = lerobot.train("arm", 2, delta_timestamps={"action": [0.0, 0.1, 0.2, 0.3]})
    >>> pipe.peek()["action"].shape
    torch.Size([2, 4])
    """
    stored, decoding = _open(source, **options)
    return (
        stored.shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .shuffle(shuffle)
        .decode(**decoding)
        .batch(batch_size, drop_last=True)
    )


def val(source: Any, batch_size: int, **options: Any) -> sp.Pipe:
    """Every frame, in order.

    Args:
        source, batch_size, options: As in `train`.

    >>> from shardpipes.recipes import lerobot
    >>> lerobot.val("arm", 2).peek()["task"]
    ['Wave', 'Wave']
    """
    stored, decoding = _open(source, **options)
    return stored.split_by_rank(mask="valid").split_by_worker().decode(**decoding).batch(batch_size)


def frames(
    source: Any,
    *,
    delta_timestamps: Mapping[str, Iterable[float]] | None = None,
    episodes: Iterable[int] | None = None,
    features: Sequence[str] | None = None,
    image: Any = None,
    tolerance_s: float = 1e-4,
    on_error: Literal["raise", "replace"] = "raise",
    max_errors: int | None = None,
) -> sp.Pipe:
    """The frames in order, not yet split or batched: the start of a chain of your own.

    Args:
        source: The dataset's folder or URL; or its `meta/info.json`, as `list_shards` gave it.
        delta_timestamps: For some features, the seconds from each frame at which to take them.
            Past an end of the episode that end is repeated, and `<feature>_is_pad` is true.
        episodes: Read only the episodes with these numbers.
        features: Read only these, beside the indexes, `timestamp` and `task`.
        image: An image decoder for all cameras, or a dict with one for some. It draws once for
            all frames of a window. By default frames stay whole.
        tolerance_s: How far a video's frame may lie from its timestamp.
        on_error: What to do if a camera's frame cannot be had, as in `decode`.
        max_errors: How many such frames a worker skips, as in `decode`.

    >>> from shardpipes.recipes import lerobot
    >>> *_, last = lerobot.frames("arm", delta_timestamps={"action": [-0.1, 0.0, 0.1]})
    >>> last["action"].tolist(), last["action_is_pad"].tolist()
    ([6.0, 7.0, 7.0], [False, False, True])
    """
    stored, decoding = _open(
        source,
        image,
        on_error,
        max_errors,
        delta_timestamps=delta_timestamps,
        episodes=episodes,
        features=features,
        tolerance_s=tolerance_s,
    )
    return stored.decode(**decoding)


def _open(
    source: Any,
    image: Any = None,
    on_error: str = "raise",
    max_errors: int | None = None,
    **options: Any,
) -> tuple[sp.Pipe, dict[str, Any]]:
    """The frames with their cameras not yet decoded, and the arguments for `decode`."""
    stored, decoders = open_lerobot(source, image, **options)
    return stored, {"fields": decoders, "on_error": on_error, "max_errors": max_errors}
