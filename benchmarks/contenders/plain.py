"""What needs no loading library: the limits of the machine, and PyTorch's own way."""

import functools
import io
import os
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from ..workloads import MAX_SIDE, QUALITY, Epochs, Workload, map_arrays

TAR_SHARDS = 12  # divides evenly among 2, 3 or 4 workers


def write_npy(workload: Workload, folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, (dtype, shape) in workload.arrays.items():
        shape = (workload.count, *shape)
        if np.dtype(dtype).kind == "f":
            values = rng.random(shape, np.float32).astype(dtype, copy=False)
        else:
            values = rng.integers(0, 256, shape, dtype)
        np.save(folder / f"{name}.npy", values)


def write_files(workload: Workload, folder: Path, *, encode: bool = False) -> None:
    for index in range(workload.count):
        photo = workload[index]["image"]
        (folder / f"{index}.jpg").write_bytes(reencode(photo) if encode else photo)


def write_tar(workload: Workload, folder: Path, *, encode: bool = False) -> None:
    """WebDataset shards, each with an index in DALI's format."""
    for number, indexes in enumerate(np.array_split(range(workload.count), TAR_SHARDS)):
        lines = [f"v1.2 {len(indexes)}"]
        with tarfile.open(folder / f"{number:02}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for index in indexes.tolist():
                members = tar_members(workload[index])
                if encode:
                    members["image.jpg"] = reencode(members["image.jpg"])
                lines.append(
                    " ".join(add_member(tar, index, *member) for member in members.items())
                )
        (folder / f"{number:02}.idx").write_text("\n".join(lines) + "\n")


def tar_members(sample: dict[str, Any]) -> dict[str, bytes]:
    """Arrays are stored bare, which is the quickest for every reader."""
    members = {}
    for name, value in sample.items():
        if isinstance(value, bytes):
            members[f"{name}.jpg"] = value
        elif isinstance(value, int):
            members[f"{name}.cls"] = b"%08d" % value
        else:
            members[f"{name}.bin"] = value.tobytes()
    return members


def add_member(tar: tarfile.TarFile, index: int, extension: str, content: bytes) -> str:
    member = tarfile.TarInfo(f"{index:08}.{extension}")
    member.size = len(content)
    offset = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(member, io.BytesIO(content))
    return f"{extension} {offset} {member.size} {member.name}"


@functools.lru_cache(256)  # photos are repeated
def reencode(photo: bytes) -> bytes:
    image = Image.open(io.BytesIO(photo)).convert("RGB")
    image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.BILINEAR)
    image.save(file := io.BytesIO(), "JPEG", quality=QUALITY)
    return file.getvalue()


def shuffled_batches(workload: Workload) -> list[np.ndarray]:
    order = np.random.default_rng().permutation(workload.count)
    return np.split(order, range(workload.batch, workload.count, workload.batch))


def take_limit(workload: Workload, folder: Path, *, threads: int) -> Epochs:
    """Each thread gathers whole batches into one buffer of its own, and hands nothing over."""
    arrays = map_arrays(workload, folder)
    buffers = [
        {name: np.empty_like(array[: workload.batch]) for name, array in arrays.items()}
        for _ in range(threads)
    ]
    pool = ThreadPoolExecutor(threads)
    batches = shuffled_batches(workload)

    def gather(todo: Iterator[np.ndarray], out: dict[str, np.ndarray]) -> None:
        for rows in todo:
            for name, array in arrays.items():
                # The default mode copies through a second buffer.
                np.take(array, rows, axis=0, out=out[name][: len(rows)], mode="clip")

    def epoch() -> Iterator[dict[str, range]]:
        todo = iter(batches)
        list(pool.map(gather, [todo] * threads, buffers))
        yield {"done": range(workload.count)}

    return epoch


def fancy_index(workload: Workload, folder: Path) -> Epochs:
    arrays = map_arrays(workload, folder)
    return lambda: (
        {name: torch.from_numpy(array[rows]) for name, array in arrays.items()}
        for rows in shuffled_batches(workload)
    )


def sequential_read(workload: Workload, folder: Path) -> Epochs:
    buffer = bytearray(8 << 20)

    def epoch() -> Iterator[dict[str, range]]:
        for path in sorted(folder.iterdir()):
            with open(path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
                while file.readinto(buffer):
                    pass
        yield {"done": range(workload.count)}

    return epoch


class _MapStyle(torch.utils.data.Dataset):
    def __init__(self, count: int, get: Callable[[int], dict[str, Any]]) -> None:
        self.count, self.get = count, get

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.get(index)


def map_style(workload: Workload, folder: Path, *, workers: int, decoder: str = "") -> Epochs:
    arrays = map_arrays(workload, folder)
    crop = photo_decoder(decoder, workload.recipe) if workload.photos else None

    def get(index: int) -> dict[str, Any]:
        if crop:
            return {"image": crop((folder / f"{index}.jpg").read_bytes()), "label": index}
        return {name: array[index] for name, array in arrays.items()}

    dataset = _MapStyle(workload.count, get)
    loader = DataLoader(dataset, workload.batch, shuffle=True, **worker_options(workers))
    return lambda: loader


def worker_options(workers: int) -> dict[str, Any]:
    """Every DataLoader here keeps its workers between epochs, ours included."""
    return {"num_workers": workers, "persistent_workers": workers > 0}


def photo_decoder(decoder: str, recipe: str = "crop") -> Callable[[bytes], Any]:
    from . import transforms  # only now, since nothing else here needs torchvision

    return transforms.photo_decoder(recipe, decoder)
