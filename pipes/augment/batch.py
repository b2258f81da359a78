"""Operations on whole batches, for `loader(then=)`. They are plain torch, and run on any device."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util import validate
from .._util.threads import serial_torch
from ..core.collate import wrap_like
from ..errors import UsageError
from ..memory import pool
from . import arguments

_RUN_VALUES = 1 << 16

Rng = np.random.Generator


@dataclass
class Normalize:
    """Turn images into floats, as `(image - mean) / std`. uint8 is first divided by 255.

    Args:
        mean: One number, or one for each channel. For uint8 images, from 0 to 1.
        std: The standard deviation, in the same form as `mean`.
        inplace: Has no effect. The batch that is passed in is never changed.
        dtype: Of the result. By default float32, or that of images which are floats already.
        field: The key or index of the images. By default "image", or else the one field that has
            four axes or more. It may hold views, or a list of images of different sizes.

    >>> batch = {"image": torch.full((1, 3, 1, 1), 255, dtype=torch.uint8)}
    >>> Normalize(0.5, (0.5, 0.25, 0.125))(batch)["image"].flatten()
    tensor([1., 2., 4.])
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    inplace: bool = False
    _: KW_ONLY
    dtype: torch.dtype | None = None
    field: str | int | None = None

    def __post_init__(self) -> None:
        self._mean, self._std = _numbers("mean", self.mean), _numbers("std", self.std)
        if min(self._std) <= 0:
            raise UsageError(f"std must be above 0, not {self.std}")
        if not getattr(self.dtype or torch.float32, "is_floating_point", False):
            raise UsageError(f"dtype must be one of torch's floats, not {self.dtype!r}")

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        return _with_images(batch, self.field, self._normalize)

    def _normalize(self, images: Tensor) -> Tensor:
        if images.ndim < 3 or {len(self._mean), len(self._std)} - {1, images.shape[-3]}:
            raise UsageError(
                f"{len(self._mean)} means and {len(self._std)} deviations do not suit images of "
                f"the shape {tuple(images.shape)}; channels must come before height and width"
            )
        if images.is_floating_point():
            white, dtype = 1, images.dtype
        elif images.dtype != torch.uint8:
            raise UsageError(f"Normalize takes uint8 or floats; convert the {images.dtype} images")
        elif max(self._mean + self._std) > 1:
            raise UsageError("for uint8 images, mean and std go from 0 to 1: divide them by 255")
        else:
            white, dtype = 255, torch.float32
        exact = torch.promote_types(dtype, torch.float32)
        mean, std = (_column(part, white, exact, images.device) for part in (self._mean, self._std))
        pixels = images.movedim(-3, -1)
        if white == 255 and pixels.is_cpu and pixels.numel() and pixels.is_contiguous():
            return _normalized_rows(pixels, mean, std, self.dtype or dtype).movedim(-1, -3)
        return (images - mean).div_(std).to(self.dtype or dtype)


