"""Checks of `on_device` that hold for any device. They start kvikio, which breaks later forks,
so test_gds.py runs them in a process of their own."""

import gc
import multiprocessing
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import kvikio
import ml_dtypes
import numpy as np
import pytest
import tifffile
import torch
import zarr
from support import stand_in_gpu
from support.npy import chunks, take, values
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import DataError, PipeError, UsageError, Window, gds_status, write_npy, write_paged
from shardpipes.core.view import view
from shardpipes.device.gds import cufile, driver, on_device
from shardpipes.device.gds.reader import Reader
from shardpipes.formats.npy import open_npy
from shardpipes.formats.registry import find_shards, open_any
from shardpipes.storage import list_files

READERS = weakref.WeakSet()
DEVICE = os.environ["GDS_CASES_DEVICE"]
ROW = 8192  # float32 elements: 32 KiB, which is above kvikio's threshold
if "STAND_IN_LOG" in os.environ:
    stand_in_gpu.install()


def settle():
    """Wait until no reader's thread has work left."""
    for reader in list(READERS):
        reader._finisher.start(time.sleep, 0).result(30)


@pytest.fixture(autouse=True)
def readers(monkeypatch):
    monkeypatch.setattr("shardpipes.device.gds.reader._COMPAT_BYTES", 0)  # our rows are short
    begin = Reader.__init__
    monkeypatch.setattr(Reader, "__init__", lambda r, *a: (begin(r, *a), READERS.add(r))[0])
    yield
    settle()


class Watched:
    """A future that notes whether it was waited for."""

    def __init__(self, future, offset, size):
        self.future, self.offset, self.size, self.waited = future, offset, size, False

    def get(self):
        self.waited = True
        return self.future.get()


def around_reads(monkeypatch, function):
    """Call `function(pread, handle, *arguments)` for every read that reaches kvikio or cuFile."""
    for kind in (kvikio.CuFile, cufile.DirectFile):
        monkeypatch.setattr(kind, "pread", lambda *a, pread=kind.pread: function(pread, *a))


@pytest.fixture
def reads(monkeypatch):
    made = []

    def watch(pread, handle, buffer, size, offset, task_size):
        made.append(Watched(pread(handle, buffer, size, offset, task_size), offset, size))
        return made[-1]

    around_reads(monkeypatch, watch)
    driver.carried.clear()
    return made


def both(shards, **options):
    host = open_npy(shards, **options)
    return host, on_device(host, device=DEVICE)


def assert_same(host, device, ids):
    expected, found = take(host, ids).stack(), take(device, ids).stack()
    assert found.keys() == expected.keys()
    for name, batch in found.items():
        assert batch.device.type == DEVICE and batch.is_contiguous()
        assert batch.dtype == expected[name].dtype
        assert torch.equal(batch.cpu(), expected[name])


@pytest.mark.parametrize("dtype", ["u1", "?", "f2", ">i4", "f8", "c8", ">c16"])
def test_batches_equal_the_hosts(tmp_path, reads, dtype):
    host, device = both({"x": chunks(tmp_path, values((20, 3, 7001), dtype), [7, 0, 12, 1])})
    assert_same(host, device, [19, 3, 3, 7, 18, 0, 6])
    assert reads and all(read.offset % 4096 == 0 for read in reads)
    assert gds_status().path in ("compat", "direct")


def test_bfloat16_and_rows_larger_than_one_read(tmp_path, reads):
    write_npy(tmp_path / "a.npy", torch.randn(2, 5 << 19).bfloat16())
    assert_same(*both({"x": list_files(tmp_path)}, dtype=ml_dtypes.bfloat16), [1])
    assert [read.size for read in reads] == [5 << 19, 5 << 19]


def test_patches_and_labels(tmp_path, reads):
    x, y = values((6, 2, 8, 64, 128)), np.arange(6)
    shards = {"x": chunks(tmp_path / "x", x, [4, 2]), "y": chunks(tmp_path / "y", y, [6])}
    assert_same(*both(shards, patch=(2, 50, 33)), [5, 0, 3])
    assert 0 < sum(read.size for read in reads) < x[:3].nbytes / 2
    assert {path for path, _ in gds_status().carried} > {"host"}


@pytest.mark.parametrize(
    "name", ["a.zarr", "sharded.zarr", "a.h5", "chunks.h5", "a.tif", "packed.zarr"]
)
def test_uncompressed_arrays_of_other_formats(tmp_path, reads, name):
    x, path = values((3, 8, 64, 128)), tmp_path / name
    if name.endswith(".zarr"):
        layout = {"shards": (2, 6, 64, 128)} if "sharded" in name else {}
        layout |= {} if "packed" in name else {"compressors": None}
        zarr.create_array(path, data=x, chunks=(1, 3, 64, 128), **layout)
    elif name.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file.create_dataset(
                "data", data=x, chunks=(2, 5, 40, 128) if "chunks" in name else None
            )
    else:
        tifffile.imwrite(path, x, photometric="minisblack")
    for patch in (None, sp.Patch((4, 60, 100), count=2)):
        host, device = (
            sp.list_shards(path)
            .read(stacked=True, patch=patch, device=each)
            .batch(3)
            .peek()["data"]
            for each in (None, DEVICE)
        )
        assert device.device.type == DEVICE and torch.equal(device.cpu(), host)
        assert bool(reads) == ("packed" not in name)
        settle()
        reads.clear()


