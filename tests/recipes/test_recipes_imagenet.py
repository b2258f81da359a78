"""The imagenet recipe, and its label files as people save them."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support.recipes import (
    VAL_LABELS,
    WNIDS,
    assert_same,
    encoded,
    grey,
    joined,
    make_imagenet,
    numbers_of,
    put,
)

import shardpipes as sp
from shardpipes.recipes import imagenet, self_supervised

DEVKIT_IDS = [2, 3, 1]


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    return make_imagenet(tmp_path_factory.mktemp("data"))


def test_labels_follow_the_sorted_folders(paged):
    batch = joined(imagenet.train(paged, 7, size=16))
    numbers = numbers_of(batch["image"])
    assert batch["image"].shape == (14, 3, 16, 16)
    assert sorted(numbers.tolist()) == list(range(14))
    assert batch["label"].tolist() == (numbers % 3).tolist()


@pytest.mark.parametrize("recipe", [imagenet.train, imagenet.val])
def test_a_size_is_a_side_or_a_pair(paged, recipe):
    assert recipe(paged, 2, size=(16, 24)).peek()["image"].shape == (2, 3, 16, 24)
    with pytest.raises(sp.UsageError, match="size"):
        recipe(paged, 2, size="large")


def write_labels(folder, kind):
    named = [(f"ILSVRC2012_val_{n + 1:08d}", label) for n, label in enumerate(VAL_LABELS)]
    boxes = [f"{name},{WNIDS[n]} 1 2 30 40 {WNIDS[n]} 5 6 7 8 " for name, n in reversed(named)]
    lines = {
        "kaggle": ["\ufeffImageId,PredictionString", *boxes],
        "caffe": [f"{name}.JPEG {label}" for name, label in named],
        "paths": [f"val/{name}.jpeg {label}" for name, label in named],
        "spreadsheet": [
            "Val 2012",
            "Class;ID",
            *(f'"{WNIDS[n]}";"{i}"' for i, n in named),
        ],
        "numbered": [",id,class", *(f"{k},{i},{WNIDS[n]}" for k, (i, n) in enumerate(named))],
        "windows": [f"C:\\val\\{name.upper()}.JPG\t{label}" for name, label in named],
        "titled": ["WordNet id", *(WNIDS[label] for label in VAL_LABELS)],
        "wnids": [WNIDS[label] for label in VAL_LABELS],
        "devkit": [str(DEVKIT_IDS[label]) for label in VAL_LABELS],
    }[kind]
    if kind == "devkit":
        rows = [*sorted(zip(DEVKIT_IDS, WNIDS, strict=True)), (4, "n00001740")]  # an inner node
        synsets = np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O")])[:, None]
        pytest.importorskip("scipy.io").savemat(folder / "meta.mat", {"synsets": synsets})
    return put(folder / "labels.txt", "\r\n".join([*lines, "", ""]).encode())


@pytest.mark.parametrize(
    "kind",
    ["kaggle", "caffe", "paths", "spreadsheet", "numbered", "windows", "titled", "wnids", "devkit"],
)
def test_label_files_agree(kind, paged, tmp_path):
    images = paged.with_name("val")
    imagenet.prepare(images, tmp_path / "val", labels=write_labels(tmp_path, kind))
    batch = joined(imagenet.val(tmp_path / "val", 4, size=16))
    assert batch["label"].tolist() == VAL_LABELS
    assert numbers_of(batch["image"]).tolist() == list(range(7))
    assert sp.open_dataset(tmp_path / "val")[3]["image"] == grey(3)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (WNIDS, "3 labels for 7 JPEGs"),
        (["1"] * 7, "put its meta.mat beside it"),
        ([f"other_{n}.JPEG 0" for n in range(7)], "a name such as .*00000001"),
        (["ILSVRC2012_val_00000001 0"], "no label for .*00000002"),
        (["ILSVRC2012_val_00000001 0", "ILSVRC2012_val_00000001 1"], "line 2: .*another label"),
        (["", "0,ILSVRC2012_val_00000001,5"], "line 2: '0 5' is no WordNet id"),
        ([f"ILSVRC2012_val_{n:08d} {WNIDS[0] if n > 1 else 0}" for n in range(1, 8)], "from 0 on"),
        ([f"ILSVRC2012_val_{n:08d}.JPEG {n}" for n in range(1, 8)], "labels from 0 on"),
        (["tench"] * 7, "give a WordNet id"),
    ],
)
def test_refuses_labels_that_it_would_misread(lines, cause, paged, tmp_path):
    labels = put(tmp_path / "labels.txt", "\n".join(lines).encode())
    with pytest.raises(sp.DataError, match=cause):
        imagenet.prepare(paged.with_name("val"), tmp_path / "val", labels=labels)


def test_names_scipy_when_it_is_missing(paged, tmp_path, monkeypatch):
    labels = write_labels(tmp_path, "devkit")
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(ImportError, match="pip install scipy"):
        imagenet.prepare(paged.with_name("val"), tmp_path / "val", labels=labels)


def test_validation_matches_torchvision(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    noise = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    photo = put(
        tmp_path / "in/a/0.JPEG", encoded(Image.fromarray(noise).resize((500, 375)), "JPEG")
    )
    imagenet.prepare(tmp_path / "in", tmp_path / "out")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    theirs = transforms.Compose([*steps, normalize])(Image.open(photo))
    ours = imagenet.normalize(imagenet.val(tmp_path / "out", 1).peek()["image"])
    torch.testing.assert_close(ours[0], theirs, rtol=0, atol=2.1 / 255 / 0.224)
    assert ours.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_labels_in_other_encodings(encoding, paged, tmp_path):
    text = "\n".join(["Clés", *(WNIDS[label] for label in VAL_LABELS)])
    labels = put(tmp_path / "labels.txt", text.encode(encoding))
    imagenet.prepare(paged.with_name("val"), tmp_path / "val", labels=labels)
    assert [sample["label"] for sample in sp.open_dataset(tmp_path / "val")] == VAL_LABELS


def test_a_part_of_the_validation_set_keeps_its_labels(tmp_path):
    put(tmp_path / "few/ILSVRC2012_val_00000002.JPEG", grey(1))
    other = put(tmp_path / "few/ILSVRC2012_val_00000003.png", grey(2))
    labels = write_labels(tmp_path, "kaggle")
    with pytest.raises(sp.DataError, match=r"3\.png is no JPEG"):
        imagenet.prepare(tmp_path / "few", tmp_path / "val", labels=labels)
    other.rename(other.with_name("notes.txt"))
    imagenet.prepare(tmp_path / "few", tmp_path / "val", labels=labels)
    assert [sample["label"] for sample in sp.open_dataset(tmp_path / "val")] == [VAL_LABELS[1]]


@pytest.mark.parametrize("preset", ["basic", "randaugment", "timm", "torchvision"])
def test_a_preset_augments_mixes_and_resumes(paged, preset):
    def loader():
        then = imagenet.batch_operations(preset, num_classes=3)
        return imagenet.train(paged, 4, preset=preset).loader(then=then)

    first, second = loader(), loader()
    batches, side = list(first), 176 if preset == "torchvision" else 224
    assert batches[0]["image"].shape == (4, 3, side, side)
    if preset in ("timm", "torchvision"):
        assert batches[0]["label"].min().item() == pytest.approx(0.1 / 3)
    else:
        assert batches[0]["label"].shape == (4,)
    second.dataset.restore(first.dataset.checkpoint(0, 1))
    assert_same(joined(second), joined(batches[1:]))
    images = joined(imagenet.train(paged, 7, size=32, preset=preset))["image"].flatten(1)
    assert (images.float().std(1) > 5).any() == (preset != "basic")  # the photos are flat


def test_batch_operations_normalize_as_the_function_does(paged):
    val = imagenet.val(paged, 14, size=16)
    (batch,) = val.loader(then=imagenet.batch_operations())
    torch.testing.assert_close(batch["image"], imagenet.normalize(val.peek()["image"]))


def test_the_default_preset_is_the_chain_that_old_checkpoints_name(paged):
    assert "{'image': RandomResizedCrop(224, flip=True)}" in repr(imagenet.train(paged, 2))
    assert "CenterCrop(224, resize=256)" in repr(imagenet.val(paged, 2))
    assert "resize=232" in repr(imagenet.val(paged, 2, preset="torchvision"))
    with pytest.raises(sp.UsageError, match="preset must be one of"):
        imagenet.train(paged, 2, preset="deit")


@pytest.mark.parametrize(
    ("views", "shapes"),
    [
        ("simclr", {"global": (7, 2, 3, 224, 224)}),
        ("dino", {"global": (7, 2, 3, 224, 224), "local": (7, 8, 3, 96, 96)}),
        (self_supervised.dino(16, local_views=0), {"global": (7, 2, 3, 16, 16)}),
    ],
    ids=["simclr", "dino", "small"],
)
def test_self_supervised_views_differ_and_resume_on_workers(paged, views, shapes):
    pipe = self_supervised.train(paged, 7, views=views)
    _, batch = pipe
    assert {name: view.shape for name, view in batch["image"].items()} == shapes
    assert not any(torch.equal(view[:, 0], view[:, 1]) for view in batch["image"].values())
    pipe.restore(pipe.checkpoint(0, 1))
    (again,) = pipe.loader(2)
    assert_same(again["image"], batch["image"])
