"""shardpipes, as its README would have a user write it: no setting is tuned."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import augment as A
from shardpipes.recipes import lerobot, self_supervised

from .. import robot
from ..workloads import (
    CLIP_FRAMES,
    CLIP_SCALE,
    CLIP_STEP,
    CROP,
    MAX_SIDE,
    PIXELS_SIDE,
    QUALITY,
    SOUND_RATE,
    SOUND_SECONDS,
    TIMM_POLICY,
    Epochs,
    Sounds,
    Workload,
)

_CROP = sp.RandomResizedCrop(CROP, flip=True)
RECIPES = {
    "crop": _CROP,
    "randaugment": _CROP.then(A.RandAugment(2, 9)),
    "timm": sp.RandomResizedCrop(CROP, flip=True, interpolation="bicubic").then(
        A.RandAugment(TIMM_POLICY, interpolation="bicubic")
    ),
    "simclr": self_supervised.simclr(),
    "dino": self_supervised.dino(),
}


def write(
    workload: Workload, folder: Path, *, encode: bool = False, raw: bool = False, workers: int = 0
) -> None:
    encoder = sp.Pixels(PIXELS_SIDE) if raw else sp.Jpeg(quality=QUALITY, max_side=MAX_SIDE)
    codecs = {"image": encoder} if encode or raw else None
    sp.write_paged(workload, folder, encode=codecs, workers=workers)


def write_videos(workload: Workload, folder: Path, *, source: str) -> None:
    files = [workload.folder / source / f"{index}.mp4" for index in range(workload.count)]
    sp.write_paged(({"video": f.read_bytes(), "label": n} for n, f in enumerate(files)), folder)


def write_columns(workload: Workload, folder: Path) -> None:
    sp.write_paged(workload.mapped, folder)


def load(
    workload: Workload,
    folder: Path,
    *,
    reader: str,
    workers: int = 0,
    decode: bool = True,
    cache: str | Path = "cache",
    ranks: int = 0,
    stock: bool = True,
) -> Epochs:
    """Through `pipe.loader()`, or with `workers` and `stock` through a stock DataLoader.

    With `ranks`, on the share of the cores that one of so many ranks has.
    """
    if ranks:
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    files = {name: folder / f"{name}.npy" for name in workload.fields}
    shards = sp.list_shards(files if reader == "npy" else folder, cache_dir=folder.parent / cache)
    shards = shards.shuffle_shards().split_by_rank().split_by_worker()
    pipe = getattr(shards, f"read_{reader}")().shuffle(workload.buffer)
    if decode and (decoders := _decoders(workload, reader)):
        pipe = pipe.decode(decoders)
    return _epochs(pipe.batch(workload.batch), workers, stock)


def load_robot(workload: Workload, folder: Path, *, workers: int = 0) -> Epochs:
    policy = robot.POLICIES[workload.recipe]
    image = sp.RandomResizedCrop(CROP, robot.SCALE) if policy.crops else None
    options = {"delta_timestamps": policy.delta_timestamps, "image": image}
    return _epochs(lerobot.train(folder, workload.batch, **options), workers)


def _epochs(pipe: sp.Pipe, workers: int, stock: bool = True) -> Epochs:
    if workers and stock:
        loader = DataLoader(pipe, batch_size=None, num_workers=workers, persistent_workers=True)
    else:
        loader = pipe.loader(workers)
    return lambda: loader


def load_uncached(workload: Workload, folder: Path, **setting: Any) -> Epochs:
    """With an empty cache, so that its first epoch unpacks and the others do not."""
    return load(workload, folder, cache=_scratch(workload), **setting)


def load_anew(workload: Workload, folder: Path, **setting: Any) -> Epochs:
    """Every epoch is a machine's first: its cache is empty, and its loader is yet to be built."""

    def epoch() -> Iterator[Any]:
        cache = _scratch(workload)
        yield from load(workload, folder, cache=cache, **setting)()
        shutil.rmtree(cache)

    return epoch


def _scratch(workload: Workload) -> str:
    """A new folder in the one that is removed after a race."""
    (workload.folder / "written").mkdir(exist_ok=True)
    return tempfile.mkdtemp(dir=workload.folder / "written")


def _decoders(workload: Workload, reader: str) -> dict[str, object]:
    if workload.recipe == "clip":
        crop = sp.RandomResizedCrop(CROP, CLIP_SCALE)
        return {"video": sp.Clip(CLIP_FRAMES, step=CLIP_STEP, image=crop)}
    if workload.photos:
        return {"image.jpg" if reader == "tar" else "image": RECIPES[workload.recipe]}
    if reader != "tar":
        return {}
    return {f"{name}.bin": sp.Array(*kind) for name, kind in workload.arrays.items() if kind[1]}


def load_sounds(workload: Sounds, folder: Path, *, workers: int = 0) -> Epochs:
    shards = sp.list_shards(folder).shuffle_shards().split_by_rank().split_by_worker()
    pipe = shards.read_tar(["audio", "label"], merge={"audio": ["flac"], "label": ["cls"]})
    pipe = pipe.shuffle(workload.buffer).repeat(workload.count // workload.files)
    pipe = pipe.decode({"audio": sp.Audio(SOUND_RATE, seconds=SOUND_SECONDS)})
    return _epochs(pipe.batch(workload.batch), workers)
