"""Boxes of arrays, read by us and by each peer. A contender returns how many it delivered."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorstore
import zarr

import shardpipes as sp

from . import data

Box = tuple[Any, ...]
Contenders = dict[str, Callable[[], int]]

OURS, CACHED = "shardpipes", "tensorstore, all cached"
BATCH = 4
SECONDS = 0.7  # for which a peer without a cache reads


def ours(source: Path, most: int, cache_bytes: int | None, **options: Any) -> int:
    """One pass, or its first `most` items, from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        shards = sp.list_shards(source, cache_dir=cache, cache_bytes=cache_bytes).shuffle_shards()
        pipe = shards.read(**options).shuffle(1000).take(most).batch(BATCH)
        return sum(len(next(iter(batch.values()))) for batch in pipe)


def check(source: Path, size: Sequence[int]) -> None:
    item = sp.open_dataset(source, patch=sp.Patch(size, origin="at"), cache_bytes=0)[1]
    box = (slice(at, at + n) for at, n in zip(item["at"], size, strict=True))
    if not np.array_equal(item["data"], zarr.open_array(source)[(1, *box)]):
        raise SystemExit(f"{source}: our patch differs from zarr's")


def _batches(boxes: Sequence[Box], seconds: float) -> Iterator[Sequence[Box]]:
    end = time.perf_counter() + seconds
    for start in range(0, len(boxes), BATCH):
        if time.perf_counter() < end:
            yield boxes[start : start + BATCH]


def by_tensorstore(path: Path, boxes: Sequence[Box], cache_bytes: int = 0) -> int:
    spec = {"driver": "zarr", "kvstore": f"file://{path}/", "recheck_cached_data": False}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    array, count = tensorstore.open(spec, context=context).result(), 0
    for batch in _batches(boxes, np.inf if cache_bytes else SECONDS):
        count += len(
            tensorstore.stack([array[box].translate_to[0] for box in batch]).read().result()
        )
    return count


def by_zarr(path: Path, boxes: Sequence[Box], pipeline: str | None = None) -> int:
    with zarr.config.set({"codec_pipeline.path": pipeline} if pipeline else {}):
        array = zarr.open_array(path, mode="r")
        return sum(len(np.stack([array[b] for b in batch])) for batch in _batches(boxes, SECONDS))


def by_h5py(path: Path, names: Sequence[str], boxes: Sequence[tuple[str, Box]]) -> int:
    """The file and its datasets stay open, and so keep h5py's own caches of chunks."""
    with h5py.File(path) as file:
        arrays = {group: [file[f"{group}/{n}"] for n in names] for group in dict(boxes)}
        count = 0
        for batch in _batches(boxes, SECONDS):
            for field in range(len(names)):
                np.stack([arrays[group][field][box] for group, box in batch])
            count += len(batch)
        return count


def _of_zarr(path: Path, boxes: Sequence[Box]) -> Contenders:
    return {
        "tensorstore": partial(by_tensorstore, path, boxes),
        "zarr": partial(by_zarr, path, boxes),
        "zarrs": partial(by_zarr, path, boxes, "zarrs.ZarrsCodecPipeline"),
    }


def patches(
    folder: Path, codec: str, shape: Box, chunks: Box, size: Box, volumes: int, count: int
) -> Contenders:
    """With one patch of each volume nobody has a cache. With more, ours starts empty."""
    path, rng = data.stack(folder, codec, shape, chunks, volumes), np.random.default_rng(0)
    corners = rng.integers(np.subtract(shape, size) + 1, size=(volumes * count, 3)).tolist()
    boxes = [
        (number % volumes, *(slice(at, at + n) for at, n in zip(corner, size, strict=True)))
        for number, corner in zip(rng.permutation(len(corners)).tolist(), corners, strict=True)
    ]
    cache_bytes, patch = 0 if count == 1 else None, sp.Patch(size, count=count)
    found = {
        OURS: partial(ours, path, len(boxes), cache_bytes, patch=patch),
        **_of_zarr(path, boxes),
    }
    if codec == "gzip":
        same = data.stack_in_hdf5(folder, shape, chunks, volumes)
        found["h5py"] = partial(by_h5py, same, ["data"], [("", box) for box in boxes])
    if count > 1:
        found[CACHED] = partial(by_tensorstore, path, boxes, 2 << 30)
    return found


def weather(folder: Path, times: int, cells: int, size: int) -> Contenders:
    path = data.weather(folder, times, cells)
    starts = np.random.default_rng(0).permutation(times - size + 1).tolist()
    boxes = [(slice(start, start + size),) for start in starts]
    return {
        OURS: partial(ours, path, times, None, window=sp.Window(size)),
        **_of_zarr(path, boxes),
        CACHED: partial(by_tensorstore, path, boxes, 2 << 30),
    }


def episodes(folder: Path, side: int, compression: str | None, size: int) -> Contenders:
    path, starts = data.episodes(folder, side, compression), data.STEPS - size + 1
    boxes = [
        (f"data/demo_{number // starts}", (slice(number % starts, number % starts + size),))
        for number in np.random.default_rng(0).permutation(data.EPISODES * starts).tolist()
    ]
    return {
        OURS: partial(ours, path, len(boxes), None, window=sp.Window(size)),
        "h5py": partial(by_h5py, path, ["rgb", "action", "state"], boxes),
    }
