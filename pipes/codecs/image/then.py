"""An image decoder followed by operations: what `decoder.then(...)` returns."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..._util import global_rng
from ..._util.arrays import Bytes
from ...core.collate import to_array
from ...core.field import UNKNOWN, FieldSpec
from ...errors import UsageError
from ..decoder import Decoder, filled
from .decoder import ImageDecoder, Job, _is_clip
from .geometry import Geometry, Shape
from .jpeg.layout import Layout
from .operation import Draws, Operation, Step, run

Function = Callable[[Any], Any]
Labelled = Sequence[tuple[Any, bytes]]


def augmented(decoder: ImageDecoder, operations: Sequence[Operation | Function]) -> ImageDecoder:
    """`decoder.then(*operations)`."""
    for operation in operations:
        if isinstance(operation, type | Decoder) or not (
            isinstance(operation, Operation) or callable(operation)
        ):
            raise UsageError(
                "then() takes operations, such as augment.RandAugment(), and functions of an "
                f"image, each as an argument of its own; not {operation!r}"
            )
    if isinstance(decoder, Augmented):
        return augmented(decoder.decoder, (*decoder.operations, *operations))
    for operation in operations if decoder.mode == "keep" else ():
        if not isinstance(operation, Operation):
            break  # A function may have made a picture of the values.
        if not operation._keeps_values:
            raise UsageError(
                f'{operation} would change the values that mode="keep" keeps, such as a mask\'s '
                'classes. Use another mode, or only RandomAffine with "nearest".'
            )
    options = {f.name: getattr(decoder, f.name) for f in fields(ImageDecoder)}
    return Augmented(decoder, tuple(operations), **options) if operations else decoder


@dataclass(frozen=True, repr=False)
class Augmented(ImageDecoder):
    """`decoder`, and then `operations` on its result."""

    _is_random = True

    decoder: ImageDecoder
    operations: tuple[Operation | Function, ...]

    @functools.cached_property
    def _labelled(self) -> Labelled:
        """The operations, each with the label of its draws.

        A label is a name and a count of that name, not a position: so an image and its mask draw
        the same `RandomAffine`, whatever else stands in their lists.
        """
        seen: Counter[str] = Counter()
        labelled = []
        for operation in self.operations:
            name = _name(operation)
            labelled.append((operation, f"then {name} number {seen[name]}".encode()))
            seen[name] += 1
        return labelled

    @functools.cached_property
    def _groups(self) -> list[tuple[bool, Labelled]]:
        """Runs of our operations (True) and of functions (False)."""
        groups = itertools.groupby(self._labelled, lambda pair: isinstance(pair[0], Operation))
        return [(ours, list(group)) for ours, group in groups]

    @functools.cached_property
    def _has_functions(self) -> bool:
        """Whether the user's code takes part, which may return any dtype and shape."""
        return not all(ours for ours, _ in self._groups)

    @property
    def shape(self) -> Shape | None:
        return None if self._has_functions else self.decoder.shape

    @property
    def spec(self) -> FieldSpec:  # type: ignore[override]
        return UNKNOWN if self._has_functions else self.decoder.spec

    @property
    def _user_functions(self) -> list[Any]:
        return [step for step in self.operations if not isinstance(step, Operation)]

    @property
    def _base(self) -> ImageDecoder:
        return self.decoder

    def _geometry(self, height: int, width: int, key: int) -> Geometry:
        return self.decoder._geometry(height, width, key)

    def _layout(self, data: memoryview) -> Layout | None:
        return self.decoder._layout(data)

    def _fits(self, source: Any) -> bool:
        return not self._has_functions and self.decoder._fits(source)

    def __call__(self, source: Any, key: int | None = None) -> Any:
        if _is_clip(source) or not self._has_functions:
            return super().__call__(source, key)
        key = self._key(key)  # A function's result need not have the three axes of an image.
        return self._apply(self.decoder.decode(source, key), key)

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        return self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int | None = None) -> Job:
        key = self._key(key)
        job = self.decoder.prepare(source, key)
        if (shape := self.shape) is None:
            return lambda out: filled(out, _as_pixels(self._apply(job(None), key)))
        steps = _steps(self._labelled, key, *shape)
        return lambda out: run(steps, _checked(job(out)))

    def _apply(self, pixels: Bytes, key: int) -> torch.Tensor:
        image: torch.Tensor = self._present(pixels)
        for number, (ours, group) in enumerate(self._groups):
            if ours:
                # A function may have returned a tensor that it keeps.
                pixels = _checked(_as_pixels(image).copy() if number else pixels)
                image = self._present(run(_steps(group, key, *pixels.shape[:2]), pixels))
                continue
            for function, label in group:
                with global_rng.seeded(Draws(int(key), label).key()):
                    image = function(image)
            image = _as_tensor(image, function)
        return image

    def __repr__(self) -> str:
        shown = [repr(op) if isinstance(op, Operation) else _name(op) for op in self.operations]
        return f"{self.decoder!r}.then({', '.join(shown)})"


def _steps(operations: Labelled, key: int, height: int, width: int) -> list[Step]:
    steps: list[Step] = []
    for operation, label in operations:
        draws = Draws(int(key), label)
        if draws.chance(operation.p):
            steps += operation._steps(draws, height, width)
    return steps


def _name(function: Any) -> str:
    """A name that is the same in every process."""
    if isinstance(function, functools.partial):
        return _name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _as_tensor(result: Any, function: Function) -> torch.Tensor:
    if isinstance(result, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(result))).movedim(-1, 0)
    if not isinstance(result, torch.Tensor):
        raise UsageError(
            f"{_name(function)} in then() must return a tensor, with its channels first, or a "
            f"PIL image; not {type(result).__name__}"
        )
    return result


def _as_pixels(image: torch.Tensor) -> Bytes:
    if image.ndim != 3:
        raise UsageError(f"an image must be (C, H, W) here, but is {tuple(image.shape)}")
    return to_array(image).transpose(1, 2, 0)


def _checked(pixels: Bytes) -> Bytes:
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3, 4):
        raise UsageError(
            "the operations of shardpipes.augment take uint8 images of 1, 3 or 4 channels, not "
            f"{pixels.dtype} of {pixels.shape[2]}. Choose a mode= that gives those, and put "
            "functions that change them last in then()"
        )
    return pixels
