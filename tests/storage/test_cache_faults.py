"""The cache with bad answers, a full disk, and locks that are missing or reach no other machine."""

import contextlib
import errno
import fcntl
import gzip
import io
import os
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.servers import FileHandler, file_server

import shardpipes as sp
from shardpipes.storage import list_files
from shardpipes.storage.cache import Cache
from shardpipes.storage.derived import derived_file
from shardpipes.storage.shard import open_file

MIB = 1 << 20
ROWS = np.random.default_rng(0).integers(0, 255, (512, 16_384), np.uint8)


class Flipping(FileHandler):
    """Spoils the byte at the server's `wrong` (a file's ending, an offset), `times` times."""

    def answer_with(self, file):
        status, headers, body = super().answer_with(file)
        ending, offset = self.server.wrong
        if self.command == "GET" and file.name.endswith(ending) and self.server.times:
            stored = bytearray(file.read_bytes())
            if offset % len(stored) in body:
                self.server.times -= 1
                stored[offset] ^= 1
                body = bytes(stored[body.start : body.stop])
        return status, headers, body


@pytest.fixture(scope="module")
def www(tmp_path_factory):
    root = tmp_path_factory.mktemp("www")
    sp.write_paged({"x": ROWS}, root / "paged")
    with tarfile.open(root / "a.tar.gz", "w:gz") as tar:
        (member := tarfile.TarInfo("0.bin")).size = ROWS[:4].size
        tar.addfile(member, io.BytesIO(ROWS[:4].tobytes()))
    return root


@pytest.fixture
def server(www, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path))
    with file_server(www, Flipping) as server:
        server.wrong, server.times = ("", 0), 0
        yield server


def rows(shards):
    return np.concatenate([batch["x"] for batch in shards.read_paged().batch(64)])


@pytest.mark.parametrize(
    "wrong",
    [(".pages", 3 * MIB), (".pages", ROWS.size + 4100), (".pages", -10), ("manifest.json", 50)],
    ids=["page", "checksum", "trailer", "manifest"],
)
def test_a_wrong_answer_is_fetched_again(server, wrong):
    server.wrong, server.times = wrong, 1
    assert (rows(sp.list_shards(f"{server.url}/paged")) == ROWS).all()
    assert not server.times and ROWS.size < server.fetched() < ROWS.size + MIB // 4


def test_lasting_damage_is_an_error_but_does_not_outlast_its_repair(server):
    server.wrong, server.times = (".pages", 3 * MIB), 99
    with pytest.raises(sp.DataError, match="does not match its checksum"):
        rows(sp.list_shards(f"{server.url}/paged"))
    assert server.times == 97
    server.times = 0
    assert (rows(sp.list_shards(f"{server.url}/paged")) == ROWS).all()


def test_a_stream_that_met_a_wrong_answer_does_not_fail_the_next(server):
    server.wrong, server.times = (".gz", -6), 1
    pipe = sp.list_shards(f"{server.url}/a.tar.gz").read_tar()
    with pytest.raises(sp.DataError, match="CRC"):
        list(pipe)
    assert [bytes(sample["bin"]) for sample in pipe] == [ROWS[:4].tobytes()]


def test_a_derived_file_is_made_again_from_a_new_answer(server, www):
    server.wrong, server.times = (".gz", -6), 1
    [shard] = list_files(f"{server.url}/a.tar.gz")

    def unpack(out):
        try:
            out.write(gzip.decompress(open_file(shard).read(0, shard.size)))
        except gzip.BadGzipFile as error:
            raise sp.DataError(error) from None

    file = derived_file(shard, "unpacked", unpack)
    assert bytes(file.read(0, file.size)) == gzip.decompress((www / "a.tar.gz").read_bytes())
    assert not server.times


def test_a_wrong_answer_leaves_no_bad_line_in_an_index(server, www):
    (www / "a.jsonl").write_text('{"n": 1}\n' * 5000)
    server.wrong, server.times = (".jsonl", 900), 1
    assert list(sp.list_shards(f"{server.url}/a.jsonl").read_jsonl()) == [{"n": 1}] * 5000
    assert not server.times


@pytest.fixture
def small_disk(tmp_path):
    """16 MiB, and a function that lets a stranger take all but so many bytes of it."""
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "none", disk]
    if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")

    def leave(size):
        status = os.statvfs(disk)
        (disk / "stranger").write_bytes(bytes(status.f_bavail * status.f_frsize - size))

    yield disk, leave
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize("left", [0, 8192, 3 * MIB])
def test_a_disk_that_fills_up_is_survived(server, small_disk, left, capfd):
    disk, leave = small_disk
    shards = sp.list_shards(f"{server.url}/paged", cache_dir=disk, cache_bytes=1 << 30)
    leave(left)
    assert (rows(shards) == ROWS).all()
    assert capfd.readouterr().err.count("is full") == 1
    made = derived_file(shards.peek(), "big", lambda out: out.write(ROWS.data))
    assert (made.read(0, made.size) == ROWS.ravel()).all()


def test_a_disk_that_is_full_from_the_start(server, small_disk):
    disk, leave = small_disk
    leave(0)
    assert (rows(sp.list_shards(f"{server.url}/paged", cache_dir=disk)) == ROWS).all()


def test_others_write_while_eviction_scans(tmp_path, monkeypatch):
    cache, scanning, go_on = Cache(str(tmp_path), 8 * MIB), threading.Event(), threading.Event()

    def add(key, size):
        return len(cache.get(key, lambda out: out.write(bytes(size - 4096))).data)

    def slow_entries(self, entries=Cache._entries):
        scanning.set()
        go_on.wait(60)
        return entries(self)

    cache.admit(1, lambda: None)  # the first call counts what is there
    for key in range(7):
        add(key, MIB)
    monkeypatch.setattr(Cache, "_entries", slow_entries)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        pool.submit(add, 7, MIB - 65_536).result(30)
        assert scanning.wait(30)
        pool.submit(add, 8, 4096).result(30)
    add(9, MIB)  # there is no room for this one until eviction has ended
    kept = {key for key in range(10) if os.path.exists(cache.path(key, "made"))}
    assert 0 not in kept and {6, 7, 8, 9} < kept


@pytest.mark.parametrize("error", [None, errno.ENOLCK, errno.ENOSYS])
def test_two_makers_that_no_lock_keeps_apart(tmp_path, monkeypatch, error):
    def flock(descriptor, operation):
        if error:
            raise OSError(error, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    cache, seen = Cache(str(tmp_path), MIB), []

    def interrupted(out):
        out.write(b"first half, ")
        out.flush()
        seen.append(cache.get(1, lambda out: out.write(b"first half, second half")))
        out.write(b"second half")

    seen += [cache.get(1, interrupted), cache.get(1, None)]
    assert [bytes(entry.data) for entry in seen] == [b"first half, second half"] * 3
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".made"]
