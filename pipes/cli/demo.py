"""Make a small image set, convert it, and train a tiny model on it through a pipe.

It needs no download and leaves nothing behind. With --images it uses your photos: class folders
are learnt as classes. In a flat folder each photo is a class, recognised from crops of it.
"""

import argparse
import re
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from .._util.threads import cores, ordered_map
from .._util.wording import counted
from ..codecs import CenterCrop, Jpeg, RandomResizedCrop
from ..core.dataset import Dataset
from ..errors import DataError, UsageError
from ..formats.files.folders import ImageTree
from ..formats.files.labels import Classes
from ..pipe import Pipe
from ..sources import from_iterable, list_shards
from ..writing import write_paged
from . import inputs, options
from .report import in_bytes

_SIDE, _BATCH, _STEPS, _WORKERS = 32, 64, 25, 2
_SHAPES = ("disc", "ring", "square", "triangle", "cross")
_MOST_CLASSES, _MOST_PHOTOS, _HELD_OUT = 10, 100, 5  # photos of each class; one in five is held out
_CROP = RandomResizedCrop(_SIDE, scale=(0.4, 1.0), flip=True)

Samples = list[dict[str, Any]]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--images", metavar="DIR", help="class folders, or one folder of photos")
    add("--epochs", type=options.at_least(1), default=4, metavar="N", help="(default: 4)")


def run(args: argparse.Namespace) -> int:
    train, held_out = _photos(Path(args.images).expanduser()) if args.images else _drawings()
    with tempfile.TemporaryDirectory(prefix="shardpipes-demo-") as folder:
        _convert(train, Path(folder, "train"))
        pipe = (
            list_shards(Path(folder, "train"))
            .shuffle_shards()
            .split_by_rank()
            .split_by_worker()
            .read_paged()
            .shuffle(1000)
            .decode({"image": _CROP})
            .batch(min(_BATCH, len(train)), drop_last=True)
            .limit_epoch(_STEPS)
        )
        print("", re.sub(r"\)\.(?=\w)", ")\n  .", repr(pipe)), "", sep="\n")
        _train(pipe, _test_batch(train, held_out), args.epochs)
    return 0


def _drawings() -> tuple[Samples, Samples]:
    rng = np.random.default_rng(0)
    labels = [number % len(_SHAPES) for number in range(1000)]
    samples = [{"image": _draw(_SHAPES[label], rng), "label": label} for label in labels]
    print(f"Drew {len(samples):,} shapes in random colours: {', '.join(_SHAPES)}.")
    print("Accuracy is measured on 200 of them, which training never sees.")
    return samples[:800], samples[800:]


def _draw(shape: str, rng: np.random.Generator) -> Image.Image:
    image = Image.fromarray(rng.integers(0, 110, (8, 8, 3), np.uint8)).resize((96, 96))
    pen, colour = ImageDraw.Draw(image), tuple(rng.integers(140, 256, 3).tolist())
    (x, y), radius = rng.integers(40, 57, 2).tolist(), int(rng.integers(18, 30))
    box = x - radius, y - radius, x + radius, y + radius
    if shape == "disc":
        pen.ellipse(box, colour)
    elif shape == "ring":
        pen.ellipse(box, outline=colour, width=7)
    elif shape == "square":
        pen.rectangle(box, colour)
    elif shape == "triangle":
        pen.regular_polygon((x, y, radius + 6), 3, fill=colour)
    else:
        pen.line(box, colour, 8)
        pen.line((box[0], box[3], box[2], box[1]), colour, 8)
    return image


