"""Ranks that would repeat samples, lose them or hang are refused, and correct ones are not."""

import json
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.chains import run

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("error")

NUMBERS = sp.from_iterable(range(100))


@pytest.fixture
def as_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    return lambda rank: monkeypatch.setenv("RANK", str(rank))


def test_ranks_without_a_split_are_refused(as_rank, tmp_path):
    for rank, pipe in [(1, NUMBERS), (0, NUMBERS.shuffle(9))]:
        as_rank(rank)
        with pytest.raises(sp.UsageError, match=r"Add split_by_rank\(\)"):
            run(pipe)
        assert len(run(pipe.split_by_rank(rank=0, world_size=1))) == 100
    assert len(run(NUMBERS.batch(10))) == 10  # as when rank 0 validates
    as_rank(1)
    np.save(tmp_path / "a.npy", np.arange(3))
    assert len(list(sp.list_shards(tmp_path))) == 1


def test_a_stream_with_unequal_steps_is_refused(as_rank):
    as_rank(1)
    stream = NUMBERS.split_by_rank().filter(bool).batch(10)
    with pytest.raises(sp.UsageError, match="limit_epoch"):
        run(stream)
    with torch.no_grad():
        assert len(run(stream)) == 5
    assert len(run(stream.limit_epoch(7))) == 7
    assert len(run(NUMBERS.split_by_rank(remainder="keep").filter(bool))) == 50
    assert len(run(NUMBERS.filter(str).split_by_rank().split_by_worker().shuffle(9).batch(10))) == 5


def train(loader, steps=None, pin=False):
    for epoch in range(2):
        if pin:
            loader.dataset.set_epoch(epoch)
        for _ in islice(loader, steps):
            dist.barrier()


def peeks(rank, build):
    loader = build()
    if rank == 0:
        next(iter(loader))
    train(loader)


def peeks_and_pins(rank, build):
    loader = build()
    if rank == 0:
        next(iter(loader))
    train(loader, pin=True)


def loads_alone(rank, build):
    loader = build()
    for _ in range(3 * (rank == 0)):
        run(loader)


PROGRAMS = {
    "rank 0 looks at a batch": (peeks, "Every iter() starts an epoch"),
    "a seed for each rank": (lambda rank, build: train(build(seed=rank)), "different seeds"),
    "all stop early": (lambda rank, build: train(build(), steps=15), ""),
    "epochs are pinned": (peeks_and_pins, ""),
    "one rank loads": (loads_alone, ""),
}


def rank_main(rank, name, workers, folder):
    def build(seed=0):
        share = sp.from_iterable(range(800)).shuffle_shards().split_by_rank().split_by_worker()
        return share.batch(4).with_seed(seed).loader(workers)

    warnings.simplefilter("error", UserWarning)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    try:
        PROGRAMS[name][0](rank, build)
        result = ""
    except (sp.UsageError, RuntimeError) as error:  # the latter if the other rank has raised
        result = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(result))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_ranks_in_other_orders_are_refused(name, workers, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(
        rank_main, (name, workers, tmp_path), 2, start_method="fork"
    )
    results = "".join(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    expected = PROGRAMS[name][1]
    assert expected in results if expected else not results
