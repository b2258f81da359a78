"""What a checkpoint refuses, what a derived pipe keeps, and many changes of layout."""

import io
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support.chains import epoch_of, flat, run
from support.peer_writers import make_tar
from torch.utils.data import Subset, TensorDataset

import shardpipes as sp

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoint-v2.json"
NUMBERS = sp.from_iterable(range(40))


def at_least(x, least, rank=0, folder=""):
    return x >= least


@dataclass(frozen=True)
class AtLeast:
    least: int

    def __call__(self, x):
        return x >= self.least


def closure(least):
    return lambda x: x >= least


@pytest.mark.parametrize(
    "build",
    [
        lambda n: NUMBERS.filter(partial(at_least, least=n)),
        lambda n: NUMBERS.map(partial(at_least, n)),
        lambda n: NUMBERS.filter(AtLeast(n)),
        lambda n: NUMBERS.filter(closure(n)),
        lambda n: sp.from_iterable([{"x": 1}]).decode({"x": partial(at_least, least=n)}),
        lambda n: sp.from_iterable([0] * 999 + [n] + [0] * 999),
        lambda n: sp.from_iterable(Subset(range(9), [1, n])),
        lambda n: sp.from_iterable(TensorDataset(torch.full((4, 2), n))),
    ],
)
def test_other_arguments_and_other_data_are_refused(build):
    state = json.loads(json.dumps(build(2).checkpoint(0, 1)))
    build(2).restore(state)
    with pytest.raises(sp.UsageError, match=r"other arguments: .* differs in (least|x|data)"):
        build(3).restore(state)
    with pytest.raises(sp.UsageError, match="other arguments"):
        build(3).load_state_dict(build(2).state_dict())


def test_other_files_of_one_name_and_size_are_refused(tmp_path):
    for name in "ab":
        sp.write_paged([{"x": name}] * 4, tmp_path / name / "paged")
        make_tar(tmp_path / name / "0.tar", [(f"{name}.txt", b"text")])
    for build in [
        lambda folder: sp.from_iterable(sp.open_dataset(folder / "paged")),
        lambda folder: sp.from_iterable(Subset(sp.open_dataset(folder / "paged"), [0])),
        lambda folder: sp.list_shards(folder / "0.tar").read_tar(index=False),
    ]:
        state = build(tmp_path / "a").checkpoint(0, 1)
        build(tmp_path / "a").restore(state)
        with pytest.raises(sp.UsageError, match="other data"):
            build(tmp_path / "b").restore(state)


class Files:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return np.ravel(self.names)[index]


@pytest.mark.parametrize(
    "hold", [list, np.array, pd.Series, pd.DataFrame, lambda x: pa.table({"x": x})]
)
@pytest.mark.parametrize("wrap", [lambda files: files, lambda files: Subset(files, [0, 1])])
def test_a_dataset_with_its_files_in_another_order_is_refused(hold, wrap):
    def build(folder, step):
        return sp.from_iterable(
            wrap(Files(hold([f"/{folder}/{n}.jpg" for n in range(99)][::step])))
        )

    state = build("here", 1).checkpoint(0, 1)
    build("there", 1).restore(state)
    with pytest.raises(sp.UsageError, match="differs in its 'names'"):
        build("here", -1).restore(state)


@pytest.mark.filterwarnings("error")
def test_ranks_folders_and_what_a_function_has_collected_may_differ():
    def build(rank):
        seen = set()
        keep = partial(at_least, least=2, rank=rank, folder=f"/scratch/{rank}/data")
        return NUMBERS.filter(keep).filter(lambda x: not seen.add(x))

    first, second = build(0), build(1)
    run(first)
    second.restore(first.checkpoint(0, 5))
    assert run(second) == list(range(7, 40))


@pytest.mark.filterwarnings("error")
def test_a_cache_that_a_partial_has_filled_is_not_refused():
    def build(cache):
        return NUMBERS.map(partial(lambda x, cache: cache.setdefault(x, x), cache=cache))

    run(build(filled := {}))
    (pipe := build({})).restore(build(filled).checkpoint(1, 38))
    assert run(pipe) == [38, 39]


class OpensLazily:
    def __init__(self, scale):
        self.scale, self.file, self.reads = scale, None, 0

    def __len__(self):
        return 9

    @property
    def opened(self):
        self.file = self.file or io.BytesIO(bytes(range(9)))
        return self.file

    def __getitem__(self, index):
        self.reads += 1
        return self.opened.getvalue()[index] * self.scale


