"""Applying the arguments of `then` to a decoded image: our operations and users' functions."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..._util import global_rng
from ..._util.arrays import Bytes
from ...core.collate import to_array, to_tensor
from ...errors import UsageError
from ..decoder import Decoder
from .operation import Draws, Operation, Step, run

Function = Callable[[Any], Any]
Labelled = Sequence[tuple[Any, bytes]]


class OperationList:
    """The arguments of `then`, each with a label from which its random numbers derive.

    A label is a name and a count of that name, not a position. So an image and its mask get the
    same `RandomAffine`, whatever else is in their lists.
    """

    def __init__(self, operations: Sequence[Operation | Function]) -> None:
        seen: Counter[str] = Counter()
        self.labelled: list[tuple[Any, bytes]] = []
        for operation in operations:
            name = name_of(operation)
            self.labelled.append((operation, f"then {name} number {seen[name]}".encode()))
            seen[name] += 1
        groups = itertools.groupby(self.labelled, lambda pair: isinstance(pair[0], Operation))
        self._groups = [(is_ours, list(group)) for is_ours, group in groups]

    def check(self, keeps_values: bool) -> None:
        """Refuse what is not an operation, and with `keeps_values`, operations that blend."""
        for operation, _ in self.labelled:
            if isinstance(operation, type | Decoder) or not (
                isinstance(operation, Operation) or callable(operation)
            ):
                raise UsageError(
                    "then() takes operations, such as augment.RandAugment(), and functions of an "
                    f"image, each as an argument of its own; not {operation!r}"
                )
            # After a function, the values may be an ordinary picture.
            keeps_values &= isinstance(operation, Operation)
            if keeps_values and not operation._keeps_values:
                raise UsageError(
                    f'{operation} would change the values that mode="keep" keeps, such as a '
                    'mask\'s classes. Use another mode, or only RandomAffine with "nearest".'
                )

    def steps(self, key: int, height: int, width: int) -> list[Step]:
        """Plan the steps for one image. The list must hold no user's function."""
        return _steps(self.labelled, key, height, width)

    def apply(self, pixels: Bytes, key: int) -> torch.Tensor:
        """Apply everything to (H, W, C) pixels, which may be changed in place."""
        image = _channels_first(pixels)
        for number, (is_ours, group) in enumerate(self._groups):
            if is_ours:
                # A function may have returned a tensor that it keeps.
                pixels = checked_pixels(as_pixels(image).copy() if number else pixels)
                image = _channels_first(run(_steps(group, key, *pixels.shape[:2]), pixels))
                continue
            for function, label in group:
                with global_rng.seeded(Draws(int(key), label).key()):
                    image = function(image)
            image = _as_tensor(image, function)
        return image

    def __str__(self) -> str:
        return ", ".join(
            repr(each) if isinstance(each, Operation) else name_of(each)
            for each, _ in self.labelled
        )


def _channels_first(pixels: Bytes) -> torch.Tensor:
    return to_tensor(pixels).movedim(-1, -3)


def _steps(operations: Labelled, key: int, height: int, width: int) -> list[Step]:
    steps: list[Step] = []
    for operation, label in operations:
        draws = Draws(int(key), label)
        if draws.chance(operation.p):
            steps += operation._steps(draws, height, width)
    return steps


def name_of(function: Any) -> str:
    """Return a name for `function` that is the same in every process."""
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _as_tensor(result: Any, function: Function) -> torch.Tensor:
    if isinstance(result, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(result))).movedim(-1, 0)
    if not isinstance(result, torch.Tensor):
        raise UsageError(
            f"{name_of(function)} in then() must return a tensor, with its channels first, or a "
            f"PIL image; not {type(result).__name__}"
        )
    return result


def as_pixels(image: torch.Tensor) -> Bytes:
    if image.ndim != 3:
        raise UsageError(f"an image must be (C, H, W) here, but is {tuple(image.shape)}")
    return to_array(image).transpose(1, 2, 0)


def checked_pixels(pixels: Bytes) -> Bytes:
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3, 4):
        raise UsageError(
            "the operations of shardpipes.augment take uint8 images of 1, 3 or 4 channels, not "
            f"{pixels.dtype} of {pixels.shape[2]}. Choose a mode= that gives those, and put "
            "functions that change them last in then()"
        )
    return pixels
