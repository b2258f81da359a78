"""CIFAR-10 and CIFAR-100. Batches hold `image` and `label`, and for the latter `coarse_label`."""

import re
import tarfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import shardpipes as sp

__all__ = ["prepare", "train", "val"]

_SIDE, _PADDING = 32, 4
_MAX_FILE_BYTES = 1 << 28  # the largest real one has 154 MB
_CIFAR_10 = [("label", "u1"), ("image", "u1", (3, _SIDE, _SIDE))]
_CIFAR_100 = [("coarse_label", "u1"), *_CIFAR_10]
_FILES = {
    r"data_batch_\d\.bin": ("train", _CIFAR_10),
    r"test_batch\.bin": ("val", _CIFAR_10),
    r"train\.bin": ("train", _CIFAR_100),
    r"test\.bin": ("val", _CIFAR_100),
}


def train(source: Any, batch_size: int) -> sp.Pipe:
    """Random crops of images padded by 4 black pixels, half of them mirrored.

    Args:
        source: The folder train that `prepare` wrote.
        batch_size: The samples in a batch of one rank.

    >>> from shardpipes.recipes import cifar
    >>> cifar.train("data/train", 2).peek()["image"].shape
    torch.Size([2, 3, 32, 32])
    """
    return (
        sp.list_shards(source)
        .read_paged()
        .shuffle(50_000)
        .split_by_rank()
        .split_by_worker()
        .batch(batch_size, drop_last=True)
        .random_map(_crop_and_flip, field="image")
    )


def val(source: Any, batch_size: int) -> sp.Pipe:
    """The images as they are.

    Args:
        source: The folder val that `prepare` wrote.
        batch_size: The samples in a batch of one rank.

    >>> from shardpipes.recipes import cifar
    >>> cifar.val("data/val", 2).peek()["image"].shape
    torch.Size([2, 3, 32, 32])
    """
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged()
        .batch(batch_size)
    )


def _crop_and_flip(images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    padded = torch.nn.functional.pad(images, [_PADDING] * 4).numpy()
    views = np.lib.stride_tricks.sliding_window_view(padded, (_SIDE, _SIDE), axis=(2, 3))
    top, left = rng.integers(2 * _PADDING + 1, size=(2, len(images)))
    crops = np.ascontiguousarray(views[np.arange(len(images)), :, top, left])
    mirrored = rng.random(len(images)) < 0.5
    crops[mirrored] = crops[mirrored, :, :, ::-1]
    return torch.from_numpy(crops)


def prepare(source: str | Path, out_dir: str | Path, **options: Any) -> None:
    """Convert cifar-10-binary.tar.gz or cifar-100-binary.tar.gz to `out_dir`/train and /val.

    Args:
        source: The path of the archive.
        out_dir: The folder to write into.
        options: For `write_paged`, such as `overwrite`.

    >>> from shardpipes.recipes import cifar
    >>> import pathlib, tarfile
    >>> _ = pathlib.Path("records").write_bytes(bytes(4 * 3074))  # four black images
    >>> with tarfile.open("cifar.tar.gz", "w:gz") as archive:
    ...     for name in ("train.bin", "test.bin"):
    ...         archive.add("records", name)
    >>> cifar.prepare("cifar.tar.gz", "data")
    """
    splits: dict[str, dict[str, np.ndarray[Any, Any]]] = {"train": {}, "val": {}}
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                for pattern, (split, layout) in _FILES.items():
                    if re.fullmatch(pattern, Path(member.name).name):
                        splits[split][member.name] = _records(archive, member, np.dtype(layout))
            names = [name for name in archive.getnames() if Path(name).match("[!.]*.bin")]
    except (tarfile.TarError, EOFError, ValueError) as error:
        raise sp.DataError(f"{source} is no whole CIFAR archive: {error}") from error
    if not all(splits.values()):
        raise sp.DataError(f"{source} lacks CIFAR's .bin files; download the binary version")
    if others := sorted(set(names).difference(*splits.values())):
        warnings.warn(f"{source}: left out {len(others)} unknown files: {others}", stacklevel=2)
    for split, files in splits.items():
        records = np.concatenate([files[name] for name in sorted(files)])
        names = [name for name in records.dtype.names or () if name != "image"]
        labels = {name: records[name].astype(np.int64) for name in names}
        sp.write_paged({"image": records["image"], **labels}, f"{out_dir}/{split}", **options)


def _records(archive: tarfile.TarFile, member: tarfile.TarInfo, layout: np.dtype[Any]) -> Any:
    file = archive.extractfile(member) if member.isfile() else None
    if file is None or member.size > _MAX_FILE_BYTES or member.size % layout.itemsize:
        raise ValueError(f"{member.name} does not hold records of {layout.itemsize} bytes")
    return np.frombuffer(file.read(), layout)
