"""What we borrow from torch and from the system is checked, and has a safe way around it."""

import ctypes
import errno
import mmap
import multiprocessing
import sys
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.memory import handover, memory_map
from shardpipes.storage import gather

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
        return item, caught, ForkingPickler._extra_reducers[torch.Tensor] is handover._reduce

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
    view = handover._view
    monkeypatch.setattr(handover, "_view", lambda *arguments: view(*arguments) + 1)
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


@pytest.mark.parametrize(
    "broken",
    [
        lambda select, source, *rest, **out: select(source.contiguous(), *rest, **out),
        lambda select, source, dim, index, **out: select(source, dim, index * 0, **out),
    ],
    ids=["copies its input", "takes other rows"],
)
def test_rows_are_copied_one_by_one_if_index_select_changes(broken, monkeypatch, request):
    assert gather._index_select_is_safe()
    gather._index_select_is_safe.cache_clear()
    request.addfinalizer(gather._index_select_is_safe.cache_clear)
    select, out = torch.index_select, np.empty((2, 512), np.uint8)
    monkeypatch.setattr(torch, "index_select", lambda *a, **out: broken(select, *a, **out))
    with pytest.warns(UserWarning, match="one by one"):
        gather.copier(ROWS.ctypes.data + np.array([40_000, 3]), 512, ROWS)(0, 2, out)
    assert np.array_equal(out, [ROWS[1, :512], ROWS[0, 3:515]])


def test_a_file_system_without_shared_maps_is_read(tmp_path, monkeypatch):
    real = memory_map._libc.mmap

    def like_fuse(address, length, protection, flags, *rest):
        if flags != mmap.MAP_SHARED:
            return real(address, length, protection, flags, *rest)
        ctypes.set_errno(errno.ENODEV)
        return memory_map._FAILED

    sp.write_npy(tmp_path / "rows.npy", ROWS)
    monkeypatch.setattr(memory_map._libc, "mmap", like_fuse)
    batch = sp.list_shards(tmp_path / "rows.npy").read_npy().batch(8).peek()
    assert np.array_equal(batch["data"], ROWS)
