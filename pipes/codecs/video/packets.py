"""The facts that a container gives about a video before any of it is decoded."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints


class Turn(NamedTuple):
    """The steps that make a stored frame upright, in the order of the fields."""

    transpose: bool = False
    mirror: bool = False
    upside_down: bool = False

    @staticmethod
    def of(matrix: Ints) -> "Turn":
        """Find the turn nearest to a display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
        a, b, _, c, d = matrix[:5].tolist()
        return Turn(True, c < 0, b < 0) if abs(b) > abs(a) else Turn(False, a < 0, d < 0)


class Coding(NamedTuple):
    """The parameters that a video decoder needs."""

    codec: str
    extradata: bytes
    height: int
    width: int
    tag: str = ""
    colorspace: int = 2
    """`colorspace` and `color_range` use FFmpeg's numbers. The defaults mean unspecified."""
    color_range: int = 0


@dataclass(frozen=True)
class Packets:
    """The coded frames, in the order in which they are decoded."""

    coding: Coding
    turn: Turn
    time_base: Fraction
    offset: Ints
    size: Ints
    pts: Ints
    is_key: NDArray[np.bool_]
    is_shown: NDArray[np.bool_]
