"""With lanes, a global step is the same on any number of ranks."""

import json

import numpy as np
import pytest
import torch
from support.chains import epoch_of, flat, on_workers, run
from support.servers import file_server
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.testing import check_laws

COUNT, BATCH = 1003, 36  # neither is a multiple of the lanes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("lanes"), np.random.default_rng(0)
    x = rng.normal(size=(COUNT, 4))
    sp.write_paged({"id": np.arange(COUNT), "x": x, "y": x @ [1, -2, 3, 0.5]}, folder)
    return folder


def noisy(x, rng):
    return x + rng.normal(scale=0.1, size=4)


ENDS = {
    "plain": lambda pipe, size: pipe.shuffle(70).batch(size),
    "limited": lambda pipe, size: pipe.shuffle(900).batch(size, drop_last=True).limit_epoch(20),
    "endless": lambda pipe, size: pipe.repeat().shuffle(9).batch(size).limit_epoch(20),
}


def build(data, rank, world, end="plain", batch=BATCH, remainder="pad"):
    place = {"rank": rank, "world_size": world, "remainder": remainder}
    shards = sp.list_shards(data).shuffle_shards().split_by_rank(lanes=24, mask="valid", **place)
    samples = shards.split_by_worker().read_paged().decode().random_map(noisy, field="x")
    return ENDS[end](samples, batch // world)


def steps(ranks):
    """For each step, the samples of all ranks with their random draws."""
    return [
        sorted(row for b in step for row in zip(b["id"], b["x"], b["valid"], strict=True))
        for step in zip(*ranks, strict=True)
    ]


def restored(data, world, state, *arguments):
    pipes = [build(data, rank, world, *arguments) for rank in range(world)]
    for pipe in pipes:
        pipe.restore(json.loads(json.dumps(state)))
    return pipes


@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize("end", ENDS)
def test_steps_are_the_same_on_any_number_of_ranks_and_after_restores(data, end, remainder):
    how = (end, BATCH, remainder)
    whole = [steps([epoch_of(build(data, 0, 1, *how), epoch)]) for epoch in (1, 2)]
    assert whole[0] != whole[1]
    for world in (2, 12):
        ranks = [on_workers(build(data, r, world, *how), 2, epoch=1) for r in range(world)]
        assert steps(ranks) == whole[0]
    state = build(data, 1, 4, *how).checkpoint(1, 3)
    for world, step in [(3, 3), (6, 11), (4, 19)]:
        pipes = restored(data, world, state, *how)
        state = pipes[0].checkpoint(1, step + 8)
        assert steps(map(run, pipes)) == whole[0][step:]
        assert steps(map(run, pipes)) == whole[1]


def test_the_loss_curve_survives_a_change_of_ranks(data):
    def losses(layouts):
        weights, curve, state = torch.zeros(4, dtype=torch.float64, requires_grad=True), [], None
        for world, count in layouts:
            pipes = restored(data, world, state or build(data, 0, world).checkpoint(0, 0))
            for _, batches in zip(range(count), zip(*pipes, strict=True), strict=False):
                loss = sum(((b["x"] @ weights - b["y"]) ** 2).mean() for b in batches) / world
                weights.data -= 0.1 * torch.autograd.grad(loss, weights)[0]
                curve.append(loss.item())
            state = pipes[0].checkpoint(0, len(curve))
        return curve

    alone = losses([(1, 28)])
    assert alone[-1] < alone[0] / 20
    assert losses([(4, 5), (3, 9), (12, 14)]) == pytest.approx(alone, rel=1e-9)


def test_another_global_batch_gives_the_unseen_samples(data):
    def valid(ranks):
        return [number for step in steps(ranks) for number, _, ok in step if ok]

    seen = valid([run(build(data, rank, 3, batch=9))[:5] for rank in range(3)])
    pipes = restored(data, 4, build(data, 0, 3, batch=9).checkpoint(0, 5))
    state = pipes[0].checkpoint(0, 7)
    seen += valid([run(pipe)[:2] for pipe in pipes])
    seen += valid(map(run, restored(data, 3, state)))
    assert sorted(seen) == list(range(COUNT))


def test_lanes_give_their_items_in_turn():
    pipe = sp.from_iterable(range(14)).split_by_rank(lanes=4, rank=1, world_size=2)
    assert run(pipe) == [4, 11, 5, 12, 6, 13, 7, 11]


def test_lanes_keep_the_laws_and_are_checked():
    pipe = sp.from_iterable(range(100)).shuffle_shards().split_by_rank(lanes=6).shuffle(99).batch(4)
    check_laws(pipe, num_workers=0)
    report = pipe.check(world_size=3)
    assert (report.steps, report.repeated, report.dropped) == ([9, 9, 9], 2, 0)
    assert "lanes=12" in pipe.check(world_size=4).problems[0]
    few = [
        sp.from_iterable(["a", "b"]).split_by_rank(lanes=4, rank=r, world_size=2) for r in (0, 1)
    ]
    assert sorted(run(pipe.shuffle(5)) for pipe in few) == [["a", "a"], ["b", "b"]]


def test_a_schedule_in_lanes_goes_on_with_other_ranks_and_another_future():
    def mixed(rank, world, change):
        pipes = [sp.from_iterable(range(first, first + 500)) for first in (0, 1000)]
        pipe = sp.mix(pipes, {0: [3, 1], change: [0, 1]}, length=400)
        return pipe.split_by_rank(lanes=4, rank=rank, world_size=world).shuffle(5).batch(8 // world)

    pipes = [mixed(rank, 2, 80) for rank in range(2)]
    for pipe in pipes:
        pipe.restore(mixed(0, 4, 300).checkpoint(0, 10))
    rest = [sorted(flat(step)) for step in zip(*pipes, strict=True)]
    assert rest == [sorted(batch) for batch in run(mixed(0, 1, 80))[10:]] and min(rest)[0] >= 1000


def split(**options):
    return sp.from_iterable([{"x": 1}] * 64).split_by_rank(lanes=8, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: split(rank=0, world_size=3),
        lambda: split(remainder="keep"),
        lambda: split().shuffle_shards(),
        lambda: split().filter(bool),
        lambda: split().decode(on_error="skip"),
        lambda: split().limit_epoch(8),
        lambda: split().batch(2).shuffle(4),
        lambda: sp.mix([split(), split()]),
        lambda: sp.from_iterable(range(64)).batch(2).split_by_rank(lanes=8),
        lambda: sp.from_iterable(range(64)).filter(bool).split_by_rank(lanes=8),
    ],
)
def test_what_would_change_the_steps_is_refused(make):
    with pytest.raises(sp.UsageError, match="lanes="):
        make()


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": None, "in_order": False}])
def test_a_loader_that_would_change_the_steps_is_refused(options):
    with pytest.raises(sp.UsageError, match="lanes="):
        list(DataLoader(split().split_by_worker(), num_workers=2, **options))


def test_a_rank_fetches_little_more_than_its_share(tmp_path):
    sp.write_paged({"x": np.ones((1024, 1 << 17), np.uint8)}, tmp_path / "bucket/data")
    with file_server(tmp_path / "bucket") as server:
        shards = sp.list_shards(f"{server.url}/data", cache_dir=tmp_path / "cache")
        share = shards.shuffle_shards().split_by_rank(lanes=64, rank=3, world_size=8)
        size = sum(batch["x"].numel() for batch in share.read_paged().shuffle(500).batch(8))
        assert size == 16 << 20 and size <= server.fetched() <= 1.3 * size
