"""Augmentation. Operations on an image go to a decoder's `then`, those on a batch to a loader's."""

from .batch import CutMix, MixUp, Normalize, RandomChoice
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
    "RandAugment",
    "RandomAffine",
    "RandomChoice",
    "RandomErasing",
    "RandomGrayscale",
    "RandomSolarize",
    "TrivialAugmentWide",
]
