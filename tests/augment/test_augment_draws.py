"""The distributions of the parameters, against torchvision's and timm's."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support.distributions import assert_alike, assert_as_often
from support.photos import photo

import shardpipes as sp
from shardpipes import augment as A

v2 = pytest.importorskip("torchvision.transforms.v2")

COUNT, HEIGHT, WIDTH = 1500, 60, 80
IMAGE = torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8)
WHITE = np.full((HEIGHT, WIDTH, 3), 255, np.uint8)
COLOURS = np.array([[[110, 60, 30], [20, 50, 100], [70, 90, 40]]], np.uint8)


@pytest.fixture(autouse=True)
def seeds():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def drawn(pixels, *operations, count=COUNT):
    decoder = sp.FullImage().then(*operations)
    return np.array([decoder.decode(pixels, key) for key in range(count)])


def applied(pixels, *operations):
    """For operations with fixed parameters, whose pixels test_augment_pixels.py checks."""
    return sp.FullImage().then(*operations).decode(pixels, 0)


def parameters(transform):
    make = getattr(transform, "make_params", None) or transform._get_params
    return [make([IMAGE]) for _ in range(COUNT)]


def test_draws_never_change():
    """Between them, these take uniform and normal numbers, chances and choices."""
    operations = A.ColorJitter(0.9, p=0.5), A.RandAugment("rand-m5-mstd3-t3a")
    expected = [63.3, 109.8, 116.7, 28.2, 65.3, 12.4, 63.3, 68.3]
    assert drawn(COLOURS, *operations, count=8).mean((1, 2, 3)) == pytest.approx(expected, abs=1)


def test_draws_of_neighbouring_keys_are_uniform_and_unrelated():
    def shares(*operations):
        return drawn(WHITE[:1, :1], *operations, count=5001)[:, 0, 0, 0] / 255

    dim = A.ColorJitter(brightness=(0, 1))
    first, of_the_next_operation = shares(dim), shares(A.ColorJitter(), dim)
    # A contrast does nothing to one grey pixel, but in half of the orders it draws first.
    later = shares(A.ColorJitter(brightness=(0, 1), contrast=(1, 2)))
    is_later = first != later
    assert is_later.mean() == pytest.approx(0.5, abs=0.03)
    values = np.transpose([first[:-1], of_the_next_operation[:-1], first[1:]])
    for column in [*values.T, later[is_later]]:
        assert stats.kstest(column, "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(values.T) - np.eye(3)).max() < 0.05
    assert abs(np.corrcoef(first[is_later], later[is_later])[0, 1]) < 0.05


JITTER = {"brightness": 1.2, "contrast": 0.4, "saturation": (0.5, 0.9), "hue": 0.1}


@pytest.mark.parametrize("name", JITTER)
def test_jitter(name):
    factors = [p[f"{name}_factor"] for p in parameters(v2.ColorJitter(**JITTER))]
    theirs = [applied(COLOURS, A.ColorJitter(**{name: (x, x)})) for x in factors]
    ours = drawn(COLOURS, A.ColorJitter(**{name: JITTER[name]}))
    assert_alike(ours[:, 0, 0], np.array(theirs)[:, 0, 0])


def test_jitters_come_in_any_order():
    values = {"brightness": 1.3, "contrast": 0.7, "saturation": 1.2, "hue": -0.08}
    ranges, pixels = {name: (x, x) for name, x in values.items()}, photo(16, 16)
    steps = [A.ColorJitter(**{name: pair}) for name, pair in ranges.items()]
    orders = [tuple(p["fn_idx"].tolist()) for p in parameters(v2.ColorJitter(**ranges))]
    results = {o: applied(pixels, *(steps[i] for i in o)).tobytes() for o in set(orders)}
    assert len(set(results.values())) == 24
    ours = [result.tobytes() for result in drawn(pixels, A.ColorJitter(**ranges))]
    assert_as_often(ours, map(results.get, orders))


def test_blur():
    edge = np.zeros((9, 12, 3), np.uint8)
    edge[:, 6:] = 255
    sigmas = [p["sigma"][0] for p in parameters(v2.GaussianBlur(9))]
    theirs = np.array([applied(edge, A.GaussianBlur(9, sigma)) for sigma in sigmas])
    assert_alike(drawn(edge, A.GaussianBlur(9))[:, 4, 4:6, 0], theirs[:, 4, 4:6, 0])


def warp_of(places):
    """The angle, move, scale and shears that made this of an image of its own coordinates."""
    y, x = np.nonzero(places[::3, ::3, 2])
    targets = np.transpose([3 * x - WIDTH / 2, 3 * y - HEIGHT / 2, np.ones(len(x))])
    sources = places[3 * y, 3 * x, :2] - (WIDTH / 2, HEIGHT / 2)
    fit = np.linalg.lstsq(targets, sources, rcond=None)[0]
    matrix = np.linalg.inv(fit[:2].T)
    area = np.linalg.det(matrix)
    shape = matrix.T @ matrix / area
    return np.arctan2(matrix[1, 0], matrix[0, 0]), *matrix @ fit[2], area, *shape[0]


@pytest.mark.parametrize("shear", [10, (0, 5, -20, 30)])
def test_affine(shear):
    places = np.dstack([*np.indices((HEIGHT, WIDTH), np.uint8)[::-1], WHITE[..., 0]])
    arguments, image = ((-10, 40), (0.1, 0.3), (0.5, 2), shear), Image.fromarray(places)
    transform = v2.RandomAffine(*arguments)
    theirs = [warp_of(np.asarray(transform(image))) for _ in range(COUNT)]
    assert_alike([*map(warp_of, drawn(places, A.RandomAffine(*arguments)))], theirs)


@pytest.mark.parametrize("arguments", [{}, {"scale": (0.7, 1), "ratio": (0.5, 4)}])
def test_erasing(arguments):
    holes = drawn(WHITE, A.RandomErasing(1, **arguments))[..., 0] == 0
    sides = [(hole.any(1), hole.any(0)) for hole in holes if hole.any()]
    ours = [[down.argmax(), across.argmax(), down.sum(), across.sum()] for down, across in sides]
    theirs = [p for p in parameters(v2.RandomErasing(**arguments)) if p["v"] is not None]
    assert_alike(ours, [[p[name] for name in "ijhw"] for p in theirs])
    assert len(ours) == pytest.approx(len(theirs), abs=90)


def effects(results, pixels):
    """A few numbers for each result, which between them notice every operation."""
    images = np.array(results, float)
    change = np.abs(images - pixels)
    measures = [images[..., 0], change, change[:, :6], change[:, :, -6:], images == 0]
    return np.transpose([m.mean(tuple(range(1, m.ndim))) for m in measures])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("RandAugment", ()), ("RandAugment", (3, 20)), ("TrivialAugmentWide", ())],
)
def test_torchvisions_policies(name, arguments):
    pixels, policy = photo(HEIGHT, WIDTH), getattr(v2, name)(*arguments)
    ours = drawn(pixels, getattr(A, name)(*arguments))
    theirs = [np.asarray(policy(Image.fromarray(pixels))) for _ in range(COUNT)]
    # The noise hides differences of rounding, which would set whole groups of results apart.
    noise = np.random.default_rng(0).normal(0, (2, 2, 2, 2, 0.01), (2, COUNT, 5))
    assert_alike(effects(ours, pixels) + noise[0], effects(theirs, pixels) + noise[1])


def test_timms_warps_take_either_smooth_filter_and_either_direction():
    pixels = photo(21, 25)  # so that no move is by whole pixels
    ours, bilinear, bicubic = (
        drawn(pixels, A.RandAugment("rand-n1-p1", interpolation=how), count=3000).reshape(3000, -1)
        for how in (None, "bilinear", "bicubic")
    )
    is_warp = (bilinear != bicubic).any(1)
    is_bicubic = (ours == bicubic).all(1)[is_warp]
    assert is_bicubic.mean() == pytest.approx(0.5, abs=0.06)
    assert (is_bicubic | (ours == bilinear).all(1)[is_warp]).all()
    assert len({result.tobytes() for result in bilinear[is_warp]}) == 10
    assert (ours == 255 - pixels.ravel()).all(1).any()


def test_timms_magnitudes_are_normal():
    # Inverting all values from a threshold on tells that threshold: 25.6 times the magnitude.
    ramp = np.arange(256, dtype=np.uint8)[None]
    results = drawn(ramp, A.RandAugment("rand-n1-p1-m5-mstd1-t3a"), count=5000)[:, 0, :, 0]
    counts = (results != ramp).sum(1)[results[:, -1] == 0]
    assert len(counts) > 1500 and stats.kstest((counts + 0.5) / 25.6 - 5, "norm").pvalue > 1e-3
