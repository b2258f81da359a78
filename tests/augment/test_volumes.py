"""Operations on batches of volumes, against scipy and numpy."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import shardpipes as sp
from shardpipes import augment as A

SHAPE = (10, 14, 14)
ALL = [
    A.RandomFlip(),
    A.RandomRotate90(),
    A.RandomWarp(degrees=20, elastic=1, fill=0, flips=[0]),
    A.RandomWarp(degrees=20, elastic=1, planar=True, flips=[0]),
    A.NormalizeVolume(),
    A.RandomIntensity(),
    A.RandomGamma(),
    A.RandomNoise(),
    A.RandomBlur(),
]


def rng(seed=0):
    return np.random.default_rng(seed)


def volumes(count=3):
    image = rng().integers(1 << 16, size=(count, 2, *SHAPE), dtype="u2")
    label = rng().integers(1 << 62, size=(count, *SHAPE))
    return {
        "image": torch.from_numpy(image),
        "label": torch.from_numpy(label),
        "id": torch.ones(count),
    }


def places(warp, count=3):
    """Where a warp takes each voxel from, since linear interpolation keeps coordinates exact."""
    indexes = torch.from_numpy(np.indices(SHAPE, float)).expand(count, -1, -1, -1, -1)
    return warp({"image": indexes}, rng())["image"].numpy()


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("elastic", [0, 2])
def test_a_warp_resamples_as_scipy_does(planar, elastic):
    options = {"degrees": 40, "scale": (0.7, 1.4), "translate": 2, "flips": [0, 2], "turns": (1, 2)}
    warp = A.RandomWarp(planar=planar, elastic=elastic, elastic_spacing=5, **options)
    batch = volumes()
    warped = warp(batch, rng())
    assert (warped["image"].dtype, warped["label"].dtype) == (torch.float32, torch.int64)
    for n, place in enumerate(places(warp)):
        image, label = batch["image"][n, 1].numpy().astype(float), batch["label"][n].numpy()
        expected = ndimage.map_coordinates(image, place, order=1, mode="nearest")
        np.testing.assert_allclose(warped["image"][n, 1], expected, atol=0.05)
        assert (warped["label"][n].numpy() == label[tuple((place + 0.5).astype(int))]).all()
        assert (place[0] == place[0, :, :1, :1]).all() == planar


def test_a_warp_is_a_rotation_and_zoom_about_the_middle():
    spacing, size = np.array([2, 1, 1]), (2, 4, 4)
    warp = A.RandomWarp(degrees=30, scale=(2, 2), spacing=(2, 1, 1), size=size)
    for place in places(warp):
        matrix = (place[:, [1, 0, 0], [0, 1, 0], [0, 0, 1]] - place[:, :1, 0, 0]) * 2
        rotation = spacing[:, None] * matrix / spacing
        np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-4)
        np.testing.assert_allclose(place.mean((1, 2, 3)), (4.5, 6.5, 6.5), atol=1e-4)
        assert np.linalg.det(rotation) > 0 and 0.01 < np.abs(rotation - np.eye(3)).max() < 0.8


def test_an_elastic_warp_is_smooth():
    shifts = places(A.RandomWarp(elastic=2, elastic_spacing=7), 20) - np.indices(SHAPE)
    inner = shifts[..., 3:-3, 3:-3, 3:-3]  # at the edges the places are clipped
    assert 0.4 < inner.std() < 1 and np.abs(np.diff(inner, 2)).max() < 0.2


def test_outside_is_the_fill():
    ones = torch.ones(1, 9, 9, 9)
    out = A.RandomWarp(scale=(0.5, 0.5), fill=-5)({"image": ones, "label": ones.bool()})
    assert out["image"][0, 4, 4].tolist() == [-5, -5, 1, 1, 1, 1, 1, -5, -5]
    assert torch.equal(out["label"], out["image"] == 1)


@pytest.mark.parametrize(
    ("operation", "kinds"),
    [
        (A.RandomFlip(), 8),
        (A.RandomFlip([-1]), 2),
        (A.RandomRotate90(), 4),
        (A.RandomWarp(flips=[0, 1, 2], turns=(1, 2), degrees=9, p=0), 16),
        (A.RandomWarp(flips=[0], planar=True), 2),
    ],
)
def test_flips_and_turns_are_exact(operation, kinds):
    cube = np.arange(2 * 3 * 3, dtype="u2").reshape(2, 3, 3) + 40_000
    turned = [np.rot90(each, k, (1, 2)) for each in (cube, cube[..., ::-1]) for k in range(4)]
    possible = {tuple(each[::step].ravel()) for each in turned for step in (1, -1)}
    image = torch.from_numpy(np.tile(cube, (120, 1, 1, 1)))
    out = operation({"image": image[:, None], "label": image}, rng())
    found = set(map(tuple, out["label"].flatten(1).tolist()))
    assert len(found) == kinds and found <= possible and out["label"].dtype == torch.uint16
    assert out["image"][:, 0].tolist() == out["label"].tolist()


def test_a_crop_alone_changes_no_value():
    batch = volumes()
    out = A.RandomWarp(size=(5, 7, 8))(batch)
    assert out["image"].tolist() == batch["image"][..., 2:7, 3:10, 3:11].tolist()


def gamma(x):
    return ((x - x.min()) / np.ptp(x)) ** 1.3 * np.ptp(x) + x.min()


def standard(x):
    return (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True)


@pytest.mark.parametrize(
    ("operation", "reference"),
    [
        (
            A.RandomBlur((0.8, 0.8)),
            lambda x: ndimage.gaussian_filter(x, (0, 0.8, 0.8, 0.8), mode="nearest"),
        ),
        (
            A.RandomBlur((5, 5), planar=True),
            lambda x: ndimage.gaussian_filter(x, (0, 0, 5, 5), mode="nearest"),
        ),
        (A.RandomGamma((1.3, 1.3)), gamma),
        (A.RandomIntensity((2, 2), (-3, -3)), lambda x: 2 * x - 3),
        (A.RandomIntensity(p=0), lambda x: x),
        (A.NormalizeVolume(), standard),
        (A.NormalizeVolume((100, 9000)), lambda x: standard(x.clip(100, 9000))),
    ],
)
def test_intensities(operation, reference):
    batch = volumes()
    out = operation(batch)
    assert out["label"] is batch["label"]
    for image, result in zip(batch["image"].numpy(), out["image"], strict=True):
        np.testing.assert_allclose(result, reference(image.astype(float)), rtol=1e-4, atol=1e-4)


def test_constant_volumes_stay_finite_and_noise_differs():
    flat = torch.full((2, 9, 9, 9), 1234.567)
    assert not A.NormalizeVolume()(flat).any() and torch.equal(A.RandomGamma()(flat), flat)
    first, second = A.RandomNoise((3, 3))(flat, rng()) - flat
    assert (
        2.7 < first.std() < 3.3 and abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.2
    )


@pytest.mark.parametrize("operation", ALL, ids=lambda each: type(each).__name__)
def test_an_operation_keeps_its_input_and_its_device(operation):
    batch = {name: values.double() for name, values in volumes().items()}
    first, again, other = (operation(batch, rng(seed))["image"] for seed in (1, 1, 2))
    assert torch.equal(batch["image"], volumes()["image"].double()) and torch.equal(first, again)
    assert torch.equal(first, other) == isinstance(operation, A.NormalizeVolume)
    out = operation({name: values.to("meta") for name, values in volumes().items()})
    assert out["image"].is_meta and out["label"].shape == (3, *SHAPE)


def test_what_cannot_be_aligned_is_refused():
    batch = volumes()
    for operation, changes, message in [
        (A.RandomFlip(), {"label": batch["label"][..., 1:]}, "cannot be moved alike"),
        (A.RandomFlip(), {"label": batch["label"][:, 0]}, "cannot be moved alike"),
        (A.RandomWarp(), {"label": list(batch["label"])}, "not one tensor"),
        (A.RandomRotate90((0, 1)), {}, "two axes of one size"),
        (A.RandomWarp(size=11), {}, "at most"),
        (A.RandomGamma(), {"image": list(batch["image"])}, "need patch="),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            operation(batch | changes)
