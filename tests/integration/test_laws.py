"""Seeded property tests of the laws, over random data, chains and layouts."""

import random
from collections import Counter

import numpy as np
import pytest
from support.chains import epoch_of, flat, on_workers, run

import shardpipes as sp


def npy_shards(folder, counts, on_error):
    start = 0
    for number, count in enumerate(counts):
        np.save(folder / f"{number}.npy", np.arange(start, start + count))
        start += count
    return sp.list_shards(folder, on_error=on_error)


def with_noise(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 30))}


class Case:
    """A random dataset and a random indexed chain on it."""

    def __init__(self, seed, folder):
        rng = random.Random(seed)
        counts = [rng.choice([0, 1, 2, 7, 30, 61]) for _ in range(rng.randint(0, 5))]
        counts.insert(rng.randint(0, len(counts)), rng.choice([1, 3, 50]))
        self.total, self.shards = (
            sum(counts),
            npy_shards(folder, counts, ("raise", "skip")[seed % 2]),
        )
        self.world = rng.choice([1, 2, 3, 5, 8, 64])
        self.size = rng.choice([1, 2, 5, 16])
        self.remainder = rng.choice(["pad", "drop", "keep"])
        self.block, self.buffer = rng.choice([None, 1, 4, 1000]), rng.choice([1, 6, 1000])
        self.split_at = rng.choice(["shards", "samples", "shuffled", "batches"])
        self.places = ["shards", "samples", "shuffled", "batches"]
        self.worker_at = rng.choice(self.places[self.places.index(self.split_at) :])
        self.is_mixed = self.total > 30 and self.split_at != "shards" and rng.random() < 0.5

    def samples(self, shards):
        """All samples once: as they are stored, or split by a key and mixed again."""
        if not self.is_mixed:
            return shards.read_npy()
        parts = shards.read_npy().random_split([0.5, 0.5], key="data")
        return sp.mix(dict(zip("ab", parts, strict=True)), source_field="part").allow_changes()

    def pipe(self, rank, world=None, size=None, worker_at=None):
        def splits(pipe, place):
            if place == self.split_at:
                pipe = pipe.split_by_rank(
                    remainder=self.remainder,
                    mask="valid",
                    rank=rank,
                    world_size=world or self.world,
                )
            return pipe.split_by_worker() if place == (worker_at or self.worker_at) else pipe

        pipe = splits(self.shards.shuffle_shards(block=self.block), "shards")
        pipe = splits(self.samples(pipe), "samples")
        pipe = splits(pipe.shuffle(self.buffer).random_map(with_noise), "shuffled")
        return splits(pipe.batch(size or self.size), "batches")


def valid(batches):
    return [x for x, ok in zip(flat(batches, "data"), flat(batches, "valid"), strict=True) if ok]


@pytest.mark.parametrize("seed", range(80))
def test_every_sample_once_in_equal_steps(seed, tmp_path):
    case = Case(seed, tmp_path)
    pipes = [case.pipe(rank) for rank in range(case.world)]
    epochs = [epoch_of(pipe, seed % 3) for pipe in pipes]

    steps = [len(epoch) for epoch in epochs]
    assert steps == [len(pipe) for pipe in pipes]
    assert max(steps) - min(steps) <= (case.remainder == "keep")
    assert all(sum(len(b["data"]) < case.size for b in epoch) <= 1 for epoch in epochs)

    seen = Counter(x for epoch in epochs for x in valid(epoch))
    assert set(seen.values()) <= {1}
    allowance = (case.world - 1) * (case.size if case.split_at == "batches" else 1)
    repeats = sum(len(flat(epoch, "data")) for epoch in epochs) - len(seen)
    assert case.total - len(seen) <= (allowance if case.remainder == "drop" else 0)
    assert repeats <= (allowance if case.remainder == "pad" else 0)


@pytest.mark.parametrize("seed", range(40))
def test_workers_and_their_split_change_nothing(seed, tmp_path):
    case = Case(seed, tmp_path)
    expected = epoch_of(case.pipe(0), 2)
    for workers in (2, 3, 7):
        assert on_workers(case.pipe(0), workers, 2) == expected
        step = len(expected) // 2
        assert on_workers(case.pipe(0, worker_at="batches"), workers, 2, step) == expected[step:]


@pytest.mark.parametrize("seed", range(30))
def test_a_trace_names_the_samples_of_its_step(seed, tmp_path):
    case = Case(seed, tmp_path)
    pipe = case.pipe(seed % case.world)
    for step, batch in enumerate(epoch_of(pipe, 1)[:8]):
        trace = pipe.trace(1, step)
        assert [each.index for each in trace] == batch["data"]
        assert [np.load(each.path)[each.row] for each in trace] == batch["data"]
        assert [each.source for each in trace] == batch.get("part", [None] * len(trace))


