"""What bytes mean: images and other encoded values."""

from .crops import CenterCrop, RandomResizedCrop, Resize
from .decoder import Decoder
from .extensions import Array, decoder_for, is_image
from .images import FullImage, ImageDecoder
from .jpeg.writer import Jpeg
from .raw import Pixels

__all__ = [
    "Array",
    "CenterCrop",
    "Decoder",
    "FullImage",
    "ImageDecoder",
    "Jpeg",
    "Pixels",
    "RandomResizedCrop",
    "Resize",
    "decoder_for",
    "is_image",
]
