"""select, where, random_split, sample, balance, and the names of classes."""

import copy
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from support.chains import epoch_of, flat, run
from support.internals import set_limits

import shardpipes as sp
from shardpipes.extend import ArrayColumn, Dataset, FieldSpec, Files, Format, Spans
from shardpipes.testing import check_laws

COUNT = 640
LABELS = np.repeat([0, 1, 2], [576, 48, 16])
NUMBERS = sp.from_iterable(range(12))
CHOICES = {
    "select": lambda pipe: pipe.select([5, 3, 3, 600, *range(90, 150)]),
    "where": lambda pipe: pipe.where(lambda c: c["x"] % 7 == 0, fields=["x"]),
    "split": lambda pipe: pipe.random_split([0.9, 0.1], by="group", stratify="label")[1],
    "sample": lambda pipe: pipe.sample(np.arange(COUNT) % 5, 50),
    "balance": lambda pipe: pipe.where(lambda c: c["label"] > 0, fields="label").balance("label"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("rows"), np.arange(COUNT)
    sp.write_paged({"x": x, "label": LABELS, "group": x // 4}, folder)
    return folder


@pytest.fixture
def data(folder):
    return sp.list_shards(folder).read_paged()


def xs(pipe, epoch=0):
    return [sample["x"] for sample in epoch_of(pipe, epoch)]


@pytest.mark.parametrize("name", CHOICES)
def test_every_choice_keeps_the_laws(data, name):
    pipe = CHOICES[name](data).shuffle_shards().random_map(lambda x, r: x + r.random(), field="x")
    assert check_laws(pipe, num_workers=2 * (name == "sample")) is None


@pytest.mark.parametrize("name", CHOICES)
def test_stages_typed_before_the_reader_work_on_the_choice(folder, data, name):
    def typed_first(rank, world):
        shards = sp.list_shards(folder).shuffle_shards()
        shards = shards.split_by_rank(remainder="keep", rank=rank, world_size=world)
        return CHOICES[name](shards.split_by_worker().read_paged()).shuffle(20).batch(2)

    seen = [x for rank in range(3) for x in flat(run(typed_first(rank, 3))[:4], "x")]
    state = typed_first(0, 3).checkpoint(0, 4)
    for rank in range(2):
        pipe = typed_first(rank, 2)
        pipe.restore(state)
        seen += flat(pipe, "x")
    assert sorted(seen) == sorted(xs(CHOICES[name](data).shuffle_shards()))
    with pytest.raises(
        sp.UsageError, match=r"shuffle\(8\) before it does not give. Put \w+\(\) first"
    ):
        CHOICES[name](data.shuffle(8))


def test_select_takes_positions_and_masks_of_any_kind():
    for which in ([4, 1, 1], np.array([4, 1, 1], np.uint8), torch.tensor([4, 1, 1])):
        assert list(NUMBERS.select(which)) == [4, 1, 1]
    mask = np.arange(12) % 5 == 0
    pipe = NUMBERS.select(mask)
    mask[:] = False
    assert list(pipe) == list(NUMBERS.select(range(0, 12, 5))) == [0, 5, 10]
    assert list(NUMBERS.select([]).shuffle_shards().batch(2)) == []


def test_where_is_called_once_on_whole_columns_and_nothing_else_is_read(tmp_path):
    rows = [{"n": n, "lang": "en" if n % 3 else "de", "blob": bytes(9000)} for n in range(30)]
    sp.write_paged(rows, tmp_path)
    calls = []

    def keep(columns):
        calls.append(list(columns))
        return (columns["lang"] == "de") & (columns["n"] > np.median(columns["n"]))

    samples = sp.list_shards(tmp_path).read_paged().decode({"blob": calls.append})
    pipe = samples.where(keep, fields=["lang", "n"])
    assert len(pipe) == len(pickle.loads(pickle.dumps(pipe))) == 5 and calls == [["lang", "n"]]
    assert [sample["n"] for sample in pipe] == [15, 18, 21, 24, 27]


def test_a_long_column_is_read_right_across_shards(tmp_path):
    values = np.random.default_rng(0).integers(1000, size=700_000).astype(np.int16)
    sp.write_paged({"v": values, "x": np.arange(len(values))}, tmp_path, shard_bytes=3 << 20)
    pipe = sp.list_shards(tmp_path).read_paged().where(lambda c: c["v"] == 7, fields=["v"])
    assert xs(pipe) == np.flatnonzero(values == 7).tolist()


@pytest.mark.parametrize(
    ("fn", "longest"),
    [
        (lambda v: v % 3 == 0, 64),
        (lambda v: v > np.median(v), COUNT),
        (lambda v: np.bincount(v // 100)[v // 100] > 70, COUNT),
        (lambda v: np.isin(np.arange(len(v)), np.unique(v % 9, return_index=True)[1]), COUNT),
        (lambda v: (v > 5) & (LABELS == 1), COUNT),
    ],
)
def test_where_takes_long_columns_in_parts_unless_rows_are_compared(monkeypatch, data, fn, longest):
    set_limits(monkeypatch, where_whole=100, where_part=64)
    sizes = []
    pipe = data.where(lambda c: sizes.append(len(c["x"])) or fn(c["x"]), fields=["x"])
    assert xs(pipe) == np.flatnonzero(fn(np.arange(COUNT))).tolist() and max(sizes) == longest


def test_where_on_a_field_that_is_not_decoded_names_decode():
    samples = sp.from_iterable([{"cls": b"1"}, {"cls": b"2"}])
    for fn in (lambda c: c["cls"] == 1, lambda c: c["cls"] != 1):
        with pytest.raises(sp.UsageError, match=r"bytes of \['cls'\]; put decode"):
            samples.where(fn, fields=["cls"])
    assert len(samples.where(lambda c: c["cls"] != b"", fields=["cls"])) == 2
    assert list(samples.decode().where(lambda c: c["cls"] == 1, fields=["cls"])) == [{"cls": 1}]


def test_random_split_is_exact_grouped_and_stratified(data):
    parts = [xs(part) for part in data.random_split([0.7, 0.2, 0.1])]
    assert list(map(len, parts)) == [448, 128, 64]
    assert sorted(itertools.chain(*parts)) == list(range(COUNT))
    assert parts[2] == xs(data.random_split([0.7, 0.2, 0.1])[2].with_seed(5), 3) == sorted(parts[2])
    assert parts[2] != xs(data.random_split([0.7, 0.2, 0.1], seed=1)[2])
    for seed, by in itertools.product(range(5), [None, "group"]):
        val = xs(data.random_split([0.75, 0.25], seed=seed, by=by, stratify="label")[1])
        assert np.bincount(LABELS[val]).tolist() == [144, 12, 4]
        assert (set(Counter(x // 4 for x in val).values()) == {4}) == bool(by)


def test_draws_follow_the_weights_and_are_new_in_each_pass(data):
    weights = np.random.default_rng(0).exponential(size=12) * (np.arange(12) != 3)
    pipe = NUMBERS.sample(weights, 5)
    draws = [epoch_of(pipe, epoch) for epoch in range(400)]
    shares = np.bincount(np.ravel(draws), minlength=12) / 2000
    assert shares[3] == 0 and np.abs(shares - weights / weights.sum()).max() < 0.02
    assert len(set(map(tuple, draws))) > 300
    for pipe in (data.balance("label"), data.balance("label").shuffle_shards()):
        assert np.abs(np.bincount(LABELS[xs(pipe)]) - COUNT / 3).max() < 15
    first = xs(data.balance("label"))[:60]
    assert np.bincount(LABELS[first]).min() > 10


def test_what_a_seed_draws_never_changes():
    labelled = sp.from_iterable([{"x": x, "label": x > 8} for x in range(12)])
    found = list(NUMBERS.random_split([0.5, 0.5], seed=3)[1])
    assert found == [0, 1, 2, 5, 10, 11]
    found = xs(labelled.random_split([0.5, 0.5], by=np.arange(12) // 2, stratify="label")[1])
    assert found == [4, 5, 6, 7, 10, 11]
    found = epoch_of(NUMBERS.sample(np.arange(12), 8), 1)
    assert found == [9, 7, 11, 5, 9, 11, 1, 8]
    found = xs(labelled.balance("label", 14))
    assert found == [11, 2, 10, 11, 5, 8, 10, 11, 1, 1, 11, 3, 9, 7]
    found = [batch["x"] for batch in epoch_of(labelled.bucket("label", size=4), 1)]
    assert found == [[7, 4, 3, 2], [9, 10, 11], [0, 1, 8, 5], [6]]
    found = [batch["x"] for batch in epoch_of(labelled.bucket("x", max_tokens=24), 1)]
    assert found == [[8, 9], [1, 6, 0], [3, 5], [11, 10], [7, 2, 4]]
    found = labelled.balance("label", 14).state_dict()["details"][-1]
    assert found == {"the samples that it chooses": "52f4a62d2583"}


@pytest.mark.parametrize("repeat", [lambda p: p.select([0] * 9), lambda p: p.sample([1, 0], 9)])
def test_a_repeated_sample_gets_other_patches_and_crops(tmp_path, repeat):
    np.save(tmp_path / "a.npy", np.arange(2 * 10**5).reshape(2, -1))
    patches = sp.list_shards(tmp_path).read_npy(patch=(1,))
    assert len({sample["data"].item() for sample in repeat(patches)}) == 9
    noisy = sp.from_iterable([0, 0]).random_map(lambda _, rng: rng.random())
    assert len({*epoch_of(repeat(noisy), 0), *epoch_of(repeat(noisy), 1)}) == 18


def test_choices_keep_blocks_together(tmp_path, data):
    starts = np.array([0, 3, 4, 4, 20, 27, 50, 61])
    np.arange(61).tofile(tmp_path / "a.bare")

    def open_bare(shards):
        def locate(ids, keys):
            return Spans(Files(shards), 0 * ids, 8 * ids, np.full(len(ids), 8))

        column = ArrayColumn(FieldSpec(np.dtype("i8"), ()), locate)
        return Dataset(shards, starts[[0, -1]], {"x": column}, block_starts=starts)

    bare = (
        sp.list_shards(tmp_path).shuffle_shards().read(Format("bare", [".bare"], None, open_bare))
    )
    order = xs(bare.where(lambda c: c["x"] % 3 > 0, fields=["x"]))
    visits = [block for block, _ in itertools.groupby(np.searchsorted(starts, order, "right"))]
    assert len(visits) == len(set(visits)) and order != sorted(order)
    for pipe in (data.random_split([0.8, 0.2])[0], data.sample(1 + np.arange(COUNT) % 2)):
        order = xs(pipe.shuffle_shards())
        assert (np.abs(np.diff(order)) < 10).mean() > 0.8 and order != sorted(order)


def test_a_checkpoint_refuses_another_choice(data):
    many, mask = sp.from_iterable(range(10**6)), np.ones(10**6, bool)
    for first, second in [
        (many.select(np.arange(10**6) != 123_457), many.select(np.arange(10**6) != 123_458)),
        (many.sample(mask), many.sample(mask + (np.arange(10**6) == 123_457) / 2)),
        data.random_split([0.5, 0.5]),
        [data.where(lambda c, n=n: c["x"] % 2 == n, fields=["x"]) for n in (0, 1)],
    ]:
        copy.copy(first).restore(first.checkpoint(0, 1))
        with pytest.raises(sp.UsageError, match=r"samples that it chooses|another chain"):
            second.restore(first.checkpoint(0, 1))


def test_check_sees_the_choice(folder, data):
    shards = sp.list_shards(folder).shuffle_shards().split_by_rank().read_paged()
    rare = shards.where(lambda c: c["label"] > 0, fields=["label"])
    found = rare.shuffle(64).batch(16).check(world_size=1)
    assert (found.steps, found.dropped, found.repeated, found.problems) == ([4], 576, 0, [])
    assert "poorly mixed" in shards.select(range(320)).batch(10).check().problems[0]
    found = shards.balance("label").shuffle(640).batch(64).check()
    assert found.repeated == found.dropped > 300 and not found.problems


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.select([COUNT]), "from 0 to 639"),
        (lambda p: p.select([-1]), "from 0 to 639"),
        (lambda p: p.select([0.5]), "positions or a mask"),
        (lambda p: p.select(3), "positions or a mask"),
        (lambda p: p.select([[1], [1, 2]]), "one shape"),
        (lambda p: p.select([True]), "each of the 640 items"),
        (lambda p: p.where(lambda c: c["x"] % 2, fields=["x"]), "boolean mask"),
        (lambda p: p.where(lambda c: True, fields=["x"]), "each of the 640 items"),
        (lambda p: p.where(bool, fields=["y"]), "choose from"),
        (lambda p: p.random_split([0.5, 0.4]), "add up to 1"),
        (lambda p: p.random_split([1.5, -0.5]), "add up to 1"),
        (lambda p: p.random_split([0.5, 0.25, 0.25], by=[0] * COUNT), "of 1 groups empty"),
        (lambda p: p.sample([1, 2]), "each of the 640 items"),
        (lambda p: p.sample([0] * COUNT), "not all zero"),
        (lambda p: p.sample([np.nan] * COUNT), "finite"),
        (lambda p: p.sample(np.arange(COUNT) - 1), "none negative"),
        (lambda p: p.balance("label", 0), "at least 1"),
        (lambda p: p.balance("label").select([0]), r"Put select\(\) first"),
        (lambda p: p.decode(on_error="replace").random_split([1]), r"Put random_split\(\) first"),
    ],
)
def test_wrong_arguments_raise_when_the_chain_is_built(data, build, message):
    with pytest.raises(sp.UsageError, match=message):
        build(data)


def test_classes_travel_by_every_route(tmp_path):
    from torchvision.datasets import ImageFolder

    root = tmp_path / "pets"
    for name in ("cat/1.png", "dog/1.png", "dog/2.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name)
    (tmp_path / "list.csv").write_text("file,label\npets/cat/1.png,cat\npets/dog/1.png,dog")
    sp.write_paged(sp.image_folder(root).random_split([1])[0], tmp_path / "paged")
    dataset = sp.open_dataset(tmp_path / "paged")
    sources = [
        sp.image_folder(root),
        sp.file_list(tmp_path / "list.csv"),
        sp.from_iterable(dataset),
    ]
    for pipe in [*sources, sp.list_shards(tmp_path / "paged").read_paged(), sp.concat(sources)]:
        chain = pipe.balance("label").shuffle(4).decode().map(id, field="image").batch(2)
        assert chain.classes == pipe.classes == dataset.classes == ["cat", "dog"]
        assert pipe.map(abs, field="label").classes is None
    unread = sp.from_iterable(ImageFolder(root, loader=pytest.fail)).balance(1)
    assert unread.classes == ["cat", "dog"] and NUMBERS.classes is None
