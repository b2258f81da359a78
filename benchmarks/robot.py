"""The episodes of a robot with two cameras: what they show, and what policies take of them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

CAMERAS = ["observation.images.front", "observation.images.wrist"]
SIZE = (480, 640)
FPS, EPISODE, JOINTS = 30, 160, 6
SCALE = (0.8, 1.0)


class Policy(NamedTuple):
    """The frames of each field in a sample, and whether the cameras are cropped and resized."""

    offsets: dict[str, range]
    crops: bool

    @property
    def delta_timestamps(self) -> dict[str, list[float]]:
        return {name: [n / FPS for n in frames] for name, frames in self.offsets.items()}


_HISTORY = dict.fromkeys([*CAMERAS, "observation.state"], range(-1, 1))
POLICIES = {
    "lerobot-act": Policy({"action": range(100)}, crops=False),
    "lerobot-diffusion": Policy({**_HISTORY, "action": range(-1, 15)}, crops=True),
}


def pictures(photos: Sequence[Path], index: int) -> list[np.ndarray]:
    """A fixed camera that sees an object pass, and one that pans. Each episode has its photos."""
    episode, step = divmod(index, EPISODE)
    table, thing, room = (_enlarged(photos[(3 * episode + n) * 7 % len(photos)]) for n in range(3))
    height, width = SIZE
    front = table[:height, :width].copy()
    front[step : step + 200, 2 * step : 2 * step + 200] = thing[200:400, 200:400]
    return [front, room[step // 2 : step // 2 + height, step : step + width].copy()]


@functools.lru_cache(3)
def _enlarged(photo: Path) -> np.ndarray:
    size = (SIZE[1] + EPISODE, SIZE[0] + EPISODE // 2)
    return np.asarray(Image.open(photo).convert("RGB").resize(size))
