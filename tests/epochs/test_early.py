"""A loader works ahead, into the next epoch too, and nobody can tell but by the time it saves."""

import gc
import multiprocessing
import pickle
import random
import sqlite3
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from support.chains import epoch_of, plain, run
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes._util import lookahead
from shardpipes.epochs import early
from shardpipes.extend import ArrayColumn, Dataset, FieldSpec, Files, Format, Spans
from shardpipes.stages.batch import Batches

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early")
    sp.write_paged({"n": np.arange(96)}, folder)
    shards = sp.list_shards(folder).shuffle_shards().split_by_rank().split_by_worker()
    return shards.read_paged().shuffle(50)


@pytest.fixture
def made(monkeypatch):
    """For each batch that was computed, whether the main thread did it."""
    threads, original = [], Batches.__iter__

    def watched(self):
        for batch in original(self):
            threads.append(threading.current_thread() is threading.main_thread())
            yield batch

    monkeypatch.setattr(Batches, "__iter__", watched)
    return threads


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def train(batches):
    return [time.sleep(0.002) or plain(batch) for batch in batches]


def with_guess(pipe):
    """A loader that has run two epochs, and computed the start of a third."""
    loader = pipe.loader()
    train(loader)
    batches = iter(loader)
    train(islice(batches, 2))
    until(lambda: pipe._early._guesses)
    train(batches)
    until(lambda: len(pipe._early._guesses[0][1]._ready) == 2)
    return loader


def test_a_thread_computes_while_the_caller_steps_and_the_state_follows_the_caller(samples, made):
    pipe = samples.batch(8)
    batches = iter(pipe.loader())
    first = train(islice(batches, 2))
    until(lambda: len(made) == 12)
    assert made == [True] * 2 + [False] * 10
    twin = samples.batch(8)
    twin.load_state_dict(pipe.state_dict())
    assert first + run(twin) == first + run(batches) == epoch_of(pipe, 0)
    assert not pipe._early._guesses  # a pipe that runs once does nothing more


def test_the_next_epoch_is_ready_and_counts_as_none(samples, made):
    loader = with_guess(pipe := samples.batch(8))
    assert len(made) == 26
    assert pipe._counter.upcoming().epoch == 2
    batches = iter(loader)
    first = plain(next(batches))
    assert not any(made[24:])
    assert [first, *train(batches)] == epoch_of(pipe, 2)
    assert train(islice(loader, 3)) == epoch_of(pipe, 3)[:3]
    assert train(loader) == epoch_of(pipe, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe, _: pipe.set_epoch(7),
        lambda pipe, _: pipe.set_epoch(2),
        lambda pipe, _: pipe.resume(2, 5),
        lambda pipe, _: pipe.restore(pipe.checkpoint(0, 3)),
        lambda pipe, _: pipe.load_state_dict(pipe.state_dict()),
        lambda pipe, _: next(iter(pipe)),
        lambda _, patch: [patch.setenv("RANK", "1"), patch.setenv("WORLD_SIZE", "2")],
    ],
)
def test_a_wrong_guess_is_thrown_away(samples, change, monkeypatch):
    loader, alone = with_guess(pipe := samples.batch(8)), samples.batch(8)
    run(alone), run(alone)
    change(pipe, monkeypatch), change(alone, monkeypatch)
    assert [train(loader), train(loader)] == [run(alone), run(alone)]


def test_an_error_comes_in_its_turn_and_that_of_a_guess_never(samples, monkeypatch):
    original, failing = Batches.__iter__, [False]

    def fail(self):
        for batch in original(self):
            if failing[0] and threading.current_thread() is not threading.main_thread():
                raise sp.DataError("an outage")
            yield batch

    monkeypatch.setattr(Batches, "__iter__", fail)
    loader = with_guess(pipe := samples.batch(8))
    expected, failing[0] = epoch_of(pipe, 2), True
    pipe._early._begin(pipe._chain, pipe._context(), pipe._counter.upcoming())
    until(lambda: pipe._early._guesses[0][1].error)
    batches = iter(loader)
    assert train(islice(batches, 2)) == expected[:2]
    until(lambda: any(each.error for each in lookahead._threaded.copy()))
    with pytest.raises(sp.DataError, match="an outage"):
        next(batches)


def test_a_format_of_the_users_is_read_only_on_the_callers_thread(tmp_path):
    threads = set()

    def open_bytes(shards):
        def locate(ids, keys):
            threads.add(threading.current_thread())
            return Spans(Files(shards), 0 * ids, ids, ids**0)

        return Dataset(shards, [0, 96], {"n": ArrayColumn(FieldSpec(np.dtype("u1"), ()), locate)})

    (tmp_path / "a.raw").write_bytes(bytes(96))
    pipe = sp.list_shards(tmp_path / "a.raw").read(Format("raw", [], None, open_bytes)).batch(8)
    for _ in range(3):
        train(pipe.loader())
    assert threads == {threading.main_thread()}


