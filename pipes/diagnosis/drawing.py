"""Draws samples with their masks, boxes, keypoints and captions, for `show` and `preview`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from .._util.wording import counted
from ..codecs import FullImage
from ..core.collate import to_array
from ..errors import DataError
from ..writing.images import looks_like_image

Tile = tuple[Image.Image, list[str]]
"""A picture and the lines under it."""

CAPTION_LINES = 3
_GAP, _LINE = 8, 15
_PAPER, _INK, _ALARM = (32, 32, 36), (230, 230, 230), (170, 30, 30)
_SMALLEST = 8  # the shortest side; smaller arrays are probably features, not pictures
_MOST_VIEWS = 16
_PICTURE_NAMES = ("image", "img", "pixel_values", "0")
_MASK_WORDS = ("mask", "seg", "label", "target", "annotation")


def tiles_of(
    sample: Mapping[Any, Any], title: str, classes: Sequence[str], side: int
) -> list[Tile]:
    """Draw a tile for each picture in a sample, with the sample's targets on top."""
    fields = {str(name): value for name, value in sample.items()}
    # torchvision's layout for detection
    if isinstance(fields.get("target", fields.get("1")), Mapping):
        fields |= fields.pop("target" if "target" in fields else "1")
    found = {name: list(_views(value, name)) for name, value in fields.items()}
    names = [name for name, views in found.items() if views]
    names = [name for name in names if not _is_mask(name, fields[name])] or names
    views = [(f" {n}" * (len(names) > 1) + part, v) for n in names for part, v in found[n]]
    tiles = []
    for name, pixels in views[:_MOST_VIEWS]:
        rest = {name: value for name, value in fields.items() if name not in names}
        picture = alarm(side) if pixels is None else _annotated(pixels, rest, side)
        title_line = title + name + " does not decode" * (pixels is None)
        tiles.append((picture, [title_line, *captions(rest, classes)][:CAPTION_LINES]))
    return tiles


def alarm(side: int) -> Image.Image:
    """Make the red placeholder for an image that does not decode."""
    return Image.new("RGB", (side, side), _ALARM)


def _is_mask(name: str, value: Any) -> bool:
    named = any(word in name.lower() for word in _MASK_WORDS) or name == "1"
    return named or type(value).__name__ == "Mask"


def _views(value: Any, field: str, name: str = "") -> Iterator[tuple[str, NDArray[Any] | None]]:
    """Yield the (H, W, 3) pictures in a value, such as views or frames, or None for a bad file."""
    if isinstance(value, Image.Image) or (isinstance(value, bytes) and looks_like_image(value)):
        try:
            yield name, FullImage().decode(value)
        except DataError:
            yield name, None
    elif isinstance(value, np.ndarray | torch.Tensor) and value.ndim < 4:
        if (pixels := _pixels(_as_array(value), field in _PICTURE_NAMES)) is not None:
            yield name, pixels
    elif isinstance(value, dict | list | np.ndarray | torch.Tensor):
        parts = value.items() if isinstance(value, dict) else enumerate(value[:_MOST_VIEWS])
        for key, part in parts:
            yield from _views(part, field, f"{name} {key}")


def _as_array(value: Any) -> NDArray[Any]:
    return to_array(value.cpu()) if isinstance(value, torch.Tensor) else np.asarray(value)


def _pixels(array: NDArray[Any], is_named: bool) -> NDArray[Any] | None:
    """Convert an image-like array to uint8 RGB, or return None. Other dtypes are rescaled."""
    if array.ndim == 2 and is_named:
        array = array[..., None]
    elif array.ndim == 3 and len(array) in (1, 3) and array.shape[2] not in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3) or array.dtype.kind not in "biufV":
        return None
    if min(array.shape[:2]) < (1 if is_named else _SMALLEST):
        return None
    if array.dtype != np.uint8:
        values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        array = ((values - values.min()) / (np.ptp(values) or 1) * 255).round().astype(np.uint8)
    return np.broadcast_to(array, (*array.shape[:2], 3))


def _annotated(pixels: NDArray[Any], fields: dict[str, Any], side: int) -> Image.Image:
    """Draw masks, boxes and keypoints on an image, and remove those from `fields`."""
    painted = pixels.copy()
    for name, value in list(fields.items()):
        if (masks := _masks(name, value, pixels.shape[:2])) is not None:
            del fields[name]
            # A class for each pixel, where 0 is the background; or a mask for each object.
            classes = ((n, masks == n) for n in np.unique(masks).tolist() if n)
            for number, mask in classes if masks.ndim == 2 else enumerate(masks != 0):
                painted[mask] = (painted[mask] + np.array(_color(number))) // 2
    picture = fitted(Image.fromarray(painted), side)
    draw, scale = ImageDraw.Draw(picture), picture.width / pixels.shape[1]
    for name, value in list(fields.items()):
        if (boxes := _boxes(name, value)) is not None:
            del fields[name]
            for number, (x1, y1, x2, y2) in enumerate((scale * boxes).tolist()):
                if x1 < x2 and y1 < y2:
                    draw.rectangle((x1, y1, x2, y2), outline=_color(number), width=2)
        elif (points := _numbers(value, "point" in name.lower(), (2, 3))) is not None:
            del fields[name]
            for number, (x, y, *visible) in enumerate((scale * points).tolist()):
                if all(visible):
                    draw.ellipse((x - 2, y - 2, x + 2, y + 2), fill=_color(number))
    return picture


