"""A loader works ahead, into the next epoch too, and nobody can tell but by the time it saves."""

import gc
import multiprocessing
import pickle
import random
import sqlite3
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from support.chains import epoch_of, plain, run
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.extend import ArrayColumn, Dataset, FieldSpec, Files, Format, Spans

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early")
    sp.write_paged({"n": np.arange(96)}, folder)
    shards = sp.list_shards(folder).shuffle_shards().split_by_rank().split_by_worker()
    return shards.read_paged().shuffle(50)


def on_each_batch(monkeypatch, fn):
    """Call `fn` as a batch of 8 becomes a tensor. In the chain, it would count as a user's code."""
    convert = torch.from_numpy

    def watched(array):
        if array.shape == (8,) and array.dtype == np.int64:
            fn()
        return convert(array)

    monkeypatch.setattr(torch, "from_numpy", watched)


def is_main_thread():
    return threading.current_thread() is threading.main_thread()


@pytest.fixture
def made(monkeypatch):
    """For each batch that was computed, whether the main thread did it."""
    threads = []
    on_each_batch(monkeypatch, lambda: threads.append(is_main_thread()))
    return threads


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def train(batches):
    return [time.sleep(0.002) or plain(batch) for batch in batches]


def with_guess(pipe, made):
    """A loader that has run two epochs of 12 batches, and computed the start of a third."""
    loader = pipe.loader()
    train(loader)
    batches = iter(loader)
    train(islice(batches, 2))
    until(lambda: len(made) > 24)
    train(batches)
    until(lambda: len(made) == 26)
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
    assert made.count(False) == 10  # a pipe that runs once does nothing more


def test_the_next_epoch_is_ready_and_counts_as_none(samples, made):
    loader = with_guess(pipe := samples.batch(8), made)
    assert len(made) == 26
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
def test_a_wrong_guess_is_thrown_away(samples, made, change, monkeypatch):
    loader, alone = with_guess(pipe := samples.batch(8), made), samples.batch(8)
    run(alone), run(alone)
    change(pipe, monkeypatch), change(alone, monkeypatch)
    assert [train(loader), train(loader)] == [run(alone), run(alone)]


def test_an_error_comes_in_its_turn_and_that_of_a_guess_never(samples, monkeypatch):
    loader, made, failures = (pipe := samples.batch(8)).loader(), [], []
    expected = [epoch_of(pipe, epoch) for epoch in range(3)]

    def fail_on_threads_after_two_epochs():
        made.append(1)
        if len(made) > 24 and not is_main_thread():
            failures.append(1)
            raise sp.DataError("an outage")

    def wait_for(count):
        until(lambda: len(failures) == count)
        time.sleep(0.1)  # for the error to reach the loader

    on_each_batch(monkeypatch, fail_on_threads_after_two_epochs)
    assert train(loader) == expected[0]
    first = train(islice(batches := iter(loader), 2))
    wait_for(1)
    assert first + train(batches) == expected[1]
    batches = iter(loader)
    assert train(islice(batches, 2)) == expected[2][:2]
    wait_for(2)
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


def test_a_deleted_pipe_leaves_no_thread(samples, made):
    before = set(threading.enumerate())
    loader = with_guess(samples.batch(8), made)
    assert run(pickle.loads(pickle.dumps(loader.dataset))) == epoch_of(loader.dataset, 2)
    del loader
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_forked_process_goes_on_without_the_thread(samples, made):
    loader = with_guess(pipe := samples.batch(8), made)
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
    made, pipe = multiprocessing.get_context("fork").Value("i"), samples.batch(8)
    expected = [epoch_of(pipe, epoch) for epoch in range(4)]

    def count():
        with made.get_lock():
            made.value += torch.utils.data.get_worker_info() is not None

    def assert_made(total):
        until(lambda: made.value >= total)
        assert made.value == total

    on_each_batch(monkeypatch, count)
    loader = DataLoader(
        pipe, None, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    )
    # From the second epoch on, each worker makes two batches of the next.
    for epoch, total in enumerate([12, 24 + 4, 36 + 4]):
        assert run(loader) == expected[epoch]
        assert_made(total)
    pipe.resume(3, 1)
    assert run(loader) == expected[3][1:]
    assert_made(40 + 11 + 4)