def test_windows_within_episodes(tmp_path):
    x, episode = values((9, ROW)), np.arange(9) // 5
    shards = {"x": chunks(tmp_path / "x", x, [4, 5]), "e": chunks(tmp_path / "e", episode, [9])}
    assert_same(*(view(d, window=Window(3, within="e")) for d in both(shards)), [4, 0, 2])


def test_paged_checksums_are_checked(tmp_path, reads):
    write_paged([{"x": row, "name": "a"} for row in values((6, ROW))], tmp_path)
    shards = find_shards(tmp_path)
    batch = take(on_device(open_any(shards), device=DEVICE), [4, 1]).stack()
    assert reads and batch["name"] == ["a", "a"]
    np.testing.assert_array_equal(batch["x"].cpu(), values((6, ROW))[[4, 1]])
    with open(shards[0], "r+b") as file:
        file.seek(reads[0].offset + 4096)
        file.write(b"damage")
    damaged = open_any(find_shards(tmp_path), fields=["x"])
    unchecked = take(on_device(damaged, device=DEVICE, verify=False), [4, 1]).stack()
    assert not torch.equal(unchecked["x"], batch["x"])
    with pytest.raises(DataError, match="checksum"):
        list(sp.list_shards(tmp_path).read_paged_gds(device=DEVICE).batch(6))


def test_only_the_batch_is_read_and_neighbours_share_a_read(tmp_path, reads):
    write_npy(tmp_path / "a.npy", values((100, ROW)))
    assert_same(*both({"x": list_files(tmp_path)}), [51, 7, 50, 7])
    row = 4 * ROW
    assert [(r.offset, r.size) for r in reads] == [
        (4096 + 7 * row, row),
        (4096 + 50 * row, 2 * row),
    ]
    assert sum(gds_status().carried.values()) == 3 * row


def test_the_next_batch_is_in_flight_and_nothing_is_read_twice(tmp_path, reads):
    array = values((12, ROW))
    write_npy(tmp_path / "a.npy", array)
    _, device = both({"x": list_files(tmp_path)})
    first, second = take(device, range(8)), take(device, range(8, 12))
    batches = []
    for lazy, start in [(first, 0), (first, 4), (second, 0)]:
        batches.append(lazy.slice(start, start + 4).stack()["x"])
        settle()
        assert [read.waited for read in reads] == [True] * min(len(batches) + 1, 3)
    np.testing.assert_array_equal(torch.cat(batches).cpu(), array)


