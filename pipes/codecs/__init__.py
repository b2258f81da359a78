"""What bytes mean: images and other encoded values."""

from .audio import Audio
from .crops import CenterCrop, RandomResizedCrop, Resize, ResizeAndPad, ScaleJitter
from .decoder import Decoder
from .extensions import Array, decoder_for, is_image
from .images import FullImage, ImageDecoder
from .jpeg.writer import Jpeg
from .raw import Pixels
from .targets import Boxes, InstanceMasks, Keypoints, Mask
from .video import Clip, Video
from .views import ByEpoch, Views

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
