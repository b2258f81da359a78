"""Draw decoded samples, with their other fields, as a contact sheet in a PNG file.

Samples are taken evenly from all over the dataset, or from its start if it must be streamed. One
that does not decode is drawn as a red tile and named, and the exit code is then 1.
"""

import argparse
import contextlib
import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .._util.wording import counted
from ..codecs import FullImage, RandomResizedCrop
from ..core.dataset import Dataset
from ..errors import DataError, UsageError
from . import inputs, options
from .report import note

_GAP, _LINE, _CAPTION_LINES = 8, 15, 3
_PAPER, _INK, _ALARM = (32, 32, 36), (230, 230, 230), (170, 30, 30)


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_options(parser)
    add = parser.add_argument
    add("-o", "--out", default="preview.png", metavar="FILE", help="(default: preview.png)")
    add(
        "-n",
        "--count",
        type=options.at_least(1, 256),
        default=24,
        metavar="N",
        help="(default: 24)",
    )
    add("--size", type=options.at_least(32, 512), default=192, metavar="N", help="a tile's side")
    add("--crop", action="store_true", help="show random resized crops, as training sees them")
    add("--image-field", metavar="NAME", help="the field to draw (default: all that hold images)")


def run(args: argparse.Namespace) -> int:
    out = Path(args.out).expanduser()
    if out.suffix.lower() != ".png":
        raise UsageError(f"--out needs a name that ends in .png, not {args.out}")
    source = inputs.open_input(args)
    fields = (not args.image_field and source.image_fields) or [
        source.image_field(args.image_field)
    ]
    tiles, bad = [], 0
    for number, sample in _samples(source, args.count):
        rest = {name: value for name, value in sample.items() if name not in fields}
        for field in [name for name in fields if name in sample]:
            try:
                picture = _picture(sample[field], number, args)
            except DataError as error:
                data = source.data
                place = data.describe(number) if isinstance(data, Dataset) else f"sample {number}"
                note(f"shardpipes: error: {place}, field {field!r}: {error}")
                picture, bad = Image.new("RGB", (args.size, args.size), _ALARM), bad + 1
            title = f"#{number}" + f" {field}" * (len(fields) > 1)
            tiles.append((picture, [title, *_captions(rest, source.classes)][:_CAPTION_LINES]))
    if not tiles:
        raise DataError("these samples hold no images")
    _sheet(tiles, args.size, len(fields)).save(out, "PNG")
    print(f"Drew {counted(len(tiles), 'image')} in {out}.")
    return 1 if bad else 0


def _samples(source: inputs.Input, count: int) -> Iterable[tuple[int, dict[str, Any]]]:
    if not isinstance(source.data, Dataset):
        return enumerate(islice(source.pipe, count))
    count = min(count, len(source.data))
    ids = np.arange(count) * len(source.data) // max(count, 1)
    return zip(ids.tolist(), source.data.take(ids, ids.astype(np.uint64)), strict=True)


def _picture(value: Any, key: int, args: argparse.Namespace) -> Image.Image:
    decoder = RandomResizedCrop(args.size, flip=True) if args.crop else FullImage()
    image = Image.fromarray(
        decoder.decode(value[0] if isinstance(value, list) and value else value, key)
    )
    scale = args.size / max(image.size)
    shape = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(shape, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC)


def _captions(fields: dict[str, Any], classes: list[str]) -> Iterable[str]:
    for name, value in sorted(fields.items(), key=lambda item: item[0].startswith("__")):
        if isinstance(value, bytes) and len(value) < 4096 and name.endswith(("cls", "txt", "json")):
            value = value.decode(errors="replace")
        elif isinstance(value, bytes):
            value = counted(len(value), "byte")
        elif isinstance(value, np.ndarray):
            value = f"{value.dtype} {value.shape}"
        elif name == "label" and isinstance(value, int) and 0 <= value < len(classes):
            value = f"{value} ({classes[value]})"
        yield " ".join(f"{name}: {value}"[:200].split())


def _sheet(tiles: list[tuple[Image.Image, list[str]]], side: int, group: int) -> Image.Image:
    """Tiles in a wide grid, whose rows hold whole groups."""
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
