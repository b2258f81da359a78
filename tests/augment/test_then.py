"""`decoder.then`: alone, in pipes, and with the user's functions."""

import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.photos import photo, saved

import shardpipes as sp
from shardpipes import augment as A

PHOTO = photo(60, 80)
JPEG = sp.Jpeg()(PHOTO)
CROP = sp.RandomResizedCrop(24, flip=True)
EVERYTHING = (
    A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
    A.RandomGrayscale(0.2),
    A.GaussianBlur(9, p=0.5),
    A.RandomSolarize(128, 0.2),
    A.RandomAffine(20, (0.1, 0.1), interpolation="bicubic", p=0.3),
    A.RandAugment(),
    A.RandAugment("rand-m9-mstd0.5-inc1"),
    A.TrivialAugmentWide(interpolation="bilinear"),
    A.RandomErasing(value="random"),
    A.RandomErasing(value=(1, 2, 3)),
)


def noisy(image):
    return image + random.random() + np.random.rand() + torch.rand(())


def images(decoder, workers=0, threads=0):
    pipe = sp.from_iterable([{"image": JPEG}] * 24).decode({"image": decoder}, threads=threads)
    return torch.cat([batch["image"] for batch in pipe.batch(6).split_by_worker().loader(workers)])


@pytest.mark.parametrize("last", [(), (noisy,)])
def test_threads_and_workers_change_nothing(last):
    decoder = CROP.then(*EVERYTHING, *last)
    expected = images(decoder)
    assert len(expected.unique(dim=0)) == 24
    assert images(decoder, threads=3).equal(expected)
    assert images(decoder, workers=2).equal(expected)
    samples = sp.from_iterable([{"image": JPEG}] * 24).decode({"image": decoder})
    assert torch.stack([sample["image"] for sample in samples]).equal(expected)


def test_results_go_into_the_given_memory_and_the_source_is_left_alone():
    source, out = PHOTO.copy(), np.empty((24, 24, 3), np.uint8)
    assert CROP.then(*EVERYTHING).decode(source, 3, out) is out
    assert np.array_equal(out, CROP.then(*EVERYTHING)(source, key=3).permute(1, 2, 0))
    for decoder in (sp.FullImage(), sp.Resize((60, 80)), sp.Resize(60), sp.CenterCrop((60, 80))):
        decoder.then(*EVERYTHING)(source, key=3)
        decoder.then(torch.Tensor.zero_)(source, key=3)
    assert np.array_equal(source, PHOTO)


def test_chaining_pickling_and_clips_keep_the_result():
    decoder = CROP.then(*EVERYTHING)
    chained = CROP.then(*EVERYTHING[:3]).then().then(*EVERYTHING[3:])
    assert repr(chained) == repr(decoder)
    for key in (0, 2**64 - 1, np.uint64(5)):
        expected = decoder(JPEG, key)
        assert chained(JPEG, key).equal(expected)
        assert pickle.loads(pickle.dumps(decoder))(JPEG, key).equal(expected)
        assert decoder([JPEG] * 3, key).equal(expected.expand(3, -1, -1, -1))
    assert len(CROP.then(noisy)([JPEG] * 3).unique(dim=0)) == 1


def test_joined_tables_equal_one_table_after_another():
    operations = [A.RandAugment(), A.RandomSolarize(99, 1), A.ColorJitter(0.5, 0.5)]
    for key in range(60):
        pixels = PHOTO
        for operation in operations:
            pixels = sp.FullImage().then(operation).decode(pixels, key)
        assert np.array_equal(sp.FullImage().then(*operations).decode(PHOTO, key), pixels)


def test_chances_are_as_given_and_independent_of_each_other_and_of_the_flip():
    # Each of these leaves its own mark on the three pixels.
    decoder = sp.FullImage().then(
        A.RandomSolarize(250, 0.5), A.RandomSolarize(200, 0.5), A.RandomGrayscale(0.2)
    )
    pixels = np.array([[[255, 255, 255], [200, 200, 200], [0, 0, 100]]], np.uint8)
    results = [decoder.decode(pixels, key)[0] for key in range(3000)]
    marks = [(r[1, 0] == 55, r[2, 0] > 0, CROP.flips(key)) for key, r in enumerate(results)]
    assert np.mean(marks, 0) == pytest.approx((0.5, 0.2, 0.5), abs=0.03)
    assert np.abs(np.corrcoef(np.transpose(marks)) - np.eye(3)).max() < 0.06
    assert np.mean([r[0, 0] == 255 for r in results]) == pytest.approx(0.25, abs=0.03)


def test_what_a_key_draws_never_changes():
    decoder = sp.FullImage().then(A.RandAugment(), A.RandomErasing(1, value="random"))
    pixels = np.arange(48 * 48).astype(np.uint8).reshape(48, 48)
    means = [decoder.decode(pixels, key).mean() for key in range(6)]
    assert means == pytest.approx([122.8, 121.0, 125.0, 126.8, 125.6, 75.8], abs=0.3)


