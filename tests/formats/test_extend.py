"""Formats from outside, through `shardpipes.extend` alone: the HDF5 example and chunked columns."""

import ast
import importlib
import multiprocessing
import os
import pickle
import shutil
import sys
import time
from functools import partial, wraps
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support.cli import main
from support.servers import file_server
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import extend

EXAMPLE = Path(__file__).parents[2] / "examples" / "hdf5_reader.py"
X = np.arange(200 * 6, dtype=">f4").reshape(200, 2, 3)
NUMBERS = extend.FieldSpec(np.dtype("i8"), ())


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))


def with_the_example(test):
    """Run the test in a forked process, since a format stays registered for good."""

    def in_child(**arguments):
        torch.set_num_threads(1)
        sys.path.insert(0, str(EXAMPLE.parent))
        importlib.import_module(EXAMPLE.stem)
        test(**arguments)

    @wraps(test)
    def in_parent(**arguments):
        child = multiprocessing.get_context("fork").Process(target=in_child, kwargs=arguments)
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        assert child.exitcode == 0, "its traceback is in the captured stderr"

    return in_parent


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for n, rows in enumerate(np.split(np.arange(200), [90, 90, 103])):
        with h5py.File(folder / f"{n}.h5", "w", userblock_size=512 * (n == 3)) as file:
            file["id"] = rows
            file.create_dataset("x", data=X[rows], compression="gzip" if len(rows) else None)
    (folder / "README.md").write_text("notes")
    return folder


def chain(source, rank=0, world_size=1):
    shards = sp.list_shards(source).shuffle_shards()
    shards = shards.split_by_rank(rank=rank, world_size=world_size).split_by_worker()
    return shards.read("hdf5").shuffle(50).batch(10)


def ids_of(batches):
    batches = list(batches)
    for batch in batches:
        np.testing.assert_array_equal(batch["x"], X[batch["id"].numpy()])
    return [number for batch in batches for number in batch["id"].tolist()]


