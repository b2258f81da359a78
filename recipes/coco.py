"""COCO's boxes, masks and keypoints. Batches hold `image`, and `target` as torchvision takes it.

`target` is a list with a dict for each image: `boxes`, `labels`, `category_ids`, `iscrowd` and
perhaps `masks` and `keypoints` for its objects; its `image_id`; its first `size`; and `extent`, the
box that it covers in `image`. Labels count from 1 in the order of `categories`.

The examples below use this data:

>>> import json, pathlib, PIL.Image
>>> PIL.Image.new("RGB", (64, 32)).save("1.jpg")
>>> _ = pathlib.Path("instances.json").write_text(json.dumps({
...     "images": [{"id": 1, "file_name": "1.jpg", "width": 64, "height": 32}],
...     "categories": [{"id": 17, "name": "cat"}],
...     "annotations": [{"image_id": 1, "category_id": 17, "bbox": [8, 8, 16, 16]}]}))
"""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

import shardpipes as sp
from shardpipes.writing import Written

__all__ = ["categories", "prepare", "results", "train", "val"]

_Path = str | os.PathLike[str]
_Size = int | tuple[int, int]
_OF_OBJECTS = ["labels", "category_ids", "iscrowd"]
_OF_IMAGE = ["image_id", "size", "extent"]
_PERSON = [(left, left + 1) for left in range(1, 17, 2)]  # COCO's left and right keypoints
_LEFT = re.compile(r"left|(?<![a-z])l(?![a-z])")


def train(
    source: Any,
    batch_size: int,
    *,
    size: _Size = 1024,
    scale: tuple[float, float] = (0.1, 2.0),
    masks: bool = False,
    keypoints: bool = False,
    flip_pairs: Sequence[tuple[int, int]] | None = None,
) -> sp.Pipe:
    """Large-scale jitter. Crowds, and objects that leave the crop, are left out.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The samples in a batch of one rank.
        size: (height, width) of the padded images, or an int for a square.
        scale: The least and the greatest factor. At 1, a photo just fits.
        masks: Also give a mask for each object.
        keypoints: Also give each object's keypoints, as (K, 3).
        flip_pairs: The keypoints that swap in a mirrored photo. By default, those whose names in
            the categories differ in "left" and "right".

    >>> from shardpipes.recipes import coco
    >>> coco.train("data", 1, size=32).peek()["image"].shape
    torch.Size([1, 3, 32, 32])
    """
    if keypoints and flip_pairs is None:
        flip_pairs = sp.open_dataset(source, fields=["keypoints", "flip_pairs"])[0]["flip_pairs"]
    crop = sp.ScaleJitter(size, scale, flip=True, exif_transpose=False)
    decoders = _decoders(crop, masks, keypoints, flip_pairs, drop_with=_OF_OBJECTS)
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


def val(
    source: Any,
    batch_size: int,
    *,
    size: _Size = 1024,
    masks: bool = False,
    keypoints: bool = False,
) -> sp.Pipe:
    """Whole photos, resized to fit `size` and padded, with all their objects.

    Args:
        source, batch_size, size, masks, keypoints: As in `train`.

    >>> from shardpipes.recipes import coco
    >>> coco.val("data", 1, size=32).peek()["target"][0]["boxes"].tolist()
    [[4.0, 4.0, 12.0, 12.0]]
    """
    decoders = _decoders(sp.ResizeAndPad(size, exif_transpose=False), masks, keypoints, min_size=0)
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged([*decoders, *_OF_OBJECTS, "image_id", "size"])
        .decode(decoders)
        .batch(batch_size, lists=["keypoints"] * keypoints)
        .map(partial(_as_targets, crowds=True))
    )


def prepare(
    annotations: _Path,
    images: _Path,
    out_dir: str | Path,
    *,
    max_side: int | None = None,
    upright: bool = True,
    **options: Any,
) -> Written:
    """Write the photos of one split, each with its objects, as paged shards.

    Args:
        annotations: A file such as annotations/instances_train2017.json.
        images: The folder of its photos, such as train2017.
        out_dir: The folder to write.
        max_side: Re-encode the photos, so that only a crop is decoded, and shrink them to this.
        upright: Whether photos with an EXIF orientation were annotated upright, where their width
            and height do not tell.
        options: For `write_paged`.

    >>> from shardpipes.recipes import coco
    >>> _ = coco.prepare("instances.json", ".", "data")
    """
    samples = _Samples(annotations, Path(images), upright)
    types = {**dict.fromkeys(["boxes", *_OF_OBJECTS], "ragged"), "masks": "json"}
    if samples.points:
        types |= {"keypoints": "ragged", "flip_pairs": "json"}
    if not all(type(image["id"]) is int and abs(image["id"]) < 2**63 for image in samples.images):
        types["image_id"] = "json"
    encode = None if max_side is None else {"image": sp.Jpeg(quality=90, max_side=max_side)}
    return sp.write_paged(samples, out_dir, types=types, encode=encode, **options)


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
    """Convert predictions for a batch of `val` to COCO's results, in the photos' own pixels.

    Args:
        batch: What the model was given.
        predictions: For each image, `boxes`, `labels` and `scores`, and perhaps `keypoints`, and
            `masks` as (N, H, W) or (N, 1, H, W), which count where they exceed 0.5.
        categories: What `categories()` gave, or None if the model predicts COCO's own ids.

    >>> from shardpipes.recipes import coco
    >>> import torch
    >>> batch = coco.val("data", 1, size=32).peek()
    >>> perfect = [{**batch["target"][0], "scores": torch.ones(1)}]
    >>> coco.results(batch, perfect, coco.categories("instances.json"))
    [{'image_id': 1, 'category_id': 17, 'bbox': [8.0, 8.0, 16.0, 16.0], 'score': 1.0}]
    """
    found: list[dict[str, Any]] = []
    for target, valid, predicted in zip(batch["target"], batch["valid"], predictions, strict=True):
        if valid:
            target = {n: v.cpu() if torch.is_tensor(v) else v for n, v in target.items()}
            found += _results(
                target,
                {n: v.detach().cpu() for n, v in predicted.items() if torch.is_tensor(v)},
                categories,
            )
    return found


