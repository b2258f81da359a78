"""Batch memory is given back, and does not grow with the count of fields."""

import gc
import multiprocessing
import os
import sys
import tracemalloc
import weakref
from itertools import islice

import numpy as np
import pytest

import shardpipes as sp
from shardpipes.memory import handover, pool

MB = 1 << 20


def held(memory):
    return sum(slot.size for slot in memory._slots)


def test_slots_that_batches_have_outgrown_or_left_are_dropped():
    memory = pool.Pool()
    for size in np.geomspace(MB, 64 * MB, 40).astype(int):
        batch = memory.empty((size,), "u1")
        assert held(memory) < 5 * size
    for _ in range(300):
        batch = memory.empty((MB,), "u1")
    assert len(batch) == MB and held(memory) < 3 * MB


def test_fields_of_many_sizes_reuse_their_slots():
    memory, slots = pool.Pool(), set()
    for _ in range(10):
        batch = [memory.empty((pool.SMALL * n,), "u1") for n in range(1, 60)]
        slots |= memory._slots.keys()
    assert len(slots) <= 3 * len(batch)


@pytest.mark.parametrize("epochs", [1, 3])
def test_memory_goes_back_with_the_pipe(epochs, monkeypatch):
    monkeypatch.setattr(pool, "_of_process", lambda: None)  # other tests' pipes hold theirs
    pipe = sp.from_iterable(np.ones((80, MB // 8), "u1")).batch(2)
    for _ in range(epochs):
        kept = [(batch, weakref.ref(pool.of_process())) for batch in pipe]
    memory = kept[0][1]
    assert memory() is None if epochs == 1 else len(memory()._slots) == pool._BETWEEN_EPOCHS
    del pipe
    gc.collect()
    assert memory() is None and all(batch.all() for batch, _ in kept)


@pytest.mark.parametrize(("fields", "width", "most"), [(200, 2, 50 * MB), (24, 256, 40 * MB)])
def test_memory_does_not_grow_with_the_fields(fields, width, most, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_of_process", lambda: None)
    monkeypatch.setattr(pool, "_MAPPED", 1 << 40)  # tracemalloc does not see maps
    sp.write_paged({f"f{n}": np.ones((512, width), "f4") for n in range(fields)}, tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged().repeat().batch(256)
    tracemalloc.start()
    try:
        assert sum(len(batch) for batch in islice(pipe, 16)) == 16 * fields
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
@pytest.mark.parametrize("takes_back", [True, False], ids=["Linux", "gVisor"])
def test_a_workers_memory_stays_bounded_on_ragged_batches(takes_back, monkeypatch):
    if not takes_back:
        monkeypatch.setattr(handover.SharedSlot, "discard", lambda slot: False)
    monkeypatch.setattr(pool, "_PATIENCE", 16)
    sizes = np.random.default_rng(0).permutation(np.geomspace(MB // 16, 2 * MB, 300)).astype(int)

    def used(batch):
        return batch, os.fstat(handover._worker_pool._fd).st_blocks * 512

    pipe = sp.from_iterable(sizes.tolist()).map(lambda n: np.full(n, n % 251, "u1")).batch(1)
    loader = pipe.map(used).loader(1, multiprocessing_context=multiprocessing.get_context("fork"))
    for size, (batch, nbytes) in zip(sizes, loader, strict=True):
        assert batch.shape == (1, size) and (batch.numpy() == size % 251).all()
        assert nbytes < 40 * MB