def test_the_example_is_short_and_uses_public_names_only():
    text = EXAMPLE.read_text()
    nodes = list(ast.walk(ast.parse(text)))
    assert len(text.splitlines()) < 60
    assert {n.module for n in nodes if isinstance(n, ast.ImportFrom)} == {"functools", "shardpipes"}
    assert not [n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@with_the_example
def test_hdf5_in_workers_with_exact_splits_and_resume(data, start):
    shares = [ids_of(chain(data, rank, 2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(200)) and len(chain(data, 1, 2)) == 10
    resumed = chain(data, 1, 2)
    resumed.restore(chain(data, 1, 2).checkpoint(0, 3))
    workers = 2 if start == "fork" else 1  # each spawned one imports torch
    loader = DataLoader(resumed, None, num_workers=workers, multiprocessing_context=start)
    assert ids_of(loader) == shares[1][30:]


@with_the_example
def test_hdf5_is_known_to_open_dataset_and_the_commands(data, tmp_path):
    shutil.copy(data / "0.h5", tmp_path / "plain")
    assert len(sp.open_dataset(tmp_path / "plain")) == 90
    dataset = sp.open_dataset(data, fields=["id"], window=sp.Window(2), index_field="at")
    assert {k: v.tolist() for k, v in dataset[89].items()} == {"id": [89, 90], "at": [89, 90]}
    assert main(["convert", str(data), str(tmp_path / "paged")]) == 0
    assert ids_of(sp.list_shards(tmp_path / "paged").read_paged().batch(50)) == list(range(200))
    with pytest.raises(sp.UsageError, match=r"Use read\('hdf5'\) in place of read_npy"):
        sp.list_shards(data).read_npy()


@with_the_example
def test_hdf5_from_a_web_server(data):
    with file_server(data) as server:
        assert sorted(ids_of(chain(f"{server.url}/{{0..3}}.h5"))) == list(range(200))


@with_the_example
def test_a_checkpoint_follows_a_copy_and_refuses_other_data(data, tmp_path):
    state, copy = chain(data).checkpoint(0, 3), shutil.copytree(data, tmp_path / "copy")
    chain(copy).restore(state)
    with h5py.File(copy / "0.h5", "r+") as file:
        file["id"][0] = 7
    with pytest.raises(sp.UsageError, match="other data"):
        chain(copy).restore(state)


def test_read_is_the_path_of_the_built_in_readers(tmp_path):
    np.save(tmp_path / "a.npy", X)
    shards = sp.list_shards(tmp_path / "a.npy").shuffle_shards()
    ours, general = (
        read(patch=(2,), seed=3) for read in (shards.read_npy, partial(shards.read, "npy"))
    )
    np.testing.assert_equal(list(ours), list(general))
    assert ours.checkpoint(0, 1) == general.checkpoint(0, 1)
    assert repr(ours).endswith(".read_npy(patch=(2,), seed=3)")
    assert repr(general).endswith(".read(format='npy', seed=3, patch=(2,))")


@with_the_example
def test_mistakes_in_a_format_are_named(data):
    shards = sp.list_shards(data / "0.h5")

    def opening(*starts, **more):
        return extend.Format("bad", [], None, lambda s: extend.Dataset(s, starts, {}, **more))

    for mistake, message in [
        (lambda: shards.read("hdf"), "choose from .*hdf5"),
        (lambda: shards.read("hdf5", group="a"), "no option 'group'"),
        (lambda: shards.read(extend.Format("bad", [], None, list.copy)), "must open a Dataset"),
        (lambda: shards.read(opening(0, 2, 4)), "one more start"),
        (lambda: shards.read(opening(2, 4)), "rise from 0"),
        (lambda: shards.read(opening(0, 4, block_starts=[0, 2])), "must end with 4"),
        (lambda: extend.Format("bad", ".h5", None, print), "suffixes must be a list"),
        (lambda: extend.register_format(extend.Format("tar", [], None, print)), "built in"),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            mistake()


CHUNKS = [7, 30, 1, 0, 22, 40]


def logged(log, shard, chunk, rows):
    with open(log, "a") as file:
        file.write(f"{chunk} {os.getpid()}\n")
    time.sleep(0.01)
    return np.array(rows, np.int64)


def chunked(folder, unpack, spec=NUMBERS, before=lambda shards: shards, **storage):
    def open_chunks(shards):
        column = extend.ChunkedColumn("v", spec, shards, [CHUNKS], unpack)
        return extend.Dataset(shards, [0, 100], {"v": column}, block_starts=np.cumsum([0, *CHUNKS]))

    if not (path := folder / "chunks").exists():
        path.write_bytes(b"chunks")
    return before(sp.list_shards(path, **storage)).read(extend.Format("v", [], None, open_chunks))


def unpacked(log):
    return sorted(int(line.split()[0]) for line in log.read_text().splitlines())


def test_a_machine_unpacks_each_chunk_once_for_all_workers_and_ranks(tmp_path):
    loaders = []
    for rank in range(2):
        pipe = chunked(tmp_path, partial(logged, tmp_path / "log"))
        pipe = pipe.shuffle(100).split_by_rank(rank=rank, world_size=2).batch(5)
        loaders.append(iter(DataLoader(pipe.split_by_worker(), batch_size=None, num_workers=2)))
    values = [v for loader in loaders for batch in loader for v in batch["v"].tolist()]
    assert sorted(values) == list(range(100))
    assert unpacked(tmp_path / "log") == [0, 1, 2, 4, 5]


def test_blocks_stay_together_and_a_resume_unpacks_nothing_that_it_skips(tmp_path):
    pipe = chunked(tmp_path, partial(logged, tmp_path / "log"))
    pipe.resume(0, 70)
    assert [sample["v"] for sample in pipe] == list(range(70, 100))
    assert unpacked(tmp_path / "log") == [5]
    order = [
        sample["v"]
        for sample in chunked(tmp_path, partial(shifted, 0), before=sp.Pipe.shuffle_shards)
    ]
    chunk = np.searchsorted(np.cumsum(CHUNKS), order, "right")
    assert order != sorted(order) and np.count_nonzero(np.diff(chunk)) == 4


def test_planning_unpacks_nothing_and_prefetching_does(tmp_path):
    log, shards = tmp_path / "log", list(sp.list_shards(EXAMPLE))
    column = extend.ChunkedColumn("v", NUMBERS, shards, [CHUNKS], partial(logged, log))
    values = column.take(np.array([99, 3]), np.zeros(2, np.uint64))
    assert not log.exists()
    assert not values.prefetch() and unpacked(log) == [0, 5]
    assert values.prefetch() and list(values) == [99, 3] and unpacked(log) == [0, 5]


def test_values_of_varying_size(tmp_path):
    def texts(shard, chunk, rows):
        return [None if n % 10 == 3 else b"a" * (n % 4) for n in rows]

    pipe = chunked(tmp_path, texts, extend.FieldSpec())
    pipe = pickle.loads(pickle.dumps(pipe))
    assert pipe.batch(100).peek()["v"] == texts(None, 0, range(100))
    tokens = extend.FieldSpec(np.dtype("u2"))
    pipe = chunked(tmp_path, lambda s, c, rows: [np.ones(n, "u1") for n in rows], tokens)
    for n, sample in enumerate(pipe):
        np.testing.assert_array_equal(sample["v"], np.ones(n, "u2"), strict=True)


def shifted(by, shard, chunk, rows):
    return np.array(rows) + by


def test_the_cache_tells_options_and_files_apart_and_stays_in_its_limit(tmp_path):
    def large(by, shard, chunk, rows):
        return np.repeat(shifted(by, shard, chunk, rows), 1 << 12).reshape(-1, 1 << 12)

    spec = extend.FieldSpec(np.dtype("i8"), (1 << 12,))
    for by in (0, 1000):
        pipe = chunked(tmp_path, partial(large, by), spec, cache_bytes=2 << 20)
        assert [sample["v"][-1] for sample in pipe] == list(range(by, by + 100))
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/**/*.made")) <= 2 << 20

    def sized(shard, chunk, rows):
        return np.full(len(rows), shard.size)

    for content in (b"a", b"ab"):
        (tmp_path / "chunks").write_bytes(content)
        pipe = chunked(tmp_path, sized)
        assert pipe.peek() == {"v": len(content)}


@pytest.mark.parametrize(
    ("unpack", "cause"),
    [
        (lambda shard, chunk, rows: np.arange(2), "2 values, not 7"),
        (lambda shard, chunk, rows: np.zeros(7), r"float64 \(7,\), not int64"),
        (lambda shard, chunk, rows: os.stat("/no/such/file"), "No such file"),
    ],
)
def test_a_bad_chunk_is_named_and_not_kept(unpack, cause, tmp_path):
    pipe = chunked(tmp_path, unpack)
    with pytest.raises(sp.DataError, match=f"chunks, field 'v', rows 0 to 7 .*{cause}"):
        pipe.take(5).peek()
    assert not list(tmp_path.glob("cache/**/*.made"))
