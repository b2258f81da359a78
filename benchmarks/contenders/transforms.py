"""Each recipe as its authors write it: with torchvision's transforms, or with timm's."""

import io
import random
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageFilter
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from ..workloads import CROP, SIGMAS, TIMM_POLICY, VIEWS, View


def photo_decoder(recipe: str, decoder: str) -> Callable[[bytes], Any]:
    """From a file to a uint8 tensor, or a list of views. `decoder` is "pillow" or "torchvision"."""
    pillow = decoder == "pillow"
    decode, finish = (_by_pillow, [v2.PILToTensor()]) if pillow else (_by_torchvision, [])
    if recipe in VIEWS:
        views = [_chain([*_view(view, pillow), *finish]) for view in VIEWS[recipe]]
        return _chain([decode, lambda image: [view(image) for view in views]])
    if recipe == "timm":
        from timm.data import create_transform

        # With its prefetcher, timm erases, normalizes and mixes later, on the GPU.
        options = {"auto_augment": TIMM_POLICY, "interpolation": "bicubic", "use_prefetcher": True}
        return _chain([decode, create_transform(CROP, is_training=True, **options)])
    policy = [v2.RandAugment(2, 9)] if recipe == "randaugment" else []
    return _chain([decode, v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip(), *policy, *finish])


def _view(view: View, pillow: bool) -> list[Any]:
    filter = v2.InterpolationMode(view.interpolation)
    blur = _blur_by_pillow if pillow else v2.GaussianBlur(13, SIGMAS)
    return [
        v2.RandomResizedCrop(view.size, view.scale, interpolation=filter),
        v2.RandomHorizontalFlip(),
        _sometimes(v2.ColorJitter(*view.jitter), 0.8),
        _sometimes(v2.Grayscale(3), 0.2),
        _sometimes(blur, view.blur),
        _sometimes(lambda image: v2.functional.solarize(image, 128), view.solarize),
    ]


def _chain(functions: list[Any]) -> Callable[[Any], Any]:
    def apply(value: Any) -> Any:
        for function in functions:
            value = function(value)
        return value

    return apply


def _sometimes(function: Callable[[Any], Any], chance: float) -> Callable[[Any], Any]:
    return lambda image: function(image) if random.random() < chance else image


def _blur_by_pillow(image: Image.Image) -> Image.Image:
    """As DINO's and MoCo's own code does, which is quicker than torchvision's blur."""
    return image.filter(ImageFilter.GaussianBlur(random.uniform(*SIGMAS)))


def _by_pillow(photo: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(photo))
    return image if image.mode == "RGB" else image.convert("RGB")


def _by_torchvision(photo: bytes) -> torch.Tensor:
    return decode_image(torch.frombuffer(photo, dtype=torch.uint8), ImageReadMode.RGB)
