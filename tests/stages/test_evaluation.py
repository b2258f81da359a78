"""An unshuffled chain counts each sample once, in equal steps on all ranks."""

from itertools import product

import pytest
import torch
from support.chains import assert_resumes_everywhere, flat, on_workers, run

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("error")


def share(count, rank, world, streamed=False, **options):
    pipe = sp.from_iterable(range(count))
    pipe = pipe.filter(str) if streamed else pipe
    return pipe.split_by_rank(rank=rank, world_size=world, **options).map(abs)


@pytest.mark.parametrize("streamed", [False, True])
def test_shorter_last_batches_take_the_place_of_repeats(streamed):
    for count, world, size in product(range(4, 22), (2, 3, 4), (2, 3, 5)):
        pipes = [share(count, rank, world, streamed).batch(size) for rank in range(world)]
        batches = [run(pipe) for pipe in pipes]
        assert sorted(n for each in batches for n in flat(each)) == list(range(count))
        assert {len(each) for each in batches} == {-(-count // (world * size))}
        assert all(1 <= len(batch) <= size for each in batches for batch in each)
        assert streamed or len(pipes[-1]) == len(batches[0])


@pytest.mark.parametrize(("count", "streamed"), list(product([9, 11], [False, True])))
def test_they_resume(count, streamed):
    assert_resumes_everywhere(lambda: share(count, 1, 2, streamed).batch(2))


def test_they_restore_on_other_ranks_and_workers():
    for step in range(4):
        pipes = [share(9, rank, 2).split_by_worker().batch(2) for rank in range(2)]
        seen = [n for pipe in pipes for n in flat(on_workers(pipe, 2)[:step])]
        (alone := share(9, 0, 1).batch(2)).restore(pipes[0].checkpoint(0, step))
        assert sorted(seen + flat(alone)) == list(range(9))


@pytest.mark.parametrize(
    ("count", "size", "streamed"), [(5, 1, False), (1, 4, False), (5, 1, True)]
)
def test_where_that_is_impossible_the_error_names_the_mask(count, size, streamed):
    with pytest.raises(sp.UsageError, match='mask="valid"'):
        run(share(count, 1, 2, streamed).batch(size))
    assert len(flat(share(count, 1, 2, streamed, remainder="pad").batch(size))) == -(-count // 2)


def test_check_reports_that():
    pipe = sp.from_iterable(range(5)).split_by_rank()
    assert "mask=" in pipe.batch(1).check(world_size=2).problems[0]
    assert pipe.batch(2).check(world_size=2).repeated == 0


def test_a_shuffled_chain_has_full_batches():
    assert [len(batch) for batch in share(7, 1, 2).shuffle(9).batch(2)] == [2, 2]


def test_inference_over_an_uneven_stream_repeats_nothing(monkeypatch):
    found = []
    for rank in range(3):
        monkeypatch.setenv("WORLD_SIZE", "3"), monkeypatch.setenv("RANK", str(rank))
        with torch.no_grad():
            found += flat(sp.from_iterable(range(10)).split_by_rank().filter(bool).batch(2))
    assert found == list(range(1, 10))


def test_workers_of_a_stream_may_not_drop_much_of_it():
    def batches(count):
        pipe = sp.from_iterable(range(count)).split_by_worker().filter(str)
        return on_workers(pipe.batch(32, drop_last=True), 4)

    with pytest.raises(sp.UsageError, match="would drop 30 of"):
        batches(120)
    assert (len(batches(140)), len(batches(2040))) == (4, 60)
