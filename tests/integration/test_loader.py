"""`pipe.loader`, and loaders that deliver out of order."""

import multiprocessing
import threading
import warnings

import numpy as np
import pytest
import torch
from support.chains import epoch_of, run
from support.internals import set_limits
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.extend import ArrayColumn, Column, Dataset, FieldSpec, Files, Format, Spans


def numbers(count=8):
    return sp.from_iterable(range(count)).split_by_worker()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("pipe", [numbers(13), numbers().filter(bool).limit_epoch(13)], ids=repr)
def test_the_length_is_true_when_the_loader_batches(pipe, drop_last):
    loader = pipe.loader(2, batch_size=4, drop_last=drop_last)
    assert len(loader) == len(list(loader)) == (2 if drop_last else 4)
    loader = pipe.loader(2, batch_size=5, drop_last=drop_last)
    assert len(loader) == len(list(loader)) == (2 if drop_last else 4)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("kept", [False, True])
def test_leaving_an_epoch_while_a_batch_is_slow_does_not_hang_the_next(kept, monkeypatch):
    set_limits(monkeypatch, join_timeout=0.01)
    go_on = multiprocessing.get_context("fork").Event()
    pipe = numbers().map(lambda x: x if x != 1 or go_on.wait() else None)
    loader = pipe.loader(2, device="cpu", multiprocessing_context="fork")
    batches = iter(loader)
    assert next(batches) == 0
    go_on.wait(0.1)  # the thread now waits for item 1
    if not kept:
        del batches
    threading.Timer(0.3, go_on.set).start()
    assert list(loader) == list(range(8))


@pytest.mark.parametrize(
    "make",
    [
        lambda pipe: pipe.loader(2, in_order=False),
        lambda pipe: DataLoader(pipe, batch_size=None, num_workers=2, in_order=False),
        lambda pipe: pipe.loader(2, in_order=False, multiprocessing_context="spawn"),
    ],
    ids=["ours", "stock", "spawned"],
)
def test_a_step_of_an_unordered_loader_is_no_position(make):
    loader = make(pipe := numbers())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert sorted(loader) == list(range(8))
        pipe.restore(pipe.checkpoint(1, 0))
    assert not [warning for warning in caught if "in_order" in str(warning.message)]
    with pytest.raises(sp.UsageError, match="in_order=False"):
        pipe.checkpoint(0, 3)
    with pytest.raises(sp.UsageError, match="in_order=False"):
        pipe.restore(numbers().checkpoint(0, 3))


def test_resuming_into_an_unordered_loader_is_refused():
    (pipe := numbers()).resume(0, 3)
    with pytest.raises(sp.UsageError, match="in_order=False"):
        list(DataLoader(pipe, batch_size=None, num_workers=2, in_order=False))
    assert list(pipe) == list(range(8))
    with warnings.catch_warnings(action="error"):
        pipe.checkpoint(1, 3)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    sp.write_paged({"n": np.arange(1000), "x": np.ones((1000, 5000), "u1")}, folder)
    return folder


@pytest.mark.parametrize(("workers", "count"), [(1, 200), (2, 128), (2, 129), (3, 2), (3, 389)])
def test_small_batches_keep_their_order_and_their_position(stored, workers, count):
    def build():
        shards = sp.list_shards(stored).shuffle_shards().split_by_worker()
        return shards.read_paged(["n"]).shuffle(99).batch(2).take(count)

    def draw(batch, rng):
        return [*batch["n"].tolist(), rng.random()]

    alone, loader = build().loader(then=draw), build().loader(workers, then=draw)
    expected, batches = list(alone), iter(loader)
    assert next(batches) == expected[0]
    state = loader.state_dict()
    assert list(batches) == expected[1:] and list(loader) == list(alone)
    loader.load_state_dict(state)
    assert list(loader) == expected[1:]
    assert run(DataLoader(loader.dataset, None, num_workers=1)) == epoch_of(build(), 1)


@pytest.mark.parametrize("bad", [0, 1, 70, 71, 128, 129])
def test_an_error_in_a_worker_comes_after_the_batches_before_it(stored, bad):
    def locate(ids, keys):
        return Spans(files, 0 * ids, np.where(ids == bad, -1, ids), 0 * ids + 1)

    class OneByOne(ArrayColumn):
        def take(self, ids, keys):
            return Column.take(self, ids, keys)

        def values(self, ids, keys):
            return (next(iter(ArrayColumn.take(self, id, id))) for id in ids[:, None])

    files = Files(list(shards := sp.list_shards(stored)))
    column = OneByOne(FieldSpec(np.dtype("u1"), ()), locate)
    format = Format("bytes", [], None, lambda shards: Dataset(shards, [0, 300], {"n": column}))
    loader, seen = (
        shards.split_by_worker().read(format).loader(2, multiprocessing_context="fork"),
        [],
    )
    with pytest.raises(sp.DataError, match="outside"):
        seen.extend(loader)
    assert len(seen) == loader.step == bad


def test_auto_chooses_by_the_chain_and_keeps_the_items(stored, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    samples = sp.list_shards(stored).shuffle_shards().read_paged(["n"]).take(50)
    model = torch.nn.Linear(1, 1)
    for workers, pipe in [
        (0, samples.batch(8)),
        (2, samples.random_map(lambda n, rng: n + rng.random(), field="n").batch(8)),
        (0, samples.map(lambda n: n * model.in_features, field="n").batch(8)),
        (0, samples.split_by_worker().filter(len).batch(8)),
    ]:
        loader = pipe.loader("auto", prefetch_factor=3)
        assert loader.num_workers == workers
        assert [run(loader), run(loader)] == [epoch_of(pipe, 0), epoch_of(pipe, 1)]
    with pytest.raises(sp.UsageError, match="split_by_worker"):
        list(DataLoader(samples, None, num_workers=2))
