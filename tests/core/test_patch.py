"""Where patches lie, and blending them."""

import h5py
import numpy as np
import pytest
import torch
import zarr
from support.arrays import box

import shardpipes as sp
from shardpipes.testing import check_laws

SHAPES = [(7, 9, 11), (3, 12, 5), (8, 8, 8)]
IMAGES = [
    1000 * n + np.arange(2 * np.prod(s), dtype="i4").reshape(2, *s) for n, s in enumerate(SHAPES)
]
LABELS = [((image[0] % 97 == 5) & (n < 2)).astype("u1") for n, image in enumerate(IMAGES)]


@pytest.fixture(params=["npy", "paged", "zarr"])
def read(request, tmp_path):
    """Reads `IMAGES` and `LABELS` with a patch."""
    if request.param == "paged":
        samples = [
            {"image": i, "label": m, "class": 3} for i, m in zip(IMAGES, LABELS, strict=True)
        ]
        sp.write_paged(samples, tmp_path / "data")
        return lambda patch, **more: sp.list_shards(tmp_path / "data").read_paged(
            patch=patch, index_field="id", **more
        )
    save = np.save if request.param == "npy" else zarr.save_array
    for name, arrays in (("image", IMAGES), ("label", LABELS)):
        for number, array in enumerate(arrays):
            save(tmp_path / f"{name}_{number}.{request.param}", array)
    shards = sp.list_shards({name: tmp_path / f"{name}_*" for name in ("image", "label")})
    return lambda patch, **more: shards.read(stacked=False, patch=patch, index_field="id", **more)


def checked(pipe, patch):
    """The patches' samples and origins, once their values are seen to belong there."""
    items, batch = list(pipe), pipe.batch(len(pipe))
    items += [
        {name: values[n] for name, values in b.items()} for b in batch for n in range(len(pipe))
    ]
    for item in items:
        for name, arrays, fill in (("image", IMAGES, -1), ("label", LABELS, 9)):
            whole = arrays[item["id"]]
            whole = np.pad(whole, [(0, 0)] * (whole.ndim - 3) + [(9, 9)] * 3, constant_values=fill)
            np.testing.assert_array_equal(
                item[name], box(whole, np.asarray(item["at"]) + 9, patch.size)
            )
    return [(item["id"], *item["at"].tolist()) for item in items[: len(pipe)]]


PAD = {"origin": "at", "pad": {"image": -1, "label": 9}}


def test_several_random_patches_are_padded_where_they_do_not_fit(read):
    patch = sp.Patch((4, 8, 8), count=30, **PAD)
    places = checked(read(patch), patch)
    assert [place[0] for place in places] == [0] * 30 + [1] * 30 + [2] * 30
    assert {place for place in places if place[0] == 1} == {(1, 0, y, 0) for y in range(5)}
    with pytest.raises(sp.UsageError, match=r"does not fit.*pad=0"):
        read((4, 8, 8))
    with pytest.raises(sp.UsageError, match="'label' no value that uint8"):
        read(sp.Patch((4, 8, 8), pad=-1))


def test_patches_at_listed_points(read):
    centers = [[[0, 0, 0], [3, 4, 5]], [], [[7, 7, 7]]]
    patch = sp.Patch((3, 4, 4), centers=centers, **PAD)
    assert checked(read(patch), patch) == [(0, -1, -2, -2), (0, 2, 2, 3), (2, 6, 5, 5)]
    patch = sp.Patch((3, 4, 4), centers=centers, origin="at")
    assert checked(read(patch), patch) == [(0, 0, 0, 0), (0, 2, 2, 3), (2, 5, 4, 4)]
    patch = sp.Patch((1, 1, 1), around=centers, count=9, origin="at")
    places = {place for place in checked(read(patch), patch) if place[0] != 1}
    assert places == {(0, 0, 0, 0), (0, 3, 4, 5), (2, 7, 7, 7)}


@pytest.mark.parametrize(("share", "least", "most"), [(1, 1, 1), (0.3, 0.25, 0.45), (0, 0, 0.1)])
def test_a_share_of_patches_holds_foreground(read, share, least, most):
    patch = sp.Patch((1, 2, 2), count=200, foreground="label", foreground_share=share, origin="at")
    batch = read(patch, fields=["image"]).batch(600).peek()
    assert "label" not in batch
    held = batch["image"][:400, 0].flatten(1)
    assert least <= (held % 97 == 5).any(1).float().mean() <= most
    if share == 1:
        assert len(held[held % 97 == 5].unique()) == sum(label.sum() for label in LABELS)


