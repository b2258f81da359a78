"""What we borrow from torch and from the system is checked, and has a safe way around it."""

import ctypes
import multiprocessing
import sys
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

import shardpipes as sp

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd and prctl")
ROWS = np.random.default_rng(0).integers(0, 256, (8, 40_000), np.uint8)
caught = []


def in_workers(pipe, prepare=lambda: None, epochs=1):
    """The items of two forked workers that ran `prepare`, their warnings, and who pickles."""

    def start(_):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: caught.append(str(message))
        prepare()

    def report(item):
        return item, caught, ForkingPickler._extra_reducers[torch.Tensor] is not reduce_tensor

    options = {"multiprocessing_context": "fork", "worker_init_fn": start, "collate_fn": report}
    loader = DataLoader(pipe, batch_size=None, num_workers=2, **options)
    reports = []
    for _ in range(epochs):
        torch.manual_seed(0)
        reports += loader
    items, messages, ours = zip(*reports, strict=True)
    return items, " ".join(messages[-1]), all(ours)


def rows_in_workers(prepare=lambda: None):
    batches, messages, ours = in_workers(sp.from_iterable(ROWS).split_by_worker().batch(2), prepare)
    assert np.array_equal(torch.cat(batches), ROWS)
    return messages, ours


@linux
def test_our_pickling_can_be_turned_off(monkeypatch):
    assert rows_in_workers() == ("", True)
    monkeypatch.setenv("SHARDPIPES_TORCH_PICKLING", "1")
    assert rows_in_workers() == ("", False)


@linux
def test_our_pickling_works_in_a_python_built_without_memfd(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert rows_in_workers() == ("", True)


@linux
def test_workers_run_in_a_process_that_hides_its_files():
    set_dumpable = 4  # setuid() does the same
    messages, ours = rows_in_workers(lambda: ctypes.CDLL(None).prctl(set_dumpable, 0, 0, 0, 0))
    assert "setuid" in messages and not ours


@linux
def test_pickling_that_changes_a_tensor_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: ROWS.ctypes.data)
    messages, ours = rows_in_workers()
    assert "a tensor changed" in messages and not ours


def test_epochs_are_counted_without_the_arguments_of_the_process():
    def forget():
        multiprocessing.current_process()._args = None

    def pipe():
        return sp.from_iterable(range(12)).split_by_worker().shuffle(12)

    items, messages, _ = in_workers(pipe(), forget, epochs=3)
    alone = pipe()
    assert list(items) == [*alone, *alone, *alone]
    assert "set_epoch" in messages
