"""ImageNet, and other photos in class folders. Batches hold `image` and `label`."""

import json
import mimetypes
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

import shardpipes as sp
from shardpipes import augment as A
from shardpipes.writing import Written

__all__ = ["batch_operations", "normalize", "prepare", "train", "val"]

_Preset = Literal["basic", "randaugment", "timm", "torchvision"]
_Size = int | tuple[int, int]

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WORD = re.compile(r'[^\s,;|"\ufeff\u200b\x1a]+')
_WNID = re.compile(r"n\d{8}")
_LABEL = re.compile(rf"{_WNID.pattern}|\d{{1,9}}")


class _Settings(NamedTuple):
    operations: tuple[Any, ...] = ()
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    train_size: int = 224
    val_resize: int = 256
    mixup_alpha: float | None = None


_PRESETS = {
    "basic": _Settings(),
    "randaugment": _Settings((A.RandAugment(num_ops=2, magnitude=9),)),
    "timm": _Settings(
        (
            A.RandAugment("rand-m9-mstd0.5-inc1", interpolation="bicubic"),
            A.RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), value="random"),
        ),
        interpolation="bicubic",
        mixup_alpha=0.8,
    ),
    "torchvision": _Settings(
        # It erases with zeros after normalizing, which is the mean colour.
        (
            A.TrivialAugmentWide(interpolation="bilinear"),
            A.RandomErasing(0.1, value=(124, 116, 104)),
        ),
        train_size=176,
        val_resize=232,
        mixup_alpha=0.2,
    ),
}


def _settings(preset: _Preset) -> _Settings:
    if preset not in list(_PRESETS):
        raise sp.UsageError(f"preset must be one of {list(_PRESETS)}, not {preset!r}")
    return _PRESETS[preset]


def train(
    source: Any, batch_size: int, *, size: _Size | None = None, preset: _Preset = "basic"
) -> sp.Pipe:
    """Random resized crops, half of them mirrored, and then the operations of `preset`.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The samples in a batch of one rank.
        size: (height, width), or an int for a square. By default 224, or 176 for "torchvision".
        preset: "timm" and "torchvision" also mix batches: pass `batch_operations` to the loader.

    >>> from shardpipes.recipes import imagenet
    >>> imagenet.train("data", 1, size=32, preset="randaugment").peek()["image"].shape
    torch.Size([1, 3, 32, 32])
    """
    settings = _settings(preset)
    size = settings.train_size if size is None else size
    crop = sp.RandomResizedCrop(size, flip=True, interpolation=settings.interpolation)
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_paged()
        .shuffle(50_000)
        .decode({"image": crop.then(*settings.operations)})
        .batch(batch_size, drop_last=True)
    )


def val(source: Any, batch_size: int, *, size: _Size = 224, preset: _Preset = "basic") -> sp.Pipe:
    """The middle 224 of 256 pixels (of 232 for "torchvision"), or that share at another `size`.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The samples in a batch of one rank.
        size: (height, width), or an int for a square.
        preset: That of `train`. It decides the resizing.

    >>> from shardpipes.recipes import imagenet
    >>> imagenet.val("data", 1).peek()["image"].shape
    torch.Size([1, 3, 224, 224])
    """
    settings = _settings(preset)
    resize = max(sp.CenterCrop(size).shape) * settings.val_resize // 224
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged()
        .decode({"image": sp.CenterCrop(size, resize, interpolation=settings.interpolation)})
        .batch(batch_size)
    )


def batch_operations(
    preset: _Preset = "basic", *, num_classes: int = 1000, dtype: torch.dtype | None = None
) -> list[Any]:
    """For `loader(then=)`: normalize to `dtype`, and mix if `preset` does. Validate with "basic".

    Mixed labels are probabilities, and already smoothed by 0.1.

    Args:
        preset: That of `train`.
        num_classes: The length of a mixed label.
        dtype: The type of the images. By default float32.

    >>> from shardpipes.recipes import imagenet
    >>> [type(operation).__name__ for operation in imagenet.batch_operations("timm")]
    ['Normalize', 'RandomChoice']
    """
    operations: list[Any] = [A.Normalize(_MEAN, _STD, dtype=dtype)]
    if alpha := _settings(preset).mixup_alpha:
        labels: dict[str, Any] = {"num_classes": num_classes, "label_smoothing": 0.1}
        operations.append(A.RandomChoice([A.MixUp(alpha=alpha, **labels), A.CutMix(**labels)]))
    return operations


def normalize(images: torch.Tensor) -> torch.Tensor:
    """Apply `augment.Normalize` with ImageNet's statistics, as `batch_operations` does.

    Args:
        images: A batch of shape (B, 3, H, W), with values from 0 to 255.

    >>> from shardpipes.recipes import imagenet
    >>> import torch
    >>> imagenet.normalize(torch.zeros(1, 3, 1, 1, dtype=torch.uint8)).flatten()
    tensor([-2.1179, -2.0357, -1.8044])
    """
    images = images if images.dtype == torch.uint8 else images / 255
    normalized: torch.Tensor = A.Normalize(_MEAN, _STD)(images)
    return normalized


