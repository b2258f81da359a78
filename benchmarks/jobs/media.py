"""Short audio, small images, large crops and normalising."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import shardpipes as sp

from .job import Contenders, Inputs, job, map_style, shuffled

BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def files(inputs: Inputs, ending: str, save: Callable[[Path, np.random.Generator], Any]) -> Path:
    """A folder of files that are named by their labels, with a list of them."""

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        for n in range(inputs.count):
            save(folder / f"{n}.{ending}", rng)
        rows = (f"{n}.{ending},{n}\n" for n in range(inputs.count))
        (folder / "list.csv").write_text("file,label\n" + "".join(rows))

    return inputs.kept(ending, write)


def packed(inputs: Inputs, folder: Path, ending: str) -> Path:
    """The same files, untouched, in paged shards."""
    samples = (
        {ending: (folder / f"{n}.{ending}").read_bytes(), "label": n} for n in range(inputs.count)
    )
    return inputs.kept(f"{ending}-paged", lambda out: sp.write_paged(samples, out))


@job(1_000, "soundfile")
def wav(inputs: Inputs) -> Contenders:
    """One second of 16-bit mono at 16 kHz."""
    import soundfile

    folder = files(
        inputs, "wav", lambda path, rng: soundfile.write(path, rng.normal(0, 0.1, 16_000), 16_000)
    )

    def get(n: int) -> dict[str, Any]:
        return {"wav": soundfile.read(f"{folder}/{n}.wav", dtype="float32")[0][None], "label": n}

    ours = shuffled(packed(inputs, folder, "wav")).decode({"wav": sp.Audio(16_000, seconds=1)})
    return Contenders(map_style(inputs.count, get, BATCH), ours.batch(BATCH))


@job(2_000, "Pillow")
def png(inputs: Inputs) -> Contenders:
    """32 by 32 pixels."""
    from torchvision.transforms.v2.functional import pil_to_tensor

    def save(path: Path, rng: np.random.Generator) -> None:
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((32, 32), Image.Resampling.BICUBIC).save(path)

    folder = files(inputs, "png", save)

    def get(n: int) -> dict[str, Any]:
        return {"png": pil_to_tensor(Image.open(f"{folder}/{n}.png").convert("RGB")), "label": n}

    ours = shuffled(packed(inputs, folder, "png")).decode({"png": sp.FullImage()})
    return Contenders(map_style(inputs.count, get, BATCH), ours.batch(BATCH))


def _crops(inputs: Inputs, size: int) -> Contenders:
    """Both sides read photos at quality 90, with a longest side of 500."""
    from torchvision.transforms import v2

    def save(path: Path, rng: np.random.Generator) -> None:
        photo = Image.open(inputs.photos[int(path.stem) % len(inputs.photos)]).convert("RGB")
        photo.thumbnail((500, 500))
        photo.save(path, quality=90)

    def store(folder: Path) -> None:
        photos = (inputs.photos[n % len(inputs.photos)] for n in range(inputs.count))
        samples = [{"image": path.read_bytes(), "label": n} for n, path in enumerate(photos)]
        sp.write_paged(samples, folder, encode={"image": sp.Jpeg(90, max_side=500)})

    own = Inputs(inputs.data / f"photos-{inputs.photos[0].stem}", inputs.count, inputs.photos)
    folder = files(own, "jpg", save)
    crop = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def get(n: int) -> dict[str, Any]:
        return {"image": crop(Image.open(f"{folder}/{n}.jpg").convert("RGB")), "label": n}

    ours = shuffled(own.kept("jpeg", store)).decode(
        {"image": sp.RandomResizedCrop(size, flip=True)}
    )
    return Contenders(map_style(inputs.count, get, BATCH), ours.batch(BATCH))


@job(128, "torchvision")
def crop_224(inputs: Inputs) -> Contenders:
    return _crops(inputs, 224)


@job(128, "torchvision")
def crop_384(inputs: Inputs) -> Contenders:
    return _crops(inputs, 384)


@job(256, "torchvision, on whole batches")
def normalize(inputs: Inputs) -> Contenders:
    """Each side gets uint8 batches in the memory format that its own loader gives."""
    from torchvision.transforms import v2

    planes = torch.randint(0, 256, (BATCH, 3, 224, 224), dtype=torch.uint8)
    pixels = planes.contiguous(memory_format=torch.channels_last)
    labels = torch.arange(inputs.count).split(BATCH)
    theirs = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    ours = sp.from_iterable([{"image": pixels, "label": label} for label in labels])
    return Contenders(
        lambda: ({"image": theirs(planes), "label": label} for label in labels),
        ours.map(sp.augment.Normalize(MEAN, STD)),
    )
