"""The COCO recipe, on a small copy of that dataset's layout."""

import json

import numpy as np
import pytest
import torch
from support.photos import opened, saved, turned

import shardpipes as sp
from shardpipes.recipes import coco

IDS = [90, 1, 13]


def annotated(number):
    """A dark photo with a bright rectangle for each object, and a crowd in photo 1."""
    pixels, objects = np.zeros((120, 160 + 8 * number, 3), np.uint8), []
    for n in range(number % 4):
        x, y, w, h = box = [10 + 50 * n, 20 + 4 * number, 40, 50]
        pixels[y : y + h, x : x + w, n] = 255
        polygon = [x, y, x + w, y, x + w, y + h, x, y + h]
        objects.append({"bbox": box, "category_id": IDS[n], "segmentation": [polygon]})
    if number == 1:
        runs = {"size": [120, 168], "counts": [120 * 160, 120 * 8]}
        objects.append(
            {"bbox": [160, 0, 8, 120], "category_id": 1, "iscrowd": 1, "segmentation": runs}
        )
    return pixels, objects


def make_coco(root, change=lambda content: None):
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n, "name": f"c{n}"} for n in IDS],
    }
    (root / "val2017").mkdir()
    for number in range(8):
        (pixels, objects), name = annotated(number), f"{100 + number:012}.jpg"
        (root / "val2017" / name).write_bytes(saved(pixels, quality=95))
        size = dict(zip(["height", "width"], pixels.shape, strict=False))
        content["images"].append({"id": 100 + number, "file_name": name, **size})
        content["annotations"] += [{"image_id": 100 + number, "iscrowd": 0, **o} for o in objects]
    change(content)
    (root / "instances_val2017.json").write_text(json.dumps(content))
    return root / "instances_val2017.json", root / "val2017", root / "paged"


@pytest.fixture(scope="module", params=[None, 100], ids=["as they are", "shrunk"])
def paths(request, tmp_path_factory):
    paths = make_coco(tmp_path_factory.mktemp("coco"))
    coco.prepare(*paths, max_side=request.param)
    return paths


def test_boxes_masks_and_labels_stay_on_their_objects(paths):
    pipe, names = (
        coco.train(paths[2], 4, size=96, scale=(0.7, 2), masks=True),
        coco.categories(paths[0]),
    )
    counts = []
    for batch in (batch for _ in range(3) for batch in pipe):
        for image, target in zip(batch["image"], batch["target"], strict=True):
            counts.append(len(target["boxes"]))
            assert not target["iscrowd"].any() and target["masks"].shape == (counts[-1], 96, 96)
            ids = [names[label - 1]["id"] for label in target["labels"]]
            assert ids == target["category_ids"].tolist()
            for box, mask, category in zip(target["boxes"], target["masks"], ids, strict=True):
                assert ((image[IDS.index(category)] > 127) != mask).sum() < 200
                rows, columns = mask.nonzero().T
                found = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (found - box).abs().max() <= 0.51
    assert len(counts) == 24 and 0 in counts and 12 < sum(counts) < 36


def test_validation_keeps_crowds_and_maps_results_back(paths):
    found = []
    for batch in coco.val(paths[2], 3, size=(64, 80), masks=True):
        truth = [
            {**target, "scores": torch.ones(len(target["boxes"]))} for target in batch["target"]
        ]
        found += coco.results(batch, truth, coco.categories(paths[0]))
        assert all(target["masks"].flatten(1).any(1).all() for target in truth)
    expected = json.loads(paths[0].read_text())["annotations"]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["image_id"], ours["category_id"]) == (
            theirs["image_id"],
            theirs["category_id"],
        )
        assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=1e-3)


def test_training_resumes_on_workers(paths):
    pipe, resumed = (coco.train(paths[2], 2, size=32, masks=True) for _ in range(2))
    resumed.restore(pipe.checkpoint(0, 1))
    torch.testing.assert_close(list(resumed.loader(2)), list(pipe)[1:], rtol=0, atol=0)


