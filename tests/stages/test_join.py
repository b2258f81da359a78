"""`join`, `lookup` and `column`."""

import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from support.chains import assert_resumes_everywhere, on_workers, run

import shardpipes as sp

COUNT = 60
ORDER = np.random.default_rng(0).permutation(COUNT).tolist()
KEYS = {"ints": lambda n: n * 7 - 100, "texts": lambda n: f"é/{n}"}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "machine"))
    monkeypatch.chdir(tmp_path)


def stored(rows, name):
    sp.write_paged(rows, name, overwrite=True)
    return sp.list_shards(name).shuffle_shards().split_by_worker().read_paged()


def left(key=int):
    return stored([{"id": key(n), "x": n} for n in range(COUNT)], "left")


def right(key=int, numbers=ORDER):
    return [{"id": key(n), "y": -n} for n in numbers]


def as_csv(rows):
    Path("right.csv").write_text("id,y\n" + "".join(f"{r['id']},{r['y']}\n" for r in rows))
    return sp.list_shards("right.csv").read_csv()


OTHERS = {
    "list": list,
    "table": pa.Table.from_pylist,
    "csv": as_csv,
    "paged": lambda rows: stored(rows, "right"),
    "dataset": lambda rows: stored(rows, "right") and sp.open_dataset("right"),
    "mapped": lambda rows: sp.from_iterable(rows).map(int, field="y"),
}
INPUTS = {
    "fixed": lambda pipe: pipe,
    "shuffled": lambda pipe: pipe.shuffle(10),
    "computed": lambda pipe: pipe.map(dict),
    "stream": lambda pipe: pipe.filter(bool),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("key", KEYS)
def test_each_sample_gets_the_fields_of_its_key(key, other):
    for prepare in INPUTS.values():
        pipe = prepare(left(KEYS[key]))
        joined = pipe.join(OTHERS[other](right(KEYS[key])), on="id")
        assert sorted(run(joined), key=lambda sample: sample["x"]) == [
            {"id": KEYS[key](n), "x": n, "y": -n} for n in range(COUNT)
        ]
        batch = joined.batch(8).peek()
        assert torch.equal(batch["y"], -batch["x"])


def test_it_keeps_the_laws():
    pipe = left().join(right(), "id").shuffle(20).batch(7)
    assert len(pipe) == 9 and on_workers(pipe, 1) == on_workers(pipe, 3)
    assert run(pickle.loads(pickle.dumps(pipe))) == on_workers(pipe, 1)
    assert_resumes_everywhere(lambda: sp.from_iterable(right()[:5]).join([], "id", missing="keep"))
    other = left().join([{**row, "y": 0} for row in right()], "id").shuffle(20).batch(7)
    with pytest.raises(sp.UsageError):
        other.restore(pipe.checkpoint(0, 1))


def test_only_what_a_batch_needs_is_read():
    read = []
    other = sp.from_iterable(right()).map(lambda y: read.append(y) or y, field="y")
    batch = left().join(other, "id").batch(4).peek()
    assert read == batch["y"].tolist()


@pytest.mark.parametrize("prepare", INPUTS)
def test_missing_keys_are_named_or_kept(prepare):
    pipe, others = INPUTS[prepare](left()), stored(right(numbers=range(1, COUNT)), "right")
    with pytest.raises(sp.DataError, match=r"no match .* id=0, first in .*pages, sample 0 "):
        list(pipe.join(others, "id"))
    kept = pipe.join(others, "id", missing="keep")
    assert {s["x"]: s.get("y") for s in kept} == {n: -n if n else None for n in range(COUNT)}
    assert None in kept.batch(COUNT).peek()["y"]


def test_dropping_keeps_the_chain_indexed():
    pipe = left().join(right(numbers=[5, 3]), "id", missing="drop")
    assert len(pipe) == 2 and pipe.column("y").tolist() == [-3, -5]
    with pytest.raises(sp.DataError, match=r"60 of 60 .* id=0, 1, 2, .* such as \['5'\]"):
        left().join(right(str, [5]), "id", missing="drop")


def test_a_repeated_key_is_named():
    with pytest.raises(sp.DataError, match="id=3 is repeated: in item 1 and in item 3"):
        left().join(right(numbers=[1, 3, 2, 3]), "id")


def test_null_keys_match_nothing_and_floats_match_integers():
    table = pa.table({"key": [None, 2.0, None], "y": [1, 2, 3]})
    samples = sp.from_iterable([{"id": None}, {"id": 2}])
    joined = samples.join(table, "id", other_on="key", missing="keep")
    assert list(joined) == [{"id": None}, {"id": 2, "y": 2}]


def test_wrong_use_is_named():
    with pytest.raises(sp.UsageError, match="both inputs of join"):
        list(left().join([{"id": n, "x": 0} for n in range(COUNT)], "id"))
    with pytest.raises(sp.UsageError, match="no field 'key'"):
        left().join(right(), "key", other_on="id")
    with pytest.raises(sp.UsageError, match="shuffle"):
        left().join(sp.from_iterable(right()).shuffle(5), "id")


def test_tar_keys_join_a_list_and_its_labels_can_be_planned_from():
    sp.write_tar([{"__key__": f"a{n}", "txt": str(n)} for n in range(6)], "tars")
    labels = [{"name": f"a{n}", "label": n % 2} for n in reversed(range(6))]
    pipe = sp.list_shards("tars").read_tar().join(labels, "__key__", other_on="name").decode()
    odd = pipe.where(lambda columns: columns["label"] == 1, fields=["label"])
    assert [sample["txt"] for sample in odd] == ["1", "3", "5"]


def test_many_keys_are_exact_and_follow_their_files():
    count = 200_000
    for step in (3, 5):
        np.savez("many.npz", id=np.arange(count) * step, y=np.arange(count))
        many = sp.list_shards("many.npz").read_npy()
        asked = sp.from_iterable(pa.table({"id": np.arange(300_000)}))
        found = asked.join(many, "id", missing="drop")
        assert np.array_equal(found.column("y"), np.arange(300_000 // step))
        assert len(pickle.dumps(many.lookup("id"))) < 100_000


def test_functions_look_samples_up_by_key():
    texts = stored(right(KEYS["texts"]), "right").lookup("id")
    assert texts["é/3"]["y"] == -3 and len(texts) == COUNT and next(iter(texts)) == f"é/{ORDER[0]}"
    assert "é/99" not in texts and 1.5 not in texts and texts.get(3) is None and texts[[]] == []
    with pytest.raises(KeyError, match="é/99"):
        texts[["é/1", "é/99"]]
    pipe = left().map(lambda s: [t["y"] for t in texts[[f"é/{s['x']}", "é/0"]]])
    assert sorted(pipe.loader(2)) == [[-n, 0] for n in reversed(range(COUNT))]


def test_column_gives_one_field_in_stored_order():
    pipe = left(KEYS["texts"]).shuffle(9)
    pipe = pipe.map(lambda key: 1 / 0, field="id").batch(4).limit_epoch(2)
    assert pipe.column("x").tolist() == list(range(COUNT)) and pipe.column("x").dtype == np.int64
    assert left(KEYS["texts"]).column("id")[1] == "é/1"
    with pytest.raises(sp.UsageError, match="may change it"):
        pipe.column("id")
    with pytest.raises(sp.UsageError, match="column"):
        left().shuffle(9).take(5).column("x")


def test_an_unknown_column_lists_the_joined_fields_too():
    prices = stored([{"id": n, "price": n} for n in range(COUNT)], "prices")
    with pytest.raises(sp.UsageError, match=r"choose from \['id', 'x', 'price'\]"):
        left().join(prices, on="id").column("prize")
