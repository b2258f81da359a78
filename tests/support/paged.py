"""Shared by the tests of the paged format and its writer."""

from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import shardpipes as sp
from support.internals import dataset_of

MANIFEST = "paged-manifest.json"
UNFINISHED = "paged-unfinished.json"


def sample(index):
    rng = np.random.default_rng(index)
    return {
        "row": rng.integers(0, 256, (10, 30), np.uint8),
        "blob": rng.bytes(index * 37 % 900),
        "label": index // 20,
        "name": f"clip {index // 50}",
    }


def samples(count, first=0):
    return [sample(index) for index in range(first, first + count)]


def opened(source):
    return dataset_of(sp.list_shards(source).read_paged())


def take(dataset, ids):
    ids = np.asarray(ids, np.int64)
    return dataset.take(ids, ids.astype(np.uint64))


def read(source):
    return list(sp.open_dataset(source, format="paged"))


def plain(value):
    """`value` in a form that `==` compares in full, types included."""
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:  # as readers give it
        value = value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return [plain(part) for part in value]
    return type(value).__name__, value


def contents(folder):
    """Everything in `folder`, hidden files and folders too."""
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def shard_paths(folder):
    return sorted(Path(folder).glob("*.pages"))


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1 << bit]))