def _normalized_rows(pixels: Tensor, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    """Normalize (..., W, C) pixels in runs of rows that fit the processor's cache.

    Broadcasting over three adjacent channels, and fresh memory, would cost ten times as much.
    """
    *_, width, channels = pixels.shape
    memory = pool.empty((pixels.numel() * dtype.itemsize,), np.dtype(np.uint8))
    out, size = torch.from_numpy(memory).view(dtype).view(pixels.shape), width * channels
    mean, std = (part.flatten().expand(width, channels).flatten() for part in (mean, std))
    step = max(1, _RUN_VALUES // size)
    runs = zip(*(torch.split(each.view(-1, size), step) for each in (pixels, out)), strict=True)
    with serial_torch():
        for rows, target in runs:
            floats = target.copy_(rows) if dtype == torch.float32 else rows.float()
            torch.div(floats.sub_(mean), std, out=target)
    return out


@functools.lru_cache(64)
def _column(values: tuple[float, ...], factor: int, dtype: Any, device: torch.device) -> Tensor:
    """Make a (C, 1, 1) tensor. It is cached, since each copy to a GPU would wait for the model."""
    with torch.inference_mode(False):
        return torch.tensor([factor * x for x in values], dtype=dtype, device=device).view(-1, 1, 1)


@dataclass(kw_only=True)
class _BatchMixer(ABC):
    """Mixes each image and its label with the previous ones in the batch."""

    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: str | Callable[[Any], Tensor] = "default"
    p: float = 1.0
    label_smoothing: float = 0.0
    field: str | int | None = None

    def __post_init__(self) -> None:
        arguments.number("alpha", self.alpha, 1e-6)
        arguments.probability(self.p)
        arguments.number("label_smoothing", self.label_smoothing, 0, 1)
        if self.num_classes is not None:
            validate.check_int("num_classes", self.num_classes)

    @abstractmethod
    def _draw(self, images: Tensor, rng: Rng) -> tuple[Tensor, float]:
        """Mix the images. Also return the share of each result that is its own image."""

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        rng, fields = generator(rng), fields_of(batch)
        key, label_key = image_key(fields, self.field), self._label_key(batch)
        images, labels = fields[key], self._probabilities(fields[label_key])
        if not isinstance(images, Tensor) or images.ndim < 4 or len(images) != len(labels):
            raise UsageError(
                f"{type(self).__name__} needs one tensor of {len(labels)} images in "
                f"{key!r}, one for each label; not {described(images)}"
            )
        if rng.random() < self.p:
            mixed, share = self._draw(images, rng)
            images, labels = wrap_like(mixed, images), _blend(labels, share)
        return replaced(batch, {key: images, label_key: labels})

    def _label_key(self, batch: Any) -> Any:
        fields, getter = fields_of(batch), self.labels_getter
        if callable(getter):
            labels = getter(batch)
            keys = [key for key, value in fields.items() if value is labels]
        elif getter != "default":
            keys = [getter]
        else:
            keys = ["label", "labels", "cls", 1, *(k for k in fields if "label" in str(k).lower())]
        for key in keys:
            if key in fields:
                return key
        raise UsageError(
            f"{type(self).__name__} finds no labels among the fields {list(fields)}; give "
            "labels_getter= the name of one, or a function that returns one"
        )

    def _probabilities(self, labels: Any) -> Tensor:
        axes, count = getattr(labels, "ndim", 0), self.num_classes
        if axes == 1 and count and not labels.is_floating_point():
            try:
                labels = torch.nn.functional.one_hot(labels.long(), count)
            except RuntimeError as error:
                raise UsageError(f"labels must be from 0 to {count - 1}: {error}") from error
        elif axes != 2 or count not in (None, labels.shape[1]):
            raise UsageError(
                "labels must be integers (B,), which need num_classes, or probabilities "
                f"(B, num_classes); not {described(labels)} with num_classes={count}"
            )
        soft: Tensor = labels if labels.is_floating_point() else labels.float()
        return soft * (1 - self.label_smoothing) + self.label_smoothing / soft.shape[1]


class MixUp(_BatchMixer):
    """Blend each image, and its label, with the one before it. It must follow `Normalize`.

    Labels become probabilities of the shape (B, num_classes), also where a batch is not mixed.

    Args:
        alpha: The share of its own that an image keeps is drawn from Beta(alpha, alpha).
        num_classes: Needed unless the labels are probabilities already.
        labels_getter: The name of the labels' field, or a function of the batch that returns it.
            By default "label", "labels", "cls", or the second of a tuple.
        p: The chance that a batch is mixed.
        label_smoothing: The share of each label that is spread evenly over all classes.
        field: The key or index of the images, as for `Normalize`.

    >>> batch = {"image": torch.rand(2, 3, 8, 8), "label": torch.tensor([0, 2])}
    >>> MixUp(alpha=0.2, num_classes=3)(batch)["label"].shape
    torch.Size([2, 3])
    """

    def _draw(self, images: Tensor, rng: Rng) -> tuple[Tensor, float]:
        if not images.is_floating_point():
            raise UsageError(f"MixUp needs floats, not {images.dtype}; put Normalize before it")
        share = rng.beta(self.alpha, self.alpha)
        return _blend(images, share), share


class CutMix(_BatchMixer):
    """Paste a random box from the image before it into each image, and mix labels by area.

    Labels become probabilities of the shape (B, num_classes), also where a batch is not mixed.

    Args:
        alpha: The share outside the box, before it is clipped, is drawn from Beta(alpha, alpha).
        num_classes: Needed unless the labels are probabilities already.
        labels_getter: The name of the labels' field, or a function of the batch that returns it.
            By default "label", "labels", "cls", or the second of a tuple.
        p: The chance that a batch is mixed.
        label_smoothing: The share of each label that is spread evenly over all classes.
        field: The key or index of the images, as for `Normalize`.

    >>> batch = {"image": torch.rand(2, 3, 8, 8), "label": torch.tensor([0, 1])}
    >>> CutMix(num_classes=2, p=0, label_smoothing=0.5)(batch)["label"].tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    """

    def _draw(self, images: Tensor, rng: Rng) -> tuple[Tensor, float]:
        half = math.sqrt(1 - rng.beta(self.alpha, self.alpha)) / 2

        def span(side: int) -> slice:
            center, reach = int(rng.integers(side)), int(half * side)
            return slice(max(0, center - reach), center + reach)

        box = ..., span(images.shape[-2]), span(images.shape[-1])
        mixed, patches = images.clone(), images[box]
        mixed[box] = patches.roll(1, 0)
        return mixed, 1 - patches.numel() / images.numel()


@dataclass
class RandomChoice:
    """Apply one of several batch operations, drawn anew for each batch.

    Args:
        transforms: Batch operations, or functions of `(batch, rng)`.
        p: A weight for each. By default they are equally likely.

    >>> either = RandomChoice([MixUp(alpha=0.8, num_classes=3), CutMix(num_classes=3)])
    >>> images, labels = either((torch.rand(2, 3, 8, 8), torch.tensor([0, 2])))
    >>> labels.shape
    torch.Size([2, 3])
    """

    transforms: Sequence[Callable[[Any, Rng], Any]]
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self.transforms = validate.check_batch_operations("RandomChoice", self.transforms)
        count = len(self.transforms)
        weights = np.ones(count) if self.p is None else np.array(_numbers("p", self.p))
        if len(weights) != count or not weights.any() or weights.min() < 0:
            raise UsageError(f"RandomChoice needs operations and a weight for each, not p={self.p}")
        self._chances = weights / weights.sum()

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        rng = generator(rng)
        return self.transforms[rng.choice(len(self.transforms), p=self._chances)](batch, rng)


def _blend(values: Tensor, share: float) -> Tensor:
    return values.roll(1, 0).lerp_(values, share)


def generator(rng: Rng | None) -> Rng:
    """Return `rng`, or a generator seeded from torch's global one, as torchvision draws."""
    return np.random.default_rng(int(torch.randint(2**62, ()))) if rng is None else rng


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    values = np.ravel(value).tolist() or [value]
    return tuple(arguments.number(name, part) for part in values)


def fields_of(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    return dict(enumerate(batch if isinstance(batch, list | tuple) else [batch]))


def replaced(batch: Any, changes: Mapping[Any, Any]) -> Any:
    fields = {**fields_of(batch), **changes}
    if isinstance(batch, Mapping):
        return fields
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(fields.values())
    return fields[0]


def image_key(fields: Mapping[Any, Any], field: str | int | None) -> Any:
    named = "image" if field is None else field
    if named in fields:
        return named
    keys = [key for key, value in fields.items() if _holds_images(value)]
    if field is not None or len(keys) != 1:
        raise UsageError(f"field= must say which of the fields {list(fields)} holds the images")
    return keys[0]


def _holds_images(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_images, value.values()))
    return isinstance(value, Tensor) and value.ndim >= 4


def _with_images(batch: Any, field: str | int | None, fn: Callable[[Tensor], Tensor]) -> Any:
    """Return the batch with `fn` applied to each tensor in its field of images."""

    def apply(value: Any) -> Any:
        if isinstance(value, Mapping | list | tuple):
            return replaced(value, {key: apply(part) for key, part in fields_of(value).items()})
        if not isinstance(value, Tensor):
            raise UsageError(f"images must be tensors, not {described(value)}; decode() them")
        return wrap_like(fn(value), value)

    if isinstance(batch, Tensor):
        return apply(batch)
    key = image_key(fields_of(batch), field)
    return replaced(batch, {key: apply(fields_of(batch)[key])})


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {tuple(value.shape)}"
    return type(value).__name__
