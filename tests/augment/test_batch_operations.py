"""Operations on batches, against torchvision's; and `loader(then=)`, which runs them."""

import collections
import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import augment as A

v2 = pytest.importorskip("torchvision.transforms.v2")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (4, 3, 12, 16), np.uint8))
FLOATS, LABELS = IMAGES / 255, torch.tensor([3, 0, 4, 1])


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("images", [IMAGES, FLOATS], ids=["uint8", "float"])
def test_normalize_is_torchvisions(images, dtype):
    images = images.contiguous(memory_format=torch.channels_last)
    before, ours = images.clone(), A.Normalize(MEAN, STD, dtype=dtype)(images)
    assert ours.dtype == (dtype or torch.float32)
    theirs = v2.Normalize(MEAN, STD)(FLOATS)
    assert torch.allclose(ours.float(), theirs, 2**-8 * (dtype == torch.bfloat16), 1e-6)
    assert ours.stride() == images.stride() and torch.equal(images, before)


def test_normalize_finds_the_images_and_nothing_else():
    normalize, masks = A.Normalize(0, 1), IMAGES[:, :1]
    pair = collections.namedtuple("pair", "x y")
    batch = normalize({"image": {"a": IMAGES, "b": list(IMAGES)}, "mask": masks})
    assert batch["mask"] is masks and torch.equal(batch["image"]["b"][2], FLOATS[2])
    assert torch.equal(normalize({"cls": LABELS, "jpg": IMAGES})["jpg"], FLOATS)
    assert torch.equal(normalize(pair(IMAGES, LABELS)).x, FLOATS)
    assert torch.equal(A.Normalize(0, 1, field="b")({"a": masks, "b": IMAGES})["b"], FLOATS)
    assert type(normalize(v2.ToImage()(IMAGES))).__name__ == "Image"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_is_torchvisions_at_equal_parameters(name, seed, monkeypatch):
    before = FLOATS.clone()
    images, labels = getattr(A, name)(num_classes=5)((FLOATS, LABELS), rng(seed))
    rows, columns = (images != FLOATS).any(1).any(0).nonzero().T.tolist()
    box = (min(columns), min(rows), max(columns) + 1, max(rows) + 1) if rows else (0, 0, 0, 0)
    drawn = {"lam": float(labels[0, 3]), "box": box, "lam_adjusted": 1 - len(rows) / (12 * 16)}
    theirs = getattr(v2, name)(num_classes=5)
    monkeypatch.setattr(theirs, "make_params", lambda _: drawn)
    torch.testing.assert_close((images, labels), theirs(FLOATS, LABELS))
    assert torch.equal(FLOATS, before)


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_shares_have_torchvisions_distribution(name):
    torch.manual_seed(0)
    shares = [
        [float(mix((FLOATS, LABELS))[1][0, 3]) for _ in range(1000)]
        for mix in (getattr(each, name)(alpha=0.5, num_classes=5) for each in (A, v2))
    ]
    assert stats.ks_2samp(*shares, method="asymp").pvalue > 0.01


def test_smoothing_gives_the_loss_that_torch_smooths():
    batch = {"image": FLOATS, "y": LABELS}
    plain, smooth = (
        A.MixUp(num_classes=5, label_smoothing=share, labels_getter=getter)(batch, rng())["y"]
        for share, getter in [(0, "y"), (0.1, lambda batch: batch["y"])]
    )
    logits, loss = FLOATS[:, 0, 0, :5], torch.nn.functional.cross_entropy
    torch.testing.assert_close(loss(logits, smooth), loss(logits, plain, label_smoothing=0.1))


