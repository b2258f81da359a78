"""Clips of video files, or of episodes that are stored frame by frame.

Batches hold `image` of shape (batch, frames, 3, size, size), and `episode` and `padding` of shape
(batch, frames). Any other field of a frame, such as an action, gains the axis of frames too. A
field of a video, such as its label, does not.
"""

import mimetypes
from functools import partial
from pathlib import Path
from typing import Any

import torch

import shardpipes as sp
from shardpipes.writing import Written

__all__ = ["prepare", "train", "val"]

_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp")


def train(
    source: Any, batch_size: int, *, size: int = 224, frames: int = 16, dilation: int = 1
) -> sp.Pipe:
    """A random clip of each video, or a clip from every stored frame on, with one random crop.

    Args:
        source: The folder that `prepare` wrote, or video files.
        batch_size: The clips in a batch of one rank.
        size: The side of the square crops.
        frames: The frames in a clip.
        dilation: A clip takes every `dilation`-th frame.

    >>> from shardpipes.recipes import video_clips
    >>> video_clips.train("data", 2, size=32, frames=4).peek()["image"].shape
    torch.Size([2, 4, 3, 32, 32])
    """
    crop = sp.RandomResizedCrop(size, scale=(0.5, 1.0))
    if (videos := _videos(source)) is not None:
        return (
            videos.shuffle_shards(block=1)
            .split_by_rank()
            .split_by_worker()
            .decode({"video": sp.Clip(frames, step=dilation, image=crop, mask=True)})
            .batch(batch_size, drop_last=True)
            .map(_as_episodes, unchanged=["label"])
        )
    window = sp.Window(frames, dilation=dilation, within="episode", edge="repeat")
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_paged(window=window, index_field="position")
        .shuffle(100_000)
        .decode({"image": crop})
        .batch(batch_size, drop_last=True)
        .map(partial(_mark_padding, dilation=dilation), unchanged=["label"])
    )


def val(
    source: Any, batch_size: int, *, size: int = 224, frames: int = 16, dilation: int = 1
) -> sp.Pipe:
    """The middle clip of each video, or clips laid end to end over the stored frames, cut square.

    Args:
        source, batch_size, size, frames, dilation: As in `train`.

    >>> from shardpipes.recipes import video_clips
    >>> video_clips.val("data", 2, size=32, frames=2).peek()["padding"].tolist()
    [[False, False], [False, True]]
    """
    crop = sp.CenterCrop(size, resize=size)
    if (videos := _videos(source)) is not None:
        clip = sp.Clip(frames, step=dilation, start="center", image=crop, mask=True)
        return (
            videos.split_by_rank(mask="valid")
            .split_by_worker()
            .decode({"video": clip})
            .batch(batch_size)
            .map(_as_episodes, unchanged=["label"])
        )
    stride = frames * dilation
    window = sp.Window(frames, stride=stride, dilation=dilation, within="episode", edge="repeat")
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged(window=window, index_field="position")
        .decode({"image": crop})
        .batch(batch_size)
        .map(partial(_mark_padding, dilation=dilation), unchanged=["label"])
    )


def _videos(source: Any) -> sp.Pipe | None:
    """Samples with a `video` and its number as `episode`, unless the data holds single frames."""
    shards = sp.list_shards(source)
    if shards.peek().path.lower().endswith(_VIDEOS):
        numbered = sp.zip([shards, sp.from_iterable(range(len(shards)))])
        return numbered.map(_as_sample)
    fields = sp.open_dataset(source).fields
    if "image" in fields or "video" not in fields:
        return None
    return shards.read_paged(index_field=None if "episode" in fields else "episode")


def _as_sample(pair: tuple[sp.Shard, int]) -> dict[str, Any]:
    return {"video": pair[0], "episode": pair[1]}


def _as_episodes(batch: dict[str, Any]) -> dict[str, Any]:
    clips = batch.pop("video")
    episode = batch["episode"][:, None].expand_as(clips["mask"]).contiguous()
    return {**batch, "image": clips["frames"], "episode": episode, "padding": ~clips["mask"]}


def _mark_padding(batch: dict[str, Any], dilation: int) -> dict[str, Any]:
    """Mark the frames past an episode's end, where a clip repeats the last frame."""
    position = batch.pop("position")
    due = position[:, :1] + dilation * torch.arange(position.shape[1])
    return {**batch, "padding": position != due}


