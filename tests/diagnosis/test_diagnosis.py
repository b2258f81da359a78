"""`pipe.profile()` and `pipe.check()`."""

import time
from collections import Counter

import numpy as np
import pytest
import torch
from support.chains import epoch_of, flat, run

import shardpipes as sp


@pytest.fixture
def samples(tmp_path):
    sp.write_paged({"x": np.arange(1003), "y": np.zeros((1003, 4))}, tmp_path)
    return sp.list_shards(tmp_path)


@pytest.mark.parametrize("unindexed", [False, True])
def test_profile_charges_each_stage_its_own_time(samples, unindexed, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def cheap(value):
        now[0] += 1
        return value

    def dear(value):
        now[0] += 3
        return value

    pipe = samples.read_paged().filter(len) if unindexed else samples.read_paged()
    pipe = pipe.shuffle(1).decode({"x": dear}, threads=0).map(cheap, field="y").batch(5).prefetch(2)
    report = pipe.profile(4)
    seconds = {name: spent for name, spent in report.stages if spent}
    assert seconds == {"decode(fields={'x': dear}, threads=0)": 60, "map(cheap, field='y')": 20}
    assert "75%" in str(report) and "Bottleneck: decode(" in str(report)
    assert run(pipe) == epoch_of(pipe, 0)


@pytest.mark.parametrize("remainder", ["pad", "drop", "keep"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_check_agrees_with_a_real_run_and_runs_no_user_code(samples, remainder, drop_last):
    calls = []

    def build(rank):
        def part(count):
            pipe = samples.shuffle_shards().read_paged(["x"]).take(count)
            return pipe.map(lambda x: calls.append(x) or x + 2000 * count, field="x")

        pipe = sp.mix([part(1003), part(100)], [4, 1], until="all").with_seed(3)
        pipe = pipe.split_by_rank(remainder=remainder, mask="ok", rank=rank, world_size=7)
        return pipe.split_by_worker().shuffle(50).batch(16, drop_last=drop_last)

    report = build(0).check(world_size=7, num_workers=4)
    assert not calls
    epochs = [run(build(rank)) for rank in range(7)]
    seen = Counter(x for epoch in epochs for x in flat(epoch, "x"))
    assert report.steps == [len(epoch) for epoch in epochs]
    assert (report.repeated, report.dropped) == (seen.total() - len(seen), 2006 - len(seen))


def test_check_tells_good_mixing_from_poor(samples):
    good = samples.read_paged().shuffle(1003).batch(32).check()
    poor = samples.read_paged().shuffle(64).batch(32).check()
    assert 0.97 < good.mixing < 1.03 and "no problems" in str(good)
    assert poor.mixing < 0.4 and "poorly mixed" in str(poor)


def test_check_names_what_would_go_wrong(samples):
    report = str(samples.read_paged().filter(len).check(world_size=2, num_workers=2))
    assert all(fix in report for fix in ("split_by_rank", "split_by_worker"))
    uneven = samples.split_by_rank().read_paged().filter(len)
    assert "limit_epoch" in str(uneven.check(world_size=2))
    files = samples.split_by_rank().flat_map(str).limit_epoch(5).check(world_size=2)
    assert files.steps == [5, 5] and "after the reader" in str(files)


def test_check_follows_the_input_of_a_zip_that_ends():
    numbers = sp.from_iterable(range(10))
    report = sp.zip([numbers.take(3).repeat(), numbers]).check()
    assert (report.steps, report.samples, report.repeated, report.dropped) == ([10], 10, 0, 0)


def test_check_reports_the_error_of_user_code_with_its_sample():
    (problem,) = sp.from_iterable([1, 0]).map(lambda x: 1 / x).check().problems
    assert "ZeroDivisionError" in problem and "on item 1" in problem


def slow(item):
    time.sleep(0.005)
    return item


def test_profile_advises_only_what_is_not_done_and_keeps_the_items():
    numbers = sp.from_iterable(range(5))
    plain = numbers.map(slow).profile().advice
    assert "threads=" in plain and "workers" in plain
    assert "Nothing" in numbers.split_by_worker().map(slow, threads=2).profile().advice
    assert "workers" not in numbers.filter(slow).profile().advice
    assert "threads=" not in numbers.map(slow, seed_globals=True).profile().advice


def test_profile_names_our_form_of_a_slow_transform():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    transform = v2.Compose([v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), v2.ColorJitter(1)])
    images = sp.from_iterable([torch.zeros(3, 256, 256)] * 20)
    advice = images.map(lambda image: transform(image)).profile().advice
    forms = "sp.RandomResizedCrop for", "flip=True", "sp.augment.ColorJitter", "map_batches"
    assert all(form in advice for form in forms)
    assert "where()" in sp.from_iterable(range(5)).filter(lambda n: [slow(n)]).profile().advice