@pytest.mark.parametrize("seed", range(30))
def test_limited_epochs_are_passes_end_to_end(seed, tmp_path):
    case = Case(seed, tmp_path)
    pipe, n = case.pipe(0), 1 + seed % 7
    if not len(pipe):
        with pytest.raises(sp.DataError, match="is empty"):
            run(pipe.limit_epoch(n))
        return
    passes = [b for lap in range(4 * n // len(pipe) + 1) for b in epoch_of(pipe, lap)]
    limited = pipe.limit_epoch(n)
    assert len(limited) == n
    for epoch in range(4):
        assert run(limited) == on_workers(limited, 3, epoch) == passes[epoch * n : (epoch + 1) * n]


@pytest.mark.parametrize("seed", range(80))
def test_restore_on_other_ranks_delivers_the_unseen(seed, tmp_path):
    case, rng = Case(seed, tmp_path), random.Random(-seed)
    if case.remainder == "drop":
        case.remainder = "pad"
    seen, state, world, size = [], None, case.world, case.size
    for last in (False, False, True):
        pipes = [case.pipe(rank, world, size) for rank in range(world)]
        for pipe in pipes:
            pipe.restore(state) if state else pipe.resume(1, 0)
        epochs = [run(pipe) for pipe in pipes]
        steps = max(map(len, epochs)) if last else rng.randint(0, min(map(len, epochs)))
        seen += [x for epoch in epochs for x in valid(epoch[:steps])]
        if last and case.split_at != "batches":
            assert sum(flat(epoch, "valid").count(False) for epoch in epochs) < world
        if case.remainder == "pad":
            assert len(set(map(len, epochs))) == 1
        state = pipes[-1].checkpoint(1, (state["step"] if state else 0) + steps)
        assert run(pipes[0]) == epoch_of(case.pipe(0, world, size), 2)
        world, size = rng.choice([1, 2, 3, 7]), rng.choice([size, 1, 3, 8])
    assert sorted(seen) == list(range(case.total))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("limit_samples", [False, True])
def test_restore_on_other_ranks_keeps_the_limiter_fair(seed, limit_samples, tmp_path):
    case, rng = Case(seed, tmp_path), random.Random(-seed)

    def build(rank, world, size, n):
        pipe = case.shards.shuffle_shards(block=case.block)
        pipe = pipe.split_by_rank(mask="valid", rank=rank, world_size=world).read_npy()
        pipe = pipe.shuffle(case.buffer)
        return (
            pipe.limit_epoch(n * size).batch(size)
            if limit_samples
            else pipe.batch(size).limit_epoch(n)
        )

    batches, state, epoch, step = [], None, 0, 0
    for steps in (rng.randint(0, 9), rng.randint(0, 9), case.total + 3):
        world, size, n = rng.choice([1, 2, 3]), rng.choice([1, 4]), 5
        pipes = [build(rank, world, size, n) for rank in range(world)]
        if state:
            for pipe in pipes:
                pipe.restore(state)
        while steps:
            epochs = [run(pipe)[:steps] for pipe in pipes]
            assert {len(e) for e in epochs} == {min(steps, n - step)}
            for turn in zip(*epochs, strict=True):  # in the order of time
                samples = [zip(b["data"], b["valid"], strict=True) for b in turn]
                batches += [x for row in zip(*samples, strict=True) for x, ok in row if ok]
            steps, step = steps - len(epochs[0]), step + len(epochs[0])
            epoch, step = epoch + step // n, step % n
        state = pipes[0].checkpoint(epoch, step)
    assert len(batches) >= case.total
    for start in range(0, len(batches) - case.total + 1, case.total):
        assert sorted(batches[start : start + case.total]) == list(range(case.total))


def test_a_checkpoint_taken_on_a_detour_resumes_bit_for_bit():
    def build(rank, world):
        source = sp.from_iterable(range(100)).shuffle_shards()
        return source.split_by_rank(rank=rank, world_size=world).split_by_worker().batch(4)

    first, second = build(1, 2), build(1, 2)
    first.restore(build(0, 3).checkpoint(0, 2))
    rest = run(first)
    second.restore(first.checkpoint(0, 5))
    assert run(second) == rest[3:]


@pytest.mark.parametrize("seed", range(40))
def test_streams_lose_and_repeat_nothing(seed):
    rng = random.Random(seed)
    total, world, workers = rng.randint(0, 90), rng.choice([1, 2, 5]), rng.choice([1, 2, 3])

    def build(rank):
        stages = [
            lambda p: p.split_by_rank(remainder="keep", rank=rank, world_size=world),
            lambda p: p.split_by_worker(),
        ]
        stages.insert(seed % 3, lambda p: p.filter(lambda x: x % 3))
        pipe = sp.from_iterable(range(total)).shuffle_shards()
        for stage in stages:
            pipe = stage(pipe)
        return pipe.shuffle(7).batch(4)

    seen = [x for rank in range(world) for x in flat(on_workers(build(rank), workers))]
    assert sorted(seen) == [x for x in range(total) if x % 3]


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("n", [1, 7, 50])
def test_a_limited_stream_cycles_to_exactly_n(workers, n):
    pipe = sp.from_iterable(range(12)).split_by_worker().filter(bool).shuffle(5).limit_epoch(n)
    assert len(pipe) == len(on_workers(pipe, workers)) == n


def test_a_full_buffer_is_a_uniform_permutation():
    for source in (sp.from_iterable(range(4)), sp.from_iterable(range(4)).filter(lambda _: True)):
        pipe = source.shuffle(4)
        counts = Counter(tuple(pipe) for _ in range(1200))
        assert len(counts) == 24
        assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 50  # chi-square, p=0.001


def test_a_huge_shuffle_is_a_permutation_in_little_memory():
    size = (1 << 20) + 12345
    order = sp.from_iterable(np.arange(size)).shuffle(size, seed=7).batch(size).peek().numpy()
    assert np.array_equal(np.sort(order), np.arange(size))
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.01
    assert len(set(sp.from_iterable(range(10**11)).shuffle(10**11).take(100))) == 100
