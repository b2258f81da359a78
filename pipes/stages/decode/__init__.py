"""The decode stage: decoding the fields of samples, and handling bad samples."""

from .samples import Decoders
from .stage import Decode, OnError

__all__ = ["Decode", "Decoders", "OnError"]
