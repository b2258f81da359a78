"""TurboLoader, which crops and flips as it decodes, and gives floats.

It refuses other operations after that crop, and its RandAugment never turns, shears or moves.
"""

import itertools
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import turboloader

from ..workloads import CROP, PIXELS_SIDE, Epochs, Workload
from .plain import add_member, reencode


def write(workload: Workload, folder: Path, *, encode: bool = False, raw: bool = False) -> None:
    """One tar, in which a photo's position is its label. Raw pixels can only be square."""
    with tarfile.open(tar_path := folder / "data.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for index in range(workload.count):
            photo = workload[index]["image"]
            add_member(tar, index, "jpg", reencode(photo) if encode or raw else photo)
    if raw:
        turboloader.preprocess_to_tbl(str(tar_path), str(folder / "data.tbl"), PIXELS_SIDE)
        tar_path.unlink()


def load(workload: Workload, folder: Path, **options: Any) -> Epochs:
    (path,) = folder.glob("data.t??")
    loader = turboloader.DataLoader(
        str(path), workload.batch, shuffle=True, image_size=CROP, train_aug=True, **options
    )
    numbers = itertools.count()

    def epoch() -> Iterator[dict[str, Any]]:
        loader.set_epoch(next(numbers))
        for images, meta in loader:
            yield {"image": images, "label": meta["indices"]}

    return epoch
