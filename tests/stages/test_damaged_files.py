"""`list_shards(on_error="skip")`."""

import gzip
import os
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from support.chains import flat, run
from support.peer_writers import tar_bytes

import shardpipes as sp


@pytest.fixture
def paths(tmp_path):
    for part in range(3):
        ids = range(40 * part, 40 * part + 40)
        rows = [{"id": n, "size": 500 + n, "input_ids": np.full(500 + n, n, "i4")} for n in ids]
        sp.write_paged(rows, tmp_path / "data", append=part > 0)
    return [shard.path for shard in sp.list_shards(tmp_path / "data")]


def build(paths, rank=0, world=1, pack=False, mask=None, on_error="skip"):
    files = sp.list_shards(os.path.dirname(paths[0]), on_error=on_error).shuffle_shards()
    pipe = (
        files.split_by_rank(rank=rank, world_size=world, mask=mask).split_by_worker().read_paged()
    )
    return (pipe.pack(1280, keep="id", lengths="size") if pack else pipe).shuffle(50).batch(4)


def ids_of(batches):
    return [n for row in flat(batches, "id") for n in np.ravel(row).tolist()]


def overwrite(path, start, size):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * size)


@pytest.mark.parametrize(
    ("damage", "pack"),
    [
        (os.remove, False),
        (lambda path: os.truncate(path, 5000), True),
        (lambda path: overwrite(path, 0, os.path.getsize(path)), True),
    ],
)
def test_a_file_that_is_lost_in_a_run_is_left_out(damage, pack, paths, caplog):
    loaders = [build(paths, rank, 2, pack, on_error="raise").loader() for rank in range(2)]
    seen = [n for loader in loaders for n in ids_of(islice(loader, 3))]
    state = loaders[0].state_dict()
    del loaders
    damage(paths[1])
    with pytest.raises(sp.DataError):
        build(paths, pack=pack, on_error="raise")
    (pipe := build(paths, pack=pack)).restore(state)
    rest = ids_of(pipe)
    assert sorted(rest) == sorted({*range(40), *range(80, 120)} - {*seen})
    assert pipe.damaged_files() == [paths[1]] and paths[1] in caplog.text


@pytest.mark.parametrize(("pack", "mask"), [(False, None), (True, None), (False, "ok")])
def test_damage_that_a_read_finds_is_replaced_and_counted(pack, mask, paths, caplog):
    steps = [len(build(paths, rank, 2, pack)) for rank in range(2)]
    overwrite(paths[1], 45_000, 10)  # in the tokens, far from their lengths
    pipes = [build(paths, rank, 2, pack, mask) for rank in range(2)]
    epochs = [run(pipe) for pipe in pipes]
    assert list(map(len, epochs)) == steps and "replace" in caplog.text
    lost = set(range(120)) - {n for epoch in epochs for n in ids_of(epoch)}
    bad = sum(pipe.bad_samples() for pipe in pipes)
    assert lost <= set(range(40, 80)) and 0 < bad <= len(lost) <= bad * (1 + pack)
    if mask:
        pairs = [p for e in epochs for p in zip(flat(e, "id"), flat(e, "ok"), strict=True)]
        assert Counter(n for n, ok in pairs if ok) == Counter(set(range(120)) - lost)
    elif not pack:
        assert run(build(paths, 0, 2).loader(2)) == epochs[0]


def test_parquet_and_streamed_tars(tmp_path):
    for n in range(3):
        pq.write_table(pa.table({"id": [n]}), tmp_path / f"{n}.parquet")
        members = [(f"{n}{k}.bin", os.urandom(40_000)) for k in range(8)]
        (tmp_path / f"{n}.tar.gz").write_bytes(gzip.compress(tar_bytes(members)))
    os.truncate(tmp_path / "0.parquet", 100)
    os.truncate(tmp_path / "1.tar.gz", 200_000)
    table = sp.list_shards(tmp_path / "*.parquet", on_error="skip").read_parquet()
    assert run(table) == [{"id": 1}, {"id": 2}]
    tars = sp.list_shards(tmp_path / "*.tar.gz", on_error="skip").read_tar()
    files = Counter(sample["__key__"][0] for sample in tars)
    assert files["0"] == files["2"] == 8 > files["1"] and tars.bad_samples() == 1


def test_all_files_damaged_and_ranks_that_differ_are_errors(paths, monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torchrun = {"MASTER_ADDR": store.host, "MASTER_PORT": store.port, "WORLD_SIZE": 2, "RANK": 0}
    with monkeypatch.context() as patch:
        for name, value in (torchrun | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
            patch.setenv(name, str(value))
        os.truncate(paths[0], 10)
        build(paths, 0, 2)
        os.truncate(paths[1], 10)
        patch.setenv("RANK", "1")
        with pytest.raises(sp.DataError, match=f"another finds {os.path.basename(paths[0])}, so"):
            build(paths, 1, 2)
    for path in paths:
        os.truncate(path, 10)
    with pytest.raises(sp.DataError, match="has 10 bytes"):
        build(paths)