def prepare(
    source: str | Path,
    out_dir: str | Path,
    *,
    labels: str | Path | None = None,
    max_side: int | None = None,
    **options: Any,
) -> Written:
    """Convert one split. A label is the place of its class among the sorted class names.

    Args:
        source: A folder of class folders, or with `labels` the flat validation folder.
        out_dir: The folder to write.
        labels: Kaggle's LOC_val_solution.csv, Caffe's val.txt, a WordNet id a line, or the
            devkit's ILSVRC2012_validation_ground_truth.txt with its meta.mat beside it.
        max_side: Shrink photos to this and store them for fast crops. By default files stay as
            they are, as comparable validation scores need.
        options: For `write_paged`, such as `workers` and `overwrite`.

    >>> from shardpipes.recipes import imagenet
    >>> import os, PIL.Image
    >>> os.makedirs("photos/cat")
    >>> PIL.Image.new("RGB", (64, 48)).save("photos/cat/1.jpg")
    >>> _ = imagenet.prepare("photos", "data")
    """
    samples = sp.image_folder(source) if labels is None else _labelled(Path(source), Path(labels))
    encode = None if max_side is None else {"image": sp.Jpeg(quality=90, max_side=max_side)}
    return sp.write_paged(samples, out_dir, encode=encode, types={"image": "image"}, **options)


def _labelled(folder: Path, labels: Path) -> sp.Pipe:
    images = sorted(folder.glob("[!.]*.[jJ][pP]*[gG]"))
    if not images:
        raise sp.DataError(f"there are no JPEGs in {folder}; with labels, it must hold them itself")
    for other in sorted(set(folder.glob("[!.]*")) - set(images)):
        if (mimetypes.guess_type(other.name)[0] or "").startswith("image/"):
            raise sp.DataError(f"{other} is no JPEG, and would be left out. Convert or move it.")
    rows = _words(labels)
    classes = _by_name(rows, images, labels) or _in_order(rows, images, labels)
    # The file may list more classes than the folder holds, and they all have a place.
    known = {*classes, *(cell for row in rows.values() for cell in row)}
    places = {name: n for n, name in enumerate(sorted(filter(_WNID.fullmatch, known)))}
    if not places and any(not cell.strip("0") for cell in known):
        places = {name: int(name) for name in classes}
    if not places.keys() >= set(classes):
        raise sp.DataError(f"{labels} must give WordNet ids, or file names with labels from 0 on")
    samples = [{"image": i, "label": places[c]} for i, c in zip(images, classes, strict=True)]
    return sp.from_iterable(samples).map(Path.read_bytes, field="image")


def _words(labels: Path) -> dict[int, list[str]]:
    """Split each line that is not blank, whatever its delimiter, quotes and encoding."""
    if not labels.is_file():
        raise sp.DataError(f"{labels}: No such file")
    data = labels.read_bytes()
    text = data.decode(json.detect_encoding(data), "replace").lower()  # ids are ASCII
    lines = enumerate(re.split(r"\r*\n|\r", text), 1)
    return {number: words for number, line in lines if (words := _WORD.findall(line))}


def _by_name(rows: dict[int, list[str]], images: list[Path], labels: Path) -> list[str]:
    """Each image's class, if rows name images."""
    stems = [image.stem.lower() for image in images]
    found = dict.fromkeys(stems, "")
    for line, row in rows.items():
        name = next((cell for cell in row if _stem(cell) in found), None)
        if name is None or len(row) == 1:
            continue
        rest = row[: row.index(name)] + row[row.index(name) + 1 :]
        label = next(filter(_WNID.fullmatch, rest), " ".join(rest))
        if not _LABEL.fullmatch(label):
            raise sp.DataError(f"{labels}, line {line}: {label!r} is no WordNet id or number")
        if found[_stem(name)] not in ("", label):
            raise sp.DataError(f"{labels}, line {line}: this image has another label further up")
        found[_stem(name)] = label
    classes = [found[stem] for stem in stems]
    if not any(classes):
        return []
    if not all(classes):
        raise sp.DataError(f"{labels} has no label for {images[classes.index('')]}")
    return classes


def _stem(name: str) -> str:
    return re.sub(r".*[/\\]|\.jpe?g$", "", name)


def _in_order(rows: dict[int, list[str]], images: list[Path], labels: Path) -> list[str]:
    unused = {n: row for n, row in rows.items() if not _LABEL.fullmatch(" ".join(row))}
    classes = [row[0] for line, row in rows.items() if line not in unused]
    if len(classes) != len(images):
        raise sp.DataError(
            f"{labels} has {len(classes)} labels for {len(images)} JPEGs. It must "
            "give a WordNet id or a number on each line, alone or after a name such as "
            f"{images[0].name}."
        )
    if all(map(str.isdecimal, classes)):
        return _from_devkit(list(map(int, classes)), labels)
    return classes


def _from_devkit(ids: list[int], labels: Path) -> list[str]:
    """Convert the devkit's ids to labels. It orders classes differently, so id - 1 is wrong."""
    if not (meta := labels.with_name("meta.mat")).is_file():
        raise sp.DataError(f"{labels} holds the devkit's own ids; put its meta.mat beside it")
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise ImportError(f"reading {meta} needs scipy: pip install scipy") from error
    synsets = loadmat(meta, squeeze_me=True)["synsets"]
    names = dict(zip(synsets["ILSVRC2012_ID"], synsets["WNID"], strict=True))
    if unknown := set(ids) - names.keys():
        raise sp.DataError(f"{labels} has the id {min(unknown)}, which {meta} lacks")
    return [names[number] for number in ids]
