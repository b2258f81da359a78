"""Datasets for the figures on scale, resuming and mixing. Each is written once, in a fork."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import shardpipes as sp

from .isolated import isolated

PHOTO_BYTES = 55_000
EPISODE = 250  # frames


def chain(source: Path, reader: str = "paged", **options: Any) -> sp.Pipe:
    """The README's chain, as far as its reader."""
    shards = sp.list_shards(source).shuffle_shards().split_by_rank().split_by_worker()
    return getattr(shards, f"read_{reader}")(**options)


def kept(folder: Path, write: Callable[[Path], Any]) -> Path:
    def make() -> None:
        write(unfinished)

    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        isolated(make)
        unfinished.rename(folder)
    return folder


def frame_arrays(data: Path, count: int, episode: int = EPISODE) -> dict[str, Path]:
    """npy files of each frame's number, and of its episode's."""

    def write(folder: Path) -> None:
        numbers = np.arange(count, dtype=np.int32)
        np.save(folder / "number.npy", numbers)
        np.save(folder / "episode.npy", numbers // episode)

    folder = kept(data / f"frames-{count}-{episode}-npy", write)
    return {name: folder / f"{name}.npy" for name in ("number", "episode")}


def frames(data: Path, count: int, episode: int = EPISODE) -> Path:
    arrays = frame_arrays(data, count, episode)
    return kept(
        data / f"frames-{count}-{episode}",
        lambda folder: sp.write_paged(sp.list_shards(arrays).read_npy(), folder),
    )


def sparse_npy(data: Path, size: int) -> Path:
    """Rows of 4 KiB, none of which takes room on the disk."""

    def write(folder: Path) -> None:
        np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float32, (size // 4096, 1024))

    return kept(data / f"sparse-{size}", write)


@dataclass(frozen=True)
class Blobs:
    """A map-style dataset of random bytes."""

    count: int
    size: int = PHOTO_BYTES

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"blob": np.random.default_rng(index).bytes(self.size), "number": index}


def many_shards(data: Path, shards: int) -> Path:
    """About as many paged shards as asked for, of a few small samples each."""
    samples = Blobs(16 * shards, 1000)
    return kept(
        data / f"shards-{shards}",
        lambda folder: sp.write_paged(samples, folder, shard_bytes=16_200),
    )
