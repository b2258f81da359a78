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
import pkgutil
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._util.wording import counted
from ..codecs import FullImage, RandomResizedCrop
from ..core.dataset import Dataset
from ..diagnosis.drawing import CAPTION_LINES, Tile, alarm, captions, fitted, sheet_of, tiles_of
from ..diagnosis.show import samples_in
from ..errors import DataError, UsageError
from ..sources import list_shards
from . import inputs, options
from .report import note

_RECIPES = "shardpipes.recipes"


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
    sheet_of(tiles, args.size, group).save(out, "PNG")
    print(f"Drew {counted(len(tiles), 'image')} in {out}.")
    return 1 if bad else 0


def _stored(args: argparse.Namespace) -> tuple[list[Tile], int, int]:
    """Draw stored samples. Return the tiles, the tiles per sample, and the count of bad images."""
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
                picture, bad = alarm(args.size), bad + 1
            title = f"#{number}" + f" {field}" * (len(fields) > 1)
            tiles.append((picture, [title, *captions(rest, source.classes)][:CAPTION_LINES]))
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
    return fitted(image, args.size)


def _augmented(args: argparse.Namespace) -> tuple[list[Tile], int, int]:
    """Draw the samples that a recipe trains on. The result has the form of `_stored`'s."""
    pipe = _recipe_pipe(args)
    samples = enumerate(islice(samples_in(pipe, batched=True), args.count))
    classes = getattr(pipe, "classes", None) or []
    tiles = [tiles_of(sample, f"#{number}", classes, args.size) for number, sample in samples]
    return [tile for each in tiles for tile in each], max(map(len, tiles), default=0), 0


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
