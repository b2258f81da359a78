"""Maps and positional reads on a disk. test_mounts.py has what needs a mount."""

import errno
import gc
import os
import shutil
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import shardpipes as sp
from shardpipes.extend import Files, Spans
from shardpipes.storage import mapped, mounts, read_buffers, watch
from shardpipes.storage.shard import open_file

X = np.random.default_rng(0).integers(0, 256, (400, 1500), np.uint8)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDPIPES_ACCESS", raising=False)


@pytest.fixture(params=["map", "read"])
def access(request):
    return request.param


def stored(format, access, rows=X):
    """A pipe of one batch, and the file that it reads."""
    if format == "npy":
        np.save("x.npy", rows)
        return sp.list_shards({"x": "x.npy"}, access=access).read_npy().batch(400), Path("x.npy")
    sp.write_paged({"x": rows}, "d")
    shards = sp.list_shards("d", access=access)
    return shards.read_paged().batch(400), Path(shards.peek().path)


def whole(pipe):
    return np.concatenate([batch["x"] for batch in pipe])


def test_the_way_can_be_chosen(monkeypatch):
    Path("a").write_bytes(b"abc")

    def is_mapped(**options):
        return open_file(sp.list_shards("a", **options).peek()).address is not None

    assert is_mapped() and is_mapped(access="map") and not is_mapped(access="read")
    monkeypatch.setenv("SHARDPIPES_ACCESS", "read")
    assert not is_mapped() and is_mapped(access="auto")
    with pytest.raises(sp.UsageError, match=r"access.*'map'.*'mmap'"):
        sp.open_dataset("a", access="mmap")


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "gpfs", "fuse.s3fs", "9p", "not yet invented"])
def test_only_disks_are_mapped_by_default(monkeypatch, kind):
    Path("a").write_bytes(b"abc")
    monkeypatch.setattr(mounts, "kind_of", lambda path: (kind, "/"))
    assert open_file(sp.list_shards("a").peek()).address is None


@pytest.mark.parametrize("width", [1, 700, 1024, 5000, 1_200_000])
@pytest.mark.parametrize("slow", [False, True])
def test_any_ranges_give_their_bytes(monkeypatch, width, slow):
    """Repeated, adjoining and overlapping ones, while held bytes come and go."""
    monkeypatch.setattr(read_buffers, "HELD_BYTES", 1 << 20)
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


def test_short_reads_are_continued(monkeypatch):
    pipe, preadv = stored("npy", "read")[0], os.preadv

    def grudging(descriptor, buffers, offset):
        return preadv(descriptor, [buffers[0], *(b[:100] for b in buffers[1:2])], offset)

    monkeypatch.setattr(os, "preadv", grudging)
    assert np.array_equal(whole(pipe), X)


def rsync(path):
    os.replace(shutil.copy2(path, "copy"), path)


HARMLESS = {
    "touch": lambda path: os.utime(path, (1e9, 1e9)),
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: os.link(path, "link"),
    "rsync": rsync,
    "copy": lambda path: os.replace(shutil.copy(path, "copy"), path),
}


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("format", ["npy", "paged"])
@pytest.mark.parametrize("event", HARMLESS)
def test_the_same_bytes_are_no_change(access, format, event, used):
    pipe, path = stored(format, access)
    if used:
        whole(pipe)
    HARMLESS[event](path)
    if format == "npy" and event in ("touch", "copy"):  # nothing tells these from a rewrite
        with pytest.raises(sp.DataError, match="new modification time"):
            whole(pipe)
    else:
        assert np.array_equal(whole(pipe), X) and np.array_equal(whole(pipe), X)


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, "fork"), (1, "spawn")])
@pytest.mark.parametrize("keep_time", [False, True])
def test_a_write_between_the_sampled_bytes_is_an_error(access, keep_time, workers, start):
    pipe, path = stored("npy", access)
    assert np.array_equal(whole(pipe), X)
    before = path.stat()
    time.sleep(0.02)  # clocks of file systems are coarse
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"other bytes")
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(sp.DataError, match=r"x\.npy has changed"):
        whole(pipe.loader(workers, multiprocessing_context=start))


