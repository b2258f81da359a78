"""The disk cache: sharing, prefetching, its limit, damage and derived files."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.paged import flip
from support.peer_writers import make_mds
from support.servers import file_server
from support.storage import count_cache_entries

import shardpipes as sp
from shardpipes import PipeError
from shardpipes.extend import Files, Source, Spans

MIB = 1 << 20
DATA = random.Random(0).randbytes(32 * MIB)
IN_FLIGHT = 48  # requests of one rank, as docs/reference/storage.md says
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def www(tmp_path_factory):
    root = tmp_path_factory.mktemp("www")
    (root / "data").write_bytes(DATA)
    with (root / "holes").open("wb") as holes:
        holes.truncate(IN_FLIGHT * MIB)
    return root


@pytest.fixture
def server(www):
    with file_server(www) as server:
        yield server


@pytest.fixture
def remote(server, tmp_path):
    def remote(limit=None, name="data"):
        shards = sp.list_shards(f"{server.url}/{name}", cache_dir=tmp_path, cache_bytes=limit)
        return Files(list(shards))

    return remote


def check(files, offset, size):
    assert bytes(files[0].read(offset, size)) == DATA[offset : offset + size]


def blocks(files, *numbers, size=MIB):
    return Spans(
        files, np.zeros(len(numbers), int), np.array(numbers) * MIB, np.full(len(numbers), size)
    )


def entries(root):
    return list(root.glob("shardpipes-*/*/*"))


def used(root):
    return sum(path.stat().st_blocks * 512 for path in entries(root))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def in_children(count, work):
    children = [FORK.Process(target=work, args=(n,), daemon=True) for n in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(100)
    assert [child.exitcode for child in children] == [0] * count


def test_processes_share_every_byte(remote, server):
    def work(number):
        files, rng = remote(), random.Random(number)
        blocks(files, *range(32)).prefetch()
        for offset in rng.sample(range(0, len(DATA), MIB // 4), 128):
            check(files, offset, MIB // 4)

    in_children(3, work)
    assert server.fetched() == len(DATA)
    check(remote(), 0, len(DATA))
    assert server.fetched() == len(DATA)


def test_wanted_ranges_are_in_flight_together(remote, server):
    files, together = remote(), threading.Barrier(8, timeout=30)
    server.fault = lambda method, path: together.wait() * 0 or None
    views = blocks(files, *range(0, 16, 2), size=100).views()
    assert list(map(bytes, views)) == [DATA[n * MIB : n * MIB + 100] for n in range(0, 16, 2)]
    assert not together.broken
    assert server.fetched() == 8 * 8192


@pytest.fixture
def busy(remote, server):
    """Holds every thread of the fetcher in a request, until this event is set."""
    free, held = threading.Event(), []

    def hold(method, path):
        if method == "GET" and path == "/holes":
            held.append(path)
            free.wait(60)

    server.fault = hold
    holes = Source(remote(name="holes").shards[0])
    for number in range(IN_FLIGHT):
        holes.prefetch(number * MIB, 1)
    until(lambda: len(held) == IN_FLIGHT)
    yield free
    free.set()


def test_a_read_does_not_queue_and_takes_its_whole_hint(remote, server, busy):
    files = remote()
    blocks(files, 0, 2, 4).prefetch()
    check(files, 2 * MIB + 5000, 10)
    assert [(r.start, r.size) for r in server.log if r.method == "GET"] == [(2 * MIB, MIB)]


def test_hints_that_touch_share_a_request(remote, server, busy):
    files = remote()
    for block in (2, 0, 1, 7):
        blocks(files, block).prefetch()
    busy.set()
    until(lambda: server.fetched("data") >= 4 * MIB)
    asked = [(r.start, r.size) for r in server.log if r.method == "GET" and r.path.endswith("data")]
    assert sorted(asked) == [(0, 3 * MIB), (7 * MIB, MIB)]


def test_the_prefetches_of_an_ended_thread_give_way(remote, server, busy):
    files = remote()
    (fetcher,) = [p for p in psutil.Process().children() if "fetcher.py" in " ".join(p.cmdline())]
    with ThreadPoolExecutor(1) as epoch:
        epoch.submit(blocks(files, 0, 2, 4).prefetch).result()
        serving = fetcher.num_threads()
    until(lambda: fetcher.num_threads() < serving)  # it has seen the thread's connection close
    blocks(files, 6).prefetch()
    busy.set()
    until(lambda: server.fetched("data") >= MIB)
    check(files, 4 * MIB, 10)
    assert server.fetched("data") == MIB + 8192


@pytest.mark.parametrize("limit", [0, 100_000, 10 * MIB])
def test_a_small_cache_keeps_to_its_limit(remote, server, tmp_path, limit):
    files = remote(limit)
    for number in range(64):
        blocks(files, min(number // 4 + 1, 15)).prefetch()
        check(files, number * MIB // 4, MIB // 4)
    assert server.fetched() <= 1.2 * 16 * MIB
    assert used(tmp_path) <= limit + 4096 * len(entries(tmp_path))
    check(files, 3, 20 * MIB)


def test_eviction_spares_what_is_not_ours(remote, tmp_path):
    files = remote(4 * MIB)
    check(files, 0, 10)
    stranger = entries(tmp_path)[0].with_name("notes.txt")
    stranger.write_text("mine")
    for number in range(8):
        check(files, number * MIB, MIB)
    assert stranger.exists()
    assert used(tmp_path) <= 4 * MIB


@pytest.mark.parametrize("damage", ["flip", "table", "cut", "remove"])
def test_damage_is_fetched_again(remote, server, tmp_path, damage):
    files = remote(8 * MIB)  # too small for segments to stay mapped, and so trusted
    check(files, 0, MIB)
    [path] = entries(tmp_path)
    stored = bytearray(path.read_bytes())
    stored[{"flip": 500_000, "table": 11}.get(damage, 4095)] ^= 1
    path.write_bytes(stored[:300_000] if damage == "cut" else stored)
    if damage == "remove":
        shutil.rmtree(tmp_path)
    check(files, 0, MIB)
    fetched = server.fetched()
    assert fetched > MIB
    check(files, 0, MIB)
    assert server.fetched() == fetched


def test_a_killed_reader_blocks_nobody(remote, server):
    files = remote()
    server.fail("stall")
    child = FORK.Process(target=check, args=(files, 0, MIB), daemon=True)
    child.start()
    until(server.fetched)
    child.kill()
    child.join()
    check(files, 0, MIB)
    assert [request.method for request in server.log].count("GET") == 2


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/children"), reason="needs Linux")
def test_a_killed_fetcher_is_replaced(remote):
    def work(_):
        check(remote(), 0, 10)
        [fetcher] = Path("/proc/thread-self/children").read_text().split()
        assert b"libtorch" not in Path(f"/proc/{fetcher}/maps").read_bytes()
        os.kill(int(fetcher), signal.SIGKILL)
        check(remote(), MIB, 10)

    in_children(1, work)


def test_an_unusable_cache_names_the_fix(server, tmp_path):
    (tmp_path / "file").touch()
    [shard] = sp.list_shards(f"{server.url}/data", cache_dir=tmp_path / "file")
    with pytest.raises(PipeError, match="SHARDPIPES_CACHE_DIR"):
        Source(shard)


def packed(folder, *values):
    """Compressed MDS shards of one value each, which are unpacked into the cache."""
    return make_mds(folder, {"x": ("bytes", None)}, [[(v,)] for v in values], "zstd", ["sha1"])


def test_a_derived_file_is_made_once_for_each_version(tmp_path, monkeypatch):
    def rows():
        return list(sp.list_shards(path, cache_dir=tmp_path).read_jsonl())

    def work(_):
        assert rows() == [{"n": 1}]

    (path := tmp_path / "a.jsonl").write_text('{"n": 1}\n')
    made = count_cache_entries(monkeypatch, pause=0.2)
    in_children(3, work)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert made.value == 1
    path.write_text('{"n": 22}\n{"n": 3}\n')
    assert rows() == [{"n": 22}, {"n": 3}]


def test_a_failed_or_killed_maker_leaves_nothing(tmp_path):
    def read(folder):
        return sp.open_dataset(folder, cache_dir=tmp_path)[0]["x"]

    def die_half_way():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        read(sound)

    sound, damaged = (packed(tmp_path / name, DATA[: 2 * MIB]) for name in ("sound", "damaged"))
    flip(next(damaged.glob("shard.*")), MIB)
    with pytest.raises(sp.DataError, match="cannot be decompressed"):
        read(damaged)
    assert not entries(tmp_path)
    child = FORK.Process(target=die_half_way)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and used(tmp_path)
    assert read(sound) == DATA[: 2 * MIB]


def test_evicted_derived_files_are_released_and_made_again(tmp_path, monkeypatch):
    folder, made = packed(tmp_path / "mds", *[DATA[:MIB]] * 8), count_cache_entries(monkeypatch)
    dataset = sp.open_dataset(folder, cache_dir=tmp_path, cache_bytes=3 * MIB)
    assert all(dataset[number]["x"] == DATA[:MIB] for number in range(8))
    assert used(tmp_path) <= 3 * MIB
    assert dataset[7]["x"] == DATA[:MIB] and made.value == 8
    assert dataset[0]["x"] == DATA[:MIB] and made.value == 9
