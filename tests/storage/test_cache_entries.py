"""Indexes and unpacked data in the cache: damage, the limit, privacy, and the command."""

import contextlib
import gc
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import run

import shardpipes as sp
from shardpipes import extend

MIB = 1 << 20
TEXTS = [f"{n:08}" * 128 for n in range(24_000)]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def texts(count=None, name="a.parquet", **storage):
    if not os.path.exists(name):
        pq.write_table(pa.table({"t": TEXTS[:count]}), name, row_group_size=1000)
    return sp.list_shards(name, **storage).read_parquet()


def held(cache):
    """The bytes of the cache's files, and of deleted ones that are still mapped."""
    sizes = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(cache) in line and line.endswith("(deleted)"):
            low, high = (int(part, 16) for part in line.split()[0].split("-"))
            sizes[int(line.split()[4])] = high - low
    for path in cache.glob("*/*/*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def tokens():
    if not os.path.exists("a.bin"):
        np.tile(np.array([7, 7, 2], "uint16"), 80_000).tofile("a.bin")
    documents = sp.list_shards("a.bin").read_tokens("uint16", eos_id=2)
    return [[len(row) for row in batch["input_ids"]] for batch in documents.batch(20_000)]


def lines():
    if not os.path.exists("a.jsonl"):
        Path("a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(30_000)))
    return [batch["n"].tolist() for batch in sp.list_shards("a.jsonl").read_jsonl().batch(10_000)]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "cut": lambda data: data[: len(data) // 16 * 8],
    "zeros": lambda data: bytes(len(data)),
    "middle": lambda data: flipped(data, len(data) // 2),
    "end": lambda data: flipped(data, len(data) - 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("read", [tokens, lines, lambda: list(texts(2000))])
def test_a_damaged_entry_is_made_again(cache, read, damage):
    expected = read()
    stored = {path: path.read_bytes() for path in cache.rglob("*.made")}
    for path, data in stored.items():
        path.write_bytes(DAMAGE[damage](data))
    assert stored and read() == expected
    assert {path: path.read_bytes() for path in cache.rglob("*.made")} == stored


@linux
@pytest.mark.parametrize("limit", [MIB // 2, 4 * MIB])
def test_the_limit_counts_what_is_mapped(cache, limit):
    found = []
    for batch in texts(cache_bytes=limit).batch(2000):
        found += batch["t"]
        assert min(held(cache), held(cache)) <= limit  # files come and go while they are counted
    assert found == TEXTS


@linux
def test_a_deleted_pipe_lets_go_of_its_entries(cache):
    pipe = texts(3000)
    assert len(list(pipe)) == 3000
    run("cache --clear")
    assert held(cache) > 3_000_000 and len(list(pipe)) == 3000
    del pipe
    gc.collect()
    assert "Cleared 3.1" in run("cache --clear").out and held(cache) == 0


def dying(shard, chunk, rows):
    class Values(bytes):
        def __del__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    return [Values(bytes(MIB))]


def chunks(unpack, spec, **storage):
    def open_chunks(shards):
        column = extend.ChunkedColumn("x", spec, shards, [[1]], unpack)
        return extend.Dataset(shards, np.array([0, 1]), {"x": column})

    Path("chunks").write_text("x")
    return sp.list_shards("chunks", **storage).read(extend.Format("chunks", [], None, open_chunks))


def test_what_a_killed_process_left_is_shown_and_evicted(cache):
    if not (child := os.fork()):
        try:
            chunks(dying, extend.FieldSpec(), cache_bytes=2 * MIB).peek()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert json.loads(run("cache --json").out)["kinds"]["unfinished"]["bytes"] >= MIB
    assert len(list(texts(2000, cache_bytes=2 * MIB))) == 2000
    facts = json.loads(run("cache --json").out)
    assert list(facts["kinds"]) == ["indexes and unpacked data"] and facts["bytes"] <= 2 * MIB


def test_a_chunk_beyond_the_limit_is_refused_by_name():
    def zeros(shard, chunk, rows):
        return np.zeros((1, 3 << 30), "u1")

    with pytest.raises(sp.DataError, match=r"chunks, field 'x', rows 0 to 1 .* over 2,048 MiB"):
        chunks(zeros, extend.FieldSpec(np.dtype("u1"), (3 << 30,))).peek()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_rewritten_with_its_size_and_time_is_read_anew(in_place):
    def write(label):
        labels = np.ones(200_000, "int8")
        labels[20_000:30_000], labels[:2] = label, (0, 9)
        pq.write_table(pa.table({"n": labels}), "new", use_dictionary=False, compression="none")
        if in_place:
            Path("a.parquet").write_bytes(Path("new").read_bytes())
        else:
            os.replace("new", "a.parquet")
        os.utime("a.parquet", (1e9, 1e9))

    def label(pipe):
        return pipe.batch(30_000).peek()["n"][-1]

    write(2)
    assert label(texts()) == 2
    write(3)
    assert label(texts()) == 3


def test_only_its_owner_can_enter_a_cache(cache):
    mask = os.umask(0)
    try:
        list(texts(10))
    finally:
        os.umask(mask)
    paths = [cache, *cache.rglob("*")]
    assert len(paths) > 4 and {stat.S_IMODE(p.stat().st_mode) for p in paths} == {0o600, 0o700}


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a folder away needs root")
def test_another_users_folder_is_not_used(cache):
    (planted := cache / "shardpipes-v2-0").mkdir(parents=True)
    os.chown(planted, 1234, 1234)
    assert len(list(texts(10))) == 10 and not list(planted.iterdir())
    assert "belongs to another user" in run("cache", 1).err


def test_local_files_load_though_the_cache_cannot_be_written(cache, caplog):
    cache.touch()
    assert [sample["t"] for sample in texts(3000)] == TEXTS[:3000]
    assert tokens()[0][0] == 3 and lines()[2][-1] == 29_999
    assert caplog.text.count("cannot be written") == 1


UNDER_ULIMIT = """
import resource, pyarrow as pa, pyarrow.parquet as pq, shardpipes as sp
table = pa.table({"b": pa.chunked_array([pa.array([b"ab" * 32_768] * 256)] * 30)})
pq.write_table(table, "a.parquet", use_dictionary=False, row_group_size=256, write_batch_size=16)
pipe = sp.list_shards("a.parquet").read_parquet().batch(64)
assert len(list(pipe.take(8))) == 8  # libraries and threads take their addresses first
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
assert sum(1 for _ in pipe) == 120
"""


@linux
@pytest.mark.slow
def test_maps_leave_addresses_under_ulimit_v():
    subprocess.run([sys.executable, "-c", UNDER_ULIMIT], check=True)
