import numpy as np
import pytest
from support.chains import epoch_of, flat, run

import shardpipes as sp
from shardpipes.testing import check_laws

LENGTHS = np.random.default_rng(0).integers(0, 60, 300)
ROWS = [
    {"x": x, "ids": np.arange(n), "seconds": n / 7 + x / 1e4, "shape": np.array([n % 3, n % 2])}
    for x, n in enumerate(LENGTHS)
]
BUCKETS = {
    "length": lambda pipe: pipe.bucket("ids", max_tokens=256, collate=sp.Pad(["ids"], multiple=8)),
    "duration": lambda pipe: pipe.bucket("seconds", max_tokens=50.5, size=20),
    "shape": lambda pipe: pipe.bucket("shape", size=16),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    sp.write_paged(ROWS, folder := tmp_path_factory.mktemp("rows"))
    return sp.list_shards(folder)


@pytest.mark.parametrize("name", BUCKETS)
def test_every_sample_comes_once_in_new_batches(shards, name):
    pipe = BUCKETS[name](shards.read_paged())
    first, second = epoch_of(pipe, 0), epoch_of(pipe, 1)
    assert len(first) == len(second) == len(pipe)
    assert sorted(flat(first, "x")) == sorted(flat(second, "x")) == list(range(300))
    old, new = ({frozenset(batch["x"]) for batch in batches} for batches in (first, second))
    assert len(old & new) <= len(pipe) // 10
    assert [b["x"] for b in epoch_of(BUCKETS[name](sp.from_iterable(ROWS)), 0)] == [
        b["x"] for b in first
    ]
    check_laws(pipe, num_workers=2 * (name == "length"))


def test_batches_keep_their_limits_and_hold_little_padding(shards):
    batches = {name: list(make(shards.read_paged())) for name, make in BUCKETS.items()}
    sizes = [batch["ids"].numel() for batch in batches["length"]]
    assert max(sizes) <= 256 and sum(sizes) < 1.1 * (-(-LENGTHS // 8) * 8).sum()
    assert np.mean(sizes) > 200
    assert all(len(b["x"]) * b["seconds"].max() <= 50.5 for b in batches["duration"])
    assert max(len(batch["x"]) for batch in batches["duration"]) == 20
    assert all(len(batch["shape"].unique(dim=0)) == 1 for batch in batches["shape"])
    assert sum(len(batch["x"]) < 16 for batch in batches["shape"]) <= 6


def test_ranks_take_equal_steps_read_only_their_own_and_mask_repeats(shards):
    def share(rank, world, read):
        split = shards.split_by_rank(mask="valid", rank=rank, world_size=world).split_by_worker()
        return BUCKETS["length"](split.read_paged().map(lambda x: read.append(x) or x, field="x"))

    def valid(batches):
        return [x for b in batches for x, ok in zip(b["x"], b["valid"], strict=True) if ok]

    seen, done = [], []
    for rank in range(7):
        batches = run(pipe := share(rank, 7, read := []))
        assert read == flat(batches, "x") and len(batches) == len(pipe) == len(share(0, 7, []))
        seen, done = seen + valid(batches), done + valid(batches[:2])
    for rank in range(4):
        pipe = share(rank, 4, [])
        pipe.restore(share(0, 7, []).checkpoint(0, 2))
        done += valid(run(pipe))
    assert sorted(seen) == sorted(done) == list(range(300))
    found = BUCKETS["length"](shards.shuffle_shards().split_by_rank().read_paged()).check(
        world_size=7
    )
    assert found.repeated > found.dropped == 0 and len(set(found.steps)) == 1 and not found.problems


def test_a_bad_sample_is_replaced_from_its_own_bucket(shards):
    def fragile(x):
        if x % 10 == 0:
            raise ValueError("bad")
        return x

    samples = shards.split_by_rank(mask="valid").read_paged()
    batches = list(BUCKETS["shape"](samples.decode({"x": fragile}, on_error="replace")))
    assert all(len(batch["shape"].unique(dim=0)) == 1 for batch in batches)
    kept = sorted(x for batch in batches for x in batch["x"][batch["valid"]].tolist())
    assert kept == [x for x in range(300) if x % 10] and len(flat(batches, "x")) == 300


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.bucket("ids"), "needs max_tokens="),
        (lambda p: p.bucket("ids", max_tokens=0), "above 0"),
        (lambda p: p.bucket("ids", max_tokens=60, collate=sp.Pad(multiple=8)), "takes 64 of"),
        (lambda p: p.bucket("ids", size=4), "numbers, text or tuples"),
        (lambda p: p.bucket([1, 2], max_tokens=9), "each of the 300 items"),
        (lambda p: p.bucket([-1] * 300, max_tokens=9), "at least 0"),
        (lambda p: p.bucket([np.nan] * 300, max_tokens=9), "at least 0"),
        (lambda p: p.split_by_rank().bucket("x", size=4), r"Put bucket\(\) first"),
        (lambda p: p.decode(on_error="replace").take(9).bucket("x", size=4), "first"),
    ],
)
def test_wrong_arguments_raise_when_the_chain_is_built(shards, build, message):
    with pytest.raises(sp.UsageError, match=message):
        build(shards.read_paged())
