"""Stages of users' own, and the check of the laws."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.chains import assert_resumes_everywhere, epoch_of, flat, run
from torch.utils.data import get_worker_info

import shardpipes as sp
from shardpipes.extend import ArrayColumn, Dataset, FieldSpec, Files, Format, IndexedStage, Spans
from shardpipes.stages.node import Stage, node
from shardpipes.testing import check_laws

NUMBERS = sp.from_iterable(range(20))


@dataclass(frozen=True)
class Draw(IndexedStage):
    share: float

    def indexes(self, count, key):
        return np.random.default_rng(key).integers(count, size=int(self.share * count))


@dataclass(frozen=True)
class Given(IndexedStage):
    make: object

    def indexes(self, count, key):
        return self.make(count, key)


def test_an_indexed_stage_keeps_the_laws():
    pipe = NUMBERS.reindex(Draw(2)).random_map(lambda x, rng: (x, rng.random()))
    assert len(pipe) == len({draw for _, draw in pipe}) == 40
    assert epoch_of(NUMBERS.reindex(Draw(2)), 0) != epoch_of(NUMBERS.reindex(Draw(2)), 1)
    check_laws(pipe)
    assert_resumes_everywhere(lambda: NUMBERS.reindex(Draw(0.5)).batch(3))
    assert NUMBERS.reindex(Given(lambda count, _: [1, 1, 2])).check().repeated == 1
    with pytest.raises(sp.UsageError, match="differs in share"):
        NUMBERS.reindex(Draw(1)).restore(NUMBERS.reindex(Draw(2)).checkpoint(0, 1))


def test_an_indexed_stage_leaves_the_padding_of_ranks_last():
    share = sp.from_iterable(range(5)).split_by_rank(rank=1, world_size=2)
    assert run(share.reindex(Given(lambda count, _: np.arange(count)[::-1]))) == [4, 3, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda count, _: [count], "from 0 to 19"),
        (lambda count, _: [-1], "from 0 to 19"),
        (lambda count, _: [0.5], "whole numbers"),
        (lambda count, key: range(1 + bool(key)), "depend on `count` alone"),
    ],
)
def test_wrong_indexes_are_refused(make, message):
    with pytest.raises(sp.UsageError, match=message):
        run(NUMBERS.reindex(Given(make)))


def test_a_stage_without_a_streamed_form_refuses_to_follow_a_stream():
    @node
    class Reverse(Stage):
        name = "reverse"

        def plan(self, ctx):
            plan = self.upstream.plan(ctx)
            return replace(plan, select=lambda at: plan.select(plan.length - 1 - at), padding=0)

    assert run(NUMBERS._then(Reverse(NUMBERS._chain))) == list(range(20))[::-1]
    stream = NUMBERS.filter(bool)
    for build in (lambda: stream._then(Reverse(stream._chain)), lambda: stream.reindex(Draw(1))):
        with pytest.raises(sp.UsageError, match="the chain before it is a stream"):
            build()


@pytest.mark.parametrize("world", [1, 3])
def test_shuffle_shards_keeps_uneven_blocks_whole(tmp_path, world):
    starts = np.array([0, 3, 4, 4, 20, 27, 50, 61])
    np.arange(61).tofile(tmp_path / "a.bare")

    def open_bare(shards):
        def locate(ids, keys):
            return Spans(Files(shards), 0 * ids, 8 * ids, np.full(len(ids), 8))

        column = ArrayColumn(FieldSpec(np.dtype("i8"), ()), locate)
        return Dataset(shards, starts[[0, -1]], {"x": column}, block_starts=starts)

    shards, bare = sp.list_shards(tmp_path), Format("bare", [".bare"], None, open_bare)
    orders = []
    for epoch, rank in itertools.product(range(2), range(world)):
        share = shards.shuffle_shards().split_by_rank(remainder="keep", rank=rank, world_size=world)
        order = flat(epoch_of(share.read(bare).batch(7), epoch), "x")
        assert all(b == a + 1 or b in starts for a, b in itertools.pairwise(order))
        orders += order
    assert (
        sorted(orders[:61]) == sorted(orders[61:]) == list(range(61)) != orders[:61] != orders[61:]
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda data: data.read_paged(),
        lambda data: data.read_paged().shuffle(30).batch(3).limit_epoch(16),
        lambda data: data.shuffle_shards().split_by_rank().split_by_worker().read_paged().batch(4),
        lambda data: data.read_paged().split_by_worker().filter(len).shuffle(8).batch(4),
        lambda data: data.read_paged().filter(len),
    ],
)
def test_check_laws_passes_our_own_chains(tmp_path, build):
    samples = [{"x": n, "row": np.arange(n % 4 + 1), "text": str(n)} for n in range(30)]
    sp.write_paged(samples, tmp_path)
    assert check_laws(build(sp.list_shards(tmp_path))) is None


class OneBuffer:
    def __init__(self):
        self.buffer = np.zeros(2)

    def __call__(self, x):
        self.buffer[:] = x
        return self.buffer


class RunningSum:
    """Starts anew at item 0, so that only a resume shows its state."""

    def __call__(self, x):
        self.total = x and x + getattr(self, "total", 0)
        return self.total


class Unsteady:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + bool(get_worker_info())


@pytest.mark.parametrize(
    ("pipe", "law"),
    [
        (NUMBERS.map(OneBuffer()), "a batch belongs to its caller"),
        (NUMBERS.map(RunningSum()), "resume"),
        (sp.from_iterable(Unsteady()), "a run on 2 workers"),
        (NUMBERS.split_by_rank(remainder="keep"), "equal steps"),
    ],
)
def test_check_laws_names_the_broken_law(pipe, law):
    with pytest.raises(AssertionError, match=law):
        check_laws(pipe)
