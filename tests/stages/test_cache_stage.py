"""`cache()`."""

import gc
import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support.chains import assert_resumes_everywhere, epoch_of, run
from support.cli import main

import shardpipes as sp

COUNT = 1000


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "machine"))
    monkeypatch.chdir(tmp_path)


def numbers(count=COUNT):
    if not os.path.exists("numbers"):
        sp.write_paged(
            {"n": np.arange(count), "label": np.arange(count, dtype="u1") % 3}, "numbers"
        )
    return sp.list_shards("numbers").shuffle_shards().split_by_worker().read_paged()


def derived(n):
    sample = {"n": n, "z": np.full(3, n, "f2"), "ids": np.arange(1 + n % 7), "text": str(n)}
    return sample | ({"note": {"a": [n]}} if n % 2 else {})


class Counted:
    def __init__(self, scale=1):
        self.calls, self.scale = [], scale

    def __call__(self, sample):
        self.calls.append(sample["n"])
        return derived(sample["n"] * self.scale)


@pytest.mark.parametrize("path", [None, "cached"])
def test_each_sample_is_computed_once_while_the_first_epoch_runs(path):
    fn = Counted()
    pipe = numbers().map(fn).cache(path).shuffle(COUNT).batch(10)
    items = iter(pipe)
    first = [next(items)]
    assert len(fn.calls) < 50
    first = run(first) + run(items)
    assert sorted(fn.calls) == list(range(COUNT))
    later = numbers().map(again := Counted()).cache(path).shuffle(COUNT).batch(10)
    assert epoch_of(pipe, 0) == first == epoch_of(later, 0) != epoch_of(later, 1)
    assert len(fn.calls) == COUNT and not again.calls


def test_the_path_is_a_paged_dataset_after_one_epoch_that_drops_its_last_batch():
    pipe = numbers().map(fn := Counted()).cache("cached").shuffle(100).batch(64, drop_last=True)
    list(pipe)
    assert run(sp.open_dataset("cached")) == run(map(derived, range(COUNT)))
    assert len(fn.calls) == COUNT and sp.writing.verify("cached")["ok"]
    assert not [n for _, _, names in os.walk("cached") for n in names if n.endswith(".journal")]


ITEMS = {
    "dicts": derived,
    "tensors": lambda n: {"x": torch.full((2,), n), "y": torch.ones(n, dtype=torch.bfloat16)},
    "tuples": lambda n: (torch.ones(2) * n, n),
    "values": lambda n: [n, "a"],
    "images": lambda n: {"image": Image.new("L", (2, 2), n)},
}


@pytest.mark.parametrize("kind", ITEMS)
def test_items_come_back_as_they_were(kind):
    def typed(item):
        if isinstance(item, dict | tuple):
            return [typed(part) for part in (item.values() if isinstance(item, dict) else item)]
        if isinstance(item, Image.Image):
            return item.tobytes()
        return type(item), getattr(item, "dtype", None), run([item])

    plain = sp.from_iterable(range(1, 200)).map(ITEMS[kind])
    cached = plain.cache()
    assert list(map(typed, plain)) == list(map(typed, cached)) == list(map(typed, cached))


def test_batches_have_the_same_types_before_and_after_it_is_full():
    pipe = numbers().map(derived, field="n").map(lambda s: s["n"]).cache()
    for batches in (pipe.batch(1), pipe.batch(5, collate=sp.Pad())):
        before = batches.peek()
        list(pipe)
        after = epoch_of(batches, 0)[0]
        assert run([before]) == [after]
        assert [*map(type, before.values())] == [*map(type, batches.peek().values())]


def test_it_resumes_at_every_step():
    assert_resumes_everywhere(lambda: numbers(11).map(Counted()).cache().shuffle(4).batch(2))


def test_tokens_give_their_lengths_to_pack_and_bucket():
    def tokenize(columns):
        return {"input_ids": [np.arange(1 + n % 9) for n in columns["n"].tolist()]}

    tokens = numbers().map_batches(tokenize)
    sp.write_paged(sp.list_shards("numbers").read_paged().map_batches(tokenize), "written")
    written = sp.list_shards("written").read_paged()
    ours, expected = (run(each.pack(16, mode="concat")) for each in (tokens.cache(), written))
    assert sorted(map(str, ours)) == sorted(map(str, expected))
    buckets = tokens.cache().bucket("input_ids", max_tokens=64, collate=sp.Pad())
    assert sum(len(batch["input_ids"]) for batch in buckets) == COUNT


def test_planning_from_an_untouched_field_computes_nothing_more():
    calls = []
    pipe = numbers().map(lambda n: calls.append(n) or -n, field="n").cache()
    assert len(pipe.where(lambda c: c["label"] == 0, fields=["label"])) > 0 and len(calls) < 50


def times(sample, by):
    return {"n": sample["n"] * by}


def with_model(weight):
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(weight)
    return lambda sample: {"n": int(model(torch.tensor([float(sample["n"])])))}


def with_table(table):
    return lambda sample: {"n": sample["n"] * table["by"]}


CHANGES = {
    "code": (lambda s: {"n": s["n"] * 2}, lambda s: {"n": s["n"] * 3}),
    "partial": (partial(times, by=2), partial(times, by=3)),
    "attribute": (Counted(2), Counted(3)),
    "dict": (with_table({"by": 2}), with_table({"by": 3})),
    "weights": (with_model(2), with_model(3)),
}


