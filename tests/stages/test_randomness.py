"""What should be random is, and belongs to the item."""

import random
import warnings

import numpy as np
import pytest
import torch
from support.chains import assert_resumes_everywhere, epoch_of, on_workers, run

import shardpipes as sp

NUMBERS = sp.from_iterable(range(8))
DRAWS = [lambda _: random.random(), lambda _: np.random.rand(), lambda _: torch.rand(()).item()]


def draw_all(item):
    return [draw(item) for draw in DRAWS]


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return draw_all(index)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "build",
    [
        lambda: NUMBERS.map(draw_all, seed_globals=True),
        lambda: NUMBERS.filter(str).map(draw_all, seed_globals=True),
        lambda: sp.from_iterable(Noisy(), seed_globals=True),
    ],
)
def test_seeded_globals_belong_to_the_item_and_are_restored(build):
    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    untouched = draw_all(0)
    seed()
    first, second = epoch_of(build(), 0), epoch_of(build(), 1)
    assert draw_all(0) == untouched
    assert len({x for item in first + second for x in item}) == 6 * len(first)
    assert on_workers(build().split_by_worker(), 3) == first != run(build().with_seed(1))
    assert_resumes_everywhere(build)


def test_torchvision_in_real_workers_gives_the_same_with_seed_globals():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    images = sp.from_iterable([torch.arange(256, dtype=torch.uint8).view(1, 16, 16)] * 6)
    pipe = images.split_by_worker().map(v2.RandomCrop(4), seed_globals=True)
    assert run(pipe.loader(2)) == epoch_of(pipe, 0) != epoch_of(pipe, 1)
    assert "seed_globals=True" in str(images.map(v2.RandomCrop(4)).check())


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(
    "build",
    [
        NUMBERS.map,
        NUMBERS.filter,
        lambda fn: NUMBERS.map(fn, threads=2).batch(2).prefetch(2),
        lambda fn: NUMBERS.batch(2, collate=fn),
        lambda fn: sp.from_iterable([{"x": 1}]).decode({"x": fn}),
    ],
)
def test_a_draw_from_a_global_generator_warns_once(build, draw):
    pipe = build(draw)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(pipe), run(pipe)
    assert ["seed_globals=True" in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_the_training_loop_may_draw():
    assert len([draw_all(item) for item in NUMBERS.map(abs).prefetch(2)]) == 8


def test_seed_globals_cannot_share_the_generators_with_threads():
    with pytest.raises(sp.UsageError, match="DataLoader workers"):
        NUMBERS.map(draw_all, seed_globals=True, threads=2)
    with pytest.warns(UserWarning, match="beside your training"):
        run(NUMBERS.map(draw_all, seed_globals=True).prefetch(1))


@pytest.mark.filterwarnings("error")
def test_a_decoder_in_map_gets_the_key_of_its_item():
    pixels = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    crop, samples = sp.RandomResizedCrop(8), sp.from_iterable([{"a": pixels, "b": pixels}] * 8)
    pipe = samples.map(crop, field="a").map(crop, field="b")
    crops = run(pipe) + run(pipe)
    assert len({str(sample["a"]) for sample in crops}) == 16
    assert all(sample["a"] == sample["b"] for sample in crops) and crops[:8] == epoch_of(pipe, 0)


@pytest.mark.parametrize("volumes", [1, 5])
def test_the_repeats_that_pad_ranks_draw_their_own_patches(tmp_path, volumes):
    sp.write_npy(tmp_path / "a.npy", np.random.default_rng(0).random((volumes, 200, 200), "f4"))
    shares = [sp.list_shards(tmp_path).split_by_rank(rank=r, world_size=4) for r in range(4)]
    pipes = [share.read_npy(patch=(4, 4)).repeat(3).batch(2) for share in shares]
    patches = [str(patch) for pipe in pipes for batch in run(pipe) for patch in batch["data"]]
    assert len(set(patches)) == len(patches) == 12 * -(-volumes // 4)


@pytest.mark.filterwarnings("ignore:ranks may yield")
def test_the_repeats_that_pad_a_stream_draw_anew():
    shares = [NUMBERS.take(1).filter(str).split_by_rank(rank=r, world_size=4) for r in range(4)]
    assert len({share.random_map(lambda _, rng: rng.random()).peek() for share in shares}) == 4


def test_the_seed_that_every_dataloader_draws_gives_no_warning(recwarn):
    def source(**options):
        return sp.from_iterable(torch.utils.data.DataLoader(range(6), batch_size=None, **options))

    assert list(source().map(abs)) == list(range(6))
    assert len(list(sp.mix([source(), source()], [1, 1], until="first"))) >= 6
    assert not recwarn
    for pipe in (source(shuffle=True), source().map(lambda x: torch.rand(2))):
        with pytest.warns(UserWarning, match="draws from the global generators"):
            list(pipe)


def test_a_repeat_keeps_the_draws_of_stored_orders_unless_ranks_share_its_sample():
    def draws(count, rank):
        share = NUMBERS.take(count).split_by_rank(rank=rank, world_size=4)
        return run(share.random_map(lambda _, rng: rng.random()))

    first, repeat = draws(5, 3)
    assert first == repeat and len({draws(1, rank)[0] for rank in range(4)}) == 4


def test_repeats_that_share_their_draws_give_a_warning():
    images = sp.from_iterable([{"image": np.zeros((9, 9, 3), np.uint8)}])
    for pipe in (images.decode({"image": sp.RandomResizedCrop(4)}), images.random_map(slice)):
        with pytest.warns(UserWarning, match=r"Put repeat_each\(\) first"):
            pipe.repeat_each(2).peek()
    assert images.decode({"image": sp.Resize(4)}).repeat_each(2).check().problems == []