def test_the_text_for_checkpoints():
    decoder = sp.Resize(8).then(A.RandAugment(2, 7), A.RandomErasing(0.25, [0.1, 0.2]), noisy)
    assert repr(decoder) == (
        "Resize(8).then(RandAugment(magnitude=7), RandomErasing(p=0.25, scale=(0.1, 0.2)), noisy)"
    )


def test_a_checkpoint_resumes_and_refuses_other_operations():
    def chain(magnitude):
        decoder = CROP.then(A.RandAugment(2, magnitude), lambda image: noisy(image))
        return sp.from_iterable([{"image": JPEG}] * 8).decode({"image": decoder}).batch(2)

    state, resumed = chain(9).checkpoint(0, 3), chain(9)
    resumed.restore(state)
    assert next(iter(resumed))["image"].equal(list(chain(9))[3]["image"])
    with pytest.raises(sp.UsageError, match="magnitude=5"):
        chain(5).restore(state)


def test_torchvisions_transforms_stand_among_the_operations():
    v1 = pytest.importorskip("torchvision.transforms")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    decoder = CROP.then(
        v1.RandomCrop(20),
        A.RandAugment(),
        v2.ToPILImage(),
        ImageOps.flip,
        A.RandomErasing(),
        v2.RandomPerspective(),
        v2.ToDtype(torch.bfloat16, scale=True),
    )
    batch = images(decoder)
    assert (batch.shape, batch.dtype) == ((24, 3, 20, 20), torch.bfloat16)
    assert images(decoder, threads=3).equal(batch)
    state = torch.get_rng_state()
    decoder(JPEG, key=1)
    assert torch.get_rng_state().equal(state)


def test_a_function_may_return_any_shape_or_a_tensor_that_it_keeps():
    assert images(CROP.then(torch.flatten)).shape == (24, 3 * 24 * 24)
    kept = torch.zeros(1, 4, 4, dtype=torch.uint8)
    assert CROP.then(lambda _: kept, A.RandomSolarize(0, 1))(JPEG).eq(255).all()
    assert not kept.any()


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ((noisy, A.RandAugment()), "uint8 images"),
        ((torch.flatten, A.RandAugment()), r"\(C, H, W\)"),
        ((np.asarray,), "must return a tensor"),
    ],
)
def test_a_functions_unusable_result_is_not_taken_for_bad_data(operations, message):
    with pytest.raises(sp.UsageError, match=message):
        images(CROP.then(*operations))


def test_a_bad_file_is_bad_data():
    with pytest.raises(sp.DataError):
        CROP.then(*EVERYTHING)(JPEG[:300])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("size", [(1, 1), (1, 7), (5, 1), (2, 2), (31, 17)])
def test_every_mode_and_size(mode, size):
    decoder = sp.Resize(size, mode=mode).then(*EVERYTHING)
    for key in range(40):
        assert decoder(PHOTO, key).shape == (len(mode), *size)


def test_alpha_moves_with_the_image_and_keeps_its_values():
    source = saved(Image.fromarray(np.dstack([PHOTO, PHOTO[..., 0]])), "PNG")
    colors = A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.RandomSolarize(100), A.RandomGrayscale(0.3)
    moves = A.RandomAffine(30, interpolation="bilinear"), A.GaussianBlur(5)
    for key in range(8):
        ours = sp.FullImage(mode="RGBA").then(*colors, *moves)(source, key).int()
        assert (ours[:3] - sp.FullImage().then(*colors, *moves)(PHOTO, key)).abs().max() <= 1
        assert (ours[3] - sp.FullImage().then(*moves)(PHOTO, key)[0]).abs().max() <= 1


def test_a_mask_with_the_same_affine_stays_on_its_image():
    classes = PHOTO[..., 0] // 32
    mask, affine = Image.fromarray(classes), A.RandomAffine(30, (0.2, 0.2), (0.7, 1.4), p=0.8)
    mask.putpalette(range(24))
    crop = {"size": 32, "flip": True, "interpolation": "nearest"}
    decoders = {
        "image": sp.RandomResizedCrop(**crop).then(A.RandomGrayscale(1), affine),
        "mask": sp.RandomResizedCrop(**crop, mode="keep").then(affine),
    }
    samples = sp.from_iterable([{"image": classes * 30, "mask": saved(mask, "PNG")}] * 16)
    batch = samples.decode(decoders).batch(16).peek()
    assert batch["image"][:, :1].equal(batch["mask"] * 30)
    for mask_decoder in (sp.RandomResizedCrop(**crop, mode="keep"), sp.Mask()):
        with pytest.raises(sp.UsageError, match="RandomAffine"):
            samples.decode({**decoders, "mask": mask_decoder}).peek()


