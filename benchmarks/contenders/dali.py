"""NVIDIA DALI on the CPU, reading indexed tar files.

Its warps have no bicubic filter, so it cannot do timm's recipe.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug.rand_augment import rand_augment

from ..workloads import CROP, SIGMAS, VIEWS, Epochs, View, Workload
from .plain import tar_members

_TYPES = {"uint8": types.UINT8, "float16": types.FLOAT16, "float32": types.FLOAT}
_FILTERS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}


def load(
    workload: Workload, folder: Path, *, threads: int, antialias: bool = True, once: bool = False
) -> Epochs:
    """`once` decodes a whole photo for all its views, and not the crop of each."""
    members = list(tar_members(workload[0]))
    tars = sorted(folder.glob("*.tar"))

    def decode(member: str, content: Any) -> list[Any]:
        name, extension = member.split(".")
        if extension == "jpg":
            return _photo(content, workload.recipe, antialias, once)
        if extension == "bin":
            dtype, shape = workload.arrays[name]
            return [fn.reinterpret(content, dtype=_TYPES[dtype], shape=shape)]
        return [content]

    branches = workload.recipe != "crop"

    @pipeline_def(
        batch_size=workload.batch, num_threads=threads, device_id=None, enable_conditionals=branches
    )
    def graph() -> tuple[Any, ...]:
        contents = fn.readers.webdataset(
            paths=[str(tar) for tar in tars],
            index_paths=[str(tar.with_suffix(".idx")) for tar in tars],
            ext=members,
            random_shuffle=True,
            initial_fill=workload.peer_buffer,
        )
        contents, outputs = contents if len(members) > 1 else [contents], []
        for number, member in enumerate(members):  # DALI finds branches only in direct calls
            outputs += decode(member, contents[number])
        return tuple(outputs)

    pipeline = graph()
    pipeline.build()

    def epoch() -> Iterator[dict[str, np.ndarray]]:
        for _ in range(0, workload.count, workload.batch):
            outputs = pipeline.run()
            if workload.recipe in VIEWS:
                views = [_as_array("image.jpg", view) for view in outputs[:-1]]
                yield {"image": views, "label": _as_array("label.cls", outputs[-1])}
            else:
                yield dict(zip(members, map(_as_array, members, outputs), strict=True))

    return epoch


def _photo(content: Any, recipe: str, antialias: bool, once: bool) -> list[Any]:
    if recipe in VIEWS:
        whole = fn.decoders.image(content, device="cpu") if once else None
        return [_view(content, whole, view, antialias) for view in VIEWS[recipe]]
    image = _crop(content, CROP, (0.08, 1), antialias=antialias)
    if recipe == "randaugment":
        nearest = types.INTERP_NN
        image = rand_augment(image, 2, 9, shape=(CROP, CROP), fill_value=0, interp_type=nearest)
    return [image]


def _crop(content: Any, size: int, scale: tuple[float, float], **options: Any) -> Any:
    crop = fn.decoders.image_random_crop(content, device="cpu", random_area=scale)
    # A negative extent flips within the resize, which saves a pass.
    width = size - 2.0 * size * fn.random.coin_flip()
    return fn.resize(crop, resize_x=width, resize_y=size, **options)


def _view(content: Any, whole: Any, view: View, antialias: bool) -> Any:
    options = {"antialias": antialias, "interp_type": _FILTERS[view.interpolation]}
    if whole is None:
        image = _crop(content, view.size, view.scale, **options)
    else:
        size = [view.size] * 2
        image = fn.random_resized_crop(whole, size=size, random_area=view.scale, **options)
        image = fn.flip(image, horizontal=fn.random.coin_flip())
    # One linear map does all of the jitter, and the gray too.
    jitters, gray = fn.random.coin_flip(probability=0.8), fn.random.coin_flip(probability=0.2)
    b, c, s, h = [jitters * fn.random.uniform(range=[-most, most]) for most in view.jitter]
    if jitters + gray:
        s = (1 + s) * (1 - gray)
        image = fn.color_twist(image, brightness=1 + b, contrast=1 + c, saturation=s, hue=360 * h)
    if fn.random.coin_flip(probability=view.blur):
        image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=SIGMAS))
    if view.solarize:  # noqa: SIM102 (DALI's `and` takes no Python value)
        if fn.random.coin_flip(probability=view.solarize):
            table = [min(value, 255 - value) for value in range(256)]
            image = fn.lookup_table(image, keys=list(range(256)), values=table, dtype=types.UINT8)
    return image


def _as_array(member: str, output: Any) -> np.ndarray:
    array = np.asarray(output.as_tensor())
    if member.endswith(".cls"):
        return (array - ord("0")) @ 10 ** np.arange(array.shape[1])[::-1]
    return array
