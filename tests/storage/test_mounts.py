"""Reading and writing on a real FUSE mount."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.cli import photos, run
from support.internals import set_limits
from support.mount import mounted
from support.paged import shard_paths
from support.peer_answers import unpack_beton
from support.storage import is_mapped
from support.tokens import write_megatron

import shardpipes as sp

pytestmark = pytest.mark.fuse

X = np.random.default_rng(0).integers(0, 256, (600, 5000), np.uint8)
FORMATS = ["paged", "npy", "tar", "mds", "beton", "tokens", "arrow", "parquet", "jsonl"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDPIPES_ACCESS", raising=False)
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    os.mkdir("source")


@pytest.fixture(params=[False, True], ids=["cached", "direct_io"])
def mount(request, in_a_folder):
    with mounted("source", direct_io=request.param) as mount:
        yield mount


def write(format):
    folder = Path("source", format)
    rows = [{"x": row.tobytes().hex(), "n": n} for n, row in enumerate(X)]
    if format == "paged":
        sp.write_paged({"x": X, "text": [row["x"] for row in rows]}, folder, shard_bytes=3 << 20)
    elif format == "tar":
        sp.write_tar(({"bin": row.tobytes()} for row in X), folder)
    elif format == "mds":
        shutil.copytree(Path(__file__).parents[1] / "peer_files/mds_plain/data", folder)
    else:
        folder.mkdir()
    if format == "npy":
        np.save(folder / "x.npy", X)
    elif format == "beton":
        unpack_beton("beton_arrays", folder)
    elif format == "tokens":
        write_megatron(folder / "a.bin", X.ravel().astype("i4"), [5000] * 600)
    elif format == "jsonl":
        (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif format in ("arrow", "parquet"):
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(rows)
        if format == "parquet":
            pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=100)
        else:
            with pyarrow.ipc.new_file(folder / "a.arrow", table.schema) as writer:
                writer.write_table(table, 100)


def chain(root, format, **options):
    shards = sp.list_shards(Path(root, format)).shuffle_shards().split_by_worker()
    return getattr(shards, f"read_{format}")(**options).shuffle(200).batch(32)


def same(ours, theirs):
    np.testing.assert_equal(*([_plain(batch) for batch in each] for each in (ours, theirs)))


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items() if name != "__url__"}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.numpy() if hasattr(value, "numpy") else value


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_what_it_gives_on_a_disk(mount, format):
    write(format)
    pipe = chain(mount.path, format)
    pipe.peek()  # workers are forked while reads are in flight
    same(pipe.loader(2), chain("source", format))
    assert not is_mapped(sp.list_shards(mount.path / format).peek())


def test_streams_and_folders_of_files(mount):
    write("tar"), photos("source/photos")
    same(chain(mount.path, "tar", index=False), chain("source", "tar", index=False))
    same(sp.image_folder(mount.path / "photos"), sp.image_folder("source/photos"))


def test_maps_can_be_forced(mount):
    write("npy")
    shards = sp.list_shards(mount.path / "npy", access="map")
    assert is_mapped(shards.peek())
    assert np.array_equal(shards.read_npy().batch(600).peek()["data"], X)


@pytest.mark.parametrize("format", ["paged", "npy", "tar", "tokens", "arrow", "parquet", "jsonl"])
def test_an_io_error_names_the_file(mount, format):
    write(format)
    mount.bad_from, mount.bad_to = 1 << 20, 2 << 20
    with pytest.raises(sp.DataError, match=rf"(?s){mount.path}/{format}/.*Input/output error"):
        list(chain(mount.path, format))
    mount.bad_to = 0
    same(chain(mount.path, format), chain("source", format))


def test_an_io_error_in_a_stream_or_under_a_forced_map(mount):
    write("tar"), write("paged")
    mount.bad_from, mount.bad_to = 1 << 20, 2 << 20
    with pytest.raises(sp.DataError, match=r"\.tar.*Input/output error"):
        list(chain(mount.path, "tar", index=False))
    with pytest.raises(sp.DataError, match=r"\.pages cannot be read: an I/O error"):
        list(sp.list_shards(mount.path / "paged", access="map").read_paged())


def test_verify_reports_an_io_error_and_repair_saves_the_rest(mount, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_ACCESS", "map")
    sp.write_paged({"x": X}, "source/d")
    mount.bad_from, mount.bad_to = 1 << 20, (1 << 20) + 1
    told = run(f"verify {mount.path}/d", 1).out
    assert "Input/output error" in told and shard_paths(Path("source/d"))[0].name in told
    report = sp.writing.repair(mount.path / "d", "saved")
    assert 0 < report["lost"] < 60 and report["salvaged"] == 600 - report["lost"]


def test_reads_are_ahead_in_parallel_and_not_repeated(mount, monkeypatch):
    rows = np.tile(X.reshape(60, -1), (8, 1))
    sp.write_paged({"x": rows}, "source/paged")
    set_limits(monkeypatch, read_ahead_window=0)
    mount.latency_us = 2000
    batches = iter(chain(mount.path, "paged"))
    next(batches)
    deadline = time.monotonic() + 60
    while mount.bytes < 3 * 32 * 50_000:
        assert time.monotonic() < deadline, "nothing was read ahead"
        time.sleep(0.01)
    assert len(list(batches)) == 14
    assert mount.most_in_flight >= 4 and mount.bytes < 1.1 * rows.nbytes


def test_a_warm_epoch_on_many_shards_asks_little(mount, monkeypatch):
    kernel = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    if not mount.direct_io and kernel < [6, 5]:
        pytest.skip("this kernel asks before each cached read")
    set_limits(monkeypatch, held_read_bytes=4 << 20)  # as with data that is larger than memory
    sp.write_paged({"x": np.tile(X, (7, 1))}, "source/paged", shard_bytes=21_000)
    shards = sp.list_shards(mount.path / "paged")
    pipe = shards.shuffle_shards().read_paged().shuffle(50_000).batch(256)
    assert len(shards) >= 1000 and len(list(pipe)) == 17
    mount.reset()
    assert len(list(pipe)) == 17 and mount.metadata_calls < 4 * 17


def test_a_file_cut_by_another_machine(mount):
    np.save("source/x.npy", X)
    dataset = sp.open_dataset(mount.path / "x.npy")
    dataset[0]
    os.truncate("source/x.npy", 128 + 500 * 5000 + 10)
    with pytest.raises(sp.DataError, match=r"x\.npy has changed"):
        dataset[500]


@pytest.mark.parametrize("how", ["in place", "by renaming"])
def test_a_file_rewritten_by_another_machine(mount, how):
    write("npy")
    list(pipe := chain(mount.path, "npy"))
    np.save(name := "source/npy/x.npy" if how == "in place" else "y.npy", X[::-1])
    os.replace(name, "source/npy/x.npy")
    with pytest.raises(sp.DataError, match=r"x\.npy has changed"):
        next(iter(pipe))


@pytest.mark.parametrize("format", FORMATS)
def test_unstable_inodes_and_times_are_no_change(mount, format):
    write(format)
    mount.unstable = True
    ours, theirs = chain(mount.path, format), chain("source", format)
    for _ in range(2):
        same(ours, theirs)


def test_writing_without_hard_links(mount):
    sp.write_paged({"x": X}, mount.path / "paged", shard_bytes=1 << 20)
    sp.write_paged({"x": X}, mount.path / "paged", append=True, workers=2)
    assert np.array_equal(sp.open_dataset("source/paged")[1199]["x"], X[-1])
    assert sp.writing.verify(mount.path / "paged")["ok"]
    sp.write_tar(({"bin": row.tobytes()} for row in X), mount.path / "tar")
    assert len(sp.open_dataset("source/tar")) == 600


def test_doctor(mount, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))  # a GDS trial takes seconds
    write("npy")
    mount.latency_us = 2000
    found = json.loads(run(f"doctor --json {mount.path}").out)["files"]
    assert (found["kind"], found["access"]) == ("fuse.tests", "read")
    assert found["direct_io"] == bool(mount.direct_io) and found["stat_ms"] >= 2
    assert "read by position" in run(f"doctor {mount.path}").out
