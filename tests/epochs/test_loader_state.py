"""The state of `pipe.loader()`."""

import io
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.chains import epoch_of, flat, run
from torch.distributed.checkpoint.stateful import Stateful

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DATA = sp.from_iterable(range(50)).shuffle_shards()


def shifted(x, by):
    return x + by


def build(rank=0, world=1, size=4):
    share = DATA.split_by_rank(remainder="keep", rank=rank, world_size=world).split_by_worker()
    return share.shuffle(9).map(partial(shifted, by=0)).batch(size)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("pinned", [False, True])
def test_the_state_counts_the_batches_handed_over(pinned):
    loader, whole = build().loader(), epoch_of(build(), 1)
    assert isinstance(loader, Stateful) and (loader.epoch, loader.step) == (0, 0)
    run(loader)
    if pinned:
        loader.dataset.set_epoch(1)
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
    assert (loader.epoch, loader.step) == (2, 0)
    for step, state in enumerate(states):
        (other := build().loader()).load_state_dict(through_torch(state))
        assert (other.epoch, other.step) == (1, step)
        assert other.state_dict()["step"] == step
        assert [run(other), run(other)] == [whole[step:], epoch_of(build(), 2)]
    other.load_state_dict(loader.state_dict())
    assert run(other) == epoch_of(build(), 2)


def test_the_state_goes_through_dcp_to_other_ranks_workers_and_sizes(tmp_path):
    seen = []
    for job, (world, workers, size, steps) in enumerate(
        [(2, 2, 4, 2), (3, 0, 2, 3), (1, 1, 5, 99)]
    ):
        for rank in range(world):
            loader = build(rank, world, size).loader(workers)
            if job:
                dcp.load({"data": loader}, checkpoint_id=tmp_path / str(job - 1))
            seen += flat(islice(loader, steps))
        dcp.save({"data": loader}, checkpoint_id=tmp_path / str(job))
    assert sorted(seen) == list(range(50))


def test_a_checkpoint_goes_through_dcp(tmp_path):
    dcp.save({"data": build().checkpoint(0, 5)}, checkpoint_id=tmp_path)
    state = {"data": (pipe := build()).checkpoint(0, 0)}
    dcp.load(state, checkpoint_id=tmp_path)
    pipe.restore(state["data"])
    assert run(pipe) == run(build())[5:]


@pytest.mark.parametrize("steps", [1, 8])
def test_a_loader_that_batches_restores_with_another_size(steps):
    first, second, third = (DATA.map(int).loader(batch_size=size) for size in (7, 3, 4))
    seen = flat(islice(first, steps))
    second.load_state_dict(first.state_dict())
    seen += flat(islice(second, 2))
    if steps == 1:
        third.load_state_dict(second.state_dict())
        seen += flat(third)
    assert seen == epoch_of(DATA, 0)


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}])
def test_workers_with_shares_of_their_own_resume_by_skipping(options):
    def loader(workers=2):
        pipe = DATA.split_by_worker()
        return (pipe.map(int) if options else pipe.filter(bool)).loader(workers, **options)

    first, second = loader(), loader()
    items = iter(first)
    list(islice(items, 5))
    second.load_state_dict(state := first.state_dict())
    assert second.state_dict() == state
    assert run(second) == run(items)
    assert run(second) == run(first)
    with pytest.raises(sp.UsageError, match="num_workers=2"):
        loader(0).load_state_dict(state)


def test_steps_are_skipped_by_restoring_a_later_one():
    loader = (pipe := build()).loader()
    list(islice(loader, 2))
    loader.load_state_dict(pipe.checkpoint(loader.epoch, loader.step + 3))
    assert loader.step == 5 and run(loader) == run(build())[5:]
