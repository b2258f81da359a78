"""Augmentation. Operations on one image go to a decoder's `then`."""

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
    "GaussianBlur",
    "RandAugment",
    "RandomAffine",
    "RandomErasing",
    "RandomGrayscale",
    "RandomSolarize",
    "TrivialAugmentWide",
]
