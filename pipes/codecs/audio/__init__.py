"""Decoding audio files, or a segment of one.

libsndfile decodes what it knows, and FFmpeg the rest. The modules of the four common formats find a
segment without reading all before it, and notice the damage that libsndfile skips.
"""

from .decoder import HEADERS, Audio
from .files import open_sound

__all__ = ["HEADERS", "Audio", "open_sound"]