def test_a_torchvision_model_takes_the_batches(paths):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    model = detection.MaskRCNN(
        backbone, 4, 64, 64, rpn_anchor_generator=anchors, box_batch_size_per_image=4
    )
    batch = coco.train(paths[2], 8, size=64, masks=True).peek()
    assert sum(model(list(batch["image"] / 255), batch["target"]).values()).isfinite()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("categories"), "instances_"),
        (lambda content: content["annotations"][0].update(category_id=5), "does not list"),
        (lambda content: content["images"][2].update(height=7), r"102\.jpg is 176 x 120"),
        (lambda content: content["images"][2].update(file_name="gone.jpg"), r"gone\.jpg"),
        (lambda content: content["images"][2].pop("file_name"), r"images\[2\] has no file_name"),
        (lambda content: content["images"][2].update(id="100"), "two images have the id '100'"),
        (lambda content: content["categories"][2].update(id=1), "two categories"),
        (lambda content: content["annotations"][3].pop("bbox"), r"annotations\[3\] has no bbox"),
        (lambda content: content["annotations"][3].update(bbox=[]), r"\[3\].*bbox \[\]"),
        (lambda content: content["annotations"][3].update(bbox=[5, 5, -2, 2]), "negative"),
        (lambda content: content["annotations"][3].update(bbox=[5, 5, None, 2]), "bbox"),
        (lambda content: content["annotations"][3].update(keypoints=[5, 5]), "keypoints"),
    ],
)
def test_faults_are_named(tmp_path, change, message):
    with pytest.raises(sp.DataError, match=message):
        coco.prepare(*make_coco(tmp_path, change))


@pytest.mark.parametrize("outline", [None, []])
def test_a_missing_outline_matters_only_for_masks(tmp_path, outline):
    coco.prepare(*make_coco(tmp_path, lambda c: c["annotations"][0].update(segmentation=outline)))
    assert len(coco.val(tmp_path / "paged", 8, size=32).peek()["target"][1]["boxes"]) == 2
    with pytest.raises(sp.DataError, match=r"sample 1.*no segmentation"):
        coco.val(tmp_path / "paged", 8, size=32, masks=True).peek()


def perfect_results(paths, **options):
    found = []
    for batch in coco.val(paths[2], 3, **options):
        truth = [{**t, "scores": torch.ones(len(t["boxes"]))} for t in batch["target"]]
        found += coco.results(batch, truth, coco.categories(paths[0]))
    return json.loads(json.dumps(found))


def test_ids_and_sizes_as_text_and_flat_polygons(tmp_path):
    def as_exported(content):
        for image in content["images"]:
            image.update(id=f"img_{image['id']}", width=str(image["width"]))
        del content["images"][1]["width"], content["images"][1]["height"]
        for category in content["categories"]:
            category["id"] = f"c{category['id']}"
        for entry in content["annotations"]:
            entry.update(
                image_id=f"img_{entry['image_id']}", category_id=f"c{entry['category_id']}"
            )
        content["annotations"][0]["segmentation"] = content["annotations"][0]["segmentation"][0]

    coco.prepare(*(paths := make_coco(tmp_path, as_exported)))
    expected = json.loads(paths[0].read_text())["annotations"]
    for ours, theirs in zip(perfect_results(paths, size=256), expected, strict=True):
        assert [ours[key] for key in ("image_id", "category_id")] == [
            theirs["image_id"],
            theirs["category_id"],
        ]
        assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=1e-3)
    target = coco.val(paths[2], 2, size=168, masks=True).peek()["target"][1]
    assert target["masks"][0].sum() == 40 * 50