def test_a_streamed_file_that_is_written_to_is_an_error():
    Path("a.jsonl").write_text('{"n": 1}\n' * 100_000)
    samples = iter(sp.list_shards("a.jsonl").read_jsonl(index=False))
    assert next(samples) == {"n": 1}
    with open("a.jsonl", "r+") as file:
        file.write('{"n": 2}\n' * 100_000)
    with pytest.raises(sp.DataError, match=r"a\.jsonl has changed"):
        list(samples)


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("harm", ["cut", "rewrite", "replace", "delete"])
def test_other_bytes_are_an_error_in_the_next_batch(access, harm, watched, monkeypatch):
    if not watched:
        if access == "read" and harm != "cut":
            pytest.skip("without inotify, a read file waits for its turn")
        monkeypatch.setattr(watch, "_queue", None)
        monkeypatch.setattr(watch._libc, "inotify_init1", lambda flags: -1, raising=False)
    elif sys.platform != "linux":
        pytest.skip("needs inotify")
    rows = np.tile(X, (10, 1))
    np.save("x.npy", rows)
    dataset = sp.open_dataset("x.npy", access=access)
    assert np.array_equal(dataset[0]["data"], X[0])
    if harm == "cut":
        os.truncate("x.npy", 4096)
    elif harm == "delete":
        os.remove("x.npy")
    else:
        np.save("x.npy" if harm == "rewrite" else "y.npy", rows[::-1])
        os.replace("x.npy" if harm == "rewrite" else "y.npy", "x.npy")
        os.utime("x.npy", (1e9, 1e9))
    with pytest.raises(sp.DataError, match=r"x\.npy (has changed|cannot be read)"):
        dataset[3999]


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_batches_do_not_ask_about_their_files(access, monkeypatch):
    sp.write_paged({"x": X}, "d", shard_bytes=3000)
    shards = sp.list_shards("d", access=access)
    pipe = shards.shuffle_shards().read_paged().shuffle(400).batch(20)
    assert len(shards) > 100 and len(whole(pipe)) == len(whole(pipe)) == 400
    asked, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *a, **k: asked.append(a) or stat(*a, **k))
    assert len(list(pipe)) == 20 > len(asked)


def test_changes_are_still_seen_after_many(access):
    """The queue of events is replaced when it grows long."""
    Path("a").write_bytes(b"abc")
    file = open_file(sp.list_shards("a", access=access).peek())
    for second in range(700):
        os.utime("a", (second, second))
        file.check()
    Path("a").write_bytes(b"ab")
    with pytest.raises(sp.DataError, match="has changed"):
        file.check(), file.read(2, 1)


@pytest.mark.parametrize("format", ["npy", "paged"])
def test_a_file_that_cannot_be_mapped_is_read(monkeypatch, format):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "no room")

    monkeypatch.setattr(mapped, "MemoryMap", refuse)
    assert np.array_equal(whole(stored(format, "auto")[0]), X)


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
    assert np.array_equal(whole(pipe), X) and len(mapped._mappings) == 3


def test_a_dataset_takes_its_descriptors_and_memory_with_it():
    gc.collect()
    pipe = stored("paged", "read")[0]
    before = len(os.listdir("/dev/fd")), read_buffers._State.size
    whole(pipe)
    del pipe
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before[0] and read_buffers._State.size <= before[1]


_UNDER_LIMITS = """
import resource, numpy as np, shardpipes as sp
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
pipe = sp.list_shards("many", access="read").shuffle_shards().split_by_worker().read_npy()
batches = pipe.shuffle(10_000).batch(1000).loader(2)
assert sorted(n for batch in batches for n in batch["data"][:, 0].tolist()) == list(range(10_000))

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 30),) * 2)
pipe = sp.list_shards("huge").shuffle_shards().read_npy().shuffle(5000).batch(64).take(20)
assert sum(len(batch["data"]) for batch in pipe) == 1280
"""
FEW_ADDRESSES = """
import resource, warnings, numpy as np, shardpipes as sp
warnings.filterwarnings("error", "workers cannot share")
sp.write_paged({"x": np.ones((2000, 256), "i4")}, "d", shard_bytes=600_000)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
pipe = sp.list_shards("d", access="read").split_by_worker().read_paged().batch(50)
assert len(list(pipe)) == len(list(pipe.loader(2))) == 40
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_reading_threads_leave_addresses_for_workers():
    subprocess.run([sys.executable, "-c", FEW_ADDRESSES], check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_tight_limits_on_descriptors_and_addresses():
    os.mkdir("many"), os.mkdir("huge")
    for number in range(10_000):
        np.save(f"many/{number}.npy", np.full((1, 256), number, np.int32))
    for number in range(64):  # sparse
        np.lib.format.open_memmap(f"huge/{number}.npy", "w+", np.uint8, (1 << 18, 4096))
    subprocess.run([sys.executable, "-c", _UNDER_LIMITS], check=True)


@pytest.mark.parametrize("code", [errno.EIO, errno.EPERM, errno.EACCES, errno.EMLINK])
def test_writing_needs_no_hard_links(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", refuse)
    assert np.array_equal(whole(stored("paged", "auto")[0]), X)


def test_windows_is_told_what_to_do():
    code = "import sys; sys.platform = 'win32'; import shardpipes"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: shardpipes needs Linux or macOS" in result.stderr