def test_a_function_runs_ahead_but_not_into_the_next_epoch(samples):
    threads, scale = [], [1]

    def scaled(n):
        threads.append(threading.current_thread())
        return n * scale[0], torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    loader = samples.map(scaled, field="n").batch(8).loader()
    for scale[0] in (1, 2, 3):
        with torch.no_grad(), torch.autocast("cpu"):
            batches = iter(loader)
            first = [time.sleep(0.002) or next(batches) for _ in range(3)]
            until(lambda: len(threads) == 96 * scale[0])
            values, grad, cast = map(
                torch.cat, zip(*(b["n"] for b in [*first, *batches]), strict=True)
            )
        assert sorted(values.tolist()) == list(range(0, 96 * scale[0], scale[0]))
        assert cast.all() and not grad.any()
    assert threads[-1] is not threading.main_thread()


@pytest.mark.parametrize("loop_draws", [False, True])
@pytest.mark.parametrize("draws_for", [range(96), [5, 50, 90]], ids=["all", "few"])
def test_running_ahead_keeps_the_random_numbers(samples, draws_for, loop_draws):
    def pipe():
        return samples.map(lambda n: random.random() if n in draws_for else 0.0, field="n").batch(4)

    expected, found, own = run(pipe()), [], []
    random.seed(0)
    for batch in pipe().loader():
        found.append(plain(batch))
        own += [random.random()] if loop_draws else []
        time.sleep(0.002)
    assert found == expected
    if len(draws_for) == 96:
        random.seed(0)
        assert own == [random.random() for _ in own]


def test_a_function_that_needs_its_thread_or_holds_a_model_stays_with_the_caller(samples):
    connection, model, threads = sqlite3.connect(":memory:"), torch.nn.Linear(1, 1), set()
    looked_up = samples.map(lambda n: connection.execute("select ?", [n]).fetchone()[0], field="n")
    assert train(looked_up.batch(8).loader()) == epoch_of(samples.batch(8), 0)
    connection.close()
    predicted = samples.map(lambda s: threads.add(threading.current_thread()) or model.in_features)
    train(predicted.loader())
    assert threads == {threading.main_thread()}


def test_a_deleted_pipe_leaves_no_thread(samples):
    before = set(threading.enumerate())
    loader = with_guess(samples.batch(8))
    assert run(pickle.loads(pickle.dumps(loader.dataset))) == epoch_of(loader.dataset, 2)
    del loader
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_forked_process_goes_on_without_the_thread(samples):
    loader = with_guess(pipe := samples.batch(8))
    expected, batches = epoch_of(pipe, 2) + epoch_of(pipe, 3), iter(loader)
    first = train(islice(batches, 1))

    def go_on():
        assert first + train(batches) + train(loader) == expected

    child = multiprocessing.get_context("fork").Process(target=go_on, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    go_on()


def test_persistent_workers_begin_the_next_epoch(samples, monkeypatch):
    used, take = multiprocessing.get_context("fork").Value("i"), early.EarlyStart._take

    def counted(*arguments):
        with used.get_lock():
            used.value += (guess := take(*arguments)) is not None
        return guess

    monkeypatch.setattr(early.EarlyStart, "_take", counted)
    pipe = samples.batch(8)
    loader = DataLoader(
        pipe, None, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    )
    assert [run(loader) for _ in range(3)] == [epoch_of(pipe, epoch) for epoch in range(3)]
    assert used.value == 2
    pipe.resume(3, 1)
    assert run(loader) == epoch_of(pipe, 3)[1:]
    assert used.value == 2


ENDS_IN_AN_EPOCH = """
import atexit, threading, time
atexit.register(lambda: print(threading.active_count()))  # runs after the package's own
import numpy as np
import shardpipes as sp
from shardpipes._util import background, lookahead

np.save("x.npy", np.arange(999))
batches = iter(sp.list_shards("x.npy").read_npy().batch(2).loader())
for _ in range(3):
    next(batches), time.sleep(0.01)
np.kept = batches, background, lookahead  # outlives the globals of these modules

def start_another_late():
    began.set()
    while not late.stopping:
        time.sleep(0.001)
    background.Thread(int)

began, late = threading.Event(), background.Thread(start_another_late)
late.wake(), began.wait()
"""


def test_the_interpreter_ends_quietly_and_with_no_thread_left(tmp_path):
    command = [sys.executable, "-c", ENDS_IN_AN_EPOCH]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
