"""Augmentation. Operations on an image go to a decoder's `then`, those on a batch to a loader's."""

from .batch import CutMix, MixUp, Normalize, RandomChoice
from .geometry import RandomFlip, RandomRotate90, RandomWarp
from .intensity import NormalizeVolume, RandomBlur, RandomGamma, RandomIntensity, RandomNoise
from .operations import (
    ColorJitter,
    GaussianBlur,
    RandomAffine,
    RandomErasing,
    RandomGrayscale,
    RandomSolarize,
)
from .policies import RandAugment, TrivialAugmentWide

__all__ = [
    "ColorJitter",
    "CutMix",
    "GaussianBlur",
    "MixUp",
    "Normalize",
    "NormalizeVolume",
    "RandAugment",
    "RandomAffine",
    "RandomBlur",
    "RandomChoice",
    "RandomErasing",
    "RandomFlip",
    "RandomGamma",
    "RandomGrayscale",
    "RandomIntensity",
    "RandomNoise",
    "RandomRotate90",
    "RandomSolarize",
    "RandomWarp",
    "TrivialAugmentWide",
]
