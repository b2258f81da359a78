"""How the fields of one `decode` belong together: an image, its targets and their labels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._util.threads import serial_torch
from ...core.collate import to_tensor, wrap_like
from ...core.field import UNKNOWN, FieldSpec
from ...errors import DataError, UsageError
from .. import tv_tensors as tv
from ..decoder import Decoder, is_encoded, key_for
from ..image.decoder import Augmented, FullImage, ImageDecoder
from ..image.operation import Operation
from ..image.read import image_size
from ..image.then import name_of
from ..image.views import Views
from .kinds import Boxes, InstanceMasks, Keypoints, Placement, Target

Parser = Callable[[str], Decoder | None]

_ONLY_VALUES = ("mode", "interpolation", "fill", "exif_transpose")  # Not part of a crop.


class Links:
    """The targets of one `decode`, checked against the decoders of their images.

    Args:
        chosen: What the user gave for each field.
        parser: The decoder of a field that no geometry has touched yet.
        tv_tensors: Whether to give torchvision's classes.
    """

    def __init__(self, chosen: Mapping[str, Any], parser: Parser, tv_tensors: bool) -> None:
        _check_shared_crops(chosen)
        self.parser, self.tv_tensors = parser, tv_tensors
        self.named = {name for name, value in chosen.items() if not isinstance(value, Target)}
        self.targets = {n: target for n, target in chosen.items() if isinstance(target, Target)}
        self.images = {t.of: _image_decoder(n, t, chosen) for n, t in self.targets.items()}
        self.dropped_with = _dropped_with(self.targets)
        self.followers = {name: self.targets[b].of for name, b in self.dropped_with.items()}
        self.followers |= {name: target.of for name, target in self.targets.items()}
        sizes = [getattr(target, "canvas_size", None) for target in self.targets.values()]
        self.fields = {*self.images, *self.followers, *(s for s in sizes if isinstance(s, str))}

    def scenes(self, sample: Mapping[str, Any]) -> dict[str, Scene]:
        """What to decode in place of each follower's value."""
        scenes = {image: Scene(self, image, sample) for image in self.images}
        return {name: scenes[image] for name, image in self.followers.items()}

    def follower(self, name: str) -> Follower:
        target = self.targets.get(name)
        spec = target._spec(self.images[target.of]) if target else FieldSpec()
        return Follower(self, name, FieldSpec(ragged=True) if name in self.dropped_with else spec)


class Scene:
    """One sample's image and the fields that follow it. Each fact is worked out once."""

    def __init__(self, links: Links, image: str, sample: Mapping[str, Any]) -> None:
        self._links, self._image, self._sample = links, image, sample
        self._placement: Placement | None = None
        self._stays: dict[str, NDArray[np.bool_]] = {}

    def _stored(self, name: str) -> Any:
        if name not in self._sample:
            raise DataError(f"the sample has no field {name!r}")
        return self._sample[name]

    def value(self, name: str, key: int) -> Any:
        value, parse = self._stored(name), self._links.parser(name)
        is_named = name in self._links.named
        return parse(value, key) if parse and (is_named or is_encoded(value)) else value

    def placement(self, target: Target, value: Any, key: int) -> Placement:
        if self._placement is None:
            decoder = self._links.images[self._image]
            size = image_size(self._stored(self._image), decoder.max_pixels, decoder.exif_transpose)
            self._placement = Placement(decoder, size, decoder.geometry(*size, key))
        given = getattr(target, "canvas_size", None) or getattr(value, "canvas_size", None)
        given = tuple(self.value(given, key)) if isinstance(given, str) else given
        return self._placement._replace(canvas_size=given)

    def stays(self, name: str, key: int) -> NDArray[np.bool_]:
        """Which boxes of this field are still in the crop."""
        if name not in self._stays:
            boxes, value = self._links.targets[name], self.value(name, key)
            assert isinstance(boxes, Boxes)
            self._stays[name] = boxes._corners(value, self.placement(boxes, value, key))[1]
        return self._stays[name]


@dataclass(frozen=True)
class Follower(Decoder):
    """Decodes one field from a `Scene`."""

    releases_gil = True

    links: Links
    name: str
    spec: FieldSpec = FieldSpec()  # noqa: RUF009

    def __call__(self, source: Any, key: int | None = None) -> Any:
        return self.decode(source, key_for(self, key))

    def decode(self, source: Scene, key: int, out: Any = None) -> Any:
        target, value = self.links.targets.get(self.name), source.value(self.name, key)
        if (boxes := self.links.dropped_with.get(self.name)) is not None:
            is_named = self.name in (boxes, *getattr(self.links.targets[boxes], "drop_with", ()))
            if is_named or (target and target._is_per_box(value)):
                value = _chosen(value, source.stays(boxes, key), boxes)
        if target is None:
            return value
        placement = source.placement(target, value, key)
        moved = target._move(value, placement, out)
        if out is not None:
            return moved
        return self._typed(to_tensor(moved), value, placement.geometry.canvas)

    def spec_for(self, source: Any) -> FieldSpec:
        plain = not self.links.tv_tensors and not tv.is_tv(source._sample.get(self.name))
        return self.spec if plain else UNKNOWN

    def _typed(self, result: torch.Tensor, source: Any, canvas: tuple[int, int]) -> Any:
        target = self.links.targets[self.name]
        if not (self.links.tv_tensors or tv.is_tv(source)):
            return result
        if isinstance(target, Boxes):
            return tv.wrap(result, "BoundingBoxes", source, format="XYXY", canvas_size=canvas)
        if not isinstance(target, Keypoints):
            return tv.wrap(result, "Mask", source)
        if result.numel() and result.shape[-1] == 3:
            raise UsageError(
                f"torchvision's KeyPoints have no place for the visibility in {self.name!r}. Keep "
                "it in another field, or leave out tv_tensors=True."
            )
        return tv.wrap(result[..., :2], "KeyPoints", source, canvas_size=canvas)


