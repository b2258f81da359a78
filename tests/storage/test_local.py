"""Maps and positional reads on a disk. test_mounts.py has what needs a mount."""

import builtins
import errno
import gc
import io
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.storage import assert_harm_is_an_error, is_mapped

import shardpipes as sp
from shardpipes.extend import Files, Spans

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

    def maps(**options):
        return is_mapped(sp.list_shards("a", **options).peek())

    assert maps() and maps(access="map") and not maps(access="read")
    monkeypatch.setenv("SHARDPIPES_ACCESS", "read")
    assert not maps() and maps(access="auto")
    with pytest.raises(sp.UsageError, match=r"access.*'map'.*'mmap'"):
        sp.open_dataset("a", access="mmap")


@pytest.mark.parametrize(
    "kind", ["ext4", "nfs4", "lustre", "gpfs", "fuse.s3fs", "9p", "uninvented"]
)
def test_only_disks_are_mapped_by_default(monkeypatch, kind):
    def opening(path, *arguments, real=open, **options):
        if path == "/proc/self/mounts":
            return io.BytesIO(f"device / {kind} rw 0 0\n".encode())
        return real(path, *arguments, **options)

    Path("a").write_bytes(b"abc")
    monkeypatch.setattr(builtins, "open", opening)
    assert is_mapped(sp.list_shards("a").peek()) == (kind == "ext4")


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


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
@pytest.mark.parametrize("harm", ["cut", "rewrite", "replace", "delete"])
def test_other_bytes_are_an_error_in_the_next_batch(access, harm):
    assert_harm_is_an_error(X, access, harm)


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
    files = Files(list(sp.list_shards("a", access=access)))
    first_byte = Spans(files, np.array([0]), np.array([0]), np.array([1]))
    list(first_byte.views())  # which opens the file
    for second in range(700):
        os.utime("a", (second, second))
        assert list(map(bytes, first_byte.views())) == [b"a"]
    Path("a").write_bytes(b"ab")
    with pytest.raises(sp.DataError, match="has changed"):
        list(first_byte.views())


def test_a_dataset_takes_its_descriptors_and_memory_with_it(request):
    def in_arrays():
        """Count the arrays of storage alone: other pipes may keep the pool of batch memory."""
        only = tracemalloc.Filter(True, "*/storage/*", domain=np.lib.tracemalloc_domain)
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([only]).traces)

    gc.collect()
    pipe = stored("paged", "read")[0]
    descriptors = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    whole(pipe)
    assert in_arrays()
    del pipe
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= descriptors and not in_arrays()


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
