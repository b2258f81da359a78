"""zip() pairs the right samples, or says that it cannot."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chains import on_workers, run
from support.peer_writers import make_tar

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("error")

STAGES = {
    "workers": (lambda pipe: pipe.split_by_worker(), 2),
    "ranks": (lambda pipe: pipe.split_by_rank(rank=1, world_size=3), 1),
    "shards": (lambda pipe: pipe.shuffle_shards(seed=1), 1),
    "with_seed": (lambda pipe: pipe.shuffle_shards().with_seed(1), 1),
}


@pytest.fixture
def files(tmp_path):
    for part in range(4):
        numbers = range(6 * part, 6 * part + 6)
        make_tar(tmp_path / f"{part}.tar", [(f"{n}.cls", b"%d" % n) for n in numbers])
        np.save(tmp_path / f"{part}.npy", np.array(numbers))
    return sp.list_shards(tmp_path / "*.tar"), sp.list_shards(tmp_path / "*.npy")


def assert_paired(samples):
    assert samples and all(int(sample["cls"]) == sample["label"] for sample in samples)


@pytest.mark.parametrize("name", STAGES)
def test_the_same_stages_on_streamed_files_and_indexed_samples_are_refused(files, name):
    (tars, labels), (stage, workers) = files, STAGES[name]
    pairs = [
        sp.zip([stage(tars).read_tar(index=i), stage(labels).read_npy("label")])
        for i in (True, False)
    ]
    assert_paired(on_workers(pairs[0], workers))
    with pytest.raises(sp.UsageError, match=r"4 whole files.*index=True"):
        on_workers(pairs[1], workers)
    assert "wrong samples" in str(pairs[1].check(world_size=3, num_workers=workers))


@pytest.mark.parametrize(
    "stage",
    [
        lambda pipe: pipe.shuffle(8, seed=1).split_by_worker(),
        lambda pipe: pipe.split_by_rank(rank=0, world_size=2).split_by_worker(),
        lambda pipe: pipe.split_by_worker().batch(2),
    ],
)
def test_stages_that_work_otherwise_on_a_stream_are_refused(files, stage):
    tars, labels = files
    pairs = sp.zip([stage(tars.read_tar(index=False)), stage(labels.read_npy("label"))])
    with pytest.raises(sp.UsageError, match="wrong samples"):
        on_workers(pairs, 2)


def test_a_stream_and_an_index_pair_where_their_orders_agree(files):
    tars, labels = files
    streamed, indexed = tars.read_tar(index=False), labels.read_npy("label")
    assert_paired(on_workers(sp.zip([streamed.split_by_worker(), indexed.split_by_worker()]), 3))
    assert_paired(on_workers(sp.zip([streamed, indexed]).split_by_worker().shuffle(9), 2))
    alone = [
        tars.split_by_rank().split_by_worker().read_tar(index=False),
        indexed.split_by_rank().split_by_worker(),
    ]
    assert_paired(run(sp.zip(alone)))


def test_inputs_that_are_shuffled_apart_are_refused_unless_each_has_its_own_seed():
    numbers = sp.from_iterable(range(20))
    for other in (numbers, numbers.shuffle(20)):
        with pytest.raises(sp.UsageError, match="pairs do not match"):
            run(sp.zip([numbers.shuffle(20), other]))
    unrelated = run(sp.zip([numbers.shuffle(20, seed=1), numbers.filter(str).shuffle(20, seed=2)]))
    assert any(a != b for a, b in unrelated)
    assert len(run(sp.zip([numbers, numbers.shuffle(20).repeat()]))) == 20


def test_select_may_put_inputs_into_one_order():
    rising, falling = sp.from_iterable(range(10)), sp.from_iterable(range(9, -1, -1))
    pairs = sp.zip([rising.select([2, 5, 7]), falling.select([7, 4, 2])])
    assert list(pairs) == [(2, 2), (5, 5), (7, 7)]
    with pytest.raises(sp.UsageError, match="pairs do not match"):
        list(sp.zip([rising.random_split([0.5, 0.5], seed=seed)[0] for seed in (1, 2)]))


def test_an_input_that_replaces_samples_is_refused(files):
    tars, labels = files
    with pytest.raises(sp.UsageError, match="decode afterwards"):
        list(sp.zip([tars.read_tar().decode(on_error="replace"), labels.read_npy("label")]))


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("stage", [lambda p: p, lambda p: p.map(dict), lambda p: p.batch(2)])
def test_keys_must_name_the_same_sample(tmp_path, index, stage):
    def read(field, keys):
        tar = make_tar(
            tmp_path / f"{keys[0][-1]}{field}.tar", [(f"{k}.{field}", b"") for k in keys]
        )
        return sp.list_shards(tar).read_tar(index=index)

    images = read("jpg", ["images/a", "images/img_7"])
    masks, turned = read("png", ["masks/a", "masks/mask_07"]), read("txt", ["img_7", "a"])
    assert len(list(sp.zip([stage(images), stage(masks)]).batch(2))) == 1
    with pytest.raises(sp.DataError, match="pair the sample 'images/a' with 'img_7'"):
        list(sp.zip([stage(images), stage(turned)]).batch(2))
    assert len(list(sp.zip([images.shuffle(2, seed=1), turned.shuffle(2, seed=2)]))) == 2


@pytest.mark.parametrize(
    ("images", "masks", "paired"),
    [
        ("case_1 case_2 case_3", "case_1 case_3 case_4", False),
        ("ann bob eve", "ann eve kim", False),
        ("case_1 case_2", "case_3 case_4", False),
        ("case_1_0000 case_12_0000", "seg-001 seg-012", True),
        ("ann_t1 bob_t1", "ann_seg bob_seg", True),
        ("ann bob", "first second", True),
    ],
)
def test_the_files_of_aligned_fields_must_name_the_same_cases(tmp_path, images, masks, paired):
    source = {"image": tmp_path / "images", "mask": tmp_path / "masks"}
    for folder, names in zip(source.values(), (images, masks), strict=True):
        for name in names.split():
            sp.write_npy(folder / f"{name}.npy", np.zeros(2))
    if paired:
        assert len(sp.list_shards(source).read_npy(stacked=False)) == 2
    else:
        with pytest.raises(sp.DataError, match=r"images/.* would be paired with .*masks/"):
            sp.list_shards(source).read_npy(stacked=False)


@pytest.mark.parametrize("series", [[1, 1, 2, 2, 1, 1], list("aabbaa")])
def test_a_series_that_comes_back_is_refused(tmp_path, series):
    sp.write_paged([{"series": each} for each in series], tmp_path)
    with pytest.raises(sp.DataError, match=r"comes back at .*sample 4.*Sort the data by 'series'"):
        sp.list_shards(tmp_path).read_paged(window=sp.Window(2, within="series"))
    assert len(sp.list_shards(tmp_path).read_paged(window=sp.Window(2, within=[2, 4]))) == 3


@pytest.mark.parametrize("rank", [0, 1])
def test_inputs_of_different_layouts_stay_paired_under_one_seed(tmp_path, rank):
    numbers = np.arange(5000)
    pq.write_table(pa.table({"cls": numbers}), tmp_path / "a.parquet", row_group_size=300)
    np.savez(tmp_path / "a.npz", label=numbers, wide=np.zeros((5000, 1000), np.float32))
    inputs = [
        sp.list_shards(tmp_path / name)
        .shuffle_shards(seed=1)
        .split_by_rank(rank=rank, world_size=2)
        for name in ("a.parquet", "a.npz")
    ]
    inputs = [inputs[0].read_parquet(), inputs[1].read_npy(["label"])]
    assert_paired(list(sp.zip([pipe.shuffle(700, seed=2) for pipe in inputs])))
