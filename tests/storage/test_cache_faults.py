"""The cache with bad answers and a full disk."""

import io
import os
import subprocess
import tarfile

import numpy as np
import pytest
from support.peer_writers import make_mds, numbered_mds
from support.servers import FileHandler, file_server

import shardpipes as sp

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
    numbered_mds(www / "mds", [500], compression="gz")
    server.wrong, server.times = (".gz", -6), 1
    samples = sp.list_shards(f"{server.url}/mds").read_mds()
    assert list(samples) == [{"id": n, "text": f"text {n}"} for n in range(500)]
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
def test_a_disk_that_fills_up_is_survived(server, small_disk, left, capfd, tmp_path):
    disk, leave = small_disk
    shards = sp.list_shards(f"{server.url}/paged", cache_dir=disk, cache_bytes=1 << 30)
    leave(left)
    assert (rows(shards) == ROWS).all()
    assert capfd.readouterr().err.count("is full") == 1
    packed = make_mds(tmp_path / "mds", {"x": ("bytes", None)}, [[(ROWS.tobytes(),)]], "zstd")
    assert sp.open_dataset(packed, cache_dir=disk, cache_bytes=1 << 30)[0]["x"] == ROWS.tobytes()


def test_a_disk_that_is_full_from_the_start(server, small_disk):
    disk, leave = small_disk
    leave(0)
    assert (rows(sp.list_shards(f"{server.url}/paged", cache_dir=disk)) == ROWS).all()
