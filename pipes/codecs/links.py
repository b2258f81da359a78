"""Links the fields of one `decode`: targets, paired images, clips and audio."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.threads import serial_torch
from ..core.collate import to_tensor, wrap_like
from ..core.field import UNKNOWN, FieldSpec
from ..errors import DataError, UsageError
from . import tv_tensors as tv
from .audio import Audio
from .decoder import Decoder, is_encoded, key_for
from .image.decoder import FullImage, ImageDecoder
from .image.exif import upright_size
from .image.geometry import has_proportions
from .image.pairs import aligned, check_pairs, find_pairs, moves_of
from .image.read import read_header, unpaired
from .targets.kinds import Boxes, InstanceMasks, Keypoints, Target, checked_canvas_size
from .targets.placement import ImagePlacement
from .timeline import on_one_timeline
from .video import Clip

Parser = Callable[[str], Decoder | None]

_HISTORY = "_shardpipes_placements"


class Links:
    """The targets of one `decode`, checked against the decoders of their images.

    Args:
        chosen: What the user gave for each field.
        parser: The decoder of a field that no geometry has touched yet.
        tv_tensors: Whether to give torchvision's classes.
    """

    def __init__(self, chosen: Mapping[str, Any], parser: Parser, tv_tensors: bool) -> None:
        check_pairs(chosen)
        self.parser, self.tv_tensors = parser, tv_tensors
        self.clips, self.sounds = _clips_and_sounds(chosen)
        self._chosen, self._pairs = chosen, dict[tuple[str, ...], list[dict[str, ImageDecoder]]]()
        self.named = {name for name, value in chosen.items() if not isinstance(value, Target)}
        self.targets = {n: target for n, target in chosen.items() if isinstance(target, Target)}
        self.images = {
            target.of: check_followable(name, target, chosen.get(target.of) or FullImage())
            for name, target in self.targets.items()
        }
        self.dropped_with = _dropped_with(self.targets)
        self.followers = {name: self.targets[b].of for name, b in self.dropped_with.items()}
        self.followers |= {name: target.of for name, target in self.targets.items()}
        sizes = [getattr(target, "canvas_size", None) for target in self.targets.values()]
        self.fields = {*self.images, *self.followers, *(s for s in sizes if isinstance(s, str))}

    def pairs(self, names: Collection[str]) -> list[dict[str, ImageDecoder]]:
        """Group the image fields among `names` that share a crop."""
        if (found := self._pairs.get(names := tuple(names))) is None:
            ordered = dict.fromkeys([*self._chosen, *names])
            found = find_pairs({n: self.parser(n) for n in ordered if n in names})
            if len(self._pairs) < 64:
                self._pairs[names] = found
        return found

    def sources(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Copy the sample, with each linked value wrapped in the object that its decoder takes."""
        sources = dict(sample)
        for group in self.pairs(sample):
            # Without a decoder of its own, a value that is decoded already stays as it is.
            encoded = {
                n: sample[n] for n in group if n in self.named or is_encoded(sample[n], True)
            }
            sources |= aligned(group, encoded)
        if self.sounds:
            sources |= on_one_timeline(self.clips, self.sounds, sample)
        if not self.followers:
            return sources
        linked = {image: LinkedSample(self, image, sources) for image in self.images}
        return sources | {name: linked[image] for name, image in self.followers.items()}

    def record(self, image: str, sources: Mapping[str, Any], key: int, result: Any) -> None:
        """Note on a decoded image what was done to it, for a later `decode`."""
        source, decoder = sources[image], self.images.get(image) or self.parser(image)
        moved = {name for name, of in self.followers.items() if of == image}
        moved.update(*(pair for pair in self.pairs(sources) if image in pair))
        if isinstance(decoder, ImageDecoder) and result is not source and result.ndim == 3:
            step = moved, _placement(decoder, source, key)
            vars(result)[_HISTORY] = [*_history(source), step]

    def follower(self, name: str) -> TargetDecoder:
        target = self.targets.get(name)
        spec = target._spec(self.images[target.of]) if target else FieldSpec()
        return TargetDecoder(
            self, name, FieldSpec(ragged=True) if name in self.dropped_with else spec
        )


