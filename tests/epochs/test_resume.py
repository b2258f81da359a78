"""Epoch counting, and resuming every stage at every step."""

import copy
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from support.chains import assert_resumes_everywhere, epoch_of, on_workers, run

import shardpipes as sp

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoint-v1.json"
PLAIN = sp.from_iterable([{"x": x} for x in range(11)])


def indexed(count=11):
    return sp.from_iterable([{"x": x} for x in range(count)]).shuffle_shards()


def streamed(count=11):
    return indexed(count).filter(lambda _: True)


def fragile(x):
    if x % 3 == 0:
        raise ValueError("a multiple of three")
    return -x


def other(source):
    return source(5).map(lambda s: {"x": 100 + s["x"]})


STAGES = {
    "source": lambda source: source(),
    "rank pad": lambda source: source().split_by_rank(mask="ok", rank=2, world_size=3),
    "rank drop": lambda source: source().split_by_rank(remainder="drop", rank=0, world_size=3),
    "worker": lambda source: source().split_by_worker(),
    "shuffle": lambda source: source().shuffle(4),
    "two shuffles": lambda source: source().shuffle(3).shuffle(5),
    "decode": lambda source: source().decode({"x": abs}, threads=2),
    "skip": lambda source: source().decode({"x": fragile}, on_error="skip"),
    "replace": lambda source: source().decode({"x": fragile}, on_error="replace"),
    "batch": lambda source: source().batch(3),
    "by length": lambda s: s().batch_by_length(20, length=lambda i: i["x"], buffer_size=6),
    "unbatch": lambda source: source().batch(3).unbatch(),
    "limit": lambda source: source(4).limit_epoch(9),
    "take": lambda source: source().take(5),
    "repeat": lambda source: source(4).repeat(3),
    "repeat_each": lambda s: s(4).repeat_each(3).random_map(lambda i, r: (i, r.random())),
    "endless": lambda source: source(4).repeat().shuffle(3).limit_epoch(9),
    "map": lambda source: source().map(abs, field="x", threads=2),
    "map_batches": lambda source: source().map_batches(lambda c: {"x": c["x"] + 1}, 4),
    "join": lambda source: source().join([{"x": x, "y": -x} for x in range(11)], on="x"),
    "random_map": lambda source: source().random_map(lambda _, rng: rng.random()),
    "filter": lambda source: source().filter(lambda s: s["x"] % 2),
    "flat_map": lambda source: source(5).flat_map(lambda s: range(s["x"])),
    "apply": lambda source: source().apply(enumerate).random_map(lambda i, r: (i, r.random())),
    "prefetch": lambda source: source().prefetch(3).batch(2),
    "to_device": lambda source: source().batch(2).to_device("cpu"),
    "with_seed": lambda source: source().with_seed(3),
    "mix first": lambda source: sp.mix([source(), other(source)], [1, 1]),
    "mix all": lambda source: sp.mix([source(7), other(source)], [1, 2], until="all"),
    "mix schedule": lambda s: sp.mix([s(4), other(s)], {0: [3, 1], 6: [1, 2]}, length=13),
    "named mix": lambda s: sp.mix({"a": s(), "b": other(s)}, {"a": 2, "b": 1}, source_field="of"),
    "allow_changes": lambda source: source().allow_changes(),
    "split by key": lambda source: PLAIN.random_split([0.6, 0.4], key="x")[0].shuffle_shards(),
    "concat": lambda source: sp.concat([source(3), source(0), other(source)]),
    "zip": lambda source: sp.zip(
        [source().with_seed(1), source().map(lambda s: {"y": s["x"]}).with_seed(2)]
    ),
    "select": lambda source: PLAIN.select([4, 1, 1, 7]),
    "balance": lambda source: PLAIN.balance([0] * 9 + [1] * 2).shuffle_shards(),
    "pack": lambda source: sp.from_iterable([{"input_ids": [n] * n} for n in range(1, 9)]).pack(6),
    "bucket": lambda source: PLAIN.bucket("x", max_tokens=20),
    "iterable": lambda source: sp.from_iterable({1: 2, 3: 4, 5: 6}.values()),
}


@pytest.mark.parametrize("source", [indexed, streamed])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_resumes_at_every_step(stage, source):
    assert_resumes_everywhere(lambda: STAGES[stage](source))