@pytest.mark.parametrize("weights", ["gaussian", "constant"])
def test_a_grid_covers_each_sample_and_blends_back(read, weights, tmp_path):
    patch = sp.Patch((4, 6, 6), stride=(2, 6, 4), **PAD)
    places = checked(read(patch), patch)
    assert len(set(places)) == len(places) == 3 * 2 * 3 + 2 + 3 * 2 * 2
    outs = [np.zeros(IMAGES[0].shape), torch.zeros(IMAGES[1].shape)]
    outs.append(zarr.create_array(tmp_path / "out", shape=IMAGES[2].shape, dtype="f4"))
    for item in read(patch):
        patch.blend(outs[item["id"]], item["image"][None], item["at"][None], weights=weights)
    for out, image in zip(outs, IMAGES, strict=True):
        np.testing.assert_allclose(out[:], image, rtol=1e-6)


@pytest.mark.parametrize("kind", ["numpy", "torch", "zarr", "h5py"])
def test_one_array_takes_the_patches_of_many_samples(kind, tmp_path):
    images = np.random.default_rng(0).random((3, 2, 9, 7), "f4")
    np.save(tmp_path / "images.npy", images)
    patch = sp.Patch((4, 4), stride=3, origin="at")
    pipe = sp.list_shards({"image": tmp_path / "images.npy"}).read_npy(
        patch=patch, index_field="id"
    )
    with h5py.File(tmp_path / "out.h5", "w") as file:
        out = {
            "numpy": np.zeros_like(images),
            "torch": torch.zeros(images.shape),
            "zarr": zarr.zeros(images.shape, dtype="f4"),
            "h5py": file.create_dataset("out", images.shape, "f4"),
        }[kind]
        for batch in pipe.shuffle(100).batch(5):
            patch.blend(out, batch["image"], batch["at"], index=batch["id"])
        np.testing.assert_allclose(out[:], images, rtol=1e-5)
        for index in ([3], [-1], [0, 1], [0.5]):
            with pytest.raises(sp.UsageError, match="index needs a number below 3"):
                patch.blend(out, np.ones((1, 2, 4, 4)), [[0, 0]], index=index)


def test_blending_weighs_the_middle_of_a_patch_most():
    patch, out = sp.Patch(8, stride=4), np.zeros(12)
    patch.blend(out, torch.tensor([[0.0] * 8, [1.0] * 8]), [[0], [4]])
    bell = np.exp(-((np.arange(8) - 3.5) ** 2) / 2)
    np.testing.assert_allclose(out, [0] * 4 + list(bell[:4] / (bell[:4] + bell[4:])) + [1] * 4)
    for arguments, message in [
        ((np.zeros(12, int), np.ones((1, 8)), [[0]]), "floats"),
        ((out, np.ones((1, 2, 8)), [[0]]), r"predictions of shape \(1, 8\)"),
        ((out, np.ones((1, 8)), [[3]]), "starts at 3"),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            patch.blend(*arguments)


@pytest.mark.parametrize("options", [{"count": 4, "foreground": "label"}, {"stride": 3}], ids=str)
def test_patches_keep_the_laws(read, options):
    pipe = read(sp.Patch((3, 4, 5), origin="at", **options)).shuffle_shards().split_by_rank()
    check_laws(pipe.split_by_worker().batch(4), num_workers=0)
    with pytest.raises(sp.UsageError, match="other data"):
        read(sp.Patch((3, 4, 4), **options)).restore(
            read(sp.Patch((3, 4, 5), **options)).checkpoint(0, 1)
        )


def test_a_window_has_one_place_in_all_its_frames(tmp_path):
    frames = np.arange(5 * 36).reshape(5, 6, 6)
    np.save(tmp_path / "a.npy", frames)
    for patch, count in [(sp.Patch((2, 2), count=3), 9), (sp.Patch((3, 3), stride=3), 12)]:
        runs = sp.list_shards(tmp_path).read_npy(patch=patch, window=sp.Window(3)).batch(99).peek()
        assert len(runs["data"]) == count and (runs["data"].diff(dim=1) == 36).all()


def test_encoded_images_are_not_left_uncut(tmp_path):
    sample = {"image": np.zeros((8, 8, 3), "u1"), "mask": np.zeros((8, 8), "u1")}
    sp.write_paged([sample], tmp_path / "data", encode={"image": sp.Jpeg()})
    with pytest.raises(sp.UsageError, match="cannot cut the field 'image'"):
        sp.open_dataset(tmp_path / "data", patch=(2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 5}, "covers the sample"),
        ({"stride": (1, 1, 1)}, "one for each axis"),
        ({"stride": 1, "count": 2}, "only one"),
        ({"foreground": "label", "around": [[]]}, "only one"),
        ({"foreground_share": 0.5}, "needs foreground="),
        ({"pad": "reflect"}, "a number"),
        ({"count": 0}, "at least 1"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(sp.UsageError, match=message):
        sp.Patch((4, 4), **options)
