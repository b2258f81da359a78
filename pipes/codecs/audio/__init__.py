"""Decoding sound files, or a segment of one.

libsndfile does the decoding. It passes over damage and takes a file that is cut short for a
shorter one, so each format has a module here that checks what it does not.
"""

from .decoder import HEADERS, Audio, open_sound

__all__ = ["HEADERS", "Audio", "open_sound"]
