"""Masks, boxes and keypoints against torchvision, and the guards that keep them aligned."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.photos import photo, psnr, saved

import shardpipes as sp
from shardpipes import augment

v2 = pytest.importorskip("torchvision.transforms.v2")
tv = pytest.importorskip("torchvision.tv_tensors")
F = v2.functional

SIZE = (90, 120)
PHOTO = photo(*SIZE)
CLASSES = np.random.default_rng(0).integers(0, 9, (9, 12), np.uint8).repeat(10, 0).repeat(10, 1)
BOXES = np.array([[0, 0, 20, 10], [30, 20, 90, 70], [100, 70, 120, 90], [10, 50, 40, 80]], "f4")
MASKS = np.stack(
    [
        np.pad(np.ones((d - b, c - a)), [(b, 90 - d), (a, 120 - c)])
        for a, b, c, d in BOXES.astype(int)
    ]
).astype("u1")
POINTS = np.array([[[x + 1, y + 2, 2], [z - 3, w - 1, 1], [0, 0, 0]] for x, y, z, w in BOXES], "f4")
SAMPLE = {"image": sp.Jpeg(95)(PHOTO), "mask": saved(CLASSES, "PNG"), "boxes": BOXES}
SAMPLE |= {"labels": np.arange(4), "masks": MASKS, "points": POINTS}
JITTER = sp.ScaleJitter((64, 80), (0.5, 3), flip=True)
FIELDS = {"image": JITTER, "mask": sp.Mask(fill=-1, dtype=torch.int64)}
FIELDS |= {"boxes": sp.Boxes(drop_with=["labels"]), "masks": sp.InstanceMasks()}
FIELDS |= {"points": sp.Keypoints(flip_pairs=[(0, 1)])}


def decoded(sample, fields, count=1, **options):
    return list(sp.from_iterable([sample] * count).decode(fields, threads=0, **options))


def by_torchvision(value, geometry, fill=0):
    nearest = v2.InterpolationMode.NEAREST_EXACT
    if isinstance(value, tv.Mask):  # torchvision's own resize would shift it by half a pixel
        value = F.resized_crop(tv.Image(value), *geometry.box, geometry.shape, nearest)
    else:
        value = F.resized_crop(value, *geometry.box, geometry.shape)
    value = F.horizontal_flip(value) if geometry.flip else value
    if geometry.top or geometry.left:
        return F.center_crop(value, geometry.canvas)
    return F.pad(value, [0, 0, *np.subtract(geometry.canvas, geometry.shape)[::-1].tolist()], fill)


@pytest.mark.parametrize(
    "crop",
    [
        JITTER,
        sp.RandomResizedCrop(48, flip=True),
        sp.CenterCrop((100, 60), resize=70),
        sp.ResizeAndPad(50),
        sp.Resize(31),
    ],
    ids=repr,
)
def test_everything_moves_as_in_torchvision(crop, monkeypatch):
    used, geometry_of = {}, type(crop).geometry
    monkeypatch.setattr(
        type(crop), "geometry", lambda s, *a: used.setdefault(a, geometry_of(s, *a))
    )
    fields = {**FIELDS, "image": crop, "mask": sp.Mask()}
    results = decoded(SAMPLE, fields, 12)
    for ours, geometry in zip(results, list(used.values()) * 12, strict=False):
        image = by_torchvision(tv.Image(sp.FullImage()(SAMPLE["image"])), geometry)
        assert psnr(ours["image"].numpy(), image.numpy()) > 34
        # A pixel's centre may lie just on an edge.
        assert (ours["mask"] != by_torchvision(tv.Mask(CLASSES), geometry)[0]).float().mean() < 0.04
        boxes = tv.BoundingBoxes(BOXES, format="XYXY", canvas_size=SIZE)
        boxes, stays = F.sanitize_bounding_boxes(by_torchvision(boxes, geometry))
        torch.testing.assert_close(ours["boxes"], boxes.data, atol=1e-3, rtol=0)
        assert ours["labels"].tolist() == stays.nonzero()[:, 0].tolist()
        assert (ours["masks"] != by_torchvision(tv.Mask(MASKS), geometry)[stays]).sum() < 150
        if hasattr(tv, "KeyPoints"):
            points = by_torchvision(tv.KeyPoints(POINTS[:, :2, :2], canvas_size=SIZE), geometry)[
                stays
            ]
            if geometry.flip:  # torchvision mirrors points about another axis than boxes
                points = points.flip(1) + torch.tensor([1, 0])
            seen = ours["points"][:, :2, 2] > 0
            torch.testing.assert_close(
                ours["points"][:, :2, :2][seen], points[seen], atol=1e-3, rtol=0
            )
        assert not ours["points"][:, 2].any()
        x, y, _ = ours["points"][ours["points"][..., 2] > 0].T
        assert ((x >= 0) & (x <= image.shape[2]) & (y >= 0) & (y <= image.shape[1])).all()


def test_scale_jitter_draws_its_scales_places_and_flips():
    found = [sp.ScaleJitter(100, flip=True).geometry(500, 1000, key) for key in range(1000)]
    factors = np.array([g.shape[0] / g.box.height * 10 for g in found])
    assert np.abs(np.sort(factors) - np.linspace(0.1, 2, 1000)).max() < 0.1
    places = [g.box.left / (1000 - g.box.width) for g in found if g.box.width < 900]
    assert np.abs(np.sort(places) - np.linspace(0, 1, len(places))).max() < 0.08
    assert 440 < sum(g.flip for g in found) < 560


def test_every_route_gives_the_same_batches(tmp_path):
    samples = [{**SAMPLE, "mask": b"bad"} if n == 2 else SAMPLE for n in range(6)]
    sp.write_paged(samples, tmp_path)
    stored = sp.list_shards(tmp_path).split_by_worker().read_paged()

    def batches(source, **options):
        return source.decode(FIELDS, on_error="replace", **options).batch(3)

    expected = list(batches(stored, threads=0))
    assert expected[0]["mask"].shape == (3, 64, 80) and isinstance(expected[0]["labels"], list)
    for other in [batches(stored, threads=2), batches(stored.map(dict)), batches(stored).loader(2)]:
        torch.testing.assert_close(list(other), expected, rtol=0, atol=0)


def test_the_image_is_read_once(tmp_path):
    sp.write_paged([SAMPLE] * 2, tmp_path)
    reads = []
    pipe = sp.list_shards(tmp_path).read_paged().map(lambda v: reads.append(1) or v, field="image")
    assert len(list(pipe.decode(FIELDS).batch(2))) == 1 and len(reads) == 2


def test_other_resolutions_and_formats_give_the_same():
    x, y, z, w = BOXES.T
    polygons = [[[a, b, c, b, c, d, a, d]] for a, b, c, d in (BOXES * 2).tolist()]
    other = {**SAMPLE, "mask": CLASSES[::10, ::10], "masks": polygons, "size": [180, 240]}
    other["boxes"] = np.stack([(x + z) / 2, (y + w) / 2, z - x, w - y], 1) / [120, 90, 120, 90]
    other["points"] = POINTS * [2, 2, 1]
    fields = {**FIELDS, "masks": sp.InstanceMasks(canvas_size="size")}
    fields["boxes"] = sp.Boxes(format="cxcywh", canvas_size=(1, 1), drop_with="labels")
    fields["points"] = sp.Keypoints(flip_pairs=[(0, 1)], canvas_size="size")
    for ours, theirs in zip(decoded(other, fields, 8), decoded(SAMPLE, FIELDS, 8), strict=True):
        del ours["size"]
        assert (ours.pop("masks") != theirs.pop("masks")).sum() < 100
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_boxes_that_leave_are_zeros_unless_dropped():
    sample = {"image": PHOTO, "b.json": json.dumps(BOXES.tolist()).encode(), "none": []}
    fields = {"image": sp.CenterCrop(20), "b.json": sp.Boxes(), "none": sp.Boxes()}
    (found,) = decoded(sample, fields)
    assert found["b.json"].tolist() == [[0] * 4, [0, 0, 20, 20], [0] * 4, [0] * 4]
    assert found["none"].shape == (0, 4)


def test_run_length_codes():
    mask = np.zeros((40, 50), np.uint8)
    mask[5:30, 10:12], mask[7:9, 12] = 1, 1

    def decoded(counts):
        sample = {
            "image": np.zeros((40, 50, 3), np.uint8),
            "masks": [{"size": [40, 50], "counts": counts}],
        }
        codecs = {"image": sp.FullImage(), "masks": sp.InstanceMasks()}
        return sp.from_iterable([sample]).decode(codecs).peek()["masks"]

    # The text is what pycocotools makes of this mask.
    for counts in [[405, 25, 15, 25, 17, 2, 1511], "e<i0?02YOf^1"]:
        assert np.array_equal(decoded(counts), [mask])
    with pytest.raises(sp.DataError, match="add up"):
        decoded([1 << 40])


def test_tv_tensors_come_through_whole_or_on_request():
    boxes = F.convert_bounding_box_format(
        tv.BoundingBoxes(BOXES, format="XYXY", canvas_size=SIZE), new_format="XYWH"
    )
    sample = {"image": tv.Image(Image.fromarray(PHOTO)), "mask": tv.Mask(CLASSES), "boxes": boxes}
    fields = {"image": JITTER, "mask": FIELDS["mask"], "boxes": sp.Boxes(drop_with=[])}
    given = sp.from_iterable([sample] * 2).decode(fields)
    plain = {name: SAMPLE[name] for name in sample}
    asked = sp.from_iterable([plain] * 2).decode(fields, tv_tensors=True)
    first, second = (next(iter(pipe.batch(2).loader(1))) for pipe in (given, asked))
    for batch, format in [(first, "XYWH"), (second, "XYXY")]:
        assert (type(batch["image"]), type(batch["mask"])) == (tv.Image, tv.Mask)
        assert (batch["boxes"][1].format.name, batch["boxes"][1].canvas_size) == (format, (64, 80))
    corners = F.convert_bounding_box_format(first["boxes"][1], new_format="XYXY")
    torch.testing.assert_close(corners.data, second["boxes"][1].data)
    named = decoded(sample, {"image": JITTER, "mask": sp.Mask(), "boxes": sp.Boxes()}, 3)
    torch.testing.assert_close(decoded(sample, {"image": JITTER}, 3), named)
    with pytest.raises(sp.UsageError, match="which one 'mask' follows"):
        decoded({**sample, "other": PHOTO}, {"image": JITTER, "other": sp.Resize(8)})


def test_then_may_change_colours_but_not_move_one_field_alone():
    build = sp.from_iterable([SAMPLE]).decode
    mask = sp.ScaleJitter((64, 80), (0.5, 3), flip=True, mode="keep", interpolation="nearest")
    colours = JITTER.then(augment.ColorJitter(0.4), v2.Compose([v2.RandomInvert()]))
    assert build({**FIELDS, "image": colours}).peek()["mask"].equal(build(FIELDS).peek()["mask"])
    build(
        {
            "image": colours.then(augment.RandomAffine(9)),
            "mask": mask.then(augment.RandomAffine(9, fill=255)),
        }
    )
    for step in [
        augment.RandomAffine(9),
        augment.RandAugment(),
        v2.RandomVerticalFlip(),
        torch.fliplr,
    ]:
        for follower in [sp.Mask(), mask]:
            with pytest.raises(sp.UsageError, match="may move the pixels"):
                build({"image": JITTER.then(step), "mask": follower})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1, 2]}, "2 entries for the 4 boxes"),
        ({"boxes": BOXES[:, ::-1]}, "ends before it starts"),
        ({"boxes": BOXES * np.nan}, "finite"),
        ({"boxes": BOXES[:, :3]}, r"\(N, 4\)"),
        ({"mask": PHOTO}, "has colours"),
        ({"mask": CLASSES / 7}, "do not fit"),
        ({"masks": [None] * 4}, "no segmentation"),
        ({"masks": [[[1, 2, 3]]] * 4}, "pairs of x and y"),
        ({"boxes": BOXES * 2}, "beyond its image.*canvas_size="),
        ({"points": POINTS[:, :1]}, "names point 1"),
    ],
)
def test_bad_targets_are_data_errors(change, message):
    with pytest.raises(sp.DataError, match=message):
        decoded({**SAMPLE, **change}, FIELDS, 4)


@pytest.mark.parametrize(
    "change",
    [
        {"boxes": BOXES / 120},
        {"points": POINTS / [120, 90, 1]},
        {"masks": [[[0, 0, 0.9, 0, 1, 1]]] * 4},
    ],
)
def test_fractions_are_refused_and_never_skipped(change):
    with pytest.raises(sp.UsageError, match=r"canvas_size=\(1, 1\)"):
        decoded({**SAMPLE, **change}, {**FIELDS, "image": sp.Resize(8)}, on_error="skip")


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"points": sp.Keypoints()},
        lambda: {"points": sp.Keypoints(flip_pairs=[(0, 1), (1, 2)])},
        lambda: {"mask": sp.Mask(fill=-1)},
        lambda: {"mask": sp.Mask(fill=300, dtype="uint8")},
        lambda: {"mask": sp.Mask},
        lambda: {"boxes": sp.Boxes(format="yxyx")},
        lambda: {"boxes": sp.Boxes(canvas_size=5)},
        lambda: {"image": sp.Views(a=JITTER)},
    ],
)
def test_wrong_arguments_are_usage_errors(change):
    with pytest.raises(sp.UsageError):
        decoded(SAMPLE, {**FIELDS, **change()})
