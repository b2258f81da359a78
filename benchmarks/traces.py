"""Whether images were really augmented: each operation leaves a trace on a share of them."""

from collections.abc import Callable

import numpy as np

Trace = Callable[[np.ndarray, np.ndarray], bool]
"""A test of an (H, W, 3) image, given the mean colour of its photo."""


def _warped(fill: tuple[int, int, int]) -> Trace:
    return lambda image, _: (image[[0, 0, -1, -1], [0, -1, 0, -1]] == fill).all(axis=1).any()


def _posterized(image: np.ndarray, _: np.ndarray) -> bool:
    return not (image[::4, ::4] & 1).any()


def _gray(image: np.ndarray, color: np.ndarray) -> bool:
    return np.ptp(image[::4, ::4], axis=2).max() <= 1 < np.ptp(color)


def _jittered(image: np.ndarray, color: np.ndarray) -> bool:
    return abs(image[::4, ::4].mean() / color.mean() - 1) > 0.2


def _blurred(image: np.ndarray, _: np.ndarray) -> bool:
    green = image[::4, :, 1].astype(np.float32)
    return np.diff(green, 2).var() < 0.02 * (green[:, 4:] - green[:, :-4]).var()


# The least share of a recipe's images that have each trace. Plain crops of photos have less.
TRACES: dict[str, dict[str, tuple[Trace, float]]] = {
    "randaugment": {"warped": (_warped((0, 0, 0)), 0.35), "posterized": (_posterized, 0.03)},
    "timm": {"warped": (_warped((124, 116, 104)), 0.12), "posterized": (_posterized, 0.015)},
    "simclr": {"gray": (_gray, 0.12), "jittered": (_jittered, 0.4), "blurred": (_blurred, 0.05)},
    "dino": {"gray": (_gray, 0.12), "jittered": (_jittered, 0.37), "blurred": (_blurred, 0.05)},
}