def _results(
    target: Mapping[str, Any],
    predicted: Mapping[str, torch.Tensor],
    categories: Sequence[Mapping[str, Any]] | None,
) -> Iterator[dict[str, Any]]:
    image_id, size, extent = map(target.get, _OF_IMAGE)
    factors = target["size"].flip(0) / target["extent"][2:]
    boxes = predicted["boxes"] * factors.repeat(2)
    boxes[:, 2:] -= boxes[:, :2]
    for n, label in enumerate(predicted["labels"].tolist()):
        if categories is not None and not 0 < label <= len(categories):
            raise sp.UsageError(f"label {label} is not one of 1 to {len(categories)}")
        category = {"id": label} if categories is None else categories[label - 1]
        entry = {"image_id": image_id.item() if torch.is_tensor(image_id) else image_id}
        entry |= {"category_id": category["id"], "bbox": boxes[n].tolist()}
        entry["score"] = predicted["scores"][n].item()
        if "masks" in predicted:
            entry["segmentation"] = _run_lengths(predicted["masks"][n], size, extent)
        if "keypoints" in predicted:
            points = predicted["keypoints"][n][: len(category.get("keypoints", ())) or None]
            xy = points[:, :2] * factors
            if not points.any():  # COCO ignores an object without points, if they are in its box.
                xy[:] = boxes[n, :2] + boxes[n, 2:] / 2
            seen = points[:, 2:] if points.shape[1] > 2 else torch.ones(len(points), 1)
            entry["keypoints"] = torch.cat([xy, seen], 1).flatten().tolist()
        yield entry


def _run_lengths(mask: torch.Tensor, size: Any, extent: Any) -> dict[str, Any]:
    """Encode the part of `mask` within `extent`, resized to `size`, as pycocotools does."""
    rows, columns = (
        (2 * np.arange(side) + 1) * round(covered) // (2 * side)
        for side, covered in zip(size.tolist(), extent[2:].flip(0).tolist(), strict=True)
    )
    pixels = (mask.reshape(mask.shape[-2:]) > 0.5).numpy()[rows][:, columns].T.ravel()
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    runs, text = np.diff(changes, prepend=0, append=len(pixels)), bytearray()
    runs[3:] -= runs[1:-2].copy()
    for run in runs.tolist():
        while not -16 <= run < 16:  # A character holds 5 bits, and a sixth if more follow.
            text.append(ord("0") + 32 + (run & 31))
            run >>= 5
        text.append(ord("0") + (run & 31))
    return {"size": size.tolist(), "counts": text.decode()}


def _decoders(
    crop: Any, masks: bool, keypoints: bool, flip_pairs: Any = None, **options: Any
) -> dict[str, Any]:
    boxes = partial(sp.Boxes, format="xywh", canvas_size="size")
    decoders = {"image": crop, "boxes": boxes(**options), "extent": boxes(min_size=0)}
    if masks:
        decoders["masks"] = sp.InstanceMasks(canvas_size="size")
    if keypoints:
        decoders["keypoints"] = sp.Keypoints(flip_pairs=flip_pairs, canvas_size="size")
    return decoders


def _as_targets(batch: dict[str, Any], crowds: bool) -> dict[str, Any]:
    objects = {n: batch.pop(n) for n in ["boxes", "masks", "keypoints", *_OF_OBJECTS] if n in batch}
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
    for part, keys in [
        ("images", ["id", "file_name"]),
        ("categories", ["id"]),
        ("annotations", ["image_id", "category_id", "bbox"]),
    ]:
        seen = set()
        for number, entry in enumerate(content.get(part) or []):
            if lacks := [
                key for key in keys if not isinstance(entry, dict) or entry.get(key) is None
            ]:
                raise sp.DataError(f"{annotations}: {part}[{number}] has no {lacks[0]}. Add it.")
            if "id" in keys and _key(entry["id"]) in seen:
                raise sp.DataError(
                    f"{annotations}: two {part} have the id {entry['id']!r}, as after joining two "
                    "files. Give each its own, in its annotations too."
                )
            seen.add(_key(entry.get("id")))
    return content


