"""Restores after a change of the data or the mix: what they give, and what they refuse."""

import json
import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.chains import flat, run

import shardpipes as sp


def numbers(first, count=300):
    return sp.from_iterable(range(first, first + count)).shuffle(count)


def write(folder, part, count=100, size=lambda n: 5 + n % 23):
    ids = range(1000 * part, 1000 * part + count)
    rows = [{"id": n, "input_ids": np.full(size(n), n + 1)} for n in ids]
    sp.write_paged(rows, folder, append=folder.exists(), types={"input_ids": "ragged"})


@pytest.fixture
def data(tmp_path):
    for part in range(3):
        write(tmp_path / "data", part)
    return tmp_path / "data"


def ids_of(batches):
    return [n for row in flat(batches, "id") for n in np.ravel(row).tolist()]


def changed(before, step, after):
    """The items before the change and after it."""
    seen = run(islice(before, step))
    after.restore(json.loads(json.dumps(before.checkpoint(0, step))))
    return seen, run(after)


def test_named_inputs_go_on_in_their_own_order_also_after_an_absence():
    inputs = {"a": numbers(0), "b": numbers(1000), "c": numbers(2000)}
    seen, state, step = [], None, 0
    for weights in [{"a": 1, "b": 1}, {"a": 1, "c": 3}, {"a": 5, "b": 1, "c": 1}, {"b": 1}]:
        pipe = sp.mix({name: inputs[name] for name in weights}, weights, length=2000).batch(10)
        if state:
            pipe.restore(state)
        seen += flat(islice(pipe, 50))
        state = pipe.checkpoint(0, step := step + 50)
    assert run(pipe)  # the next epoch
    for number, (name, source) in enumerate(inputs.items()):
        found = [x for x in seen if x // 1000 == number]
        assert found == run(sp.mix({name: source}, length=2000))[: len(found)]
    assert len(seen) == 2000 and len(json.dumps(state)) < 6000


def test_a_schedule_counts_from_the_start_of_the_run():
    a, b = numbers(0), numbers(1000)
    after = sp.mix({"a": a, "b": b}, {0: {"b": 1}, 30: {"a": 1}, 60: {"b": 1}}, length=70)
    seen, rest = changed(sp.mix({"a": a}, length=50), 40, after)
    assert [x >= 1000 for x in rest] == [False] * 20 + [True] * 10 and not {*seen} & {*rest}


def test_a_list_may_gain_an_input_that_had_no_weight():
    a, b, c = numbers(0), numbers(1000), numbers(2000)

    def before():
        return sp.mix([a, b], {0: [3, 1]}, length=400)

    seen, rest = changed(before(), 99, sp.mix([a, b, c], {0: [3, 1, 0], 99: [1, 1, 1]}, length=400))
    assert len({*seen, *rest}) == 400 and max(rest) >= 2000
    with pytest.raises(sp.UsageError, match="weight 0 up to there"):
        changed(before(), 99, sp.mix([a, b, c], [3, 1, 1], length=400))


def test_a_mix_until_all_finishes_every_input_and_then_has_whole_epochs():
    def build(*names):
        inputs = {name: numbers(1000 * name, 20 + 30 * name) for name in names}
        weights = dict.fromkeys(map(str, names), 1)
        return sp.mix({str(n): pipe for n, pipe in inputs.items()}, weights, until="all")

    seen, rest = changed(build(0, 1), 70, pipe := build(0, 1, 2))
    assert {x // 1000 for x in seen} == {0, 1} and len({*seen, *rest}) == 150
    assert [len(set(pipe)) for _ in range(2)] == [150, 150]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_go_on_after_an_append(start, data):
    def build():
        rows = sp.list_shards(data).shuffle_shards().split_by_worker().read_paged()
        return rows.pack(64, keep="id").shuffle(20).batch(3).allow_changes()

    seen = ids_of(islice(loader := build().loader(), 9))
    write(data, 3)
    (other := build().loader(2, multiprocessing_context=start)).load_state_dict(loader.state_dict())
    assert sorted(seen + ids_of(other)) == sorted(ids_of(build()))


def _doubled(sample):
    return {**sample, "input_ids": np.tile(sample["input_ids"], 2)}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("path", [None, "cached"])
@pytest.mark.parametrize("allowed", ["before", "after", "skip"])
def test_files_come_and_go_before_a_cache(allowed, path, packed, data, tmp_path):
    def build():
        shards = sp.list_shards(data, on_error="skip" if allowed == "skip" else "raise")
        if allowed != "skip":
            shards = shards.filter(lambda shard: shard.path not in lost)
        pipe = shards.shuffle_shards().read_paged().map(_doubled)
        pipe = (pipe.allow_changes() if allowed == "before" else pipe).cache(
            path and tmp_path / path
        )
        pipe = pipe.pack(64, keep="id").shuffle(50).batch(3) if packed else pipe.shuffle(50)
        return pipe.allow_changes() if allowed == "after" else pipe

    def ids(items):
        return ids_of(items) if packed else [item["id"] for item in items]

    lost = []
    seen = ids(islice(loader := build().loader(), 20))
    state = loader.state_dict()
    lost.append([shard.path for shard in sp.list_shards(data)][1])
    write(data, 3)
    if allowed == "skip":
        os.remove(lost[0])
    (loader := build().loader()).load_state_dict(state)
    left = {1000 * part + n for part in (0, 2, 3) for n in range(100)}
    assert sorted(ids(loader)) == sorted(left - {*seen})


def test_a_cache_of_chosen_samples_refuses_other_files(data):
    def build():
        chosen = sp.list_shards(data).read_paged().where(lambda c: c["id"] % 2 == 0, fields=["id"])
        return chosen.map(_doubled).cache().allow_changes()

    state = build().checkpoint(0, 5)
    write(data, 3)
    with pytest.raises(sp.UsageError, match=r"cache\(\) of chosen samples"):
        build().restore(state)


@pytest.mark.parametrize("repeat", [False, True])
def test_lanes_and_a_finite_repeat(repeat, data):
    def build(rank, world):
        pipe = sp.list_shards(data).shuffle_shards().read_paged(["id"])
        pipe = pipe.split_by_rank(lanes=4, rank=rank, world_size=world, mask="ok").shuffle(99)
        return (pipe.repeat(3) if repeat else pipe).batch(8 // world).allow_changes()

    step = 50 if repeat else 10
    batches = [b for rank in range(2) for b in run(islice(build(rank, 2), step))]
    state = build(0, 2).checkpoint(0, step)
    write(data, 3, 40)
    for rank in range(4):
        (pipe := build(rank, 4)).restore(state)
        batches += run(pipe)
    counts = Counter(n for n, ok in zip(ids_of(batches), flat(batches, "ok"), strict=True) if ok)
    expected = Counter(
        {(False, 3): 300, (True, 2): 40} if repeat else {(False, 1): 300, (True, 1): 40}
    )
    assert Counter((n >= 3000, count) for n, count in counts.items()) == expected


def test_conversations_keep_their_truncation_when_one_is_dropped():
    ids = [np.arange(100 * n, 100 * n + 3 + n * 7 % 29) for n in range(60)]
    talks = sp.from_iterable(
        [
            {"id": n, "input_ids": t, "labels": np.where(t > t[-3], t, -100)}
            for n, t in enumerate(ids)
        ]
    )
    before = talks.pack(16, keep="id").shuffle(30).batch(2)
    whole = ids_of(sp.from_iterable(before))
    after = talks.select(np.arange(60) != whole[-1]).pack(16, keep="id").shuffle(30).batch(2)
    seen, rest = changed(before, 3, after.allow_changes())
    assert sorted(ids_of(seen + rest)) == sorted(whole[:-1])


def test_a_large_selection_stays_and_another_follows_it():
    samples, rng = sp.from_iterable(range(20_000)), np.random.default_rng(0)
    good = rng.random(20_000) < 0.5

    def build(pipe):
        return pipe.shuffle(5000).batch(100).allow_changes()

    kept = samples.select(good)
    fewer = kept.select(rng.random(good.sum()) < 0.5)
    seen, rest = changed(build(kept), 20, pipe := build(fewer))
    assert sorted(flat(rest)) == sorted({*fewer} - {*flat(seen)})
    assert len(json.dumps(pipe.checkpoint(0, 25))) < 2000
    with pytest.raises(sp.UsageError, match="drop more with another stage"):
        changed(build(kept), 20, build(samples.select(good & (np.arange(20_000) > 9))))


def test_a_new_pass_may_have_any_files_and_forgets_the_history(data, tmp_path):
    def kept(ids):
        return sp.from_iterable(range(9)).select(ids).allow_changes()

    write(tmp_path / "other", 7)
    (pipe := sp.list_shards(tmp_path / "other").read_paged().allow_changes()).restore(
        sp.list_shards(data).read_paged().checkpoint(1, 0)
    )
    assert len(run(pipe)) == 100
    pipe = kept([1, 7])
    assert changed(kept([1, 5, 7]), 1, pipe) == ([1], [7])
    states = [json.loads(pipe.checkpoint(epoch, 1)["pipe"]) for epoch in (0, 1)]
    assert [len(state["history"]) for state in states] == [1, 0]


def test_a_state_dict_holds_the_history():
    samples = sp.from_iterable(range(30))

    def build():
        return samples.select(range(5, 30)).shuffle(30).allow_changes()

    (pipe := build()).restore(samples.shuffle(30).checkpoint(0, 10))
    next(items := iter(pipe))
    (other := build()).load_state_dict(json.loads(json.dumps(pipe.state_dict())))
    assert run(other) == run(items)
    with pytest.raises(sp.UsageError, match="ran before"):
        pipe.trace(0, 9)


def test_other_data_needs_allow_changes(data):
    def build(wrap):
        return wrap(sp.list_shards(data).read_paged())

    wraps = [lambda pipe: pipe, lambda pipe: sp.mix({"a": pipe})]
    states = [build(wrap).checkpoint(0, 5) for wrap in wraps]
    write(data, 3)
    for wrap, state in zip(wraps, states, strict=True):
        with pytest.raises(sp.UsageError, match="add allow_changes"):
            build(wrap).restore(state)


def test_what_cannot_be_followed_is_refused(data, tmp_path):
    def refuses(before, after, message):
        with pytest.raises(sp.UsageError, match=message):
            changed(before, 5, after.allow_changes())

    def read(source=data, **options):
        return sp.list_shards(source).read_paged(**options)

    a, fewer = numbers(0), sorted(data.glob("*.pages"))[:2]
    write(tmp_path / "other", 7)
    refuses(read(), read(tmp_path / "other"), "none of its files")
    refuses(read(), read(fewer, fields=["id"]), "reads the fields")
    refuses(read(), read(fewer).shuffle(3), "another chain")
    refuses(read().pack(500), read(fewer).pack(500), "shared packed rows")
    refuses(read().take(50), read(fewer).take(50), "needs one reader")
    refuses(*(read(s).random_split([0.5, 0.5])[0] for s in (data, fewer)), "only with key=")
    refuses(*(read(s, fields=["id"], window=sp.Window(2)) for s in (data, fewer)), "single files")
    refuses(sp.mix({"a": a}), sp.mix({"a": a.shuffle(2)}), "its input 'a' has nothing")
    refuses(sp.mix({"a": a}).take(9), sp.mix({"a": a, "b": a}).take(9), r"through take\(9\)")
    refuses(sp.mix({"a": a}), sp.mix({"a": a}, seed=1), "another chain")

    lines = [tmp_path / f"{n}.txt" for n in range(2)]
    for path in lines:
        path.write_text("line\n" * 9)
    state = sp.list_shards(lines).read_lines().checkpoint(0, 5)
    lines[0].write_text("line\n" * 10)
    with pytest.raises(sp.UsageError, match=r"0\.txt has changed"):
        sp.list_shards(lines).read_lines().allow_changes().restore(state)


def test_the_rows_of_a_file_do_not_depend_on_the_others(data):
    def rows(source):
        return sorted(row["id"] for row in sp.list_shards(source).read_paged().pack(64, keep="id"))

    assert rows(data) == sorted(row for path in data.glob("*.pages") for row in rows(path))
