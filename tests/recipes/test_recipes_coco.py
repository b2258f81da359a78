"""The COCO recipe, on a small copy of that dataset's layout."""

import json

import numpy as np
import pytest
import torch
from support.photos import saved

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
    ],
)
def test_faults_are_named(tmp_path, change, message):
    with pytest.raises(sp.DataError, match=message):
        coco.prepare(*make_coco(tmp_path, change))
