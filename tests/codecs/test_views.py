"""`Views`, `ByEpoch` and `repeat_each`."""

from functools import partial

import pytest
import simplejpeg
import torch
from support.photos import opened, photo, psnr, saved
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import augment

BIG = sp.RandomResizedCrop(32, scale=(0.4, 1), flip=True).then(augment.RandomSolarize(128))
SMALL = sp.RandomResizedCrop(16, scale=(0.05, 0.1))
VIEWS = sp.Views(big=[BIG, BIG], small=[SMALL] * 3, grey=sp.CenterCrop(8, mode="L"))
JPEG = sp.Jpeg()(photo(300, 400))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    files = [sp.Jpeg()(photo(60, 80, n)) if n != 5 else b"bad" for n in range(8)]
    sp.write_paged([{"image": file, "n": n} for n, file in enumerate(files)], folder)
    return sp.list_shards(folder).split_by_worker().read_paged()


def same(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


def test_views_are_the_same_by_every_route(stored):
    def batches(source, **options):
        return source.decode({"image": VIEWS}, on_error="replace", **options).batch(4)

    expected = list(batches(stored, threads=0))
    shapes = {name: tuple(view.shape) for name, view in expected[1]["image"].items()}
    assert shapes == {"big": (4, 2, 3, 32, 32), "small": (4, 3, 3, 16, 16), "grey": (4, 1, 8, 8)}
    assert 5 not in expected[1]["n"] and len(expected[0]["image"]["small"][0].unique(dim=0)) == 3
    same(batches(stored, threads=2), expected)
    same(batches(stored.map(dict)), expected)
    same(batches(stored).loader(2), expected)


@pytest.mark.parametrize(
    ("views", "data", "decodes"),
    [
        ([SMALL] * 3, JPEG, 3),
        ([BIG.decoder] * 6, JPEG, 1),
        ([SMALL] * 8, saved(photo(300, 400)), 1),
    ],
    ids=["small crops", "large crops", "no index"],
)
def test_an_image_is_decoded_once_or_by_parts(views, data, decodes, monkeypatch):
    of_pixels = sp.Views(v=views)(opened(data), key=7)["v"]
    calls, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: calls.append(1) or decode(*a, **k)
    )
    together = sp.Views(v=views)(data, key=7)["v"]
    assert len(calls) == decodes
    assert psnr(together.numpy(), of_pixels.numpy()) > 38


def test_views_of_unknown_shape_and_of_clips():
    views = sp.Views(all=sp.FullImage(), floats=[SMALL.then(torch.Tensor.float)] * 2)
    found = views(JPEG, key=1)
    assert found["all"].shape == (3, 300, 400) and found["floats"].dtype == torch.float32
    assert sp.Views(a=[SMALL] * 2)([JPEG] * 5)["a"].shape == (2, 5, 3, 16, 16)


def test_checkpoints_tell_views_apart():
    text = "Views(a=Resize(8), b=[Resize((4, 4))] * 2)"
    assert repr(sp.Views(a=sp.Resize(8), b=[sp.Resize((4, 4))] * 2)) == text

    def build(factor):
        views = sp.Views(a=SMALL.then(partial(torch.mul, other=factor)))
        return sp.from_iterable([{"image": JPEG}]).decode({"image": sp.ByEpoch({0: views})})

    build(2).restore(build(2).checkpoint(0, 0))
    with pytest.raises(sp.UsageError, match="other"):
        build(3).restore(build(2).checkpoint(0, 0))


@pytest.mark.parametrize(
    "build",
    [
        sp.Views,
        lambda: sp.Views(a=[]),
        lambda: sp.Views(a=len),
        lambda: sp.Views(a=[BIG, SMALL]),
        lambda: sp.ByEpoch({1: SMALL}),
        lambda: sp.ByEpoch({0: 224}),
        lambda: sp.ByEpoch({0: SMALL, -1: BIG}),
        lambda: sp.from_iterable([1]).repeat_each(0),
    ],
)
def test_wrong_arguments_raise_at_once(build):
    with pytest.raises(sp.UsageError):
        build()


@pytest.mark.parametrize("streamed", [False, True])
def test_the_size_follows_the_epoch_and_the_checkpoint_holds(stored, streamed):
    def build():
        source = stored.filter(bool) if streamed else stored
        crop = sp.ByEpoch({0: SMALL, 2: BIG})
        return source.decode({"image": crop}, on_error="replace").batch(2).limit_epoch(3)

    pipe = build()
    loader = DataLoader(pipe, None, num_workers=2 - streamed, persistent_workers=True)
    epochs = [list(loader) for _ in range(4)]
    assert [{b["image"].shape[-1] for b in epoch} for epoch in epochs] == [{16}, {16}, {32}, {32}]
    resumed = build()
    resumed.restore(pipe.checkpoint(1, 2))
    same([*resumed, *resumed], epochs[1][2:] + epochs[2])
    assert resumed.peek()["image"].shape[-1] == 32


@pytest.mark.parametrize("streamed", [False, True])
def test_repeats_get_other_draws(streamed):
    source = sp.from_iterable([{"image": JPEG, "n": n} for n in range(4)]).shuffle(4)
    pipe = (source.filter(bool) if streamed else source).repeat_each(3).decode({"image": SMALL})
    first, second = pipe.batch(12).peek(), list(pipe.repeat(2).batch(12))[1]
    assert first["n"].view(4, 3).T.unique(dim=0).sort().values.tolist() == [[0, 1, 2, 3]]
    assert len(torch.cat([first["image"], second["image"]]).unique(dim=0)) == 24


def test_repeats_go_on_with_other_ranks():
    def build(rank, world):
        source = sp.from_iterable(range(9)).split_by_rank(rank=rank, world_size=world)
        return source.shuffle(9).repeat_each(3).batch(2)

    seen = [n for rank in range(2) for batch in list(build(rank, 2))[:2] for n in batch.tolist()]
    pipe = build(0, 1)
    pipe.restore(build(0, 2).checkpoint(0, 2))
    assert sorted(seen + torch.cat(list(pipe)).tolist()) == sorted([*range(9)] * 3)