@pytest.mark.parametrize("path", [None, "cached"])
@pytest.mark.parametrize("change", CHANGES)
def test_another_function_gives_its_own_results(change, path):
    for by, fn in enumerate(CHANGES[change], 2):
        pipe = numbers(100).map(fn).cache(path)
        assert sorted(sample["n"] for sample in pipe) == list(range(0, 100 * by, by))
    assert not path or sp.open_dataset(path)[1]["n"] == 3


@pytest.mark.parametrize("path", [None, "cached"])
def test_another_version_gives_its_own_results(path, tmp_path):
    for version in (2, 3):
        (tmp_path / "by").write_text(str(version))
        pipe = sp.from_iterable(range(50)).map(lambda n: n * int((tmp_path / "by").read_text()))
        assert list(pipe.cache(path, version=version))[-1] == 49 * version


def test_with_a_path_the_version_stands_for_the_code():
    list(numbers().map(Counted()).cache("cached", version="a"))
    list(numbers().map(other := Counted(2)).cache("cached", version="a"))
    assert not other.calls


@pytest.mark.parametrize("options", [{}, {"path": "cached", "version": 1}])
def test_other_data_gives_its_own_results(options):
    os.makedirs("photos/cat")
    for last in (1, 2):
        items = [*range(50_000), last]
        assert list(sp.from_iterable(items).select([50_000]).cache(**options)) == [last]
        for table in (pa.table({"x": items}), pa.table({"x": list(map(str, items))})):
            assert (
                int(sp.from_iterable(table).select([50_000]).cache(**options).peek()["x"]) == last
            )
        np.save("a.npy", np.where(np.arange(100_000) == 33_333, last, 0))
        pipe = sp.list_shards("a.npy").read_npy().select([33_333])
        assert list(pipe.cache(**options)) == [{"data": last}]
        with open("photos/cat/a.jpg", "wb") as file:
            file.write(bytes([last]))
        assert sp.image_folder("photos").cache(**options).peek()["image"] == bytes([last])


def test_other_options_of_a_reader_give_their_own_results():
    with open("a.csv", "w") as file:
        file.write("a\n1\n2\n")
    assert len(list(sp.list_shards("a.csv").read_lines().cache())) == 3
    assert list(sp.list_shards("a.csv").read_csv().cache()) == [{"a": 1}, {"a": 2}]


RANDOM = {
    "random_map": lambda pipe: pipe.random_map(lambda s, rng: s),
    "torch": lambda pipe: pipe.map(lambda s: {"r": torch.rand(())}),
    "dropout": lambda p: p.map_batches(lambda c: {"r": torch.nn.Dropout()(c["n"].float())}),
    "decode": lambda pipe: pipe.decode({"n": lambda n: np.random.rand()}),
    "crop": lambda pipe: pipe.decode({"n": sp.RandomResizedCrop(8)}),
    "shuffle": lambda pipe: pipe.shuffle(10),
    "stream": lambda pipe: pipe.filter(bool),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_chain_is_refused(kind):
    with pytest.raises(sp.UsageError, match=r"cache\(\)"):
        RANDOM[kind](numbers()).cache()


def test_a_dataset_of_the_users_is_never_replaced():
    with pytest.raises(sp.UsageError, match="did not write"):
        numbers().cache("numbers")


def test_a_sample_that_does_not_fit_is_named_with_the_fix():
    pipe = sp.from_iterable(range(COUNT)).map(lambda n: {"x": 0.5 if n == 777 else n})
    with pytest.raises(sp.DataError, match=r"sample 777: .* types=\{'x': 'float'\}"):
        list(pipe.cache())
    assert list(pipe.cache(types={"x": "float"}))[777] == {"x": 0.5}


def test_a_damaged_journal_is_computed_again(tmp_path):
    pipe = numbers().map(Counted()).cache("cached")
    list(pipe.take(500))
    for file in tmp_path.glob("cached/*/*.journal"):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data[:-5])
    list(numbers().map(Counted()).cache("cached"))
    assert run(sp.open_dataset("cached")) == run(map(derived, range(COUNT)))


JOB = """
import os, signal, sys
import shardpipes as sp

def encode(columns):
    with open("calls", "ab") as file:
        file.write(bytes(len(columns["n"])))
    return {"z": columns["n"] * 2}

shards = sp.list_shards("numbers").shuffle_shards().split_by_rank().split_by_worker()
pipe = shards.read_paged().map_batches(encode).cache("cached").shuffle(1000).batch(10)
if __name__ == "__main__":
    for step, batch in enumerate(pipe.loader(2)):
        if step == int(sys.argv[1]):
            os.killpg(0, signal.SIGKILL)
"""


def test_two_ranks_of_two_workers_survive_a_kill(tmp_path):
    numbers()
    (tmp_path / "job.py").write_text(JOB)

    def start(rank, step):
        env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"}
        return subprocess.Popen([sys.executable, "job.py", step], env=env, start_new_session=True)

    for step, code in (("20", -signal.SIGKILL), ("-1", 0)):
        assert [job.wait() for job in [start(0, step), start(1, step)]] == [code, code]
    assert [sample["z"] for sample in sp.open_dataset("cached")] == list(range(0, 2 * COUNT, 2))
    assert COUNT <= (tmp_path / "calls").stat().st_size <= COUNT + 4 * 10


def test_the_command_clears_only_what_no_job_holds(capsys):
    kept = numbers().map(fn := Counted()).cache()
    list(kept), list(numbers().map(Counted(2)).cache())
    gc.collect()
    main(["cache", "--clear"])
    assert "results of cache()" in capsys.readouterr().out
    list(numbers().map(other := Counted(2)).cache()), list(numbers().map(fn).cache())
    assert len(other.calls) == len(fn.calls) == COUNT
