"""Clips of consecutive frames that never cross the end of an episode.

Batches hold `image` of shape (batch, frames, 3, size, size), and `episode` and `padding` of shape
(batch, frames). Any other stored field, such as an action, gains the axis of frames too.
"""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

import shardpipes as sp

__all__ = ["prepare", "train", "val"]


def train(
    source: Any, batch_size: int, *, size: int = 224, frames: int = 16, dilation: int = 1
) -> sp.Pipe:
    """A clip from every frame on, with one random crop for all its frames.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The clips in a batch of one rank.
        size: The side of the square crops.
        frames: The frames in a clip.
        dilation: A clip takes every `dilation`-th frame.

    >>> from shardpipes.recipes import video_clips
    >>> video_clips.train("data", 2, size=32, frames=4).peek()["image"].shape
    torch.Size([2, 4, 3, 32, 32])
    """
    window = sp.Window(frames, dilation=dilation, within="episode", edge="repeat")
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_paged(window=window, index_field="position")
        .shuffle(100_000)
        .decode({"image": sp.RandomResizedCrop(size, scale=(0.5, 1.0))})
        .batch(batch_size, drop_last=True)
        .map(partial(_mark_padding, dilation=dilation))
    )


def val(
    source: Any, batch_size: int, *, size: int = 224, frames: int = 16, dilation: int = 1
) -> sp.Pipe:
    """Clips laid end to end over each episode, with the middle square of each frame.

    Args:
        source, batch_size, size, frames, dilation: As in `train`.

    >>> from shardpipes.recipes import video_clips
    >>> video_clips.val("data", 2, size=32, frames=2).peek()["padding"].tolist()
    [[False, False], [False, True]]
    """
    stride = frames * dilation
    window = sp.Window(frames, stride=stride, dilation=dilation, within="episode", edge="repeat")
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged(window=window, index_field="position")
        .decode({"image": sp.CenterCrop(size, resize=size)})
        .batch(batch_size)
        .map(partial(_mark_padding, dilation=dilation))
    )


def _mark_padding(batch: dict[str, Any], dilation: int) -> dict[str, Any]:
    """Past the end of its episode a clip holds the last frame, not the one that was due."""
    position = batch.pop("position")
    due = position[:, :1] + dilation * torch.arange(position.shape[1])
    return {**batch, "padding": position != due}


def prepare(
    source: str | Path, out_dir: str | Path, *, max_side: int | None = None, **options: Any
) -> None:
    """Convert `source`/EPISODE/FRAME.jpg or .png. Frames are in natural order: 2 before 10.

    Args:
        source: A folder with a folder of frames for each episode.
        out_dir: The folder to write.
        max_side: Shrink frames to this and store them as JPEGs for fast crops.
        options: For `write_paged`, such as `workers` and `overwrite`.

    >>> from shardpipes.recipes import video_clips
    >>> import os, PIL.Image
    >>> os.makedirs("frames/pour")
    >>> for frame in range(3):
    ...     PIL.Image.new("RGB", (64, 48)).save(f"frames/pour/{frame}.jpg")
    >>> video_clips.prepare("frames", "data")
    """
    files = [Path(shard) for shard in sp.list_shards(f"{source}/*/*")]
    files = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")]
    root = Path(source).expanduser().resolve()
    entries = {*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*")}
    used = {root / file.parent.name / name for file in files for name in ("", file.name)}
    if others := sorted(entries - used):
        warnings.warn(
            f"left out {len(others):,} files or folders, such as {others[0]}. Frames must be "
            "JPEG, PNG or WebP files, directly inside the folder of their episode.",
            stacklevel=2,
        )
    episodes = {folder: n for n, folder in enumerate(dict.fromkeys(f.parent for f in files))}
    frames = sp.from_iterable([{"image": f, "episode": episodes[f.parent]} for f in files])
    samples = frames.map(Path.read_bytes, field="image")
    encode = None if max_side is None else {"image": sp.Jpeg(quality=90, max_side=max_side)}
    sp.write_paged(samples, out_dir, encode=encode, types={"image": "image"}, **options)
