"""A few large volumes on many ranks."""

import nibabel
import numpy as np
import pytest
import torch
from support.arrays import noise, write_plate
from support.chains import flat, run

import shardpipes as sp
from shardpipes.recipes import volumes
from shardpipes.testing import check_laws

PATCH = (2, 3, 4)


@pytest.fixture
def source(tmp_path):
    """Each voxel of an image holds its own number. The last volume has no foreground."""
    for number, shape in enumerate([(20, 30, 40), (25, 20, 30), (9, 9, 9)]):
        image = 100_000 * number + np.arange(np.prod(shape)).reshape(shape)
        np.save(tmp_path / f"image_{number}.npy", image[None])
        np.save(tmp_path / f"label_{number}.npy", (image % 4999 == 0) & (number < 2))
    return {name: str(tmp_path / f"{name}_*.npy") for name in ("image", "label")}


def train(source, **options):
    return volumes.train(source, 2, **{"patch": PATCH, "stacked": False, **options})


def test_ranks_share_out_aligned_patches(source, monkeypatch):
    batches = []
    monkeypatch.setenv("WORLD_SIZE", "16")
    for rank in range(16):
        monkeypatch.setenv("RANK", str(rank))
        batches += (own := run(train(source, patches=32, foreground=0.5)))
        assert len(own) == 3
    images, labels = (np.array(flat(batches, name)) for name in ("image", "label"))
    assert np.array_equal(labels, (images[:, 0] % 4999 == 0) & (images[:, 0] < 200_000))
    corners = images.min((1, 2, 3, 4))
    assert np.bincount(corners // 100_000).tolist() == [32] * 3 and len(set(corners)) > 80


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0.03), (0.3, 0.24, 0.36), (1, 1, 1)])
def test_a_share_of_patches_holds_foreground(source, share, least, most):
    batches = run(train(source, patches=300, foreground=share))
    images, labels = (np.array(flat(batches, name)) for name in ("image", "label"))
    labels = labels[images.min((1, 2, 3, 4)) < 200_000]
    assert least <= labels.any((1, 2, 3)).mean() <= most
    if share == 1:  # every voxel of the foreground is met, and at any place in the patch
        assert labels.any(0).all() and len(set(images[images % 4999 == 0])) >= 8


def test_patches_keep_the_laws_and_their_places(source):
    pipe = train(source, patches=6, foreground=0.5)
    assert np.array(flat(pipe.take(2), "image")).min((1, 2, 3, 4)).tolist() == [
        200488,
        104712,
        12874,
        200454,
    ]
    check_laws(pipe, num_workers=0)
    with pytest.raises(sp.UsageError, match="other data"):
        train(source, patches=6, foreground=0.6).restore(pipe.checkpoint(0, 1))


def test_wrong_arguments_raise_when_built(source):
    for options, message in [
        ({"patches": 0}, "patches must"),
        ({"foreground": 33}, "from 0 to 1"),
        ({"foreground": 1, "label": "mask"}, "choose from"),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            train(source, **options)
    for patch, around, message in [
        (None, np.zeros((3, 1, 3), int), "give patch="),
        (PATCH, np.zeros((3, 3), int), r"shape \(3, points, 3\)"),
        (PATCH, np.full((3, 1, 3), 9), "none outside"),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            sp.list_shards(source).read_npy(stacked=False, patch=patch, around=around)


def test_from_a_folder_of_scans_to_training(tmp_path):
    for number, depth in enumerate([9, 3]):
        image = noise((10, 11, depth, 2), "i2", number)
        for folder, values in [
            ("imagesTr", image),
            ("labelsTr", (image[..., 0] > 52).astype("u1")),
        ]:
            (tmp_path / folder).mkdir(exist_ok=True)
            nibabel.Nifti1Image(values, None).to_filename(
                tmp_path / folder / f"liver_{number}.nii.gz"
            )
    pipe = volumes.train(tmp_path, 4, patch=(4, 4, 4), patches=6, foreground=1, pad=0)
    for batch in pipe:
        assert batch["image"].dtype == torch.int16 and batch["label"].flatten(1).any(1).all()
        assert torch.equal(batch["image"][:, 0] > 52, batch["label"].bool())
    batches = list(pipe.loader(then=volumes.augmentation((3, 3, 3))))
    assert [batch["image"].shape for batch in batches] == [(4, 2, 3, 3, 3)] * 3
    with pytest.raises(sp.UsageError, match="only volumes for training"):
        volumes.val(tmp_path, 1)
    (tmp_path / "imagesTr").rename(tmp_path / "imagesTs")
    assert volumes.val(tmp_path, 2).peek()["image"][1].shape == (2, 10, 11, 3)


def test_a_plate_with_chosen_channels(tmp_path):
    image = noise((2, 3, 4, 8, 8))
    labels = {"cells": (image[:, 1] % 2, "tzyx")}
    write_plate(tmp_path, {"A/1/0": image}, labels=labels, channels="abc")
    pipe = volumes.train(
        tmp_path, 2, patch=PATCH, patches=3, foreground=0.5, label="cells", channels=["b"]
    )
    batch = pipe.peek()
    assert len(pipe) == 3 and (batch["image"].numpy()[:, 0] % 2 == batch["cells"].numpy()).all()
    grid = volumes.val(tmp_path, 100, patch=sp.Patch((4, 4, 4), stride=4))
    assert grid.peek()["image"].shape == (8, 3, 4, 4, 4)
