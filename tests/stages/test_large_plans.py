"""Plans for many items: the same as ever, in little memory, and made once for a machine."""

import json
import tracemalloc

import numpy as np
import pytest

import shardpipes as sp

COUNT = 1_100_000


@pytest.fixture(scope="module")
def values():
    rng = np.random.RandomState(0)  # whose numbers never change
    label = (rng.rand(COUNT) ** 3 * 50).astype("i2")
    user = rng.randint(-(2**40), 2**40, COUNT // 3)[rng.randint(0, COUNT // 3, COUNT)]
    weight = (rng.rand(COUNT) ** 4).astype("f4")
    weight[::5], weight[3] = 0, COUNT / 10
    return {"label": label, "user": user, "weight": weight, "n": rng.randint(0, 900, COUNT)}


# With the keys that checkpoints of 0.1.0 hold for these choices.
PLANS = {
    "split": (lambda p, v: p.random_split([0.7, 0.2, 0.1])[1], 6994563176614809824),
    "stratify": (
        lambda p, v: p.random_split([0.7, 0.2, 0.1], stratify=v["label"])[1],
        18248003809512594725,
    ),
    "balance": (lambda p, v: p.balance(v["label"]), 17302705056512375140),
    "sample": (lambda p, v: p.sample(v["weight"]), 15934838522989934575),
    "equal": (lambda p, v: p.bucket(v["label"], size=16), 11725209497922958208),
    "similar": (lambda p, v: p.bucket(v["n"], max_tokens=4096), 11118172844956692496),
    "select": (lambda p, v: p.select(v["label"] > 3), 7723014466740318855),
}


def chosen(pipe):
    """The key of the choice, of which a checkpoint holds the first 48 bits."""
    details = json.loads(pipe.checkpoint(0, 0)["pipe"])["details"]
    return int(details[-1]["the samples that it chooses"], 16)


def with_peak(fn):
    tracemalloc.start()
    try:
        return fn(), tracemalloc.get_traced_memory()[1] / COUNT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", PLANS)
def test_one_process_plans_and_the_next_maps_its_plan(name, values, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path))
    (plan, key), items = PLANS[name], sp.from_iterable(range(COUNT))
    (first, made), (second, mapped) = (with_peak(lambda: plan(items, values)) for _ in range(2))
    assert chosen(first) == chosen(second) == key >> 16
    assert made < 13 and mapped < 2.5  # bytes an item, of which a fixed part still weighs here


def test_groups_and_strata_of_text(values):
    names = values["label"].astype(str).astype(object)
    parts = sp.from_iterable(range(COUNT)).random_split(
        [0.7, 0.3], by=values["user"], stratify=names
    )
    assert chosen(parts[1]) == 3325251921211447952 >> 16


def test_other_values_get_another_plan(values):
    items, mask = sp.from_iterable(range(COUNT)), values["label"] > 3
    count = len(items.select(mask))
    mask[-1] = not mask[-1]
    assert abs(len(items.select(mask)) - count) == 1
