"""Weights that change during a run, and restores that change what is still to come."""

import json

import numpy as np
import pytest
from support.chains import epoch_of, flat, on_workers, run

import shardpipes as sp
from shardpipes.testing import check_laws

APART = 100_000
SCHEDULE = {0: [3, 1], 1500: [0, 1], 2000: [1, 1]}


def inputs(count=5000):
    return [sp.from_iterable(range(n * APART, n * APART + count)) for n in range(2)]


def mixed(weights, length=4000):
    return sp.mix([pipe.shuffle_shards() for pipe in inputs()], weights, length=length)


def saved(pipe, step, epoch=0):
    return json.loads(json.dumps(pipe.checkpoint(epoch, step)))


def test_weights_change_and_each_input_goes_on_where_it_was():
    pipe = sp.mix(inputs(700), SCHEDULE, length=4000)
    items = np.array(run(pipe) + run(pipe))
    source = items // APART
    for epoch in source.reshape(2, -1):
        assert (epoch[:1024].sum(), epoch[1500:2000].sum(), epoch[2000:3024].sum()) == (
            256,
            500,
            512,
        )
    for number in range(2):
        own = items[source == number] % APART
        assert np.array_equal(own, np.arange(len(own)) % 700)


def test_the_order_of_a_schedule_never_changes():
    pipe = sp.mix(inputs(9), {0: [1, 1], 5: [1, 3]}, length=10)
    assert [epoch_of(pipe, 0), epoch_of(pipe, 1)] == [
        [0, 100000, 1, 100001, 2, 100002, 3, 100003, 4, 100004],
        [5, 100005, 100006, 6, 7, 100007, 8, 0, 100008, 100000],
    ]


def test_a_schedule_keeps_the_laws():
    pipe = sp.mix(inputs(30), {0: [3, 1], 40: [1, 3]}, length=101)
    check_laws(pipe, num_workers=0)
    report = pipe.split_by_rank().batch(5).check(world_size=2)
    assert (report.steps, report.samples, report.dropped) == ([11, 11], 60, 0)


def test_streams_change_weights_at_the_same_counts():
    streams = [pipe.split_by_worker().filter(bool) for pipe in inputs(50)]
    pipe = sp.mix(streams, {0: [1, 0], 31: [0, 1]}, length=200)
    assert len(pipe) == 200
    assert [item // APART for item in on_workers(pipe, 3)] == [0] * 31 + [1] * 169


@pytest.mark.parametrize("split_inputs", [False, True])
def test_all_ranks_are_in_one_phase_also_after_a_restore(split_inputs):
    def build(rank, world):
        place, scale = {"rank": rank, "world_size": world}, 4 if split_inputs else 1
        pipes = [pipe.split_by_rank(**place) if split_inputs else pipe for pipe in inputs(2000)]
        pipe = sp.mix(pipes, {0: [1, 0], 240 // scale: [0, 1]}, length=480 // scale)
        return (pipe if split_inputs else pipe.split_by_rank(**place)).batch(5)

    seen = [item for rank in range(4) for item in flat(run(build(rank, 4))[:3])]
    for rank in range(3):
        pipe = build(rank, 3)
        pipe.restore(saved(build(0, 4), 3))
        rest = flat(pipe)
        assert [item // APART for item in rest] == [0] * 60 + [1] * 80
        seen += rest
    assert len(set(seen)) == len(seen) == 480


ENDS = {
    "batches": lambda pipe: pipe.batch(10),
    "shuffled": lambda pipe: pipe.shuffle(50).batch(10),
    "split": lambda pipe: pipe.split_by_rank(rank=1, world_size=2).shuffle(25).batch(5),
    "limited": lambda pipe: pipe.split_by_rank(rank=1, world_size=2).batch(5).limit_epoch(300),
}


@pytest.mark.parametrize("end", ENDS.values(), ids=ENDS)
def test_a_restore_may_change_the_future_and_not_the_past(end):
    old = end(mixed(SCHEDULE))
    state, past = saved(old, 120), epoch_of(old, 0)[:120]
    for future, length in [({0: [3, 1], 1200: [1, 9]}, 4000), ({0: [0.75, 0.25]}, 9000)]:
        new = end(mixed(future, length))
        whole = epoch_of(new, 0)
        new.restore(state)
        assert past + run(new) == whole != epoch_of(old, 0)
    for other in [{0: [3, 1], 1199: [1, 9]}, {0: [2, 1], 1500: [0, 1]}]:
        with pytest.raises(sp.UsageError, match=r"1500: \(0.0, 1.0\).*already used"):
            end(mixed(other)).restore(state)


def test_a_later_pass_or_an_open_shuffle_window_is_in_the_past():
    future = {0: [3, 1], 1300: [1, 9]}
    with pytest.raises(sp.UsageError, match="already used"):
        mixed(future).restore(saved(mixed(SCHEDULE), 5, epoch=1))
    with pytest.raises(sp.UsageError, match="already used"):
        mixed(future).shuffle(1000).restore(saved(mixed(SCHEDULE).shuffle(1000), 1001))
    with pytest.raises(sp.UsageError, match="another chain"):
        sp.mix(inputs(), future, length=4000, seed=1).restore(saved(mixed(SCHEDULE), 5))


def test_a_state_dict_may_change_the_future_too():
    old, new = mixed(SCHEDULE).batch(10), mixed({0: [3, 1], 10: [0, 1]}).batch(10)
    items = iter(old)
    first = flat([next(items)])
    new.load_state_dict(old.state_dict())
    assert first + flat(new) == flat(epoch_of(new, 0))
    next(items)
    with pytest.raises(sp.UsageError, match="already used"):
        new.load_state_dict(old.state_dict())


def test_plain_weights_go_on_as_a_schedule_where_that_is_exact():
    old, new = mixed([3, 1], None), mixed({0: [3, 1], 6500: [0, 1]}, 7000)
    new.restore(saved(old, 6144))
    assert epoch_of(old, 0)[:6144] + run(new) == epoch_of(new, 0)
    with pytest.raises(sp.UsageError, match="already used"):  # its last round is drawn otherwise
        new.restore(saved(old, 6145))
    old, new = (pipe.split_by_rank(rank=0, world_size=2) for pipe in (old, mixed(SCHEDULE)))
    with pytest.raises(sp.UsageError, match="already used"):  # its ranks took ranges, not turns
        new.restore(saved(old, 5))


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({5: [1, 1]}, {"length": 9}, "first weights"),
        ({0: [1, 1], 5: [1, 2]}, {}, "pass a length="),
        ({0: [1, 1], 5: [1, 2]}, {"length": 5}, "pass a length="),
        ({0: [1, 1], 5: [1]}, {"length": 9}, "from item 5 on must be 2 numbers"),
        ({0: 0.5, 1: 0.5}, {"length": 9}, "must be 2 numbers"),
        ({0: [1, 1], 0.5: [1, 2]}, {"length": 9}, "whole number"),
        ([1, 1], {"length": 0}, "at least 1"),
        ([1, 1], {"length": 9, "until": "all"}, "only one"),
    ],
)
def test_wrong_schedules_raise_when_built(weights, options, message):
    with pytest.raises(sp.UsageError, match=message):
        sp.mix(inputs(), weights, **options)


def test_a_schedule_cannot_be_shuffled_as_a_whole():
    with pytest.raises(sp.UsageError, match="Shuffle each of its inputs"):
        mixed(SCHEDULE).shuffle_shards()