def test_one_transform_that_would_draw_differently_for_two_fields_is_refused():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    color, turn = v2.Compose([v2.ColorJitter(0.4)]), v2.Compose([v2.RandomRotation(30)])
    samples = sp.from_iterable([{"a": PHOTO, "b": PHOTO}])
    sample = samples.decode({"a": CROP.then(turn), "b": CROP.then(turn)}).peek()
    assert sample["a"].equal(sample["b"])
    with pytest.raises(sp.UsageError, match="share their crop"):
        samples.decode({"a": CROP.then(color, turn), "b": CROP.then(turn)}).peek()


def test_erasing_covers_one_box_with_a_color_or_with_standard_noise():
    white, box = np.full((200, 200, 3), 255, np.uint8), (1, (0.5, 0.5), (2, 2))
    assert sp.FullImage().then(A.RandomErasing(*box))(white, 0).eq(255).all()  # It cannot fit.
    box = 1, (0.25, 0.25), (1, 1)
    erased = sp.FullImage().then(A.RandomErasing(*box, (1, 2, 3))).decode(white, 0)
    inside = (erased == (1, 2, 3)).all(2)
    assert inside.sum() == 100 * 100 and (erased[~inside] == 255).all()
    mean, std = (0.4, 0.5, 0.6), (0.1, 0.12, 0.08)
    erased = sp.FullImage().then(A.RandomErasing(*box, "random", mean=mean, std=std))
    noise = (erased.decode(white, 0)[inside] / 255 - mean) / std
    assert np.abs(noise.mean(0)).max() < 0.04
    assert np.abs(np.cov(noise.T) - np.eye(3)).max() < 0.05


def test_a_large_image_is_blurred_without_seams():
    pixels = np.tile(PHOTO, (9, 9, 1))
    blurred = sp.FullImage().then(A.GaussianBlur(13, 2)).decode(pixels).astype(int)
    assert np.abs(blurred[60:420] - blurred[120:480]).max() <= 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: CROP.then(A.RandAugment),
        lambda: CROP.then([A.RandAugment()]),
        lambda: CROP.then(sp.Resize(8)),
        lambda: sp.FullImage(mode="keep").then(A.RandAugment()),
        lambda: sp.FullImage(mode="keep").then(A.RandomAffine(5, interpolation="bilinear")),
        lambda: A.ColorJitter(-1),
        lambda: A.ColorJitter((1.2, 0.8)),
        lambda: A.ColorJitter(hue=0.6),
        lambda: A.ColorJitter(float("nan")),
        lambda: A.RandomGrayscale(1.5),
        lambda: A.GaussianBlur(4),
        lambda: A.GaussianBlur((3, 3, 3)),
        lambda: A.GaussianBlur(3, 0),
        lambda: A.RandomSolarize(0.5),
        lambda: A.RandomAffine(-5),
        lambda: A.RandomAffine(5, translate=0.1),
        lambda: A.RandomAffine(5, scale=(0, 1)),
        lambda: A.RandomAffine(5, shear=(1, 2, 3)),
        lambda: A.RandomAffine(5, interpolation="lanczos"),
        lambda: A.RandomAffine(5, fill=(0.5, 0.5, 0.5)),
        lambda: A.RandomAffine(5, fill={"others": 0}),
        lambda: A.RandomErasing(value="pixel"),
        lambda: A.RandomErasing(scale=(0.5, 2)),
        lambda: A.RandomErasing(mean=(124, 116, 104)),
        lambda: A.RandAugment(-1),
        lambda: A.RandAugment(2, 31),
        lambda: A.RandAugment("rand-m9", 5),
        lambda: A.RandAugment("augmix-m5"),
        lambda: A.RandAugment("rand-m9-w0"),
        lambda: A.RandAugment("rand-m9-m5"),
        lambda: A.RandAugment("rand-tweights-n16"),
        lambda: A.TrivialAugmentWide(1),
    ],
)
def test_wrong_arguments_raise_at_once(build):
    with pytest.raises(sp.UsageError):
        build()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_operations_start_no_threads():
    script = """
import os, cv2, numpy as np, shardpipes as sp
from shardpipes import augment as A
before = len(os.listdir("/proc/self/task"))
all_of = [A.ColorJitter(.4, .4, .4, .1), A.GaussianBlur(5, 1), A.RandomGrayscale(1)]
all_of += [A.RandomAffine(9, interpolation=name) for name in ("nearest", "bilinear", "bicubic")]
all_of += [A.RandomErasing(1, (.9, .9), (1, 1), "random"), A.RandAugment("rand-n50-p1")]
for mode, side in [("RGB", 224), ("RGB", 256), ("RGBA", 256), ("L", 443), ("L", 1100)]:
    sp.FullImage(mode=mode).then(*all_of).decode(np.ones((side, side), np.uint8), 1)
sp.FullImage().then(*all_of[:3]).decode(np.ones((1100, 1100), np.uint8), 1)
assert len(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
