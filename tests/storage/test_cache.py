"""The disk cache: sharing, prefetching, its limit, damage and derived files."""

import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.servers import file_server

from shardpipes import PipeError
from shardpipes.storage import list_files
from shardpipes.storage.derived import derived_file
from shardpipes.storage.remote.transfers import _THREADS
from shardpipes.storage.shard import open_file

MIB = 1 << 20
DATA = random.Random(0).randbytes(32 * MIB)
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def www(tmp_path_factory):
    root = tmp_path_factory.mktemp("www")
    (root / "data").write_bytes(DATA)
    with (root / "holes").open("wb") as holes:
        holes.truncate(_THREADS * MIB)
    return root


@pytest.fixture
def server(www):
    with file_server(www) as server:
        yield server


@pytest.fixture
def remote(server, tmp_path):
    def remote(limit=None, name="data"):
        storage = {"cache_dir": tmp_path, "cache_bytes": limit}
        return open_file(list_files(f"{server.url}/{name}", storage=storage)[0])

    return remote


def check(file, offset, size):
    assert bytes(file.read(offset, size)) == DATA[offset : offset + size]


def blocks(*numbers):
    return np.array(numbers) * MIB, np.full(len(numbers), MIB)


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
        file, rng = remote(), random.Random(number)
        file.prefetch(*blocks(*range(32)))
        for offset in rng.sample(range(0, len(DATA), MIB // 4), 128):
            check(file, offset, MIB // 4)

    in_children(3, work)
    assert server.fetched() == len(DATA)
    check(remote(), 0, len(DATA))
    assert server.fetched() == len(DATA)


def test_wanted_ranges_are_in_flight_together(remote, server):
    file, together = remote(), threading.Barrier(8, timeout=30)
    server.fault = lambda method, path: together.wait() * 0 or None
    file.request(np.arange(8) * 2 * MIB, np.full(8, 100))
    for number in range(8):
        check(file, number * 2 * MIB, 100)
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
    remote(name="holes").request(np.arange(_THREADS) * MIB, np.full(_THREADS, 1))
    until(lambda: len(held) == _THREADS)
    yield free
    free.set()


def test_a_read_does_not_queue_and_takes_its_whole_hint(remote, server, busy):
    file = remote()
    file.prefetch(*blocks(0, 2, 4))
    check(file, 2 * MIB + 5000, 10)
    assert [(r.start, r.size) for r in server.log if r.method == "GET"] == [(2 * MIB, MIB)]


def test_hints_that_touch_share_a_request(remote, server, busy):
    file = remote()
    for block in (2, 0, 1, 7):
        file.prefetch(*blocks(block))
    busy.set()
    until(lambda: server.fetched("data") >= 4 * MIB)
    asked = [(r.start, r.size) for r in server.log if r.method == "GET" and r.path.endswith("data")]
    assert sorted(asked) == [(0, 3 * MIB), (7 * MIB, MIB)]


def test_the_prefetches_of_an_ended_thread_give_way(remote, server, busy):
    file = remote()
    (fetcher,) = [p for p in psutil.Process().children() if "fetcher.py" in " ".join(p.cmdline())]
    with ThreadPoolExecutor(1) as epoch:
        epoch.submit(file.prefetch, *blocks(0, 2, 4)).result()
        serving = fetcher.num_threads()
    until(lambda: fetcher.num_threads() < serving)  # it has seen the thread's connection close
    file.prefetch(*blocks(6))
    busy.set()
    until(lambda: server.fetched("data") >= MIB)
    check(file, 4 * MIB, 10)
    assert server.fetched("data") == MIB + 8192


@pytest.mark.parametrize("limit", [0, 100_000, 10 * MIB])
def test_a_small_cache_keeps_to_its_limit(remote, server, tmp_path, limit):
    file = remote(limit)
    for number in range(64):
        file.prefetch(*blocks(min(number // 4 + 1, 15)))
        check(file, number * MIB // 4, MIB // 4)
    assert server.fetched() <= 1.2 * 16 * MIB
    assert used(tmp_path) <= limit + 4096 * len(entries(tmp_path))
    check(file, 3, 20 * MIB)


def test_eviction_spares_what_is_not_ours(remote, tmp_path):
    file = remote(4 * MIB)
    check(file, 0, 10)
    stranger = entries(tmp_path)[0].with_name("notes.txt")
    stranger.write_text("mine")
    for number in range(8):
        check(file, number * MIB, MIB)
    assert stranger.exists()
    assert used(tmp_path) <= 4 * MIB


@pytest.mark.parametrize("damage", ["flip", "table", "cut", "remove"])
def test_damage_is_fetched_again(remote, server, tmp_path, damage):
    file = remote(8 * MIB)  # too small for segments to stay mapped, and so trusted
    check(file, 0, MIB)
    [path] = entries(tmp_path)
    stored = bytearray(path.read_bytes())
    stored[{"flip": 500_000, "table": 11}.get(damage, 4095)] ^= 1
    path.write_bytes(stored[:300_000] if damage == "cut" else stored)
    if damage == "remove":
        shutil.rmtree(tmp_path)
    check(file, 0, MIB)
    fetched = server.fetched()
    assert fetched > MIB
    check(file, 0, MIB)
    assert server.fetched() == fetched


def test_a_killed_reader_blocks_nobody(remote, server):
    file = remote()
    server.fail("stall")
    child = FORK.Process(target=check, args=(file, 0, MIB), daemon=True)
    child.start()
    until(server.fetched)
    child.kill()
    child.join()
    check(file, 0, MIB)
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
    [shard] = list_files(f"{server.url}/data", storage={"cache_dir": tmp_path / "file"})
    with pytest.raises(PipeError, match="SHARDPIPES_CACHE_DIR"):
        open_file(shard)


@pytest.fixture
def local(tmp_path):
    (tmp_path / "shard").write_bytes(b"abc")
    storage = {"cache_dir": tmp_path, "cache_bytes": 3 * MIB}
    return lambda: list_files(tmp_path / "shard", storage=storage)[0]


def test_a_derived_file_is_made_once_for_each_version(local, tmp_path):
    def make(out):
        with (tmp_path / "made").open("a") as log:
            log.write("x")
        time.sleep(0.05)
        out.write((tmp_path / "shard").read_bytes().upper())

    def work(_):
        assert bytes(derived_file(local(), "upper", make).read(0, 3)) == b"ABC"

    in_children(3, work)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert (tmp_path / "made").read_text() == "x"
    (tmp_path / "shard").write_bytes(b"defg")
    assert bytes(derived_file(local(), "upper", make).read(0, 4)) == b"DEFG"


def test_a_failed_or_killed_maker_leaves_nothing(local, tmp_path):
    def fail(out):
        out.write(b"half")
        raise ZeroDivisionError

    def die(out):
        out.write(b"half of it")
        out.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ZeroDivisionError):
        derived_file(local(), "../label", fail)
    assert not entries(tmp_path)
    child = FORK.Process(target=derived_file, args=(local(), "../label", die))
    child.start()
    child.join()
    assert derived_file(local(), "../label", lambda out: out.write(b"all")).size == 3


def test_evicted_derived_files_are_released_and_made_again(local, tmp_path):
    made = []

    def make(out):
        made.append(out.write(DATA[:MIB]))

    files = [derived_file(local(), str(number), make) for number in range(8)]
    assert used(tmp_path) <= 3 * MIB
    check(files[-1], 0, MIB)
    assert len(made) == 8
    check(files[0], 0, MIB)
    assert len(made) == 9
