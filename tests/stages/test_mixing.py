"""Sorted data comes out about as mixed as from a true shuffle."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chains import epoch_of, flat

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("error")

COUNT = 200_000
LABELS = np.arange(COUNT) * 100 // COUNT
TRUE_SHUFFLE = 100 * (1 - 0.99**256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    columns = {"label": LABELS, "id": np.arange(COUNT)}
    sp.write_paged(columns, folder / "paged")
    for rows in (100, 7_000, COUNT):
        pq.write_table(pa.table(columns), folder / f"{rows}.parquet", row_group_size=rows)
    for size in (4_000, 200_000):  # sparse files, of 800 MB and 40 GB, whose rows are not read
        np.lib.format.open_memmap(folder / f"{size}.npy", "w+", np.uint8, (COUNT, size))
    np.save(folder / "label.npy", LABELS)
    return folder


def labelled(folder, name, before=lambda shards: shards):
    if name.endswith(".npy"):
        shards = sp.list_shards({"x": folder / name, "label": folder / "label.npy"})
        return before(shards).read_npy(fields=["label"], index_field="id")
    shards = before(sp.list_shards(folder / name))
    return shards.read_paged() if name == "paged" else shards.read_parquet()


def mixing(batches):
    return np.mean([len(batch["label"].unique()) for batch in islice(batches, 60)]) / TRUE_SHUFFLE


@pytest.mark.parametrize("world", [1, 8])
@pytest.mark.parametrize(
    "name", ["paged", "100.parquet", "7000.parquet", f"{COUNT}.parquet", "4000.npy", "200000.npy"]
)
def test_any_sample_size_format_and_row_group_is_mixed(folder, name, world):
    def share(rank):
        def before(shards):
            return shards.shuffle_shards().split_by_rank(rank=rank, world_size=world)

        return labelled(folder, name, before).shuffle(1000)

    assert mixing(share(world - 1).batch(256)) > 0.9
    ids = [flat(share(rank).batch(COUNT), "id") for rank in range(world)]
    assert np.array_equal(np.sort(ids, axis=None), np.arange(COUNT))


@pytest.mark.parametrize(
    "between",
    [
        lambda pipe: pipe.filter(bool),
        lambda pipe: pipe.repeat(),
        lambda pipe: sp.mix([pipe, pipe], [3, 1]),
        lambda pipe: sp.mix([pipe, pipe], [3, 1], length=COUNT),
        lambda pipe: pipe.split_by_rank(lanes=8, rank=0, world_size=2),
    ],
)
def test_other_stages_may_stand_between_the_two_shuffles(folder, between):
    assert (
        mixing(between(labelled(folder, "paged").shuffle_shards()).shuffle(1000).batch(256)) > 0.9
    )


def test_a_given_block_keeps_the_window_as_it_is(folder):
    pipe = labelled(folder, "paged").shuffle_shards(block=100).shuffle(1000).batch(1000)
    assert len((pipe.peek()["id"] // 100).unique()) == 10


def test_large_row_groups_are_mixed_a_bounded_number_at_a_time(tmp_path):
    from shardpipes.extend import ArrayColumn, Dataset, FieldSpec, Files, Format, Spans

    np.arange(COUNT).tofile(tmp_path / "a.bare")

    def open_bare(shards):  # as if it were 20 GB, in groups of 10 MB
        column = ArrayColumn(
            FieldSpec(np.dtype("i8"), ()),
            lambda ids, keys: Spans(Files(shards), 0 * ids, 8 * ids, np.full(len(ids), 8)),
        )
        groups = np.arange(0, COUNT + 1, 100)
        return Dataset(shards, groups[[0, -1]], {"id": column}, 20 << 30, block_starts=groups)

    samples = (
        sp.list_shards(tmp_path).shuffle_shards().read(Format("bare", [".bare"], None, open_bare))
    )
    ids = np.array(flat(samples.shuffle(1000).batch(COUNT), "id"))
    assert np.array_equal(np.sort(ids), np.arange(COUNT))
    assert len(np.unique(ids[:10_000] // 100)) <= 200
    assert np.mean([len(set(LABELS[ids[n : n + 256]])) for n in range(0, COUNT, 5000)]) > 83


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe, split: split(pipe).shuffle(10),
        lambda pipe, split: split(pipe.shuffle(10)),
        lambda pipe, split: split(pipe).shuffle_shards(),
        lambda pipe, split: split(pipe).batch(5).shuffle(10).unbatch(),
        lambda pipe, split: split(
            sp.concat([pipe.take(50).shuffle(9), pipe.select(range(50, 100))])
        ),
    ],
)
def test_a_rank_that_shuffles_does_not_keep_one_range(build):
    def share(rank):
        return build(
            sp.from_iterable(range(100)), lambda p: p.split_by_rank(rank=rank, world_size=4)
        )

    assert {n for epoch in range(30) for n in epoch_of(share(0), epoch)} == set(range(100))
    assert sorted(n for rank in range(4) for n in epoch_of(share(rank), 3)) == list(range(100))


def test_a_shuffle_after_the_split_may_have_a_seed_for_each_rank():
    shares = [sp.from_iterable(range(100)).split_by_rank(rank=r, world_size=4) for r in range(4)]
    found = [n for r, share in enumerate(shares) for n in share.shuffle(10).with_seed(r)]
    assert sorted(found) == list(range(100))
