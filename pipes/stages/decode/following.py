"""Keeping targets with their image when a chain has several `decode` stages."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...codecs.image.views import ByEpoch
from ...codecs.links import check_followable
from ...codecs.targets.kinds import InstanceMasks, Mask, Target
from ...errors import UsageError
from ..node import Node, linearize
from .samples import crops


class _Earlier(NamedTuple):
    fields: Mapping[str, Any]
    """The decoders that the user gave to an earlier `decode`."""
    touched: set[str | None]
    """The fields that users' functions have seen since. None stands for all."""


def _earlier(upstream: Node) -> Iterator[_Earlier]:
    """Yield the `decode` stages of `upstream`, the latest first."""
    touched: set[str | None] = set()
    for stage in reversed(linearize(upstream)[1]):
        if stage.name == "decode":
            yield _Earlier(getattr(stage, "fields", None) or {}, set(touched))
        elif stage.functions and stage.name != "filter":
            touched.add(getattr(stage, "field", None))


def _decoders(chosen: Any) -> list[Any]:
    return list(chosen.schedule.values()) if isinstance(chosen, ByEpoch) else [chosen]


def with_earlier_targets(fields: Mapping[str, Any], upstream: Node) -> dict[str, Any]:
    """Add the targets of earlier stages to `fields`, if it crops their image again."""
    found = dict(fields)
    for earlier in _earlier(upstream):
        for name, target in earlier.fields.items():
            is_untouched = isinstance(target, Target) and not earlier.touched & {None, name}
            if is_untouched and any(map(crops, _decoders(fields.get(target.of)))):
                found.setdefault(name, target._again())
    return found


def unseen_masks(fields: Mapping[str, Any], upstream: Node) -> set[str]:
    """Name the masks that an earlier `decode` may leave encoded, since no function sees them."""
    touched = next((earlier.touched for earlier in _earlier(upstream)), set())
    masks = {name for name, target in fields.items() if isinstance(target, Mask | InstanceMasks)}
    return set() if None in touched else masks - touched


def followed_images(fields: Mapping[str, Any], upstream: Node) -> set[str]:
    """Name the images whose crops and flips an earlier `decode` must record."""
    images = set()
    for name, target in fields.items():
        if isinstance(target, Target) and _follows_earlier(name, target, upstream):
            images.add(target.of)
    return images


def _follows_earlier(name: str, target: Target, upstream: Node) -> bool:
    follows = False
    for earlier in _earlier(upstream):
        if isinstance(earlier.fields.get(name), Target):
            break
        for decoder in filter(crops, _decoders(earlier.fields.get(target.of))):
            if not earlier.touched & {None, name, target.of}:
                check_followable(name, target, decoder)
            elif getattr(target, "canvas_size", None):
                return False
            else:
                raise UsageError(
                    f"an earlier decode() crops or resizes {target.of!r}, and a function stands "
                    f"between, so it is not known what {name!r} refers to. Give {target} to that "
                    "decode() too; or, for coordinates in the decoded image, pass canvas_size=."
                )
        follows = True
    return follows
