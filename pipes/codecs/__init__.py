"""What bytes mean: images and other encoded values."""

from .decoder import Decoder
from .extensions import Array, decoder_for, is_image
from .images import CenterCrop, FullImage, ImageDecoder, RandomResizedCrop, Resize
from .jpeg.writer import Jpeg

__all__ = [
    "Array",
    "CenterCrop",
    "Decoder",
    "FullImage",
    "ImageDecoder",
    "Jpeg",
    "RandomResizedCrop",
    "Resize",
    "decoder_for",
    "is_image",
]
