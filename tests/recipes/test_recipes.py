"""What all recipes promise, and what each makes of its own data."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from support.peer_writers import make_tar, tar_bytes
from support.recipes import (
    EPISODES,
    RECIPES,
    SHAPES,
    archive,
    assert_same,
    caption,
    cifar_images,
    classes_of,
    encoded,
    grey,
    joined,
    latent,
    lengths,
    make_image_text,
    numbers_of,
    on_ranks,
    put,
)
from torch.utils.data import ChainDataset, DataLoader

import shardpipes as sp
from shardpipes.recipes import (
    cifar,
    image_text,
    imagenet,
    latents,
    segmentation,
    tokens,
    video_clips,
    volumes,
)

every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda r: r.__name__.split(".")[-1])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {recipe: make(tmp_path_factory.mktemp("data")) for recipe, (make, *_) in RECIPES.items()}


@pytest.fixture
def train(sources):
    return lambda r, size=1: r.train(sources[r], size, **RECIPES[r][1], **RECIPES[r][2])


@pytest.fixture
def val(sources):
    return lambda r, size=2: r.val(sources[r], size, **RECIPES[r][1])


def only_valid(batch):
    return {name: np.asarray(value)[batch["valid"].numpy()] for name, value in batch.items()}


@every_recipe
def test_validation_on_three_ranks_is_that_of_one(recipe, val, monkeypatch):
    shared = on_ranks(monkeypatch, 3, val(recipe))
    assert not shared["valid"].all()
    assert_same(only_valid(shared), only_valid(joined(val(recipe))))


@every_recipe
def test_training_is_split_reshuffled_and_resumed(recipe, train, monkeypatch):
    pipe = train(recipe)
    first, second = list(pipe), list(pipe)
    with pytest.raises(AssertionError):
        assert_same(joined(first), joined(second))
    resumed = train(recipe)
    resumed.restore(pipe.checkpoint(1, 2))
    assert_same(joined(resumed), joined(second[2:]))
    (values, *_) = on_ranks(monkeypatch, 3, pipe).values()
    assert len(first) <= len(values) < len(first) + 3


@every_recipe
def test_training_goes_on_with_other_ranks_and_batches(recipe, train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "2")
        state = train(recipe).checkpoint(0, 1)
    pipe = train(recipe, 2)
    pipe.restore(state)
    assert sum(1 for _ in pipe) == len(pipe) - 1


def test_spawned_workers_give_the_same_batches(train, val):
    pipes = [make(recipe, 2) for recipe in RECIPES for make in (train, val)]
    for pipe in pipes:
        pipe.set_epoch(1)
    # All in one worker, since each takes seconds to start.
    loader = DataLoader(ChainDataset(pipes), None, num_workers=1, multiprocessing_context="spawn")
    for theirs, ours in zip(loader, ChainDataset(pipes), strict=True):
        assert_same(theirs, ours)


@every_recipe
def test_two_workers_give_the_same_batches(recipe, train, val):
    for make in (train, val):
        assert_same(joined(make(recipe, 2).loader(2)), joined(make(recipe, 2)))


def test_cifar_10_keeps_its_records_in_order(sources):
    batch = joined(cifar.val(sources[cifar], 64))
    test = joined(cifar.val(sources[cifar].with_name("val"), 64))
    assert batch["label"].dtype == torch.int64
    assert [*batch["label"].tolist(), *test["label"].tolist()] == list(range(207))
    assert np.array_equal(torch.cat([batch["image"], test["image"]]), cifar_images(207))


def test_cifar_100_has_two_labels(tmp_path):
    rows = [bytes([n, 90 + n]) + image.tobytes() for n, image in enumerate(cifar_images(5))]
    files = {"train.bin": b"".join(rows[:3]), "test.bin": b"".join(rows[3:])}
    files["fine_label_names.txt"] = b"apple\n"
    files["train (1).bin"] = rows[0]
    with pytest.warns(UserWarning, match=r"left out 1 unknown files: .*train \(1\)"):
        cifar.prepare(archive(tmp_path / "c.tar.gz", "cifar-100-binary", files), tmp_path)
    batch = cifar.val(tmp_path / "val", 8).peek()
    assert (batch["coarse_label"].tolist(), batch["label"].tolist()) == ([3, 4], [93, 94])
    assert np.array_equal(batch["image"], cifar_images(5)[3:])


def test_cifar_shifts_and_mirrors_each_image_by_itself(train):
    batch = train(cifar, 200).peek()
    padded = np.pad(cifar_images(207), [(0, 0), (0, 0), (4, 4), (4, 4)])
    moves = [
        (top, left, way)
        for image, label in zip(batch["image"].numpy(), batch["label"], strict=True)
        for top, left, way in np.ndindex(9, 9, 2)
        if np.array_equal(padded[label, :, top:, left:][:, :32, :32], image[..., :: 1 - 2 * way])
    ]
    assert len(moves) == 200
    assert [len(set(choices)) for choices in zip(*moves, strict=True)] == [9, 9, 2]


def test_cifar_refuses_other_archives(tmp_path):
    pickled = archive(tmp_path / "py.tar.gz", "cifar-10-batches-py", {"data_batch_1": b"\x80"})
    ragged = archive(tmp_path / "ragged.tar.gz", "c", {"train.bin": bytes(3073)})
    whole = archive(tmp_path / "whole.tar.gz", "c", {"train.bin": cifar_images(3074).tobytes()})
    cut = put(tmp_path / "cut.tar.gz", whole.read_bytes()[:5000])
    for path, cause in [(pickled, "binary version"), (ragged, "3074 bytes"), (cut, "no whole")]:
        with pytest.raises(sp.DataError, match=cause):
            cifar.prepare(path, tmp_path / "out")


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_image_text_replaces_bad_samples_and_keeps_pairs(extension, tmp_path):
    source = make_image_text(tmp_path, extension)
    options = {"size": 16, "tokenize": lengths, "image": extension}
    good = [n for n in range(13) if n not in (4, 9)]
    batch = image_text.train(source, 13, **options).peek()
    numbers = numbers_of(batch["image"]).tolist()
    assert len(numbers) == 13 and sorted(set(numbers)) == good
    assert batch["text"] == [caption(n) for n in numbers]
    assert batch["tokens"].tolist() == [len(caption(n)) for n in numbers]
    batch = joined(image_text.val(source, 4, **options))
    assert numbers_of(batch["image"][batch["valid"]]).tolist() == good


def test_image_text_buckets_by_aspect(tmp_path, monkeypatch):
    shapes, members = [(20, 44), (30, 30), (50, 24)], []
    for n in range(24):
        height, width = shapes[n % 3]
        photo = b"<html>" if n == 4 else encoded(np.full((height, width, 3), 9, np.uint8), "JPEG")
        note = json.dumps({"width": width, "height": height}).encode()
        members += [(f"{n}.jpg", photo), (f"{n}.txt", b"%d" % n), (f"{n}.json", note)]
    put(tmp_path / "0.tar", tar_bytes(members))
    buckets = [(8, 16), (12, 12), (16, 8)]
    pipe, seen = image_text.train(tmp_path, 4, buckets=[*buckets, (1, 99)]), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        pipe.set_epoch(1)
        for batch in pipe:
            seen += (numbers := list(map(int, batch["text"])))
            assert {(4, 3, *buckets[n % 3]) for n in numbers} == {batch["image"].shape}
    assert len(seen) == 24 and set(seen) == set(range(24)) - {4}
    with pytest.raises(sp.DataError, match="width and height"):
        image_text.train(make_image_text(tmp_path / "bare"), 4, buckets=buckets)


@pytest.mark.parametrize("recipe", [image_text, segmentation])
def test_prepare_indexes_tars_and_changes_no_batch(recipe, tmp_path):
    source = RECIPES[recipe][0](tmp_path)
    before = joined(recipe.val(source, 4, size=300))
    recipe.prepare(source)
    assert len(list(tmp_path.glob("*.idx"))) == len(list(tmp_path.glob("*.tar")))
    assert_same(joined(recipe.val(source, 4, size=300)), before)


def test_segmentation_moves_photo_and_mask_alike(sources):
    pipe = segmentation.train(sources[segmentation], 5, size=(48, 64), ignore=-1)
    batch = joined(batch for _ in range(8) for batch in pipe)
    image, label = batch["image"][:, 0].long(), batch["label"]
    assert label.shape == (40, 48, 64) and label.dtype == torch.int64
    assert batch["image"].dtype == torch.uint8
    assert label.unique().tolist() == [-1, 0, 40, 80, 120, 160, 200]
    assert not image[label == -1].any()

    def error(shift):
        return ((image.roll(shift, (1, 2)) - label).abs() * (label >= 0)).float().mean()

    # The photo is blended at the edges of squares, but fits the mask best where it lies.
    assert error((0, 0)) < min(5, *(error(by) / 1.5 for by in [(0, 1), (0, -1), (1, 0), (-1, 0)]))
    assert len(label.unique(dim=0)) > 35


def test_segmentation_scales_and_mirrors(sources):
    pipe = segmentation.train(sources[segmentation], 5, size=600, scale=(2, 2))
    found = Counter()
    for label in joined(batch for _ in range(3) for batch in pipe)["label"].numpy():
        height, width = (label[:, 0] != 255).sum(), (label[0] != 255).sum()
        doubled = classes_of(height // 2, width // 2).repeat(2, 0).repeat(2, 1)
        found.update(way for way in (1, -1) if (label[:height, :width] == doubled[:, ::way]).all())
    assert found[1] and found[-1] and found.total() == 15


def test_segmentation_validates_on_whole_masks(sources):
    label = segmentation.val(sources[segmentation], 5, size=(100, 150)).peek()["label"]
    assert np.array_equal(label[1, :40, :50], classes_of(40, 50))
    assert (label[1] == 255).sum() == 200 * 300 - 40 * 50
    assert np.array_equal(label[4], classes_of(200, 300))
    batch = segmentation.val(sources[segmentation], 5).peek()
    assert batch["image"].shape == (5, 3, 512, 512) and batch["label"][4, :200, :300].equal(
        label[4]
    )


def test_segmentation_reads_masks_of_16_bits_and_names_unusable_ones(tmp_path):
    def first(name, mask):
        tar = make_tar(tmp_path / name, [("a.png", grey(1, "PNG")), ("a.seg.png", encoded(mask))])
        return segmentation.val(tar, 1, size=(40, 56), image="png", label="seg.png").peek()

    assert (first("deep.tar", np.full((40, 56), 3000, np.uint16))["label"] == 3000).all()
    with pytest.raises(sp.DataError, match=r"rgb\.tar.*has colours"):
        first("rgb.tar", np.zeros((40, 56, 3), np.uint8))
    with pytest.raises(sp.DataError, match=r"small\.tar.*other proportions"):
        first("small.tar", np.zeros((56, 40), np.uint8))


def test_latents_train_and_validate_at_once(train, val):
    numbers = []
    for batch in train(latents).loader(2):
        numbers.append(int(batch["latents_256"].min()))
        assert batch.keys() == SHAPES.keys()
        whole = joined(val(latents))
        for name in SHAPES:
            assert batch[name].dtype == torch.float16
            assert np.array_equal(batch[name][0], latent(numbers[-1], name))
            assert np.array_equal(whole[name], [latent(n, name) for n in range(11)])
    assert sorted(numbers) == list(range(11)) != numbers


def test_latents_of_another_shape_are_named(sources):
    with pytest.raises(sp.DataError, match=r"shard\.00000.*latents_256.*32 bytes"):
        latents.val(sources[latents], 1, shapes={"latents_256": (4, 32, 32)}).peek()


def test_volumes_are_patched_at_one_place(train, val):
    whole = np.arange(7 * 6 * 8 * 10).reshape(7, 6, 8, 10)
    assert np.array_equal(joined(val(volumes))["label"], whole)
    batch = joined(train(volumes))
    corners = [np.unravel_index(int(label.min()), whole.shape) for label in batch["label"]]
    assert sorted(corner[0] for corner in corners) == list(range(7))
    assert len({corner[1:] for corner in corners}) > 1
    patches = [whole[n, z : z + 2, y : y + 3, x : x + 4] for n, z, y, x in corners]
    assert np.array_equal(batch["label"], patches)
    assert np.array_equal(batch["image"], np.stack([patches, np.negative(patches)], 1))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_volumes_on_a_gpu_are_those_on_the_cpu(sources):
    make = partial(volumes.train, sources[volumes], 2, patch=(2, 3, 4))
    batch = joined(make(device="cuda"))
    assert batch["image"].is_cuda
    assert_same({name: value.cpu() for name, value in batch.items()}, joined(make()))


def clips(stride):
    """The frames, episode and padding of each clip of 3 frames, 2 apart."""
    for episode, end in enumerate(np.cumsum(EPISODES).tolist()):
        for start in range(end - EPISODES[episode], end, stride):
            due = range(start, start + 6, 2)
            yield [min(n, end - 1) for n in due], [episode] * 3, [n >= end for n in due]


def test_video_clips_stay_in_their_episode(train, val):
    def described(batch):
        assert batch["image"].shape[1:] == (3, 3, 8, 8)
        parts = numbers_of(batch["image"]), batch["episode"], batch["padding"]
        return list(zip(*(part.tolist() for part in parts), strict=True))

    assert sorted(described(joined(train(video_clips, 6)))) == list(clips(1))
    assert described(joined(val(video_clips))) == list(clips(6))


def test_video_clips_have_one_crop_and_bring_other_fields(tmp_path):
    image = encoded(cifar_images(1)[0].transpose(1, 2, 0))
    steps = [{"image": image, "episode": 0, "action": np.float32([n, -n])} for n in range(4)]
    sp.write_paged(steps, tmp_path)
    batch = video_clips.train(tmp_path, 4, size=8, frames=2).peek()
    assert torch.equal(batch["image"][:, 0], batch["image"][:, 1])
    assert len(batch["image"].unique(dim=0)) == 4
    assert sorted(batch["action"][..., 0].tolist()) == [[0, 1], [1, 2], [2, 3], [3, 3]]


def test_tokens_are_targets_once(train, val):
    for batch in joined(train(tokens)), joined(val(tokens)):
        assert batch["input"].dtype == torch.int64 and batch["input"].shape == (13, 8)
        assert torch.equal(batch["target"], batch["input"] + 1)
        assert sorted(batch["target"].view(-1).tolist()) == list(range(40_001, 40_105))


def test_tokens_mix_by_weight(tmp_path, monkeypatch):
    np.save(tmp_path / "web.npy", np.arange(2401))
    np.save(tmp_path / "code.npy", np.arange(100_000, 100_401))
    corpora = [tmp_path / "web.npy", tmp_path / "code.npy"]
    batch = on_ranks(monkeypatch, 2, tokens.train(corpora, 1, length=4, weights=[3, 1]))
    counts = Counter(batch["input"][:, 0].tolist())
    assert [counts[n] for n in range(0, 2400, 4)] == [1] * 600
    assert [counts[n] for n in range(100_000, 100_400, 4)] == [2] * 100
    assert torch.equal(batch["target"], batch["input"] + 1)
    with pytest.raises(ValueError, match="one corpus for each weight"):
        tokens.train(corpora[0], 1, weights=[3, 1])


def test_tokens_are_never_guessed(sources, tmp_path):
    with pytest.raises(sp.PipeError, match="dtype"):
        tokens.val(sources[tokens], 1)
    header = np.pad(np.array([20240520, 1, 100], "<i4"), (0, 253))
    path = put(tmp_path / "a.bin", header.tobytes() + np.arange(100, dtype="<u2").tobytes())
    for dtype in None, "uint16":
        assert tokens.val(path, 1, length=3, dtype=dtype).peek()["target"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("ids", [np.zeros(64), np.zeros((64, 4), int)], ids=["floats", "rows"])
def test_tokens_are_flat_integers(ids, tmp_path):
    np.save(tmp_path / "a.npy", ids)
    with pytest.raises(sp.DataError, match="flat arrays of integers"):
        tokens.val(tmp_path / "a.npy", 2, length=8).peek()


def test_prepare_overwrites_only_when_asked(tmp_path):
    for recipe, source, out in [
        (imagenet, "train", "paged"),
        (video_clips, "frames", "paged"),
        (cifar, "cifar-10-binary.tar.gz", "."),
    ]:
        (root := tmp_path / recipe.__name__).mkdir()
        data = RECIPES[recipe][0](root)
        count = len(sp.open_dataset(data))
        with pytest.raises(sp.UsageError, match="overwrite=True"):
            recipe.prepare(root / source, root / out)
        recipe.prepare(root / source, root / out, overwrite=True)
        assert len(sp.open_dataset(data)) == count


def test_video_clips_refuse_to_leave_out_a_frame(tmp_path):
    for name in ("a/0.jpg", "a/notes.txt"):
        put(tmp_path / "frames" / name, grey(0))
    for name in ("a/1.bmp", "b/deeper/0.jpg", "stray.jpg"):
        stray = put(tmp_path / "frames" / name, grey(0))
        with pytest.raises(sp.DataError, match=f"{name} would be left out"):
            video_clips.prepare(tmp_path / "frames", tmp_path / "out")
        stray.unlink()
    video_clips.prepare(tmp_path / "frames", tmp_path / "out")
    assert len(sp.open_dataset(tmp_path / "out")) == 1