def test_planning_on_another_thread_does_not_stop_reading_ahead(tmp_path, reads):
    write_npy(tmp_path / "a.npy", values((12, ROW)))
    column = on_device(open_any(find_shards(tmp_path)), device=DEVICE).columns["data"]
    ids = np.arange(12).reshape(3, 4)
    first = column.take(ids[0], ids[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(column.take, ids[2], ids[2]).result()
    second = column.take(ids[1], ids[1])
    for lazy in (first, second):
        lazy.stack()
        settle()
        assert len(reads) == 2


@pytest.mark.parametrize("mapped", [False, True])
def test_a_chain_gives_the_hosts_batches_and_reads_ahead(tmp_path, reads, mapped):
    write_npy(tmp_path / "a.npy", values((602, ROW)))

    def chain(pipe):
        pipe = pipe.shuffle(100)
        return (pipe.map(dict) if mapped else pipe).batch(4)

    shards = sp.list_shards(tmp_path).shuffle_shards().split_by_worker()
    host, device = chain(shards.read_npy()), chain(shards.read_npy_gds(device=DEVICE))
    ahead = []
    for expected, found in zip(host, device, strict=True):
        assert torch.equal(found["data"].cpu(), expected["data"])
        settle()
        ahead.append(sum(read.size for read in reads) > sum(driver.carried.values()))
    # Samples that are taken one by one come from longer reads, of which the last has no sequel.
    assert ahead == sorted(ahead, reverse=True) and sum(ahead) in (
        range(1, 151) if mapped else [150]
    )
    assert sum(read.size for read in reads) == 602 * 4 * ROW
    with pytest.raises(UsageError, match="num_workers=0"):
        next(
            iter(DataLoader(device, batch_size=None, num_workers=1, multiprocessing_context="fork"))
        )


def test_batches_out_of_order_and_single_samples(tmp_path):
    array = values((12, ROW))
    _, device = both({"x": chunks(tmp_path, array, [12])})
    lazy = take(pickle.loads(pickle.dumps(device)), range(12))
    for start, stop in [(4, 8), (0, 4), (4, 6), (6, 6), (5, 12)]:
        lazy.prefetch()
        np.testing.assert_array_equal(lazy.slice(start, stop).stack()["x"].cpu(), array[start:stop])
    np.testing.assert_array_equal([sample["x"].cpu() for sample in lazy.slice(2, 9)], array[2:9])


def test_an_early_exit_keeps_its_buffers_until_read_and_leaves_no_thread(tmp_path, reads):
    _, device = both({"x": chunks(tmp_path, values((12, ROW)), [12])})
    take(device, range(12)).slice(0, 4).stack()
    threads = [t for t in threading.enumerate() if t.name.startswith("shardpipes")]
    del device
    for thread in threads:
        thread.join(30)
    assert {thread.is_alive() for thread in threads} == {False}
    assert [read.waited for read in reads] == [True, True]
    assert sum(gds_status().carried.values()) <= 4 * (4 * ROW + 4096)  # only what was delivered


def test_descriptors_are_bounded(tmp_path, monkeypatch):
    host, device = both({"x": chunks(tmp_path, values((200, ROW)), [1] * 200)})
    gc.collect()
    before, counts = len(os.listdir("/proc/self/fd")), []

    def counting(pread, *arguments):
        counts.append(len(os.listdir("/proc/self/fd")))
        return pread(*arguments)

    around_reads(monkeypatch, counting)
    assert_same(host, device, range(200))
    assert len(counts) == 200 and max(counts) - before <= 80


def test_a_changed_file_fails_its_own_batch_and_no_earlier_one(tmp_path):
    _, device = both({"x": chunks(tmp_path, values((8, ROW)), [4, 4])})
    os.truncate(tmp_path / "1.npy", 200)
    lazy = take(device, range(8))
    lazy.slice(0, 4).stack()
    with pytest.raises(DataError, match=r"1\.npy has changed"):
        lazy.slice(4, 8).stack()


def test_a_file_cut_during_the_read_is_an_error(tmp_path, monkeypatch):
    _, device = both({"x": chunks(tmp_path, values((8, ROW)), [8])})

    def cutting(pread, *arguments):
        os.truncate(tmp_path / "0.npy", 200)
        return pread(*arguments)

    around_reads(monkeypatch, cutting)
    with pytest.raises(DataError, match=r"0\.npy: could not read"):
        take(device, [1, 5]).stack()


def test_other_layouts_go_through_the_host_and_text_stays_there(tmp_path, reads):
    x, text = values((5, 4, 3)), values((5,), "U2")
    shards = {"x": chunks(tmp_path / "x", x, [5], "F"), "t": chunks(tmp_path / "t", text, [5])}
    host, device = both(shards)
    batch = take(device, [4, 1]).stack()
    assert batch["t"] == ["4", "1"] and batch["x"].device.type == DEVICE
    np.testing.assert_array_equal(batch["x"].cpu(), x[[4, 1]])
    assert not reads and gds_status().path == "host" and "Fortran" in gds_status().reason
    with pytest.raises(PipeError, match=r"field 'x'.*fallback=False.*Fortran"):
        on_device(host, device=DEVICE, fallback=False)


def test_no_fallback_refuses_the_compatibility_mode(tmp_path, reads):
    host = open_npy({"x": chunks(tmp_path, values((4, 3)), [4])})
    with (
        kvikio.defaults.set({"compat_mode": kvikio.CompatMode.ON, "gds_threshold": 16384}),
        pytest.raises(PipeError, match=r"0\.npy .*fallback=False"),
    ):
        take(on_device(host, device=DEVICE, fallback=False), [0]).stack()
    assert not reads


def test_a_forked_process_is_refused_at_once(tmp_path):
    host, device = both({"x": chunks(tmp_path, values((8, ROW)), [8])})
    lazy = take(device, range(8))
    lazy.slice(0, 4).stack()

    def child():
        nonlocal lazy
        for attempt in (
            lambda: lazy.slice(4, 8).stack(),
            lambda: take(device, [0]),
            lambda: take(on_device(host, device="cpu"), [0]),
        ):
            with pytest.raises(UsageError, match="num_workers=0"):
                attempt()
        lazy = None  # drops reads that only the parent can finish

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


if DEVICE == "cuda":

    @pytest.mark.parametrize("output", ["torch", "cupy"])
    def test_memory_is_not_reused_under_a_busy_stream(tmp_path, output):
        array = values((64, ROW))
        host = open_npy({"x": chunks(tmp_path, array, [64])})
        lazy, copies = take(on_device(host, output=output), range(64)), []
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            for start in range(0, 64, 4):
                batch = lazy.slice(start, start + 4).stack()["x"]
                assert isinstance(batch, torch.Tensor) == (output == "torch")
                torch.cuda._sleep(20_000_000)
                copies.append(torch.from_dlpack(batch).clone())
                del batch
        stream.synchronize()
        np.testing.assert_array_equal(torch.cat(copies).cpu(), array)

    def test_the_reported_path_is_the_one_that_read(tmp_path, reads):
        write_npy(tmp_path / "a.npy", values((8, ROW)))
        assert_same(*both({"x": list_files(tmp_path)}), [1, 5])
        direct = [isinstance(read.future, cufile.Reading) for read in reads]
        assert direct == [gds_status().path == "direct"] * 2
