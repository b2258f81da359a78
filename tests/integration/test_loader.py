"""`pipe.loader`, and loaders that deliver out of order."""

import multiprocessing
import threading
import warnings

import pytest
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes._util import background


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
    monkeypatch.setattr(background, "JOIN_TIMEOUT", 0.01)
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