def _chosen(value: Any, stays: NDArray[np.bool_], boxes: str) -> Any:
    """The entries of the boxes that stay."""
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise DataError(f"it must be a list or an array, to be dropped with {boxes!r}")
    if len(value) != len(stays):
        raise DataError(f"it has {len(value)} entries for the {len(stays)} boxes of {boxes!r}")
    if isinstance(value, torch.Tensor):
        with serial_torch():
            return wrap_like(value[torch.from_numpy(stays)], value)
    return value[stays] if isinstance(value, np.ndarray) else [*itertools.compress(value, stays)]


def _image_decoder(name: str, target: Target, chosen: Mapping[str, Any]) -> ImageDecoder:
    decoder = chosen.get(target.of) or FullImage()
    if not isinstance(decoder, ImageDecoder):
        raise UsageError(
            f"{name!r} follows {target.of!r}, which needs one image decoder, such as "
            f"ScaleJitter(512); not {decoder!r}"
        )
    if moves := _moves(decoder):
        raise UsageError(
            f"{moves[0][0]} in then() may move the pixels of {target.of!r}, and {name!r} cannot "
            "follow. Leave it out, or apply it after decode(): with map(field=) if it only "
            "changes colours, else to the whole sample, with decode(tv_tensors=True)."
        )
    flips = getattr(decoder.base, "flip", False)
    if flips and isinstance(target, Keypoints) and target.flip_pairs is None:
        raise UsageError(
            f"{target.of!r} is mirrored, so left and right swap in {name!r}. Give Keypoints() "
            "flip_pairs=, such as [(1, 2), (3, 4)], or [] if no points swap."
        )
    return decoder


def _dropped_with(targets: Mapping[str, Target]) -> dict[str, str]:
    """For each field that loses entries, the field of boxes that decides which."""
    dropping = {
        n: t for n, t in targets.items() if isinstance(t, Boxes) and t.drop_with is not None
    }
    found: dict[str, str] = {}
    for boxes, target in dropping.items():
        for name in target.drop_with or ():
            if found.setdefault(name, boxes) != boxes or name == target.of:
                raise UsageError(f"{name!r} cannot be dropped with {boxes!r}; remove it there")
    for boxes, target in dropping.items():
        found.setdefault(boxes, boxes)
        for name, other in targets.items():
            if isinstance(other, InstanceMasks | Keypoints) and other.of == target.of:
                found.setdefault(name, boxes)
    return found


def _moves(decoder: ImageDecoder) -> list[tuple[str, list[Any]]]:
    """The operations that may move pixels, each with the arguments that decide where to."""
    moves: list[tuple[str, list[Any]]] = []
    for step, label in decoder.operation_list.labelled if isinstance(decoder, Augmented) else ():
        if not isinstance(step, Operation):
            moves += [] if tv.keeps_pixels_in_place(step) else [(name_of(step), [step, label])]
        elif step._is_geometric:
            names = [f.name for f in fields(step) if f.name not in ("fill", "interpolation")]  # type: ignore[arg-type]
            moves.append((name_of(step), [getattr(step, name) for name in names]))
    return moves


def _check_shared_crops(chosen: Mapping[str, Any]) -> None:
    """Fields with one crop are aligned, and `then` must keep them so."""
    crops: dict[Any, tuple[str, list[tuple[str, list[Any]]]]] = {}
    for name, value in chosen.items():
        for view, decoder in value.decoders.items() if isinstance(value, Views) else [((), value)]:
            if not isinstance(decoder, ImageDecoder):
                continue
            base, moves = decoder.base, _moves(decoder)
            looks = {f.name: f.default for f in fields(base) if f.name in _ONLY_VALUES}
            first, others = crops.setdefault((view, repr(replace(base, **looks))), (name, moves))  # type: ignore[arg-type]
            if moves != others:
                steps = " or ".join(dict.fromkeys(step for step, _ in moves + others))
                raise UsageError(
                    f"{first!r} and {name!r} share their crop, but {steps} in then() may move "
                    "the pixels of one and not the other. Give both the same such operations, or "
                    "apply it with map(field=). Unrelated fields can have a decode() each."
                )