def test_readers_and_windows_resume_at_every_step(tmp_path):
    sp.write_paged({"x": np.arange(14), "episode": np.arange(14) // 5}, tmp_path)
    shards, window = sp.list_shards(tmp_path), sp.Window(2, within="episode")
    assert_resumes_everywhere(lambda: shards.shuffle_shards().read_paged(window=window).batch(2))


def test_nothing_skipped_is_computed():
    calls = []
    pipe = sp.from_iterable(range(1000)).map(lambda x: calls.append(x) or x).shuffle(100).batch(10)
    pipe.resume(3, 98)
    assert sorted(x for batch in run(pipe) for x in batch) == sorted(calls)
    assert len(calls) == 20


def test_a_stream_resumes_from_its_source_position():
    calls = []

    def build():
        source = sp.from_iterable(range(1000)).map(lambda x: calls.append(x) or x)
        return source.filter(bool).flat_map(lambda x: [x, x]).shuffle(20).batch(10)

    first, second = build(), build()
    items = iter(first)
    for _ in range(190):
        next(items)
    second.load_state_dict(first.state_dict())
    calls.clear()
    assert run(second) and min(calls) > 930


def test_each_iteration_is_the_next_epoch_finished_or_not():
    pipe, expected = indexed(), [epoch_of(indexed(), epoch) for epoch in range(5)]
    assert pipe.peek() == expected[0][0]
    assert run(pipe) == expected[0]
    iter(pipe)
    first, second = iter(pipe), iter(pipe)
    assert (run(second), run(first)) == (expected[3], expected[2])
    assert len({json.dumps(epoch) for epoch in expected}) == 5


def test_set_epoch_pins_and_does_not_cancel_its_resume():
    pipe = indexed()
    pipe.resume(4, 3)
    pipe.set_epoch(4)
    assert len(pipe) == 11
    assert run(pipe) == epoch_of(indexed(), 4)[3:]
    assert run(pipe) == run(pipe) == epoch_of(indexed(), 4)
    pipe.resume(7, 1)
    pipe.set_epoch(8)
    assert run(pipe) == epoch_of(indexed(), 8)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
def test_copies_and_derived_pipes_count_for_themselves(clone):
    pipe = indexed()
    run(pipe)
    twin = clone(pipe)
    assert run(twin) == epoch_of(indexed(), 1)
    assert run(pipe.take(99)) == epoch_of(indexed(), 0)
    assert run(pipe) == epoch_of(indexed(), 1)


def test_a_step_past_the_epoch_is_refused():
    pipe = indexed()
    pipe.resume(0, 500)
    with pytest.raises(sp.PipeError, match="step 500 of an epoch of 11"):
        run(pipe)


def test_resuming_a_stream_on_workers_names_the_stateful_loader():
    with pytest.raises(sp.PipeError, match="StatefulDataLoader"):
        on_workers(streamed().split_by_worker(), 2, step=1)


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (indexed(12).shuffle(4).batch(2), "other data"),
        (indexed().shuffle(5).batch(2), r"shuffle\(4\) where this has shuffle\(5\)"),
        (indexed().shuffle(4).batch(2).with_seed(1), r"nothing where this has with_seed\(1\)"),
        (indexed().shuffle(4).map(dict).batch(2), r"map\(dict\)"),
    ],
)
def test_restore_refuses_other_data_or_another_chain_by_name(pipe, message):
    with pytest.raises(sp.PipeError, match=message):
        pipe.restore(indexed().shuffle(4).batch(2).checkpoint(0, 1))


def test_restore_allows_what_does_not_change_the_order():
    pipe = indexed().split_by_worker().map(dict, threads=2).prefetch(2)
    pipe.restore(indexed().map(dict).checkpoint(2, 4))
    assert run(pipe) == epoch_of(indexed(), 2)[4:]


def test_a_stream_cannot_move_to_other_ranks():
    pipe = streamed().split_by_rank(rank=0, world_size=2)
    pipe.restore(streamed().split_by_rank(rank=0, world_size=3).checkpoint(0, 1))
    with pytest.raises(sp.PipeError, match="from 3 rank"):
        run(pipe)


def golden_chain(world):
    def part(start):
        source = sp.from_iterable(range(start, start + 40)).shuffle_shards(block=3)
        return source.split_by_rank(rank=1, world_size=world).shuffle(8)

    return sp.mix([part(0), part(100)], [2, 1]).with_seed(5).batch(3).limit_epoch(4)


def golden_stream():
    return streamed(20).shuffle(6).batch(3).limit_epoch(9)


def test_stored_checkpoints_give_the_rest_of_their_epoch():
    golden = json.loads(GOLDEN.read_text())
    for world in (2, 3):
        pipe = golden_chain(world)
        pipe.restore(golden["checkpoint"])
        assert (rest := run(pipe)) and rest == golden[f"on {world} ranks"][: len(rest)]
    pipe = golden_stream()
    pipe.load_state_dict(golden["state_dict"])
    assert run(pipe) == golden["after state_dict"]


@pytest.mark.fuzz
def test_a_damaged_checkpoint_resumes_rightly_or_is_refused():
    rng, golden = random.Random(0), json.loads(GOLDEN.read_text())
    cases = [
        ("checkpoint", lambda: golden_chain(3), "restore"),
        ("state_dict", golden_stream, "load_state_dict"),
    ]
    refused = 0
    for name, build, method in cases:
        text, pipe = json.dumps(golden[name]), build()
        getattr(pipe, method)(golden[name])
        expected = run(pipe)
        for _ in range(400 * int(os.environ.get("FUZZ_SCALE", 1))):
            at = rng.randrange(len(text))
            junk = rng.choice(["", "0", "-1", "9" * 30, "1e99", "null", "[]", "{}", '"', ".5"])
            try:
                state = json.loads(text[:at] + junk + text[at + rng.randint(0, 3) :])
            except ValueError:
                continue
            try:
                getattr(pipe, method)(state)
            except sp.PipeError:
                refused += 1
            else:
                assert run(pipe) == expected
    assert refused > 100
