"""Flips, a rotation and zoom, gamma, noise and blur, all applied, to a volume and its labels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from shardpipes import augment

from .data import volume
from .reading import OURS, Contenders

DEGREES, SCALE, GAMMA, NOISE, SIGMA = 30, (0.8, 1.25), (0.7, 1.5), 5.0, (0.5, 1.0)
TIMES = 6

Augment = Callable[[torch.Tensor, torch.Tensor], Any]


def ours(side: int, planar: bool) -> Augment:
    then = [
        augment.RandomWarp(degrees=DEGREES, scale=SCALE, flips=(0, 1, 2), planar=planar),
        augment.RandomGamma(GAMMA),
        augment.RandomNoise((0, NOISE)),
        augment.RandomBlur(SIGMA),
    ]
    rng = np.random.default_rng(0)

    def apply(image: torch.Tensor, label: torch.Tensor) -> Any:
        batch = {"image": image[None], "label": label[None]}
        for operation in then:
            batch = operation(batch, rng)

    return apply


def monai(side: int, planar: bool) -> Augment:
    vars(torch.jit).setdefault("interface", lambda cls: cls)  # MONAI 1.6 needs it to import
    from monai import transforms as T

    both, turn, zoom = ["image", "label"], math.radians(DEGREES), (SCALE[0] - 1, SCALE[1] - 1)
    rotate, scale = ([turn, 0, 0], [0, zoom, zoom]) if planar else ([turn] * 3, [zoom] * 3)
    warp = {"mode": ("bilinear", "nearest"), "padding_mode": "border", "cache_grid": True}
    steps = T.Compose(
        [
            *(T.RandFlipd(both, 0.5, axis) for axis in range(3)),
            T.RandAffined(both, (side,) * 3, 1, rotate_range=rotate, scale_range=scale, **warp),
            T.RandAdjustContrastd("image", 1, GAMMA),
            T.RandGaussianNoised("image", 1, std=NOISE),
            T.RandGaussianSmoothd("image", SIGMA, SIGMA, SIGMA, prob=1),
        ]
    )
    return lambda image, label: steps({"image": image.float(), "label": label})


def torchio(side: int, planar: bool) -> Augment:
    import SimpleITK
    import torchio as tio

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    degrees, scales = ((DEGREES, 0, 0), (1, 1, *SCALE, *SCALE)) if planar else (DEGREES, SCALE)
    steps = tio.Compose(
        [
            tio.RandomFlip((0, 1, 2)),
            tio.RandomAffine(scales, degrees, default_pad_value=0),
            tio.RandomGamma(tuple(map(math.log, GAMMA))),
            tio.RandomNoise(std=NOISE),
            tio.RandomBlur(SIGMA),
        ],
        copy=False,
    )
    return lambda image, label: steps(
        tio.Subject(image=tio.ScalarImage(tensor=image.float()), label=tio.LabelMap(tensor=label))
    )


def batchgenerators(side: int, planar: bool) -> Augment:
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils import pseudo2d
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms

    turn = math.radians(DEGREES)
    drawn = {"p_rotation": 1, "rotation": (-turn, turn), "p_scaling": 1, "scaling": SCALE}
    warp = [SpatialTransform((side,) * (3 - planar), 0, False, mode_seg="nearest", **drawn)]
    if planar:
        warp = [pseudo2d.Convert3DTo2DTransform(), *warp, pseudo2d.Convert2DTo3DTransform()]
    steps = ComposeTransforms(
        [
            *warp,
            MirrorTransform((0, 1, 2)),
            GammaTransform(GAMMA, 0, False, 1, 0),
            GaussianNoiseTransform((0, NOISE)),
            GaussianBlurTransform(SIGMA, benchmark=False),
        ]
    )
    return lambda image, label: steps(image=image.float(), segmentation=label)


def contenders(side: int, planar: bool, quick: bool) -> Contenders:
    """Their imports and a first call happen now, outside the timing."""
    torch.set_num_threads(1)
    image = torch.from_numpy(volume((1, side, side, side)))
    label = (image.int() > 210).to(torch.uint8)

    def repeat(apply: Augment) -> int:
        return len([apply(image, label) is None for _ in range(TIMES)])

    peers = {"MONAI": monai, "TorchIO": torchio, "batchgeneratorsv2": batchgenerators}
    built = {
        name: build(side, planar)
        for name, build in ({OURS: ours} | ({} if quick else peers)).items()
    }
    for apply in built.values():
        apply(image, label)
    return {name: partial(repeat, apply) for name, apply in built.items()}