def _photos(root: Path) -> tuple[Samples, Samples]:
    """Load a few of the user's photos for training and, if classes are large enough, testing."""
    if not inputs.holds_images(root):
        raise UsageError(f"--images: {root} is not a folder with images in it, or in its folders")
    warnings.filterwarnings("ignore", ".* left out ")  # the demo takes only a few photos anyway
    dataset = ImageTree(str(root.absolute()), Classes()).open()
    column = dataset.columns.get("label")
    classes = (column and column.spec.classes) or ()
    everything = np.arange(len(dataset))
    groups = list(everything[:_MOST_PHOTOS, None])
    if column and len(classes) > 1:
        labels = np.asarray(column.take(everything, everything.astype(np.uint64)).stack())
        groups = [everything[labels == label] for label in range(min(len(classes), _MOST_CLASSES))]
    if len(groups) < 2:
        raise UsageError(f"--images: {root} holds one image, and the demo needs at least two")
    if min(map(len, groups)) < _HELD_OUT:
        what = "photo" if len(classes) < 2 else "class"
        print(f"Learning which {what} a crop is from, among the first {len(groups)} in {root}.")
        print("Accuracy is measured on new crops of the photos that it trains on.")
        return _load(dataset, [group[:_MOST_PHOTOS] for group in groups]), []
    print(f"Learning {len(groups)} of the classes in {root}: {', '.join(classes[:_MOST_CLASSES])}.")
    print(f"Accuracy is measured on one photo in {_HELD_OUT}, which training never sees.")
    groups = [group[:_MOST_PHOTOS] for group in groups]
    train = [np.delete(group, np.s_[::_HELD_OUT]) for group in groups]
    return _load(dataset, train), _load(dataset, [group[::_HELD_OUT] for group in groups])


def _load(dataset: Dataset, groups: list[Any]) -> Samples:
    """Load each group of ids as one class. Shrink photos here, where a bad one can be named."""
    ids, shrink = np.concatenate(groups), Jpeg(max_side=128)
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups]).tolist()

    def load(index: int) -> dict[str, Any]:
        (sample,) = dataset.take(ids[index : index + 1], np.zeros(1, np.uint64))
        try:
            return {"image": shrink(sample["image"]), "label": labels[index]}
        except DataError as error:
            raise DataError(f"{dataset.describe(ids[index])}: {error}") from error

    loaded = ordered_map(load, range(len(ids)), cores())
    return list(tqdm(loaded, "reading", len(ids), unit=" photos", disable=None, leave=False))


def _convert(samples: Samples, folder: Path) -> None:
    written = write_paged(samples, folder, encode={"image": Jpeg()})
    print(
        f"Wrote {counted(written.samples, 'image')} as a paged dataset of {in_bytes(written.size)}."
    )


def _test_batch(train: Samples, held_out: Samples) -> dict[str, torch.Tensor]:
    if held_out:
        pipe = from_iterable(held_out).decode({"image": CenterCrop(_SIDE, resize=_SIDE + 6)})
    else:
        pipe = from_iterable(train * max(1, 400 // len(train))).decode({"image": _CROP}, seed=1)
    batch: dict[str, torch.Tensor] = pipe.batch(len(pipe)).peek()
    return batch


def _train(pipe: Pipe, test: dict[str, torch.Tensor], epochs: int) -> None:
    classes = int(test["label"].max()) + 1
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is tiny, and the workers need the cores
    model = _model(classes)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=epochs * len(pipe))
    loader = DataLoader(pipe, batch_size=None, num_workers=_WORKERS, persistent_workers=True)
    print(
        f"untrained           accuracy {_accuracy(model, test):4.0%}  (chance: {1 / classes:.0%})"
    )
    for epoch in range(epochs):
        pipe.set_epoch(epoch)
        model.train()
        start, images, losses = time.perf_counter(), 0, []
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
            images += len(batch["label"])
            losses.append(loss.item())
        rate = images / (time.perf_counter() - start)
        print(
            f"epoch {epoch + 1}  loss {np.mean(losses):4.2f}"
            f"  accuracy {_accuracy(model, test):4.0%}"
            f"  {rate:,.0f} images a second",
            flush=True,
        )
    start = time.perf_counter()
    rate = sum(len(batch["label"]) for batch in loader) / (time.perf_counter() - start)
    print(f"\nWithout the model, the {_WORKERS} workers load {rate:,.0f} images a second.")


def _model(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(before, after, 3, 2, 1),
            nn.BatchNorm2d(after, momentum=0.4),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def _accuracy(model: nn.Module, test: dict[str, torch.Tensor]) -> float:
    guesses = model.eval()(test["image"] / 255).argmax(1)
    return float((guesses == test["label"]).float().mean())
