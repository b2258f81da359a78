"""Targets and paired fields stay on their object through shrinking, turning and any decode."""

import numpy as np
import pytest
import torch
from support.photos import opened, saved, turned

import shardpipes as sp

SCENE = np.zeros((120, 200, 3), np.uint8)
SCENE[30:70, 60:110] = 255
CROP = sp.RandomResizedCrop((60, 80), scale=(0.7, 1), flip=True)
TARGETS = {"boxes": sp.Boxes(), "mask": sp.Mask(), "masks": sp.InstanceMasks()}
TARGETS["points"] = sp.Keypoints(flip_pairs=[])


def box_of(mask):
    rows, columns = np.nonzero(np.asarray(mask))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def annotated(pixels):
    """The targets of the white object in `pixels`."""
    mask = (np.asarray(pixels)[..., 0] > 127).astype(np.uint8)
    left, top, right, bottom = box = box_of(mask)
    outline = [left, top, right, top, right, bottom, left, bottom]
    centre = [[(left + right) / 2, (top + bottom) / 2]]
    return {"boxes": [box], "mask": saved(mask, "PNG"), "masks": [[outline]], "points": centre}


def samples(image, targets):
    return sp.from_iterable([{"image": image, **targets}] * 4)


def assert_on_object(pipe):
    for sample in pipe:
        found = np.array(box_of(sample["image"][0] > 127))
        for box in [sample["boxes"][0], box_of(sample["mask"]), box_of(sample["masks"][0])]:
            assert np.abs(found - np.asarray(box)).max() < 1.6
        if found.min() > 0 and (found[2:] < sample["image"].shape[:0:-1]).all():  # It is whole.
            assert np.abs(found.reshape(2, 2).mean(0) - sample["points"][0].numpy()).max() < 1.6


@pytest.mark.parametrize("encode", [bytes, sp.Jpeg(max_side=150), sp.Pixels(150)], ids=repr)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_targets_in_the_stored_pixels_are_shrunk_and_turned_along(orientation, encode):
    photo = turned(SCENE, orientation)
    stored = samples(encode(photo), annotated(opened(photo)))
    assert_on_object(stored.decode({"image": CROP, **TARGETS}))
    assert_on_object(stored.decode().decode({"image": CROP, **TARGETS}))
    assert_on_object(stored.decode({"image": sp.FullImage(exif_transpose=False), **TARGETS}))
    assert stored.decode(TARGETS).peek()["image"].shape[1:] in [(120, 200), (90, 150)]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_targets_may_describe_the_upright_photo(orientation, format):
    photo, targets = turned(SCENE, orientation, format), annotated(SCENE)
    upright = sp.Resize(50, exif_transpose=True)
    for image in [photo, sp.Jpeg(max_side=150)(photo)]:
        assert_on_object(samples(image, targets).decode({"image": upright, **TARGETS}))
    twice = sp.Jpeg(max_side=100, exif_transpose=True)(sp.Jpeg(max_side=150)(photo))
    assert_on_object(samples(twice, targets).decode({"image": CROP, **TARGETS}))


def test_a_size_shows_that_targets_are_upright_and_a_box_that_does_not_fit_is_refused():
    photo = turned(SCENE, 6)
    assert_on_object(samples(photo, annotated(SCENE)).decode({"image": CROP, **TARGETS}))
    far = samples(photo, {"boxes": [[150, 10, 190, 50]]})
    found = far.decode({"boxes": sp.Boxes(canvas_size=(120, 200))}).peek()
    assert found["boxes"].tolist() == [[150, 10, 190, 50]]
    with pytest.raises(sp.DataError, match="exif_transpose=True"):
        far.decode({"boxes": sp.Boxes()}).peek()


def test_keypoints_swap_in_a_photo_that_is_stored_mirrored():
    pipe = samples(turned(SCENE, 2), {"eyes": [[10, 5], [20, 5]]})
    found = pipe.decode({"eyes": sp.Keypoints(flip_pairs=[(0, 1)])}).peek()
    assert found["eyes"].tolist() == [[180, 5], [190, 5]]


def test_targets_follow_through_several_decodes(tmp_path):
    sp.write_paged(samples(saved(SCENE), annotated(SCENE)), tmp_path, types={"masks": "json"})
    pad = sp.ResizeAndPad(90)
    for source in [sp.list_shards(tmp_path).read_paged(), samples(SCENE, annotated(SCENE))]:
        first = source.decode({"image": CROP})
        assert_on_object(first.decode(TARGETS))
        assert_on_object(first.shuffle(4).decode({"image": pad}).decode(TARGETS))
        assert_on_object(first.decode({"image": pad, **TARGETS}).decode({"image": CROP, **TARGETS}))
        assert_on_object(source.decode({"image": pad, **TARGETS}).decode({"image": CROP}))
        assert_on_object(source.decode({"mask": None}).map(dict).decode({"image": CROP, **TARGETS}))
        with pytest.raises(sp.UsageError, match="not known what 'boxes' refers to"):
            first.map(dict).decode(TARGETS)


def ramp(side):
    """Red is the place across the scene, and green the place down it."""
    x, y = np.meshgrid(*[(np.arange(side) + 0.5) / side * 255] * 2)
    return np.stack([x, y, x], -1).astype(np.uint8)


@pytest.mark.parametrize(
    "crop",
    [sp.RandomResizedCrop(32, flip=True), sp.ScaleJitter(32, fit=False), sp.CenterCrop(32)],
    ids=repr,
)
def test_paired_fields_of_two_resolutions_show_one_region(crop, tmp_path):
    pair = {"high": sp.Jpeg(98)(ramp(400)), "low": saved(ramp(100), "PNG")}
    sp.write_paged([pair] * 300, tmp_path)
    batch = (
        sp.list_shards(tmp_path).read_paged().decode(dict.fromkeys(pair, crop)).batch(300).peek()
    )
    assert (batch["high"].int() - batch["low"]).abs().max() < 9


def test_crops_of_two_sizes_show_one_region():
    fields = {"high": sp.RandomResizedCrop(64), "low": sp.RandomResizedCrop(16)}
    batch = (
        sp.from_iterable([{"high": ramp(160), "low": ramp(40)}] * 300)
        .decode(fields)
        .batch(300)
        .peek()
    )
    shrunk = torch.nn.functional.avg_pool2d(batch["high"].float(), 4)
    assert (shrunk - batch["low"]).abs().max() < 4


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_paired_mask_is_turned_with_its_photo_and_another_photo_is_not(orientation):
    photo = turned(SCENE, orientation)
    stored = np.asarray(opened(photo))
    pipe = sp.from_iterable([{"jpg": photo, "png": saved(stored, "PNG"), "b.jpg": saved(stored)}])
    for fields in [None, {"jpg": CROP, "png": CROP}]:
        found = pipe.decode(fields).peek()
        assert (found["jpg"].int() - found["png"]).abs().float().mean() < 2
        assert box_of(found["b.jpg"][0] > 127) == box_of(stored[..., 0] > 127)


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_mask_that_a_plain_decode_has_turned_is_not_turned_again(orientation):
    photo = turned(SCENE, orientation)
    targets = annotated(opened(photo))
    pipe = (
        samples(photo, targets)
        .decode({"mask": sp.FullImage()})
        .map(lambda rgb: rgb[0], field="mask")
    )
    assert_on_object(pipe.decode({"image": CROP, **TARGETS}))
