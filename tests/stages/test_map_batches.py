"""`map_batches`."""

import numpy as np
import pytest
import torch
from support.chains import on_workers, run

import shardpipes as sp

COUNT = 50


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = [{"x": np.full(2, n, "f4"), "n": np.int32(n), "t": "a" * n} for n in range(COUNT)]
    sp.write_paged(rows, folder)
    return sp.list_shards(folder).shuffle_shards().split_by_worker().read_paged().shuffle(20)


def on_columns(c):
    return {"y": c["x"].numpy() * 2, "sum": c["x"].sum(1), "size": [len(t) for t in c["t"]]}


def on_sample(s):
    return {"n": np.int32(s["n"]), "y": s["x"] * 2, "sum": s["x"].sum(), "size": len(s["t"])}


SOURCES = {
    "stored": lambda pipe: pipe,
    "dicts": lambda pipe: pipe.map(dict),
    "stream": lambda pipe: pipe.filter(bool),
}
ENDS = {
    "samples": lambda pipe: pipe,
    "batches": lambda pipe: pipe.batch(8),
    "padded": lambda pipe: pipe.batch(8, collate=sp.Pad()),
    "shuffled": lambda pipe: pipe.shuffle(9).batch(8),
}


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("source", SOURCES)
def test_it_gives_what_map_gives(stored, source, end, size):
    pipe = SOURCES[source](stored)
    ours = ENDS[end](pipe.map_batches(on_columns, size, fields=["x", "t"]))
    assert run(ours) == run(ENDS[end](pipe.map(on_sample)))
    if end != "samples":
        assert [ours.peek()[name].dtype for name in ("y", "sum")] == [torch.float32] * 2


def test_the_result_replaces_the_sample_and_the_chain_stays_indexed(stored):
    pipe = stored.map_batches(lambda c: {"m": c["n"] + 1})
    assert len(pipe) == COUNT and sorted(s["m"] for s in pipe) == list(range(1, COUNT + 1))
    assert list(pipe.peek()) == ["m"] and pipe.batch(4).peek()["m"].dtype == torch.int32


def test_items_need_not_be_dicts():
    assert list(sp.from_iterable(range(3)).map_batches(torch.neg)) == [0, -1, -2]
    pairs = sp.from_iterable([(1, "a"), (2, "b")]).map_batches(lambda batch: batch[::-1])
    assert list(pairs) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("size", "batch", "calls"),
    [(None, 20, [20, 20, 10]), (15, 20, [15, 5, 15, 5, 10]), (30, None, [30, 20])],
)
def test_each_sample_is_computed_once(stored, size, batch, calls):
    seen = []
    pipe = stored.map_batches(lambda c: seen.append(len(c["n"])) or c, size)
    list(pipe.batch(batch) if batch else pipe)
    assert seen == calls


def test_nothing_skipped_is_computed(stored):
    seen = []
    pipe = stored.map_batches(lambda c: seen.extend(c["n"]) or c).batch(10)
    pipe.resume(0, 4)
    assert len(list(pipe)) == 1 and len(seen) == 10


@pytest.mark.parametrize("end", [*ENDS, "concat"])
@pytest.mark.parametrize("source", ["stored", "dicts"])
def test_random_numbers_do_not_depend_on_the_workers(stored, source, end):
    pipe = SOURCES[source](stored).map_batches(
        lambda c: {"r": torch.rand(len(c["n"]))}, 5, fields="n"
    )
    pipe = sp.concat([pipe, pipe]).batch(8) if end == "concat" else ENDS[end](pipe)
    items = on_workers(pipe, 1)
    assert items == on_workers(pipe, 3) != on_workers(pipe, 1, epoch=1)
    numbers = np.hstack([item["r"] for item in items])
    assert len(set(numbers)) == len(numbers)


def test_other_fields_can_still_be_planned_from(tmp_path):
    sp.write_paged({"x": np.ones(6), "n": np.arange(6)}, tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged().map_batches(lambda c: {"y": c["x"]}, fields="x")
    assert len(pipe.where(lambda c: c["n"] < 2, fields=["n"])) == 2
    with pytest.raises(sp.UsageError, match="may change it"):
        pipe.where(lambda c: c["y"] < 2, fields=["y"])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda c: {"y": c["x"][1:]}, "'y' .* has .* rows for .* samples"),
        (lambda c: {"y": 1}, "must be a tensor, an array or a list"),
        (lambda c: None, "must return a dict of columns"),
        (lambda c: {"n": c["x"]}, "returns 'n', which the samples already have"),
    ],
)
def test_a_wrong_result_is_named(stored, source, fn, message):
    with pytest.raises(sp.PipeError, match=message):
        SOURCES[source](stored).map_batches(fn, fields=["x"]).batch(4).peek()


def test_wrong_use_is_named(stored):
    with pytest.raises(sp.UsageError, match="After batch"):
        stored.batch(2).map_batches(dict)
    for source in SOURCES.values():
        with pytest.raises(sp.UsageError, match="finds no field 'z'"):
            source(stored).map_batches(dict, fields=["z"]).peek()
    with pytest.raises(ZeroDivisionError) as caught:
        stored.map_batches(lambda c: 1 / 0).peek()
    assert ".pages, sample" in caught.value.__notes__[0]