def _masks(name: str, value: Any, size: tuple[int, ...]) -> NDArray[Any] | None:
    if _is_mask(name, value) and isinstance(value, bytes | Image.Image):
        with contextlib.suppress(DataError):
            value = FullImage(mode="keep").decode(value)
            value = value if value.ndim == 2 else value.max(2)
    if not (isinstance(value, np.ndarray | torch.Tensor) and value.shape[-2:] == size):
        return None
    masks = _as_array(value)
    masks = masks[0] if masks.ndim == 3 and len(masks) == 1 else masks
    return (
        masks if masks.ndim <= 3 and (masks.dtype.kind in "biu" or _is_mask(name, value)) else None
    )


def _boxes(name: str, value: Any) -> NDArray[Any] | None:
    """Return a field's boxes as corners, if it has any. "bbox" is read as COCO's x, y, w, h."""
    format = getattr(getattr(value, "format", None), "name", "XYWH" if name == "bbox" else "XYXY")
    is_boxes = "box" in name.lower() or type(value).__name__ == "BoundingBoxes"
    if (boxes := _numbers(value, is_boxes, (4,))) is not None and format != "XYXY":
        boxes[:, :2] -= boxes[:, 2:] / 2 * (format == "CXCYWH")
        boxes[:, 2:] += boxes[:, :2]
    return boxes


def _numbers(value: Any, is_named: bool, widths: tuple[int, ...]) -> NDArray[Any] | None:
    """Reshape a value into rows, if `is_named` and its last axis has one of these widths."""
    with contextlib.suppress(TypeError, ValueError):
        if is_named and (array := _as_array(value).astype(float)).shape[-1:] in zip(widths):
            return np.asarray(np.nan_to_num(array.reshape(-1, array.shape[-1])))
    return None


def _color(number: float) -> tuple[int, ...]:
    """Pick a colour. Golden-angle steps keep neighbours apart; 255, the ignore label, is white."""
    return ImageColor.getrgb(f"hsv({number * 137.5 % 360:.0f}, {80 * (number != 255)}%, 100%)")


def fitted(image: Image.Image, side: int) -> Image.Image:
    scale = side / max(image.size)
    shape = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(shape, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC)


def captions(fields: Mapping[str, Any], classes: Sequence[str]) -> Iterable[str]:
    """Yield a line for each field, with labels first and names like `__key__` last."""
    for name in sorted(fields, key=lambda name: (name.startswith("__"), "label" not in name)):
        yield f"{name}: {as_text(name, fields[name], classes)}"


def as_text(name: str, value: Any, classes: Sequence[str]) -> str:
    """Format a value as one short line."""
    if isinstance(value, bytes):
        is_text = len(value) < 4096 and name.endswith(("cls", "txt", "json"))
        value = value.decode(errors="replace") if is_text else counted(len(value), "byte")
    elif isinstance(value, np.ndarray | torch.Tensor):
        array = _as_array(value)
        first = np.array2string(array.ravel()[:8], precision=3, separator=", ")
        value = first if array.size <= 8 else f"{array.dtype} {array.shape} {first[:-1]}, ...]"
    elif (
        name in ("label", "1") and isinstance(value, int | np.integer) and 0 <= value < len(classes)
    ):
        value = f"{value} ({classes[int(value)]})"
    text = " ".join(str(value)[:400].split())
    return text if len(text) <= 200 else text[:197] + "..."


def sheet_of(tiles: list[Tile], side: int, group: int) -> Image.Image:
    """Lay tiles out in a wide grid, whose rows hold whole groups."""
    columns = min(len(tiles), math.ceil(math.sqrt(1.5 * len(tiles)) / group) * group)
    width = side + _GAP
    height = width + _LINE * max(len(lines) for _, lines in tiles)
    shape = _GAP + columns * width, _GAP + math.ceil(len(tiles) / columns) * height
    sheet, font = Image.new("RGB", shape, _PAPER), _font()
    draw = ImageDraw.Draw(sheet)
    for number, (picture, lines) in enumerate(tiles):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        sheet.paste(picture, (left + (side - picture.width) // 2, top + side - picture.height))
        for row, line in enumerate(lines):
            while draw.textlength(line, font) > side:
                line = line.removesuffix("...")[:-1] + "..."
            draw.text((left, top + side + 2 + row * _LINE), line, _INK, font)
    return sheet


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in ("DejaVuSans.ttf", "Arial.ttf"):  # Pillow's own font lacks accents
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, 12)
    return ImageFont.load_default(12)
