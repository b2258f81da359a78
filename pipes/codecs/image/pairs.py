"""Image fields that share a crop, such as a stereo pair, or an image and its mask."""

from collections.abc import Hashable, Mapping
from dataclasses import fields
from typing import Any

from ...errors import DataError, UsageError
from .. import tv_tensors as tv
from .crops import RandomResizedCrop
from .decoder import Augmented, FullImage, ImageDecoder, is_clip
from .exif import upright_size
from .geometry import has_proportions
from .operation import Operation
from .read import Paired, is_photo, read_header
from .then import name_of
from .views import Views

Move = tuple[str, list[Any]]
"""The name of an operation that may move pixels, and the arguments that decide where to."""

_ONLY_VALUES = ("mode", "interpolation", "fill", "exif_transpose", "max_pixels")


def moves_of(decoder: ImageDecoder) -> list[Move]:
    moves: list[Move] = []
    for step, label in decoder.operation_list.labelled if isinstance(decoder, Augmented) else ():
        if not isinstance(step, Operation):
            moves += [] if tv.keeps_pixels_in_place(step) else [(name_of(step), [step, label])]
        elif step._is_geometric:
            names = [f.name for f in fields(step) if f.name not in _ONLY_VALUES]  # type: ignore[arg-type]
            moves.append((name_of(step), [getattr(step, name) for name in names]))
    return moves


def _views(decoder: Any) -> Mapping[Any, ImageDecoder]:
    if isinstance(decoder, Views):
        return decoder.decoders
    return {(): decoder} if isinstance(decoder, ImageDecoder) else {}


def _crop(decoder: ImageDecoder, *ignored: str) -> Hashable:
    base, ignored = decoder.base, (*_ONLY_VALUES, *ignored)
    return type(base), *(getattr(base, f.name) for f in fields(base) if f.name not in ignored)


def check_pairs(decoders: Mapping[str, Any]) -> None:
    """Refuse operations in `then` that would move only one of the fields that share a crop."""
    crops: dict[Hashable, tuple[str, list[Move]]] = {}
    for name, value in decoders.items():
        for view, decoder in _views(value).items():
            moves = moves_of(decoder)
            first, others = crops.setdefault((view, _crop(decoder)), (name, moves))
            if moves != others:
                steps = " or ".join(dict.fromkeys(step for step, _ in moves + others))
                raise UsageError(
                    f"{first!r} and {name!r} share their crop, but {steps} in then() may move "
                    "the pixels of one and not the other. Give both the same such operations, or "
                    "apply it with map(field=). Unrelated fields can have a decode() each."
                )


def find_pairs(decoders: Mapping[str, Any]) -> list[dict[str, ImageDecoder]]:
    """Group the fields whose decoders take the same part of a scene."""
    groups: dict[Hashable, dict[str, ImageDecoder]] = {}
    for name, value in decoders.items():
        if views := _views(value):
            crop = tuple(
                (view, _crop(d, "size") if isinstance(d.base, RandomResizedCrop) else _crop(d))
                for view, d in views.items()
            )
            groups.setdefault(crop, {})[name] = next(iter(views.values())).base
    return [group for group in groups.values() if len(group) > 1]


def aligned(group: Mapping[str, ImageDecoder], sample: Mapping[str, Any]) -> dict[str, Paired]:
    """Wrap those images of `group` that need another's orientation or crop to line up with it."""
    names = [name for name in group if name in sample and not is_clip(sample[name])]
    try:
        headers = {name: read_header(sample[name], group[name].max_pixels) for name in names}
    except DataError:  # The decoder raises this error too, and names the field.
        return {}
    own = {name: metadata.orientation for name, (_, metadata) in headers.items()}
    turns = {name: 1 if group[name].exif_transpose is False else own[name] for name in names}
    # A mask that was made from a photo's stored pixels has no orientation of its own.
    if photo := next((n for n in names if turns[n] > 1 and group[n].exif_transpose is None), None):
        for name in names:
            is_map = own[name] <= 1 and not is_photo(sample[name])
            if is_map and group[name].exif_transpose is None:
                fits = has_proportions(headers[name][0], headers[photo][0])
                turns[name] = turns[photo] if fits else turns[name]

    sizes = {name: upright_size(headers[name][0], turns[name]) for name in names}
    alike = {n: size for n, size in sizes.items() if has_proportions(size, sizes[names[0]])}
    crop, references = next(iter(group.values())), {}
    if alike and not isinstance(crop, FullImage):
        # A box in the coarsest pixels is on whole pixels of any multiple of that size.
        size = min(alike.values()) if isinstance(crop, RandomResizedCrop) else sizes[names[0]]
        references = {name: size for name in alike if sizes[name] != size}
    return {
        name: Paired(sample[name], turns[name], references.get(name))
        for name in names
        if name in references or turns[name] > max(1, own[name])
    }
