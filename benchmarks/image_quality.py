"""How close the image decoders come to Pillow's decode and antialiased resize.

python -m benchmarks.image_quality FOLDER_OF_PHOTOS [--timm resnet18.a1_in1k]
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from shardpipes._util.arrays import Bytes
from shardpipes.codecs import (
    CenterCrop,
    ImageDecoder,
    Jpeg,
    Pixels,
    RandomResizedCrop,
    Resize,
    is_image,
)

MEDIAN_FLOOR, FIFTH_PERCENTILE_FLOOR = 38, 33
LEAST_AGREEMENT = 248 / 250
DECODERS = [
    RandomResizedCrop(224, flip=True),
    RandomResizedCrop(160, flip=True),
    RandomResizedCrop(64, flip=True),
    RandomResizedCrop(384, flip=True),
    RandomResizedCrop(224, flip=True, interpolation="bicubic"),
    Resize((224, 224)),
    CenterCrop(224, resize=256),
]


def psnr(ours: Bytes, theirs: Bytes) -> float:
    """In dB; 99 for equal images."""
    error = np.mean(np.square(ours.astype(np.float32) - theirs))
    return min(99.0, float(10 * np.log10(255**2 / max(error, 1e-9))))


def by_pillow(decoder: ImageDecoder, image: Image.Image, key: int) -> Bytes:
    assert decoder.shape is not None
    height, width = decoder.shape
    how = Image.Resampling[getattr(decoder, "interpolation").upper()]  # noqa: B009
    if isinstance(decoder, CenterCrop):
        assert isinstance(decoder.resize, int)
        w, h = (decoder.resize * side // min(image.size) for side in image.size)
        top, left = round((h - height) / 2), round((w - width) / 2)
        resized = np.asarray(image.resize((w, h), how))
        return resized[top : top + height, left : left + width]
    flip = False
    if isinstance(decoder, RandomResizedCrop):
        top, left, h, w = decoder.box(image.height, image.width, key)
        image, flip = image.crop((left, top, left + w, top + h)), decoder.flips(key)
    pixels = np.asarray(image.resize((width, height), how))
    return pixels[:, ::-1] if flip else pixels


def scores(files: list[bytes], crops: int) -> dict[ImageDecoder, list[float]]:
    found: dict[ImageDecoder, list[float]] = {decoder: [] for decoder in DECODERS}
    for number, file in enumerate(files):
        image = Image.open(io.BytesIO(file)).convert("RGB")
        for decoder, values in found.items():
            first = number * crops
            for key in range(first, first + (crops if hasattr(decoder, "box") else 1)):
                values.append(psnr(decoder.decode(file, key), by_pillow(decoder, image, key)))
    return found


def agreeing_predictions(files: list[bytes], name: str) -> int:
    """On how many photos a pretrained model predicts the same from timm's crop and from ours."""
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    transform, size = timm.data.create_transform(**config), config["input_size"][-1]
    crop = CenterCrop(size, int(size / config["crop_pct"]), interpolation=config["interpolation"])
    normalize, count = transform.transforms[-1], 0
    with torch.inference_mode():
        for file in files:
            theirs = transform(Image.open(io.BytesIO(file)).convert("RGB"))
            first, second = model(torch.stack([theirs, normalize(crop(file) / 255)])).argmax(1)
            count += int(first == second)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=250, help="use at most this many")
    parser.add_argument("--crops", type=int, default=4, help="random crops of each photo")
    parser.add_argument("--timm", metavar="MODEL", help="compare this model's predictions instead")
    options = parser.parse_args()
    paths = sorted(p for p in options.folder.rglob("*.*") if p.is_file() and is_image(p.name))
    if not paths:
        parser.error(f"no images under {options.folder}")
    untouched = [path.read_bytes() for path in paths[: options.photos]]
    if options.timm:
        count = agreeing_predictions(untouched, options.timm)
        print(f"{options.timm} predicts the same for {count} of {len(untouched)} photos.")
        raise SystemExit(count < LEAST_AGREEMENT * len(untouched))
    forms = {
        "`Jpeg(90, 500)`": list(map(Jpeg(quality=90, max_side=500), untouched)),
        "untouched": untouched,
        "`Pixels(256)`": list(map(Pixels(256), untouched)),
    }

    print("| Decoder | Photos | Median dB | 5th percentile | Worst |\n|" + " --- |" * 5)
    passed = True
    for name, files in forms.items():
        for decoder, values in scores(files, options.crops).items():
            median, fifth, worst = np.percentile(values, [50, 5, 0])
            print(f"| `{decoder}` | {name} | {median:.1f} | {fifth:.1f} | {worst:.1f} |")
            passed &= median >= MEDIAN_FLOOR and fifth >= FIFTH_PERCENTILE_FLOOR
    if not passed:
        raise SystemExit(f"Below {MEDIAN_FLOOR} dB (median) or {FIFTH_PERCENTILE_FLOOR} dB (5th).")


if __name__ == "__main__":
    main()
