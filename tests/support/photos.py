"""Made-up photos, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image


def photo(height, width, seed=0):
    """Detail at every scale, more of it in brightness than in colour, as in a real photo."""
    rng = np.random.default_rng(seed)
    total = np.full((height, width, 3), 128.0)
    for grain, brightness, colour in [(64, 30, 25), (16, 18, 6), (4, 12, 1), (1, 7, 0)]:
        shape = (height // grain + 2, width // grain + 2)
        layers = rng.normal(0, brightness, shape) + rng.normal(0, colour, (3, *shape))
        for channel, layer in enumerate(layers.astype(np.float32)):
            total[..., channel] += Image.fromarray(layer).resize((width, height))
    return total.clip(0, 255).astype(np.uint8)


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, format, **options)
    return file.getvalue()


def opened(data):
    """The stored pixels, over white."""
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def turned(pixels, orientation, format="JPEG", **options):
    """A file that shows `pixels` once its EXIF orientation is applied."""
    exif, how = Image.Exif(), Image.Transpose
    exif[0x0112] = orientation
    undo = [how.FLIP_LEFT_RIGHT, how.ROTATE_180, how.FLIP_TOP_BOTTOM, how.TRANSPOSE]
    undo += [how.ROTATE_90, how.TRANSVERSE, how.ROTATE_270]
    image = Image.fromarray(pixels)
    image = image.transpose(undo[orientation - 2]) if orientation > 1 else image
    return saved(image, format, exif=exif, **options)


def cropped_by_pillow(decoder, data, key):
    image = opened(data)
    top, left, height, width = decoder.box(image.height, image.width, key)
    image = image.crop((left, top, left + width, top + height))
    pixels = np.asarray(image.resize(decoder.shape[::-1], Image.Resampling.BILINEAR))
    return pixels[:, ::-1] if decoder.flips(key) else pixels


def psnr(ours, theirs):
    assert ours.shape == theirs.shape
    return 10 * np.log10(255**2 / max(np.mean((ours.astype(float) - theirs) ** 2), 1e-6))