class LinkedSample:
    """One sample's image and the fields that follow it. It caches the placement and kept boxes."""

    def __init__(self, links: Links, image: str, sample: Mapping[str, Any]) -> None:
        self._links, self._image, self._sample = links, image, sample
        self._placement: ImagePlacement | None = None
        self._stays: dict[str, NDArray[np.bool_]] = {}

    def _stored(self, name: str) -> Any:
        if name not in self._sample:
            raise DataError(f"the sample has no field {name!r}")
        return self._sample[name]

    def value(self, name: str, key: int) -> Any:
        value, parse = self._stored(name), self._links.parser(name)
        is_named = name in self._links.named
        return parse(value, key) if parse and (is_named or is_encoded(value)) else value

    def placement(self, name: str, value: Any, key: int) -> ImagePlacement:
        """Work out how the target `name` must be moved."""
        source = self._stored(self._image)
        if self._placement is None:
            self._placement = _placement(self._links.images[self._image], source, key)
        since = itertools.takewhile(lambda step: name not in step[0], reversed(_history(source)))
        *later, placement = self._placement, *(earlier for _, earlier in since)
        if placement.orientation > 4 and self._describes_upright(placement, key):
            size = placement.canvas_size
            placement = placement._replace(orientation=1, canvas_size=(size[1], size[0]))
        if given := self._canvas_size(self._links.targets[name], value, key):
            placement = placement._replace(canvas_size=given, is_stated=True)
        for step in reversed(later):
            placement = step._replace(earlier=placement)
        return placement

    def _canvas_size(self, target: Target, value: Any, key: int) -> tuple[float, float] | None:
        given = getattr(target, "canvas_size", None) or getattr(value, "canvas_size", None)
        given = self.value(given, key) if isinstance(given, str) else given
        return None if given is None else checked_canvas_size(given, DataError)

    def _describes_upright(self, placement: ImagePlacement, key: int) -> bool:
        """Whether a mask's size, or a canvas_size, shows that the targets are upright already."""
        size, history = placement.size, _history(self._stored(self._image))
        for name, target in self._links.targets.items():
            if target.of == self._image and not any(name in moved for moved, _ in history):
                value = self.value(name, key)
                shown: Any = self._canvas_size(target, value, key)
                shown = shown or target._map_size(value, placement.decoder.max_pixels)
                if shown and has_proportions(shown, size) > has_proportions(shown, size[::-1]):
                    return True
        return False

    def stays(self, name: str, key: int) -> NDArray[np.bool_]:
        """Tell which boxes of this field are still in the crop."""
        if name not in self._stays:
            boxes, value = self._links.targets[name], self.value(name, key)
            assert isinstance(boxes, Boxes)
            self._stays[name] = boxes._corners(value, self.placement(name, value, key))[1]
        return self._stays[name]


def _clips_and_sounds(chosen: Mapping[str, Any]) -> tuple[dict[str, Clip], dict[str, float]]:
    """Find the clips, and the seconds of each segment of audio that should start with them."""
    clips = {name: clip for name, clip in chosen.items() if isinstance(clip, Clip)}
    starts = ["random", *(clip.start for clip in clips.values() if clip.start == "center")]
    sounds = {
        name: audio.seconds
        for name, audio in chosen.items()
        if clips and isinstance(audio, Audio) and audio.seconds and audio.start in starts
    }
    return clips if sounds else {}, sounds


def _placement(decoder: ImageDecoder, source: Any, key: int) -> ImagePlacement:
    stored, metadata = read_header(source, decoder.max_pixels)
    turn = 1 if decoder.exif_transpose is False else metadata.orientation
    size, canvas_size = upright_size(stored, turn), metadata.first_size or stored
    if decoder.exif_transpose:
        turn, canvas_size = 1, upright_size(canvas_size, turn)
    return ImagePlacement(decoder, size, decoder._geometry_of(source, size, key), turn, canvas_size)


def _history(image: Any) -> list[tuple[set[str], ImagePlacement]]:
    """List an image's earlier decodes, each as the fields that moved with it and its placement."""
    return getattr(unpaired(image), _HISTORY, [])


@dataclass(frozen=True)
class TargetDecoder(Decoder):
    """Decodes one field from a `LinkedSample`."""

    releases_gil = True

    links: Links
    name: str
    spec: FieldSpec = FieldSpec()  # noqa: RUF009

    def __call__(self, source: Any, key: int | None = None) -> Any:
        return self.decode(source, key_for(self, key))

    def decode(self, source: LinkedSample, key: int, out: Any = None) -> Any:
        target, value = self.links.targets.get(self.name), source.value(self.name, key)
        if (boxes := self.links.dropped_with.get(self.name)) is not None:
            is_named = self.name in (boxes, *getattr(self.links.targets[boxes], "drop_with", ()))
            if is_named or (target and target._is_per_box(value)):
                value = _chosen(value, source.stays(boxes, key), boxes)
        if target is None:
            return value
        placement = source.placement(self.name, value, key)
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
    """Keep the entries of `value` whose boxes are still in the crop."""
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise DataError(f"it must be a list or an array, to be dropped with {boxes!r}")
    if len(value) != len(stays):
        raise DataError(f"it has {len(value)} entries for the {len(stays)} boxes of {boxes!r}")
    if isinstance(value, torch.Tensor):
        with serial_torch():
            return wrap_like(value[torch.from_numpy(stays)], value)
    return value[stays] if isinstance(value, np.ndarray) else [*itertools.compress(value, stays)]


def check_followable(name: str, target: Target, decoder: Any) -> ImageDecoder:
    """Return the decoder of a target's image, or raise if the target cannot follow it."""
    if not isinstance(decoder, ImageDecoder):
        raise UsageError(
            f"{name!r} follows {target.of!r}, which needs one image decoder, such as "
            f"ScaleJitter(512); not {decoder!r}"
        )
    if moves := moves_of(decoder):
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
    """Map each field that loses entries to the field of boxes that decides which."""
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