@pytest.mark.filterwarnings("error")
def test_what_code_assigns_as_it_runs_may_differ():
    def parts(scale):
        calls = 0

        def count(x):
            nonlocal calls
            calls += 1
            return x

        return OpensLazily(scale), count

    def build(dataset, count):
        return sp.from_iterable(dataset).map(count)

    used = parts(2)
    run(build(*used))
    state = build(*used).checkpoint(1, 7)
    (pipe := build(*parts(2))).restore(state)
    assert run(pipe) == [14, 16]


def golden_chain():
    arrays = [{"x": np.arange(n, n + 3), "name": f"a/{n}", "tags": {"b", "c"}} for n in range(9)]
    return (
        sp.from_iterable(Subset(arrays, [8, 1, 2, 5]))
        .map(lambda sample: int(sample["x"][0]))
        .filter(partial(at_least, least=2))
        .filter(closure(1.5))
        .filter(AtLeast(0))
    )


@pytest.mark.filterwarnings("error")
def test_a_stored_checkpoint_of_version_2_restores():
    pipe = golden_chain()
    pipe.restore(json.loads(GOLDEN.read_text()))
    assert run(pipe) == [2, 5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "derive",
    [
        lambda pipe: pipe.prefetch(2),
        lambda pipe: pipe.map(torch.clone).split_by_worker().to_device("cpu"),
        sp.from_iterable,
    ],
)
def test_a_later_stage_keeps_a_restored_position(derive):
    pipe = NUMBERS.shuffle(40).batch(4)
    pipe.restore(NUMBERS.shuffle(40).batch(2).checkpoint(3, 6))
    derived = derive(pipe)
    assert [run(derived), run(derived)] == [
        epoch_of(NUMBERS.shuffle(40).batch(4), 3)[3:],
        epoch_of(pipe, 4),
    ]


@pytest.mark.filterwarnings("error")
def test_any_later_stage_starts_from_a_pinned_epoch(tmp_path):
    sp.write_paged({"x": np.arange(99)}, tmp_path)
    for source, derive in [
        (NUMBERS.shuffle(40), lambda pipe: pipe.batch(4)),
        (NUMBERS.shuffle(40), lambda pipe: sp.concat([NUMBERS, pipe])),
        (sp.list_shards(tmp_path).shuffle_shards(), lambda pipe: pipe.read_paged()),
    ]:
        expected = [epoch_of(derive(source), epoch) for epoch in (5, 6)]
        source.set_epoch(5)
        derived = derive(source)
        assert [run(derived), run(derived)] == expected


@pytest.mark.parametrize("derive", [lambda pipe: pipe.batch(4), lambda pipe: sp.mix([pipe])])
def test_a_later_stage_that_counts_other_steps_is_refused(derive):
    pipe = NUMBERS.shuffle(40)
    pipe.resume(2, 7)
    with pytest.raises(sp.UsageError, match="on the finished chain"):
        derive(pipe)


@pytest.mark.parametrize("times", [None, 2])
def test_many_changes_of_layout_in_one_pass_cost_the_sum_of_their_ranks(times):
    plans = []

    class Numbers(list):
        def __len__(self):  # which each plan of the chain asks for
            plans.append(1)
            return 700

    def build(rank, world):
        pipe = sp.from_iterable(Numbers(range(700))).shuffle_shards()
        pipe = pipe.split_by_rank(remainder="keep", rank=rank, world_size=world).shuffle(50)
        return (pipe.repeat(times) if times else pipe).batch(2)

    seen, state, step = [], None, 0
    for world, steps in [*[(7, 2), (5, 3), (6, 1)] * 3, (4, None)]:
        for rank in range(world):
            pipe = build(rank, world)
            if state:
                pipe.restore(state)
            plans.clear()
            seen += flat(run(pipe)[:steps])
            assert len(plans) <= 8
        step += steps or 0
        state = pipe.checkpoint(0, step)
    assert sorted(seen) == sorted([*range(700)] * (times or 1))


def test_odd_values_in_a_function_do_not_stop_a_chain():
    cycle = []
    cycle.append(cycle)
    odd = [
        torch.eye(2).to_sparse(),
        torch.empty(3, device="meta"),
        10**5000,
        cycle,
        np.array([len]),
    ]
    pipe = NUMBERS.map(partial(at_least, least=1, folder=odd))
    pipe.restore(pipe.checkpoint(0, 38))
    assert run(pipe) == [True, True]