def test_chances_are_kept_and_labels_always_have_one_shape():
    mix, random = A.MixUp(num_classes=5, p=0.25), rng()
    results = [mix((FLOATS, LABELS), random) for _ in range(400)]
    assert 70 < sum(images is not FLOATS for images, _ in results) < 130
    assert {(labels.shape, labels.dtype) for _, labels in results} == {((4, 5), torch.float32)}
    choice = A.RandomChoice([lambda batch, rng: 0, lambda batch, rng: 1], p=[3, 1])
    assert 70 < sum(choice(None, random) for _ in range(400)) < 130


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A.Normalize(128, 64)(IMAGES), "divide them by 255"),
        (lambda: A.Normalize(MEAN, STD)(IMAGES[:, :1]), "do not suit"),
        (lambda: A.Normalize(0, 1)(IMAGES.int()), "uint8 or floats"),
        (lambda: A.Normalize(0, 1)({"a": IMAGES, "b": IMAGES}), "field="),
        (lambda: A.Normalize(0, 1)({"image": [b""]}), "decode"),
        (lambda: A.Normalize(0, 0), "above 0"),
        (lambda: A.Normalize(0, 1, dtype=torch.int8), "floats"),
        (lambda: A.MixUp(num_classes=5)((IMAGES, LABELS)), "put Normalize before"),
        (lambda: A.MixUp()((FLOATS, LABELS)), "need num_classes"),
        (lambda: A.MixUp(num_classes=4)((FLOATS, LABELS)), "from 0 to 3"),
        (lambda: A.CutMix(num_classes=5)({"image": FLOATS}), "finds no labels"),
        (lambda: A.CutMix(num_classes=5)((FLOATS, LABELS[:2])), "one for each label"),
        (lambda: A.RandomChoice([A.CutMix()], p=[1, 1]), "a weight for each"),
        (lambda: A.RandomChoice([A.RandAugment()]), "decoder's then"),
        (lambda: numbers().loader(then=[v2.MixUp()]), "batch operations"),
        (lambda: list(numbers().loader(then=lambda batch, rng: None)), "return the batch"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(sp.UsageError, match=message):
        call()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_operations_run_on_the_loaders_device(device):
    pipe = sp.from_iterable([{"image": image, "label": 1} for image in IMAGES]).batch(4)
    then = [A.Normalize(MEAN, STD), A.MixUp(num_classes=5), A.CutMix()]
    (batch,) = pipe.loader(device=device, then=then)
    assert batch["image"].device.type == batch["label"].device.type == device
    assert batch["label"].shape == (4, 5)


def numbers(**place):
    return sp.from_iterable(range(24)).shuffle(24).split_by_rank(**place).split_by_worker().batch(2)


def with_draw(batch, rng):
    return batch.tolist(), rng.random()


def epochs(loader, count=2):
    return [item for _ in range(count) for item in loader]


def test_draws_differ_by_seed_epoch_step_and_rank():
    pipes = [numbers(rank=rank, world_size=2) for rank in (0, 1)]
    pipes.append(pipes[0].with_seed(1))
    draws = {draw for pipe in pipes for _, draw in epochs(pipe.loader(then=with_draw))}
    assert len(draws) == 3 * 2 * 6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"device": "cpu"},
        {"num_workers": 2, "device": "cpu"},
        {"num_workers": 2, "persistent_workers": False},
    ],
    ids=str,
)
def test_a_resume_draws_the_same_with_any_workers(options):
    expected, pipe = epochs(numbers().loader(then=with_draw), 4), numbers()
    loader = pipe.loader(then=with_draw, **options)
    assert next(iter(loader)) == expected[0]
    assert list(loader) == expected[12:24]
    pipe.restore(numbers().checkpoint(2, 5))
    assert epochs(loader) == expected[29:]


def test_iterations_side_by_side_keep_their_own_draws():
    expected, loader = epochs(numbers().loader(then=with_draw)), numbers().loader(then=with_draw)
    assert list(zip(loader, loader)) == list(zip(expected, expected[12:]))  # noqa: B905


def test_a_pipes_own_state_keeps_the_draws_or_warns():
    def resumed(make):
        first, second = make(), make()
        list(itertools.islice(first, 5))
        second.load_state_dict(first.state_dict())
        return list(second.loader(then=with_draw))

    assert resumed(numbers) == list(numbers().loader(then=with_draw))[5:]
    with pytest.warns(UserWarning, match="holds no step"):
        resumed(lambda: numbers().filter(len))


def test_a_loader_that_is_rebuilt_without_its_operations_is_refused():
    loader = numbers().loader(then=with_draw)
    with pytest.raises(sp.UsageError, match="would not run"):
        list(DataLoader(loader.dataset, None, collate_fn=loader.collate_fn))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(5, 130, 70, 3), (2, 4, 9, 7, 3), (0, 4, 4, 3)])
def test_normalize_gives_the_same_values_in_either_memory_format(shape, dtype):
    images = torch.randint(256, shape, dtype=torch.uint8).movedim(-1, -3)
    normalize = sp.augment.Normalize((0.4, 0.5, 0.6), 0.25, dtype=dtype)
    found, expected = (normalize({"image": x})["image"] for x in (images, images.contiguous()))
    assert found.dtype == dtype and found.equal(expected)
    assert found.movedim(-3, -1).is_contiguous()
