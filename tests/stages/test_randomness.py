"""What should be random is, and belongs to the item."""

import pickle
import random
from functools import partial
from operator import itemgetter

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


class NoisyInGroups(Noisy):
    def __getitems__(self, indexes):
        return list(map(draw_all, indexes))


class NoisyStream:
    def __iter__(self):
        return map(draw_all, range(6))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "build",
    [
        lambda: NUMBERS.map(draw_all),
        lambda: NUMBERS.map(draw_all, seed_globals=True),
        lambda: NUMBERS.map(draw_all).prefetch(3),
        lambda: NUMBERS.filter(str).map(draw_all).prefetch(2).map(list).prefetch(2),
        lambda: NUMBERS.flat_map(lambda item: map(draw_all, "a")),
        lambda: NUMBERS.batch(2, collate=draw_all),
        lambda: sp.from_iterable([{"x": 1}] * 8).decode({"x": draw_all}).map(itemgetter("x")),
        lambda: sp.from_iterable(Noisy()),
        lambda: sp.from_iterable(NoisyInGroups()),
        lambda: sp.from_iterable(NoisyStream()),
    ],
)
def test_draws_from_global_generators_belong_to_the_item_and_leave_no_trace(build):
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


@pytest.mark.filterwarnings("error")
def test_torchvision_in_real_workers_gives_the_same():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    images = sp.from_iterable([torch.arange(256, dtype=torch.uint8).view(1, 16, 16)] * 6)
    pipe = images.split_by_worker().map(v2.RandomCrop(4))
    assert run(pipe.loader(2)) == epoch_of(pipe, 0) != epoch_of(pipe, 1)
    assert pipe.check().problems == []


@pytest.mark.parametrize("draw", DRAWS)
def test_filter_and_apply_repeat_their_draws(draw):
    numbers = sp.from_iterable(range(40))
    assert_resumes_everywhere(lambda: numbers.filter(lambda x: draw(x) < 0.5))
    assert_resumes_everywhere(lambda: numbers.apply(lambda items: map(draw, items)))


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("end", [lambda pipe: pipe, lambda pipe: pipe.filter(str).batch(7)])
def test_a_function_that_first_draws_late_is_seeded_too(draw, end):
    def build(**options):
        return end(sp.from_iterable(range(300)).map(lambda x: x % 99 < 98 or draw(x), **options))

    assert run(build()) == run(build(seed_globals=True))


def test_a_function_that_does_not_draw_is_not_seeded():
    seeds = run(sp.from_iterable(range(100)).map(lambda _: torch.initial_seed()))
    assert seeds[20:] == [torch.initial_seed()] * 80


MODULE_RNG = np.random.default_rng(0)


class Owner:
    def __init__(self, rng, draw):
        self.steps = [{"rng": rng, "draw": draw}]

    def __call__(self, _):
        return float(self.steps[0]["draw"](self.steps[0]["rng"]))


class LikeAlbumentations:
    def set_random_seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, _):
        return self.rng.random()


class LikeMonai:
    def set_random_state(self, seed=None, state=None):
        self.R = np.random.RandomState(seed)

    def __call__(self, _):
        return self.R.rand()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fn",
    [
        Owner(np.random.default_rng(0), np.random.Generator.random),
        Owner(np.random.RandomState(0), np.random.RandomState.rand),
        Owner(random.Random(0), random.Random.random),
        Owner(torch.Generator(), lambda rng: torch.rand((), generator=rng)),
        lambda _: MODULE_RNG.random(),
        LikeAlbumentations(),
        partial(lambda item, transform: transform(item), transform=LikeMonai()),
    ],
)
def test_a_generator_that_a_transform_owns_is_seeded_for_each_item(fn):
    pipe = sp.from_iterable(range(20)).split_by_worker().map(fn)
    loader = torch.utils.data.DataLoader(pipe, batch_size=None, num_workers=2)
    first, second = run(loader), run(loader)
    assert len({*first, *second}) == 40
    pipe.resume(1, 13)
    assert run(pipe) == second[13:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fn", [abs, draw_all])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_training_loop_that_draws_beside_a_thread_is_not_disturbed(fn, device):
    def train(items):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(item, [draw_all(0) for _ in range(50)]) for item in items]

    pipe = sp.from_iterable(range(30)).map(fn)
    assert train(pipe.prefetch(4).loader(device=device)) == train(epoch_of(pipe, 0))


def test_a_function_may_run_a_pipe_with_threads_of_its_own():
    inner = sp.from_iterable([{"x": 1}] * 4).decode({"x": draw_all}, threads=2).prefetch(2)
    assert run(NUMBERS.map(lambda _: len(epoch_of(inner, 0)))) == [4] * 8


def test_a_function_that_draws_gives_up_its_threads():
    with pytest.warns(UserWarning, match="runs without threads"):
        assert run(NUMBERS.map(draw_all, threads=2)) == run(NUMBERS.map(draw_all))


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


def test_the_repeats_that_pad_a_stream_draw_anew():
    shares = [NUMBERS.take(1).filter(str).split_by_rank(rank=r, world_size=4) for r in range(4)]
    assert len({share.random_map(lambda _, rng: rng.random()).peek() for share in shares}) == 4


def test_a_repeat_keeps_the_draws_of_stored_orders_unless_ranks_share_its_sample():
    def draws(count, rank):
        share = NUMBERS.take(count).split_by_rank(rank=rank, world_size=4)
        return run(share.random_map(lambda _, rng: rng.random()))

    first, repeat = draws(5, 3)
    assert first == repeat and len({draws(1, rank)[0] for rank in range(4)}) == 4


@pytest.mark.filterwarnings("error")
def test_repeat_each_draws_anew_in_the_stages_before_it(tmp_path):
    sp.write_npy(tmp_path / "a.npy", np.random.default_rng(0).random((3, 200, 200), "f4"))
    pixels = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)
    images = sp.from_iterable([{"image": pixels}] * 3)
    for pipe in [
        sp.list_shards(tmp_path).shuffle_shards().read_npy(patch=(4, 4)),
        images.decode({"image": sp.RandomResizedCrop(4)}),
        images.map(draw_all),
    ]:
        assert len(set(map(str, run(pipe.repeat_each(4))))) == 12
    with pytest.raises(sp.UsageError, match=r"Put repeat_each\(\) first"):
        images.filter(bool).random_map(slice).repeat_each(2)


def test_the_generator_of_random_map_spawns_pickles_and_is_uniform():
    def draw(n, rng):
        first, second = rng.spawn(2)
        copied, own = pickle.loads(pickle.dumps(rng)).random(), rng.random()
        assert copied == own
        return [own, first.random(), second.random(), rng.spawn(1)[0].random()]

    draws = np.array(list(sp.from_iterable(range(2000)).random_map(draw)))
    assert len(np.unique(draws)) == draws.size
    assert np.abs(draws.mean(0) - 0.5).max() < 0.03
    assert np.abs(np.corrcoef([*draws[1:].T, *draws[:-1].T]) - np.eye(8)).max() < 0.1


@pytest.mark.parametrize("size", [7, 64])
def test_samples_that_are_mapped_in_groups_draw_as_they_do_alone_and_fail_by_name(size):
    pipe = sp.from_iterable(range(300)).map(lambda n: torch.rand(()).item() + random.random())
    before = torch.get_rng_state()
    assert torch.cat(list(pipe.batch(size))).tolist() == list(pipe)
    assert torch.equal(before, torch.get_rng_state())
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(sp.from_iterable(range(300)).map(lambda n: 1 / (n - 200)).batch(size))
    assert len(seen) == 200 // size and "item 200" in caught.value.__notes__[0]
