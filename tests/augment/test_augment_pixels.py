"""Each operation against torchvision's or timm's on Pillow images, at equal parameters."""

import functools
import random

import numpy as np
import pytest
from PIL import Image
from support.photos import photo, psnr

import shardpipes as sp
from shardpipes import augment as A

v2 = pytest.importorskip("torchvision.transforms.v2")
F = v2.functional

# The last is large enough to be worked on in several bands.
PHOTOS = [photo(97, 120, 0), photo(120, 96, 1) // 2 + 40, photo(400, 450, 2)]
TABLES = {"Identity", "Invert", "Brightness", "Contrast", "AutoContrast", "Equalize"}
TABLES |= {"Posterize", "Solarize", "SolarizeAdd"}
FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3}
# Different operations give it different results. One channel has all values, and two have not.
PROBE = np.random.default_rng(0).integers((0, 30, 70), (256, 200, 240), (36, 40, 3)).astype("u1")


@functools.cache
def outcomes(operation, count):
    """Keys for all that an operation may draw, and what each makes of the probe."""
    decoder = sp.FullImage().then(operation)
    keys = {decoder.decode(PROBE, key).tobytes(): key for key in range(count)}
    return [*keys.values()], np.array([np.frombuffer(result, np.uint8) for result in keys])


def key_for(operation, theirs, count=300):
    """The key with which an operation comes nearest to `theirs`."""
    keys, results = outcomes(operation, count)
    wanted = np.asarray(theirs(Image.fromarray(PROBE))).ravel()
    return keys[(np.maximum(results, wanted) - np.minimum(results, wanted)).sum(1, "u4").argmin()]


@functools.cache
def rand_key(name, sign=1):
    """A key with which `RandAugment` draws this operation first, whatever its arguments are."""
    return key_for(A.RandAugment(1, 15), torchvisions(v2.RandAugment(), name, sign, 15))


@functools.cache
def trivial_key(name, sign, magnitude, bins=31):
    theirs = torchvisions(v2.TrivialAugmentWide(bins), name, sign, magnitude)
    return key_for(A.TrivialAugmentWide(bins), theirs, 200 * bins)


def check(operation, theirs, key=0, exact=False, photos=PHOTOS):
    scores = []
    for pixels in photos:
        pixels = np.atleast_3d(pixels)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        expected = np.atleast_3d(theirs(image))
        decoder = sp.FullImage(mode="L" if pixels.shape[2] == 1 else "RGB").then(operation)
        ours = decoder.decode(pixels, key)
        assert not exact or np.array_equal(ours, expected)
        scores.append(psnr(ours, expected))
    assert np.median(scores) >= 38 and min(scores) >= 30, scores


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("factor", [0, 0.3, 0.6, 0.97, 1.4, 2.5])
def test_jitter_factors(name, factor):
    ours, theirs = A.ColorJitter(**{name: (factor, factor)}), getattr(F, f"adjust_{name}")
    check(ours, lambda image: theirs(image, factor), exact=name != "saturation")


@pytest.mark.parametrize("turn", [-0.5, -0.3, -0.1, -0.003, 0.02, 0.1, 0.25, 0.5])
def test_hue(turn):
    check(A.ColorJitter(hue=(turn, turn)), lambda image: F.adjust_hue(image, turn))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 3, 2), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_whole_jitter(order):
    values = {"brightness": 1.3, "contrast": 0.7, "saturation": 1.2, "hue": -0.08}
    ours = A.ColorJitter(**{name: (value, value) for name, value in values.items()})
    params = {"fn_idx": order} | {f"{name}_factor": value for name, value in values.items()}
    theirs = functools.partial(v2.ColorJitter().transform, params=params)
    check(ours, theirs, key_for(ours, theirs))


def test_grayscale():
    check(A.RandomGrayscale(1), v2.RandomGrayscale(1))


@pytest.mark.parametrize("threshold", [0, 1, 127.5, 128, 255])
def test_solarize(threshold):
    check(A.RandomSolarize(threshold, 1), v2.RandomSolarize(threshold, 1), exact=True)


