"""Stages of users' own, and the check of the laws."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from support.chains import assert_resumes_everywhere, epoch_of, flat, run
from torch.utils.data import get_worker_info

import shardpipes as sp
from shardpipes.extend import (
    ArrayColumn,
    BatchSampler,
    Dataset,
    FieldSpec,
    Files,
    Format,
    IndexedStage,
    Sampler,
    Spans,
)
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


@dataclass(frozen=True)
class Stride(Sampler):
    """Goes through the input twice, from a random start."""

    step: int

    def length(self, count):
        return 2 * count

    def order(self, this):
        start = np.random.default_rng([this.key, this.number]).integers(this.count)
        return lambda places: (start + places * self.step) % this.count


@dataclass(frozen=True)
class Runs(BatchSampler):
    """Batches of 1, 2 and 3 neighbours in turn, which overlap."""

    def length(self, count):
        return count // 2

    def order(self, this):
        def batches(places):
            runs = [(this.number + at + np.arange(1 + at % 3)) % this.count for at in places]
            return np.concatenate(runs), list(map(len, runs))

        return batches


def test_a_sampler_keeps_the_laws():
    pipe = NUMBERS.reindex(Stride(3)).random_map(lambda x, rng: (x, rng.random()))
    numbers, draws = zip(*pipe, strict=True)
    assert sorted(numbers) == sorted([*range(20)] * 2) and len(set(draws)) == 40
    check_laws(pipe)
    assert_resumes_everywhere(lambda: NUMBERS.reindex(Stride(3)).batch(3))
    assert len({NUMBERS.reindex(Stride(3), seed=seed).peek() for seed in range(9)}) > 1
    with pytest.raises(sp.UsageError, match="differs in step"):
        NUMBERS.reindex(Stride(7)).restore(NUMBERS.reindex(Stride(3)).checkpoint(0, 1))


def test_a_sampler_needs_no_memory_for_a_pass():
    pipe = sp.from_iterable(range(10**12)).reindex(Stride(7))
    first, second = run(pipe.take(2))
    assert (len(pipe), (second - first) % 10**12) == (2 * 10**12, 7)


def test_a_batch_sampler_keeps_the_laws():
    def build():
        return sp.from_iterable(range(8)).reindex(Runs(), collate=list)

    first, second = [[0], [1, 2], [2, 3, 4], [3]], [[1], [2, 3], [3, 4, 5], [4]]
    assert run(build().repeat(2)) == first + second
    assert sorted(run(build().repeat(2).shuffle(8))) == sorted(first + second)
    check_laws(build())
    assert_resumes_everywhere(build)
    assert (build().check().steps, build().check().repeated) == ([4], 2)


def test_repeats_in_the_batches_of_a_sampler_get_new_random_numbers():
    pipe = NUMBERS.random_map(lambda x, rng: rng.random()).reindex(Runs(), collate=list)
    draws = [draw for batch in pipe for draw in batch]
    assert len(draws) == len(set(draws)) == 19


def test_a_batch_sampler_names_the_items_that_may_replace_a_bad_one():
    class OfOneParity(Runs):
        def peers(self, index):
            return np.arange(index % 2, 20, 2)

    samples = sp.from_iterable([{"json": b"%d" % n if n % 3 else b"{"} for n in range(20)])
    pipe = samples.decode(on_error="replace").reindex(OfOneParity())
    numbers = np.array(flat(run(pipe), "json"))
    assert (numbers % 3).all()
    assert (numbers % 2).tolist() == [n % 2 for b in run(NUMBERS.reindex(Runs())) for n in b]


@pytest.mark.parametrize(
    ("kind", "answer", "message"),
    [
        (Sampler, lambda places: places + 20, "position 20. .* from 0 to 19"),
        (Sampler, lambda places: places[1:], r"gave \d+ positions, where \d+ were needed"),
        (Sampler, [1, 2], "must return a function"),
        (BatchSampler, lambda places: (places, 0 * places), "size of at least 1"),
        (BatchSampler, lambda places: [[place] for place in places], "must give a tuple"),
        (BatchSampler, lambda places: (places, 0 * places + 2), "were needed"),
    ],
)
def test_wrong_answers_of_a_sampler_are_refused(kind, answer, message):
    wrong = type("Wrong", (kind,), {"length": lambda _, n: n, "order": lambda _, this: answer})
    with pytest.raises(sp.UsageError, match=message):
        run(NUMBERS.reindex(wrong()))


@pytest.mark.parametrize("length", [5.0, None, -1])
def test_a_wrong_length_names_its_sampler(length):
    wrong = type("Wrong", (Stride,), {"length": lambda *_: length})
    with pytest.raises(sp.UsageError, match=r"the length of reindex\(Wrong\)"):
        len(NUMBERS.reindex(wrong(1)))


class ByLabel(BatchSampler):
    def __init__(self, labels):
        self.labels = labels

    def length(self, count):
        return 4

    def order(self, this):
        def batches(places):
            found = [np.flatnonzero(self.labels == place) for place in places]
            return np.concatenate(found), list(map(len, found))

        return batches


def test_a_sampler_finds_each_sample_at_its_position(tmp_path):
    sp.write_paged({"y": np.arange(40) % 4}, tmp_path)
    stored = sp.list_shards(tmp_path).read_paged()
    sampler = ByLabel(stored.column("y"))
    shards = sp.list_shards(tmp_path).shuffle_shards(block=1).split_by_rank(rank=1, world_size=2)
    assert [len(set(b["y"])) for b in run(shards.read_paged().reindex(sampler))] == [1, 1]
    for moved in (stored.shuffle(9), stored.split_by_rank()):
        for stage in (sampler, Stride(1)):
            with pytest.raises(sp.UsageError, match="same sample at each position"):
                moved.reindex(stage)
    with pytest.raises(sp.UsageError, match=r"method peers\(\)"):
        stored.decode(on_error="replace").reindex(sampler)
    with pytest.raises(sp.UsageError, match="the samples that it chooses"):
        stored.reindex(ByLabel(sampler.labels[::-1])).restore(
            stored.reindex(sampler).checkpoint(0, 1)
        )


def test_only_a_batch_sampler_takes_a_collate_function():
    with pytest.raises(sp.UsageError, match="give collate= to batch"):
        NUMBERS.reindex(Stride(1), collate=list)


@pytest.mark.parametrize("stage", [Draw(1), Stride(1), Runs()])
def test_no_sampler_follows_a_stream(stage):
    with pytest.raises(sp.UsageError, match="the chain before it is a stream"):
        NUMBERS.filter(bool).reindex(stage)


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
