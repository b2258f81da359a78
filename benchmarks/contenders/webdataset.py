"""WebDataset."""

from pathlib import Path
from typing import Any

import numpy as np
import webdataset as wds
from torch.utils.data import DataLoader

from ..workloads import Epochs, Sounds, Workload
from .plain import photo_decoder, tar_members, worker_options


def write(workload: Workload, folder: Path) -> None:
    with wds.ShardWriter(str(folder / "%04d.tar"), encoder=False, verbose=0) as writer:
        for index in range(workload.count):
            writer.write({"__key__": f"{index:08}", **tar_members(workload[index])})


def load(workload: Workload, folder: Path, *, workers: int, decoder: str = "") -> Epochs:
    crop = photo_decoder(decoder) if workload.photos else None

    def decode(sample: dict[str, Any]) -> dict[str, Any]:
        if crop:
            return {"image": crop(sample["image.jpg"]), "label": int(sample["label.cls"])}
        return {
            name: np.frombuffer(sample[f"{name}.bin"], dtype).reshape(shape)
            if shape
            else int(sample[f"{name}.cls"])
            for name, (dtype, shape) in workload.arrays.items()
        }

    tars = sorted(map(str, folder.glob("*.tar")))
    dataset = wds.WebDataset(tars, shardshuffle=len(tars)).shuffle(workload.peer_buffer).map(decode)
    loader = DataLoader(dataset, workload.batch, **worker_options(workers))
    return lambda: loader


def load_sounds(workload: Sounds, folder: Path, *, workers: int) -> Epochs:
    from .sounds import whole_file

    tars = sorted(map(str, folder.glob("*.tar"))) * (workload.count // workload.files)
    dataset = wds.WebDataset(tars, shardshuffle=len(tars)).shuffle(workload.batch).map(whole_file)
    loader = DataLoader(dataset, workload.batch, **worker_options(workers))
    return lambda: loader
