"""Named inputs of `mix`, and `random_split` by a key."""

from collections import Counter

import numpy as np
import pytest
from support.chains import flat, run

import shardpipes as sp

WEB = sp.from_iterable([{"x": n} for n in range(60)]).shuffle(60)
CODE = sp.from_iterable([{"x": -n} for n in range(1, 31)]).shuffle(30)


@pytest.mark.parametrize("kind", ["memory", "paged", "stream"])
def test_weights_and_the_source_field_go_by_name(kind, tmp_path):
    inputs = {"web": WEB, "code": CODE}
    for name, pipe in inputs.items():
        if kind == "paged":
            sp.write_paged(list(pipe), tmp_path / name)
            inputs[name] = sp.list_shards(tmp_path / name).read_paged()
        elif kind == "stream":
            inputs[name] = pipe.filter(bool)
    schedule = {0: {"web": 1}, 16: {"code": 1, "web": 0}}
    batches = run(sp.mix(inputs, schedule, length=24, source_field="from").batch(5))
    assert flat(batches, "from") == ["web"] * 16 + ["code"] * 8
    assert [x < 0 for x in flat(batches, "x")] == [False] * 16 + [True] * 8


def test_the_order_of_the_dict_and_other_inputs_change_no_input():
    pipe = sp.mix({"web": WEB, "code": CODE}, source_field="from")
    assert run(pipe) == run(sp.mix({"code": CODE, "web": WEB}, source_field="from"))
    assert Counter(item["from"] for item in pipe) == {"web": 60, "code": 30}
    web = [item["x"] for item in sp.mix({"web": WEB, "a": CODE}) if item["x"] >= 0]
    assert web == [item["x"] for item in sp.mix({"web": WEB})]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sp.mix({"a": WEB, "b": CODE}, {"a": 1}), "a number for each of"),
        (lambda: sp.mix({"a": WEB}, {"a": 1, "typo": 1}), "a number for each of"),
        (lambda: sp.mix({"a": WEB, "b": CODE}, [1, 2]), "must be a dict"),
        (lambda: sp.mix([WEB], {"a": 1}), "count of a schedule"),
        (lambda: sp.mix({1: WEB}), "texts as names"),
        (lambda: sp.mix([WEB], source_field="from"), "names of the inputs"),
        (lambda: sp.mix({"a": WEB}, source_field="x").peek(), "has a field 'x'"),
        (lambda: sp.mix({"a": sp.from_iterable([1])}, source_field="x").peek(), "must be dicts"),
        (lambda: sp.from_iterable([{"x": 0.5}]).random_split([1], key="x"), "integer or a text"),
        (lambda: sp.from_iterable([{"x": 1}]).random_split([1], key="x", by="x"), "remove by="),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(sp.UsageError, match=message):
        build()


@pytest.mark.parametrize("key", ["id", "url"])
def test_a_split_by_key_survives_growth_and_another_order(key, tmp_path):
    def validation(pipe):
        train, val = pipe.random_split([0.8, 0.2], key=key)
        assert len(train) + len(val) == len(pipe)
        return {sample["id"] for sample in val}

    rows = [{"id": n - 5, "url": f"page/{n}"} for n in range(2000)]
    sp.write_paged(rows[:1000], tmp_path)
    before = validation(sp.list_shards(tmp_path).read_paged())
    after = validation(sp.from_iterable(rows[::-1]))
    assert before == {n for n in after if n < 995} and 350 < len(after) < 450


def test_the_part_of_a_key_never_changes():
    def parts(keys):
        pipes = sp.from_iterable(range(8)).random_split([0.5, 0.5], key=keys)
        return run(pipes[0])

    assert parts(np.arange(-2, 6, dtype="i2")) == parts(np.arange(-2, 6).astype(object)) == [0]
    assert parts(list("abcdefgh")) == parts([c.encode() for c in "abcdefgh"]) == [5, 7]