@pytest.mark.parametrize("max_side", [None, 100])
@pytest.mark.parametrize(("orientation", "upright"), [(3, True), (3, False), (6, True), (6, False)])
def test_boxes_lie_on_their_objects_in_turned_photos(tmp_path, orientation, upright, max_side):
    photo = turned(annotated(2)[0], orientation)
    seen = np.asarray(annotated(2)[0] if upright else opened(photo))[..., 0] > 127
    rows, columns = seen.nonzero()
    box = [int(n) for n in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]
    image = {"id": 1, "file_name": "a.jpg", "height": len(seen), "width": len(seen[0])}
    entry = {"image_id": 1, "category_id": 1, "bbox": box}
    content = {"images": [image], "categories": [{"id": 1}], "annotations": [entry]}
    (tmp_path / "a.jpg").write_bytes(photo)
    (tmp_path / "a.json").write_text(json.dumps(content))
    options = {"upright": False} if (orientation, upright) == (3, False) else {}
    coco.prepare(tmp_path / "a.json", tmp_path, tmp_path / "out", max_side=max_side, **options)
    batch = coco.val(tmp_path / "out", 1, size=176).peek()
    left, top, right, bottom = batch["target"][0]["boxes"][0].int().tolist()
    assert batch["image"][0, 0, top:bottom, left:right].float().mean() > 220


def with_people(content):
    """Small objects with slanted outlines, of which some cross the edge or have no keypoints."""
    rng, names = np.random.default_rng(0), ["nose", "left_eye", "Right_eye", "ear_r", "ear_l"]
    content["categories"] = [{"id": 1, "name": "person", "keypoints": names}]
    content["annotations"], content["info"] = [], {}
    for number in range(60):
        corner, side = rng.uniform(0, 90, 2), rng.uniform(6, 30)
        outlines = corner + side * rng.uniform(-0.2, 1, (1 + number % 2, 6, 2))
        points = np.c_[corner + side * rng.random((5, 2)), [2, 2, 1, 2, 0]] * (number > 6)
        points[4] = 0
        entry = {"id": number + 1, "image_id": 101 + number % 7, "category_id": 1, "iscrowd": 0}
        entry |= {"bbox": [*corner, side, side], "area": side**2}
        entry["segmentation"] = outlines.reshape(-1, 12).round(2).tolist()
        entry |= {"keypoints": points.ravel().tolist(), "num_keypoints": 4 * (number > 6)}
        content["annotations"].append(entry)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("size", "max_side"), [(216, None), (333, None), (256, 100)])
def test_the_ground_truth_scores_an_ap_of_1(tmp_path, size, max_side):
    evaluation = pytest.importorskip("pycocotools.cocoeval")
    coco.prepare(*(paths := make_coco(tmp_path, with_people)), max_side=max_side)
    truth = pytest.importorskip("pycocotools.coco").COCO(paths[0])
    found = perfect_results(paths, size=size, masks=True, keypoints=True)
    expected = [
        truth.annToRLE(a)["counts"].decode() for n in truth.imgs for a in truth.imgToAnns[n]
    ]
    assert [entry["segmentation"]["counts"] for entry in found] == expected
    for kind in ["bbox", "segm", "keypoints"]:
        scores = evaluation.COCOeval(truth, truth.loadRes(found), kind)
        scores.params.kpt_oks_sigmas = np.full(5, 0.025)
        scores.evaluate(), scores.accumulate(), scores.summarize()
        assert scores.stats[0] == pytest.approx(1)


def test_left_and_right_keypoints_swap_in_mirrored_photos(tmp_path):
    def looking_ahead(content):
        with_people(content)
        for entry in content["annotations"]:
            entry["keypoints"] = [50, 50, 2, 60, 50, 2, 40, 50, 2, 30, 50, 2, 70, 50, 2]

    coco.prepare(*make_coco(tmp_path, looking_ahead))
    pipe = coco.train(tmp_path / "paged", 8, size=256, scale=(1, 1), keypoints=True)
    x = torch.cat([target["keypoints"][..., 0] for target in pipe.peek()["target"]])
    assert len(x) == 60 and (x[:, 0] < 100).any() and (x[:, 0] > 150).any()
    assert (x[:, 1] > x[:, 2]).all() and (x[:, 4] > x[:, 3]).all()
