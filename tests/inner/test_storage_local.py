"""Local files: the budgets of a whole process, and system calls that fail."""

import errno
import os
import weakref

import numpy as np
import pytest
from support.internals import set_limits
from support.storage import assert_harm_is_an_error

import shardpipes as sp
from shardpipes.extend import Files, Spans
from shardpipes.storage import mapped, mounts, read_buffers, watch

X = np.random.default_rng(0).integers(0, 256, (400, 1500), np.uint8)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDPIPES_ACCESS", raising=False)


@pytest.mark.parametrize("width", [1, 700, 1024, 5000, 1_200_000])
@pytest.mark.parametrize("slow", [False, True])
def test_any_ranges_give_their_bytes(monkeypatch, width, slow):
    """Repeated, adjoining and overlapping ones, while held bytes come and go."""
    set_limits(monkeypatch, held_read_bytes=1 << 20)
    monkeypatch.setattr(mounts.Mount, "is_slow", slow)
    monkeypatch.setattr(mounts.Mount, "takes_advice", not slow)
    rng = np.random.default_rng(width)
    data = rng.integers(0, 256, (3, 3_000_000), np.uint8)
    for number, content in enumerate(data):
        content.tofile(f"{number}.raw")
    shards = [*sp.list_shards("{0,1}.raw", access="read"), *sp.list_shards("2.raw")]
    files, count = Files(shards), min(600, 20_000_000 // width)
    for _ in range(3):
        file, offset = rng.integers(0, 3, count), rng.integers(0, data.shape[1] - width + 1, count)
        offset[::2] = np.arange(0, count, 2) // 4 * width % (data.shape[1] - width)
        spans = Spans(files, file, offset, np.full(count, width))
        expected = np.array([data[n, at : at + width] for n, at in zip(file, offset, strict=True)])
        spans[::3].prefetch()
        spans.gather(out := np.empty_like(expected))
        assert np.array_equal(out, expected) and np.array_equal(list(spans.views()), expected)
        assert read_buffers._State.size <= 1 << 20


@pytest.mark.parametrize(
    ("access", "harm"),  # a file that is read waits for its turn, unless a read fails
    [("map", "cut"), ("map", "rewrite"), ("map", "replace"), ("map", "delete"), ("read", "cut")],
)
def test_without_inotify_other_bytes_are_an_error_in_the_next_batch(access, harm, monkeypatch):
    monkeypatch.setattr(watch, "_queue", None)
    monkeypatch.setattr(watch._libc, "inotify_init1", lambda flags: -1, raising=False)
    assert_harm_is_an_error(X, access, harm)


@pytest.mark.parametrize("format", ["npy", "paged"])
def test_a_file_that_cannot_be_mapped_is_read(monkeypatch, format):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "no room")

    monkeypatch.setattr(mapped, "MemoryMap", refuse)
    if format == "npy":
        sp.write_npy("d/x.npy", X)
    else:
        sp.write_paged({"data": X}, "d")
    assert np.array_equal(sp.list_shards("d").read(format).batch(400).peek()["data"], X)


@pytest.mark.parametrize("format", ["paged", "arrow"])
def test_files_beyond_the_most_maps_are_read(monkeypatch, format):
    if format == "paged":
        sp.write_paged({"x": X}, "d", shard_bytes=60_000)
    else:
        pa = pytest.importorskip("pyarrow")
        os.mkdir("d")
        for number, rows in enumerate(np.split(X, 10)):
            table = pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 1500)})
            with pa.ipc.new_file(f"d/{number}.arrow", table.schema) as writer:
                writer.write(table)
    pipe = getattr(sp.list_shards("d", cache_dir="cache"), f"read_{format}")().batch(100)
    # The maps of earlier tests may go at any time, so they must not count.
    monkeypatch.setattr(mapped, "_mappings", weakref.WeakValueDictionary())
    monkeypatch.setattr(mapped, "_MOST_MAPS", 3)
    assert (
        np.array_equal(np.concatenate([batch["x"] for batch in pipe]), X)
        and len(mapped._mappings) == 3
    )
