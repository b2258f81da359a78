"""FFCV. It hangs on float16 fields, so those are stored as int16.

Of the recipes, it can do only crop and flip: it has no RandAugment, hue, gray or blur.
"""

import io
from pathlib import Path
from typing import Any

import numpy as np
from ffcv import DatasetWriter, Loader
from ffcv.fields import IntField, NDArrayField, RGBImageField
from ffcv.fields.decoders import IntDecoder, NDArrayDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage
from PIL import Image

from ..workloads import CROP, MAX_SIDE, PIXELS_SIDE, QUALITY, Epochs, Workload


class _Tuples:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __len__(self) -> int:
        return len(self.workload)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(map(_storable, self.workload[int(index)].values()))


def _storable(value: Any) -> Any:
    if isinstance(value, bytes):
        return Image.open(io.BytesIO(value)).convert("RGB")
    return value.view(np.int16) if getattr(value, "dtype", None) == np.float16 else value


def write(workload: Workload, folder: Path, *, workers: int = 2, raw: bool = False) -> None:
    fields, size = {}, 0
    for name, value in zip(workload.fields, _Tuples(workload)[0], strict=True):
        if isinstance(value, int):
            fields[name] = IntField()
        elif isinstance(value, np.ndarray):
            fields[name] = NDArrayField(value.dtype, value.shape)
            size += value.nbytes
        elif raw:
            fields[name] = RGBImageField("raw", max_resolution=PIXELS_SIDE)
        else:
            fields[name] = RGBImageField("jpg", max_resolution=MAX_SIDE, jpeg_quality=QUALITY)
    page = max(8 << 20, 4 << (size - 1).bit_length())
    writer = DatasetWriter(str(folder / "data.beton"), fields, page_size=page, num_workers=workers)
    writer.from_indexed_dataset(_Tuples(workload))


class _ParallelArrayDecoder(NDArrayDecoder):
    """FFCV's array decoder has a parallel loop, but does not ask for it to be compiled as one."""

    def generate_code(self) -> Any:
        code = super().generate_code()
        code.is_parallel = True
        return code


def load(workload: Workload, folder: Path, *, threads: int, parallel: bool = False) -> Epochs:
    def pipeline(name: str) -> list[Any]:
        if name == "label":
            return [IntDecoder(), ToTensor()]
        if workload.photos:
            crop = RandomResizedCropRGBImageDecoder((CROP, CROP))
            return [crop, RandomHorizontalFlip(), ToTensor(), ToTorchImage()]
        return [_ParallelArrayDecoder() if parallel else NDArrayDecoder(), ToTensor()]

    names = workload.fields
    loader = Loader(
        str(folder / "data.beton"),
        workload.batch,
        num_workers=threads,
        order=OrderOption.RANDOM,
        drop_last=False,
        pipelines={name: pipeline(name) for name in names},
    )
    return lambda: (dict(zip(names, batch, strict=True)) for batch in loader)