def _key(value: Any) -> str:
    """Make 7, 7.0 and "7" one id."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _categories(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    return sorted(content["categories"], key=lambda c: (isinstance(c["id"], str), c["id"]))


def _flip_pairs(categories: list[dict[str, Any]], points: int) -> list[Any] | None:
    """Pair left and right keypoints by their names. None unless all categories agree."""
    found = set()
    for names in ([n.lower() for n in c["keypoints"]] for c in categories if c.get("keypoints")):
        rights = [_LEFT.sub(lambda left: "right" if left[0] == "left" else "r", n) for n in names]
        pairs = [(n, names.index(right)) for n, right in enumerate(rights) if right in names]
        found.add(tuple(pair for pair in pairs if pair[0] != pair[1]))
    if not found and points == 17:
        found.add(tuple(_PERSON))
    return list(map(list, found.pop())) if len(found) == 1 else None


class _Samples:
    """The photos of one file of annotations, each with its objects."""

    def __init__(self, annotations: _Path, folder: Path, upright: bool) -> None:
        content = _read(annotations)
        self.file, self.folder, self.upright = annotations, folder, upright
        self.images, categories = content["images"], _categories(content)
        self.labels = {_key(c["id"]): label for label, c in enumerate(categories, 1)}
        self.objects: dict[str, list[Any]] = {_key(image["id"]): [] for image in self.images}
        self.points = 0
        for number, entry in enumerate(content.get("annotations") or []):
            where = f"{annotations}: annotations[{number}], with the id {entry.get('id')!r},"
            image, category = _key(entry["image_id"]), _key(entry["category_id"])
            if image not in self.objects or category not in self.labels:
                raise sp.DataError(
                    f"{where} is of an image or a category that the file does not list. Add that, "
                    "or remove the annotation."
                )
            box, points = _numbers(entry["bbox"]), _numbers(entry.get("keypoints") or [])
            if box is None or len(box) != 4 or min(box[2:]) < 0:
                raise sp.DataError(
                    f"{where} has the bbox {entry['bbox']!r:.80}. It must be [x, y, width, "
                    "height], with no negative side. Correct it, or remove the annotation."
                )
            if points is None or len(points) % 3:
                raise sp.DataError(
                    f"{where} must have x, y and a visibility for each of its keypoints"
                )
            self.points = max(self.points, len(points) // 3)
            self.objects[image].append(entry)
        self.flip_pairs = _flip_pairs(categories, self.points)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        entry = self.images[index]
        objects, (photo, height, width) = self.objects[_key(entry["id"])], self._photo(entry)
        keys = [_key(o["category_id"]) for o in objects]
        ids = [int(key) if key.lstrip("-").isdecimal() else self.labels[key] for key in keys]
        sample = {
            "image": photo,
            "image_id": entry["id"],
            "size": np.array([height, width], np.int64),
            "extent": np.array([0, 0, width, height], np.float32),
            "boxes": np.array([_numbers(o["bbox"]) for o in objects], np.float32).reshape(-1, 4),
            "labels": np.array([self.labels[key] for key in keys], np.int64),
            "category_ids": np.array(ids, np.int64),
            "iscrowd": np.array([o.get("iscrowd") or 0 for o in objects], np.int64),
            "masks": [o.get("segmentation") for o in objects],
        }
        if self.points:
            points = np.zeros((len(objects), 3 * self.points), np.float32)
            for row, given in zip(
                points, (_numbers(o.get("keypoints") or []) for o in objects), strict=True
            ):
                row[: len(given or ())] = given
            sample |= {
                "keypoints": points.reshape(-1, self.points, 3),
                "flip_pairs": self.flip_pairs,
            }
        return sample

    def _photo(self, entry: Mapping[str, Any]) -> tuple[bytes, int, int]:
        """Return a file whose stored pixels are those that were annotated, and its size."""
        path = self.folder / entry["file_name"].replace("\\", "/")
        data, given = (
            path.read_bytes(),
            _numbers([entry.get("width") or 0, entry.get("height") or 0]),
        )
        with Image.open(path) as image:  # which turns a TIFF upright by itself
            turn = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
            stored = list(image.size)
        upright = stored[::-1] if turn in range(5, 9) else stored
        if given not in ([0, 0], stored, upright):
            raise sp.DataError(
                f"{path} is {stored[0]} x {stored[1]} pixels, but {self.file} gives it the width "
                f"{entry.get('width')!r} and the height {entry.get('height')!r}. Resize the photo, "
                "or correct those."
            )
        tells = stored != upright and given != [0, 0]
        if turn in range(2, 9) and (given == upright if tells else self.upright):
            return sp.Jpeg(quality=95, exif_transpose=True)(data), upright[1], upright[0]
        return data, stored[1], stored[0]


def _numbers(values: Any) -> list[float] | None:
    """Convert a list of finite numbers, or of their texts. None for anything else."""
    try:
        numbers = list(map(float, values)) if isinstance(values, list) else None
    except (TypeError, ValueError):
        return None
    return numbers if numbers is not None and math.isfinite(sum(numbers)) else None