@pytest.mark.parametrize("size", [1, 3, (9, 3), 23])
@pytest.mark.parametrize("sigma", [0.1, 0.45, 1, 2])
def test_blur(size, sigma):
    for pixels in PHOTOS[:2] if size == 23 else PHOTOS:
        ours = sp.FullImage().then(A.GaussianBlur(size, sigma)).decode(pixels)
        theirs = np.asarray(v2.GaussianBlur(size, sigma)(Image.fromarray(pixels)))
        assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"degrees": (17, 17)},
        {"degrees": (-100, -100), "scale": (0.73, 0.73), "fill": (10, 200, 30)},
        {"degrees": (8, 8), "scale": (1.3, 1.3), "shear": (12, 12, -21, -21), "fill": 128},
        {"degrees": (30, 30), "shear": (-9, -9), "center": (20, 70)},
    ],
)
def test_affine(arguments, interpolation):
    theirs = v2.RandomAffine(**arguments, interpolation=v2.InterpolationMode(interpolation))
    check(A.RandomAffine(**arguments, interpolation=interpolation), theirs)


def torchvisions(policy, name, sign, magnitude):
    def apply(image):
        magnitudes, signed = policy._AUGMENTATION_SPACE[name]
        values = magnitudes(policy.num_magnitude_bins, image.height, image.width)
        value = 0 if values is None else float(values[magnitude]) * (sign if signed else 1)
        return policy._apply_image_or_video_transform(
            image, name, value, policy.interpolation, policy._fill
        )

    return apply


@pytest.mark.parametrize("name", v2.RandAugment._AUGMENTATION_SPACE)
@pytest.mark.parametrize("interpolation", FILTERS)
def test_torchvisions_policies(name, interpolation):
    options = {"interpolation": v2.InterpolationMode(interpolation), "fill": (9, 99, 199)}
    exact = name in TABLES or name.startswith("Translate")
    for sign, magnitude in [(1, 9), (-1, 9), (1, 23), (-1, 30)]:
        theirs = torchvisions(v2.RandAugment(**options), name, sign, magnitude)
        check(A.RandAugment(1, magnitude, **options), theirs, rand_key(name, sign), exact)
        theirs = torchvisions(v2.TrivialAugmentWide(**options), name, sign, magnitude)
        key = trivial_key(name, sign, magnitude)
        check(A.TrivialAugmentWide(**options), theirs, key, exact, PHOTOS[:2])


@pytest.mark.parametrize("name", ["Solarize", "Posterize", "TranslateX", "Brightness"])
@pytest.mark.parametrize("bins", [2, 10, 31])
def test_every_magnitude_is_rounded_as_torchvision_rounds(name, bins):
    ramp = [np.arange(256, dtype=np.uint8)[None]]
    for magnitude in range(bins):
        theirs = torchvisions(v2.RandAugment(1, magnitude, bins), name, 1, magnitude)
        check(A.RandAugment(1, magnitude, bins), theirs, rand_key(name), True, ramp)
        theirs = torchvisions(v2.TrivialAugmentWide(bins), name, 1, magnitude)
        check(A.TrivialAugmentWide(bins), theirs, trivial_key(name, 1, magnitude, bins), True, ramp)


@pytest.mark.parametrize("name", v2.RandAugment._AUGMENTATION_SPACE)
def test_gray_images(name):
    theirs = torchvisions(v2.RandAugment(fill=77), name, -1, 17)
    gray = [pixels[..., 1] for pixels in PHOTOS]
    check(A.RandAugment(1, 17, fill=77), theirs, rand_key(name, -1), name in TABLES, gray)


@pytest.mark.parametrize("name", ["AutoContrast", "Equalize", "Sharpness", "Contrast"])
def test_flat_and_tiny_images(name):
    odd = [np.full((40, 40, 3), (0, 90, 255), np.uint8), photo(1, 1), photo(2, 9), photo(15, 15)]
    theirs = torchvisions(v2.RandAugment(), name, 1, 9)
    check(A.RandAugment(1), theirs, rand_key(name), name in TABLES, odd)


@pytest.mark.parametrize(
    ("text", "interpolation"),
    [
        ("rand-m9-inc1", "bicubic"),
        ("rand-m7", "bilinear"),
        ("rand-m13-mmax15-inc1", "nearest"),
        ("rand-m10-t3a", "bilinear"),
        ("rand-m3-t3a", "bilinear"),
    ],
)
def test_timms_operations(text, interpolation, monkeypatch):
    auto_augment = pytest.importorskip("timm.data.auto_augment")
    text += "-n1-p1"
    options = {"img_mean": (124, 116, 104), "interpolation": FILTERS[interpolation]}
    for theirs in auto_augment.rand_augment_transform(text, options).ops:
        name = theirs.name.removesuffix("Increasing").removesuffix("Rel")
        for sign in (1, -1):
            monkeypatch.setattr(random, "random", lambda sign=sign: float(sign < 0))
            ours = A.RandAugment(text, interpolation=interpolation)
            check(ours, theirs, key_for(ours, theirs), name in TABLES)
