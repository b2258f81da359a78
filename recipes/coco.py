"""COCO detection and instance masks. Batches hold `image`, and `target` as torchvision takes it.

`target` is a list with a dict for each image: `boxes`, `labels`, `category_ids`, `iscrowd` and
perhaps `masks` for its objects; its `image_id`; its first `size`; and `extent`, the box that it
covers in `image`. Labels count from 1 in the order of `categories`, and 0 is the background.

The examples below use this data:

>>> import json, pathlib, PIL.Image
>>> PIL.Image.new("RGB", (64, 32)).save("1.jpg")
>>> _ = pathlib.Path("instances.json").write_text(json.dumps({
...     "images": [{"id": 1, "file_name": "1.jpg", "width": 64, "height": 32}],
...     "categories": [{"id": 17, "name": "cat"}],
...     "annotations": [{"image_id": 1, "category_id": 17, "bbox": [8, 8, 16, 16]}]}))
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import shardpipes as sp

__all__ = ["categories", "prepare", "results", "train", "val"]

_Path = str | os.PathLike[str]
_Size = int | tuple[int, int]
_OF_OBJECTS = ["labels", "category_ids", "iscrowd"]
_OF_IMAGE = ["image_id", "size", "extent"]


def train(
    source: Any,
    batch_size: int,
    *,
    size: _Size = 1024,
    scale: tuple[float, float] = (0.1, 2.0),
    masks: bool = False,
) -> sp.Pipe:
    """Large-scale jitter. Crowds, and objects that leave the crop, are left out.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The samples in a batch of one rank.
        size: (height, width) of the padded images, or an int for a square.
        scale: The least and the greatest factor. At 1, a photo just fits.
        masks: Also give a mask for each object.

    >>> from shardpipes.recipes import coco
    >>> coco.train("data", 1, size=32).peek()["image"].shape
    torch.Size([1, 3, 32, 32])
    """
    decoders = _decoders(sp.ScaleJitter(size, scale, flip=True), masks, drop_with=_OF_OBJECTS)
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_paged([*decoders, *_OF_OBJECTS, "image_id", "size"])
        .shuffle(10_000)
        .decode(decoders)
        .batch(batch_size, drop_last=True)
        .map(partial(_as_targets, crowds=False))
    )


def val(source: Any, batch_size: int, *, size: _Size = 1024, masks: bool = False) -> sp.Pipe:
    """Whole photos, resized to fit `size` and padded, with all their objects.

    Args:
        source, batch_size, size, masks: As in `train`.

    >>> from shardpipes.recipes import coco
    >>> coco.val("data", 1, size=32).peek()["target"][0]["boxes"].tolist()
    [[4.0, 4.0, 12.0, 12.0]]
    """
    decoders = _decoders(sp.ResizeAndPad(size), masks, min_size=0)
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged([*decoders, *_OF_OBJECTS, "image_id", "size"])
        .decode(decoders)
        .batch(batch_size)
        .map(partial(_as_targets, crowds=True))
    )


def prepare(
    annotations: _Path, images: _Path, out: Any, *, max_side: int | None = None, **options: Any
) -> None:
    """Write the photos of one split, each with its objects, as paged shards.

    Args:
        annotations: A file such as annotations/instances_train2017.json.
        images: The folder of its photos, such as train2017.
        out: The folder to write.
        max_side: Re-encode the photos, so that only a crop is decoded, and shrink them to this.
        options: For `write_paged`.

    >>> from shardpipes.recipes import coco
    >>> coco.prepare("instances.json", ".", "data")
    """
    content = _read(annotations)
    labels = {c["id"]: label for label, c in enumerate(_categories(content), 1)}
    objects: dict[int, list[Any]] = {image["id"]: [] for image in content["images"]}
    for entry in content.get("annotations", []):
        if entry["image_id"] not in objects or entry["category_id"] not in labels:
            raise sp.DataError(
                f"{annotations}: annotation {entry.get('id')} is of an image or a category that "
                "the file does not list. Add that, or remove the annotation."
            )
        objects[entry["image_id"]].append(entry)
    samples = _Samples(Path(images), content["images"], objects, labels)
    types = {**dict.fromkeys(["boxes", *_OF_OBJECTS], "ragged"), "masks": "json"}
    encode = None if max_side is None else {"image": sp.Jpeg(quality=90, max_side=max_side)}
    sp.write_paged(samples, out, types=types, encode=encode, **options)


def categories(annotations: _Path) -> list[dict[str, Any]]:
    """The `id` and `name` of each category. That of label `n` is at `n - 1`.

    Args:
        annotations: The file that `prepare` was given.

    >>> from shardpipes.recipes import coco
    >>> coco.categories("instances.json")
    [{'id': 17, 'name': 'cat'}]
    """
    return _categories(_read(annotations))


def results(
    batch: Mapping[str, Any],
    predictions: Sequence[Mapping[str, torch.Tensor]],
    categories: Sequence[Mapping[str, Any]] | None,
) -> list[dict[str, Any]]:
    """A model's boxes for a batch of `val`, in COCO's result format and the photos' own pixels.

    Args:
        batch: What the model was given.
        predictions: For each image, `boxes`, `labels` and `scores`.
        categories: What `categories()` gave, or None if the model predicts COCO's own ids.

    >>> from shardpipes.recipes import coco
    >>> import torch
    >>> batch = coco.val("data", 1, size=32).peek()
    >>> perfect = [{**batch["target"][0], "scores": torch.ones(1)}]
    >>> coco.results(batch, perfect, coco.categories("instances.json"))
    [{'image_id': 1, 'category_id': 17, 'bbox': [8.0, 8.0, 16.0, 16.0], 'score': 1.0}]
    """
    found = []
    for target, valid, predicted in zip(batch["target"], batch["valid"], predictions, strict=True):
        factors = (target["size"].flip(0) / target["extent"][2:]).repeat(2).cpu()
        boxes = predicted["boxes"].detach().cpu() * factors
        boxes[:, 2:] -= boxes[:, :2]
        rows = zip(boxes.tolist(), predicted["labels"].tolist(), predicted["scores"], strict=True)
        for box, label, score in rows if valid else ():
            if categories is not None and not 0 < label <= len(categories):
                raise sp.UsageError(f"label {label} is not one of 1 to {len(categories)}")
            category = label if categories is None else categories[label - 1]["id"]
            entry = {"image_id": int(target["image_id"]), "category_id": category}
            found.append({**entry, "bbox": box, "score": score.item()})
    return found


def _decoders(crop: Any, masks: bool, **options: Any) -> dict[str, Any]:
    boxes = partial(sp.Boxes, format="xywh", canvas_size="size")
    decoders = {"image": crop, "boxes": boxes(**options), "extent": boxes(min_size=0)}
    return {**decoders, "masks": sp.InstanceMasks(canvas_size="size")} if masks else decoders


def _as_targets(batch: dict[str, Any], crowds: bool) -> dict[str, Any]:
    objects = {n: batch.pop(n) for n in ["boxes", "masks", *_OF_OBJECTS] if n in batch}
    image_id, size, extent = map(batch.pop, _OF_IMAGE)
    batch["target"] = []
    for n, iscrowd in enumerate(objects["iscrowd"]):
        kept = slice(None) if crowds or not iscrowd.any() else iscrowd == 0
        target = {name: values[n][kept] for name, values in objects.items()}
        target |= {"image_id": image_id[n], "size": size[n], "extent": extent[n][0]}
        batch["target"].append(target)
    return batch


def _read(annotations: _Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(Path(annotations).read_bytes())
    except ValueError as error:
        raise sp.DataError(f"{annotations} is not JSON: {error}") from error
    if not (isinstance(content, dict) and content.keys() >= {"images", "categories"}):
        raise sp.DataError(f"{annotations} lacks images or categories; pass an instances_*.json")
    return content


def _categories(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    return sorted(content["categories"], key=lambda category: category["id"])


@dataclass(frozen=True)
class _Samples:
    folder: Path
    images: list[dict[str, Any]]
    objects: dict[int, list[Any]]
    labels: dict[int, int]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        entry = self.images[index]
        path, objects = self.folder / entry["file_name"], self.objects[entry["id"]]
        height, width = entry["height"], entry["width"]
        with Image.open(path) as image:
            if image.size != (width, height):
                raise sp.DataError(
                    f"{path} is {image.width} x {image.height} pixels, but its annotations are for "
                    f"{width} x {height}. Turn or resize the photo to match them."
                )
        return {
            "image": path.read_bytes(),
            "image_id": entry["id"],
            "size": np.array([height, width], np.int64),
            "extent": np.array([0, 0, width, height], np.float32),
            "boxes": np.array([o["bbox"] for o in objects], np.float32).reshape(-1, 4),
            "labels": np.array([self.labels[o["category_id"]] for o in objects], np.int64),
            "category_ids": np.array([o["category_id"] for o in objects], np.int64),
            "iscrowd": np.array([o.get("iscrowd", 0) for o in objects], np.int64),
            "masks": [o.get("segmentation") for o in objects],
        }