def prepare(
    source: str | Path,
    out_dir: str | Path,
    *,
    max_side: int | None = None,
    video: sp.Video | None = None,
    **options: Any,
) -> Written:
    """Convert `source`/NAME.mp4, `source`/CLASS/NAME.mp4, or `source`/EPISODE/FRAME.jpg or .png.

    Frames are in natural order: 2 before 10.

    Args:
        source: A folder of videos, of a folder of them for each class, or of a folder of frames
            for each episode.
        out_dir: The folder to write.
        max_side: Shrink frames to this and store them as JPEGs for fast crops.
        video: Re-encode videos with this, such as `sp.Video(256)`, for cheap clips. By default
            they are stored as they are.
        options: For `write_paged`, such as `workers` and `overwrite`.

    >>> from shardpipes.recipes import video_clips
    >>> import os, PIL.Image
    >>> os.makedirs("frames/pour")
    >>> for frame in range(3):
    ...     PIL.Image.new("RGB", (64, 48)).save(f"frames/pour/{frame}.jpg")
    >>> _ = video_clips.prepare("frames", "data")
    """
    root = Path(source).expanduser().resolve()
    entries = {*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*")}
    has_frames = any(e.parent != root and e.suffix.lower() in _IMAGES for e in entries)
    videos = sorted(e for e in entries if e.suffix.lower() in _VIDEOS and e.is_file())
    if video or (videos and not has_frames):
        if max_side is not None or not videos:
            problem = "max_side= is for frames" if videos else f"{source} holds no videos"
            raise sp.UsageError(f"{problem}. To shrink videos, pass video=sp.Video(256)")
        return _prepare_videos(root, videos, entries, out_dir, video, options)
    files = [Path(shard) for shard in sp.list_shards(f"{source}/*/*")]
    files = [file for file in files if file.suffix.lower() in _IMAGES]
    used = {root / file.parent.name / name for file in files for name in ("", file.name)}
    place = "directly inside the folder of their episode"
    _refuse_media(entries - used, f"Frames must be JPEG, PNG or WebP files, {place}")
    episodes = {folder: n for n, folder in enumerate(dict.fromkeys(f.parent for f in files))}
    frames = sp.from_iterable([{"image": f, "episode": episodes[f.parent]} for f in files])
    samples = frames.map(Path.read_bytes, field="image")
    encode = None if max_side is None else {"image": sp.Jpeg(quality=90, max_side=max_side)}
    return sp.write_paged(samples, out_dir, encode=encode, types={"image": "image"}, **options)


def _refuse_media(unused: set[Path], rule: str, kind: str = "image/") -> None:
    """Raise if images or videos would be left out. Notes and other files do not count."""
    for file in sorted(file for entry in unused for file in (entry, *entry.rglob("[!.]*"))):
        if (mimetypes.guess_type(file.name)[0] or "").startswith(kind):
            raise sp.DataError(f"{file} would be left out. {rule}. Convert it, or move it.")


class _Rows(list[dict[str, Any]]):
    classes: list[str]  # `from_iterable` finds them, and `write_paged` stores them


def _prepare_videos(
    root: Path,
    files: list[Path],
    entries: set[Path],
    out_dir: str | Path,
    video: sp.Video | None,
    options: dict[str, Any],
) -> Written:
    folders = {file.parent for file in files}
    if root in folders and len(folders) > 1:
        raise sp.UsageError(f"{root} holds both videos and folders of them; move each to its class")
    place = f"directly inside {root} or the folder of their class"
    rule = f"Videos must end in {', '.join(_VIDEOS)}, and be {place}"
    _refuse_media(entries - {*files, *folders}, rule, "video/")
    labels = {folder: {"label": n} for n, folder in enumerate(sorted(folders - {root}))}
    rows = _Rows(
        {"video": f, "episode": n, **labels.get(f.parent, {})} for n, f in enumerate(files)
    )
    rows.classes = [folder.name for folder in labels]
    encode = {"video": video or Path.read_bytes}
    return sp.write_paged(sp.from_iterable(rows), out_dir, encode=encode, **options)
