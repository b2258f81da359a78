"""Frames of videos, decoded from the nearest keyframe on. PyAV is imported only when needed."""

from .clip import Clip
from .frames import frames_at
from .writer import Video

__all__ = ["Clip", "Video", "frames_at"]
