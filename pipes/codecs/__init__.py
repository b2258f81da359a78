"""Decoders for images and other encoded values."""

from .audio import Audio
from .decoder import Decoder
from .extensions import Array, decoder_for, is_image
from .image.crops import CenterCrop, RandomResizedCrop, Resize, ResizeAndPad, ScaleJitter
from .image.decoder import FullImage, ImageDecoder
from .image.encoders import Jpeg, Pixels
from .image.views import ByEpoch, Views
from .targets.kinds import Boxes, InstanceMasks, Keypoints, Mask
from .video import Clip, Video

__all__ = [
    "Array",
    "Audio",
    "Boxes",
    "ByEpoch",
    "CenterCrop",
    "Clip",
    "Decoder",
    "FullImage",
    "ImageDecoder",
    "InstanceMasks",
    "Jpeg",
    "Keypoints",
    "Mask",
    "Pixels",
    "RandomResizedCrop",
    "Resize",
    "ResizeAndPad",
    "ScaleJitter",
    "Video",
    "Views",
    "decoder_for",
    "is_image",
]
