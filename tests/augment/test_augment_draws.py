"""The distributions of the parameters, against torchvision's and timm's."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support.photos import photo

from shardpipes import augment as A
from shardpipes.augment import color, operations, spatial
from shardpipes.codecs.image.operation import Draws, run

v2 = pytest.importorskip("torchvision.transforms.v2")

COUNT, HEIGHT, WIDTH = 1500, 60, 80
IMAGE = torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seeds():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def drawn(operation):
    return [operation._steps(Draws(key, b"test"), HEIGHT, WIDTH) for key in range(COUNT)]


def parameters(transform):
    make = getattr(transform, "make_params", None) or transform._get_params
    return [make([IMAGE]) for _ in range(COUNT)]


def assert_alike(ours, theirs):
    for one, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > 1e-3


def assert_as_often(ours, theirs):
    counts = Counter(ours), Counter(theirs)
    table = [[count[value] for value in counts[0] | counts[1]] for count in counts]
    assert stats.chi2_contingency(table).pvalue > 1e-3


def test_draws_never_change():
    draws = Draws(7, b"label")
    found = draws.key(), draws.uniform(1, 3), draws.below(1000), draws.chance(0.5), draws.normal()
    assert found[:4] == (5181218709515954097, 1.616931836650207, 226, True)
    assert found[4] == pytest.approx(-0.0899161431439832)


def test_draws_of_neighbouring_keys_are_uniform_and_unrelated():
    rows = [(Draws(key, b"a"), Draws(key, b"b"), Draws(key + 1, b"a")) for key in range(5000)]
    values = np.array([[a.uniform(), a.uniform(), b.uniform(), c.uniform()] for a, b, c in rows])
    assert min(stats.kstest(column, "uniform").pvalue for column in values.T) > 1e-3
    assert np.abs(np.corrcoef(values.T) - np.eye(4)).max() < 0.05
    assert stats.kstest([a.normal() for a, _, _ in rows], "norm").pvalue > 1e-3


def test_jitter(monkeypatch):
    monkeypatch.setattr(operations, "_JITTERS", [lambda x, i=i: (i, x) for i in range(4)])
    arguments = 1.2, 0.4, (0.5, 0.9), 0.1
    ours, theirs = drawn(A.ColorJitter(*arguments)), parameters(v2.ColorJitter(*arguments))
    assert_alike([[x for _, x in sorted(s)] for s in ours], [[*p.values()][1:] for p in theirs])
    orders = [tuple(p["fn_idx"].tolist()) for p in theirs]
    assert_as_often([tuple(i for i, _ in steps) for steps in ours], orders)


def test_blur():
    theirs = [p["sigma"][:1] for p in parameters(v2.GaussianBlur(9))]
    assert_alike([[blur.sigma] for (blur,) in drawn(A.GaussianBlur(9))], theirs)


@pytest.mark.parametrize("shear", [10, (0, 5, -20, 30)])
def test_affine(shear, monkeypatch):
    monkeypatch.setattr(spatial, "affine", lambda center, *values: np.hstack(values))
    arguments = (-10, 40), (0.1, 0.3), (0.5, 2), shear
    theirs = [np.hstack([*p.values()]) for p in parameters(v2.RandomAffine(*arguments))]
    assert_alike([warp.matrix for (warp,) in drawn(A.RandomAffine(*arguments))], theirs)


@pytest.mark.parametrize("arguments", [{}, {"scale": (0.7, 1), "ratio": (0.5, 4)}])
def test_erasing(arguments):
    ours = [steps[0].box for steps in drawn(A.RandomErasing(**arguments)) if steps]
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
    ours = [run(steps, pixels.copy()) for steps in drawn(getattr(A, name)(*arguments))]
    theirs = [np.asarray(policy(Image.fromarray(pixels))) for _ in range(COUNT)]
    # The noise hides differences of rounding, which would set whole groups of results apart.
    noise = np.random.default_rng(0).normal(0, (2, 2, 2, 2, 0.01), (2, COUNT, 5))
    assert_alike(effects(ours, pixels) + noise[0], effects(theirs, pixels) + noise[1])


@pytest.mark.parametrize(
    "text",
    [
        "rand-m9-mstd0.5-inc1",
        "rand-m6-n4-mstd101-p0.3",
        "rand-m11-mstd3-mmax12-tweights-n3",
        "rand-t3aw-m5-mstd2",
        "rand-t3a-n1-p1-m5-mstd1",
    ],
)
def test_timms_policies(text, monkeypatch):
    auto_augment = pytest.importorskip("timm.data.auto_augment")
    policy = auto_augment.rand_augment_transform(text)
    for op in policy.ops:
        name = op.name.removesuffix("Increasing").removesuffix("Rel")
        op.level_fn = lambda level, _: (level / 10,)
        op.aug_fn = lambda steps, level, name=name, **_: [*steps, (name, level)]
    theirs = [policy([]) for _ in range(COUNT)]
    monkeypatch.setattr(A.timm, "_matrix", lambda *_: None)
    monkeypatch.setattr(A.timm.Policy, "_step", lambda _, name, level, sign: (name, level))
    ours = drawn(A.RandAugment(text))
    for measure in (len, lambda steps: len(dict(steps))):
        assert_as_often(map(measure, ours), map(measure, theirs))
    ours, theirs = ([step for steps in side for step in steps] for side in (ours, theirs))
    assert_as_often([name for name, _ in ours], [name for name, _ in theirs])
    assert_alike([[level] for _, level in ours], [[level] for _, level in theirs])


def test_timms_warps_take_either_smooth_filter_and_either_direction():
    steps = [step for steps in drawn(A.RandAugment("rand-p1")) for step in steps]
    warps = [step for step in steps if isinstance(step, spatial.Warp)]
    assert np.mean([w.interpolation == "bicubic" for w in warps]) == pytest.approx(0.5, abs=0.06)
    assert {w.interpolation for w in warps} == {"bilinear", "bicubic"}
    assert len({w.matrix for w in warps}) == 10
    assert any(step is color.INVERT for step in steps)
