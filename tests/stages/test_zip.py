"""zip() pairs the right samples, or says that it cannot."""

import numpy as np
import pytest
from support.chains import on_workers, run
from support.peer_writers import make_tar

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("error", "ignore:ranks may yield")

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


def test_inputs_that_are_shuffled_apart_warn_unless_each_has_its_own_seed():
    numbers = sp.from_iterable(range(20))
    for other in (numbers, numbers.shuffle(20)):
        with pytest.warns(UserWarning, match="pairs do not match"):
            run(sp.zip([numbers.shuffle(20), other]))
    unrelated = run(sp.zip([numbers.shuffle(20, seed=1), numbers.filter(str).shuffle(20, seed=2)]))
    assert any(a != b for a, b in unrelated)
    assert len(run(sp.zip([numbers, numbers.shuffle(20).repeat()]))) == 20
