"""Draw decoded samples, with their other fields, as a contact sheet in a PNG file.

Samples are taken evenly from all over the dataset, or from its start if it must be streamed. One
that does not decode is drawn as a red tile and named, and the exit code is then 1. With --recipe,
they are the first that the recipe's training pipe yields, with their views, masks and boxes.
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import math
import pkgutil
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont

from .._util.wording import counted
from ..codecs import FullImage, RandomResizedCrop
from ..core.collate import uncollate
from ..core.dataset import Dataset
from ..errors import DataError, UsageError
from ..sources import list_shards
from . import inputs, options
from .report import note

_GAP, _LINE, _CAPTION_LINES = 8, 15, 3
_PAPER, _INK, _ALARM = (32, 32, 36), (230, 230, 230), (170, 30, 30)
_RECIPES = "shardpipes.recipes"

Tile = tuple[Image.Image, list[str]]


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
    add("--recipe", metavar="NAME", help="show what this recipe trains on, such as imagenet")
    add(
        "--recipe-option",
        action="append",
        default=[],
        type=options.pair,
        metavar="NAME=VALUE",
        help="an argument of the recipe's train(), such as preset=timm; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    out = Path(args.out).expanduser()
    if out.suffix.lower() != ".png":
        raise UsageError(f"--out needs a name that ends in .png, not {args.out}")
    if args.recipe and (args.crop or args.image_field or args.fields):
        raise UsageError("a recipe chooses its own fields and crops; set them with --recipe-option")
    if args.recipe_option and not args.recipe:
        raise UsageError("--recipe-option needs --recipe")
    tiles, group, bad = _augmented(args) if args.recipe else _stored(args)
    if not tiles:
        raise DataError("these samples hold no images")
    _sheet(tiles, args.size, group).save(out, "PNG")
    print(f"Drew {counted(len(tiles), 'image')} in {out}.")
    return 1 if bad else 0


def _stored(args: argparse.Namespace) -> tuple[list[Tile], int, int]:
    """The tiles, how many belong to one sample, and how many did not decode."""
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
    return tiles, len(fields), bad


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
    return _fitted(image, args.size)


def _fitted(image: Image.Image, side: int) -> Image.Image:
    scale = side / max(image.size)
    shape = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(shape, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC)


def _augmented(args: argparse.Namespace) -> tuple[list[Tile], int, int]:
    """Like `_stored`, for the samples that a recipe trains on."""
    pipe = _recipe_pipe(args)
    tiles, views = [], []
    for number, (sample,) in enumerate(map(uncollate, islice(pipe, args.count))):
        sample |= sample.pop("target", {})
        # Without a field of this name, as with a robot's cameras, all pictures are drawn.
        views = list(_views(sample.pop("image") if "image" in sample else _pictures(sample)))
        for name, image in views:
            rest = dict(sample)
            picture = _annotated(image, rest, args.size)
            lines = [f"#{number}{name}", *_captions(rest, getattr(pipe, "classes", None) or [])]
            tiles.append((picture, lines[:_CAPTION_LINES]))
    return tiles, len(views), 0


def _recipe_pipe(args: argparse.Namespace) -> Any:
    modules = pkgutil.iter_modules(importlib.import_module(_RECIPES).__path__)
    if args.recipe not in (names := [m.name for m in modules if not m.name.startswith("_")]):
        raise UsageError(f"there is no recipe {args.recipe!r}; choose from {', '.join(names)}")
    train = importlib.import_module(f"{_RECIPES}.{args.recipe}").train
    given = dict(args.recipe_option)
    for name, text in given.items():
        with contextlib.suppress(ValueError, SyntaxError):  # any other value is text
            given[name] = ast.literal_eval(text)
    source = args.sources[0] if len(args.sources) == 1 else args.sources
    if inputs.holds_images(Path(args.sources[0]).expanduser()):
        raise UsageError("a recipe reads shards; convert these images first, or use --crop")
    if args.storage_options:
        source = list(list_shards(source, storage_options=args.storage_options))
    try:
        inspect.signature(train).bind(source, 1, **given)
    except TypeError as error:
        raise UsageError(f"{args.recipe}.train() {error}; see --recipe-option") from error
    return train(source, 1, **given)


def _pictures(sample: dict[str, Any]) -> dict[str, Any]:
    """Take the images and clips out of `sample`."""
    names = [n for n, value in sample.items() if getattr(value, "shape", ())[-3:-2] == (3,)]
    return {name: sample.pop(name) for name in names if np.asarray(sample[name]).dtype == np.uint8}


def _views(images: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each (H, W, 3) image among views or frames, with its name."""
    if isinstance(images, dict) or np.ndim(images) == 4:
        for key, part in images.items() if isinstance(images, dict) else enumerate(images):
            yield from _views(part, f"{name} {key}")
    elif (image := np.asarray(images)).dtype == np.uint8 and image.shape[:-2] == (3,):
        yield name, image.transpose(1, 2, 0)


def _annotated(pixels: np.ndarray, fields: dict[str, Any], side: int) -> Image.Image:
    """The image under its masks and boxes, which are taken out of `fields`."""
    painted = pixels.copy()
    for name, value in list(fields.items()):
        if getattr(value, "shape", ())[-2:] == pixels.shape[:2]:
            masks = np.asarray(fields.pop(name))
            # A class for each pixel, where 0 is the background; or a mask for each object.
            classes = ((n, masks == n) for n in np.unique(masks).tolist() if n)
            for number, mask in classes if masks.ndim == 2 else enumerate(masks != 0):
                painted[mask] = (painted[mask] + np.array(_color(number))) // 2
    picture = _fitted(Image.fromarray(painted), side)
    draw, scale = ImageDraw.Draw(picture), picture.width / pixels.shape[1]
    boxes = (scale * np.asarray(fields.pop("boxes", []))).tolist()
    for number, box in enumerate(boxes):
        draw.rectangle(box, outline=_color(number), width=2)
    return picture


def _color(number: int) -> tuple[int, ...]:
    """Choose a distinct colour for a class, by steps of the golden angle. 255 is white."""
    return ImageColor.getrgb(f"hsv({number * 137.5 % 360:.0f}, {80 * (number != 255)}%, 100%)")


def _captions(fields: dict[str, Any], classes: list[str]) -> Iterable[str]:
    for name, value in sorted(fields.items(), key=lambda item: item[0].startswith("__")):
        if isinstance(value, bytes) and len(value) < 4096 and name.endswith(("cls", "txt", "json")):
            value = value.decode(errors="replace")
        elif isinstance(value, bytes):
            value = counted(len(value), "byte")
        elif isinstance(value, torch.Tensor):
            value = value.tolist()
        elif isinstance(value, np.ndarray):
            value = f"{value.dtype} {value.shape}"
        elif name == "label" and isinstance(value, int) and 0 <= value < len(classes):
            value = f"{value} ({classes[value]})"
        yield " ".join(f"{name}: {value}"[:200].split())


def _sheet(tiles: list[Tile], side: int, group: int) -> Image.Image:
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
