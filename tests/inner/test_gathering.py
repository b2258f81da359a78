"""Copying rows out of mapped files: on threads, for many columns, and where that cannot be done."""

import ctypes
import errno
import mmap
import os

import numpy as np
import pytest
import torch

import shardpipes as sp
from shardpipes._util import threads
from shardpipes.formats.paged import numbers as paged_numbers
from shardpipes.memory import memory_map
from shardpipes.storage import gather

ROWS = np.random.default_rng(0).integers(0, 256, (8, 40_000), np.uint8)


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize(("rows", "width"), [(1001, 3072), (1, 3 << 20), (61, 65_537), (5, 8)])
def test_a_shared_copy_is_exact(rows, width, count, monkeypatch):
    monkeypatch.setattr(gather, "_threads", lambda *_: count)
    rng = np.random.default_rng(0)
    data = np.frombuffer(bytearray(rng.bytes(4 << 20)), np.uint8)
    starts, out = rng.integers(0, len(data) - width, rows + 2), np.empty((rows, width), np.uint8)
    gather.copier(data.ctypes.data + starts, width, data)(1, rows + 1, out)
    assert np.array_equal(out, [data[start : start + width] for start in starts[1:-1]])


def test_the_threads_for_copies_do_not_follow_torchs(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(threads.cgroups, "cpu_quotas", list)
    before = torch.get_num_threads()
    with threads.serial_torch():
        assert torch.get_num_threads() == 1
        assert gather._threads.__wrapped__(0, 0) == 4
    assert torch.get_num_threads() == before


def test_profile_reads_the_columns_of_a_table_together_as_a_run_does(tmp_path, monkeypatch):
    sp.write_paged({f"x{n}": np.arange(100) for n in range(20)}, tmp_path)
    calls, stack = [], paged_numbers.stack_numbers
    monkeypatch.setattr(
        paged_numbers, "stack_numbers", lambda *a: calls.append(len(a[0])) or stack(*a)
    )
    report = sp.list_shards(tmp_path).read_paged().batch(50).profile()
    assert calls == [20, 20] and all(seconds for _, seconds in report.stages)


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
