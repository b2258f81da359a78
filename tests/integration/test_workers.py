"""Pipes in real DataLoader workers, and the memory that batches live in."""

import collections
import gc
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from support.chains import epoch_of, flat, run
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital|pin_memory)")
multiprocessing.set_forkserver_preload(["shardpipes"])


def chain(count=23):
    source = sp.from_iterable(range(count)).shuffle_shards().split_by_rank().split_by_worker()
    return source.random_map(lambda x, rng: x + rng.random()).shuffle(8).batch(4)


def stream():
    source = sp.from_iterable(range(40)).shuffle_shards().split_by_worker()
    return source.filter(lambda x: x % 2 or x < 9).shuffle(4).batch(3)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Batches of 64 KiB, large enough to come from reused memory. Row `n` is full of `n`."""
    folder = tmp_path_factory.mktemp("rows")
    data = np.arange(400, dtype=np.int32).repeat(4096).reshape(400, -1)
    sp.write_paged({"x": data, "n": np.arange(400)}, folder, shard_bytes=1 << 20)
    shards = sp.list_shards(folder).shuffle_shards().split_by_worker()
    return lambda: shards.read_paged().shuffle(100).batch(4)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_epochs_under_every_kind_of_worker(method, persistent):
    pipe = chain()
    loader = DataLoader(
        pipe,
        batch_size=None,
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=persistent,
        pin_memory=True,
    )
    assert run(loader) == epoch_of(chain(), 0)
    assert run(loader) == epoch_of(chain(), 1)
    if method != "fork" and not persistent:
        return  # each further epoch may import torch twice more
    assert run(islice(loader, 1)) == epoch_of(chain(), 2)[:1]
    assert run(loader) == epoch_of(chain(), 3)
    pipe.resume(7, 3)
    assert run(loader) == epoch_of(chain(), 7)[3:]
    assert run(pipe) == epoch_of(chain(), 8)
    pipe.set_epoch(5)
    assert run(loader) == run(loader) == epoch_of(chain(), 5)
    assert len(loader) == 6


def test_epochs_advance_when_torch_is_seeded_alike_every_time():
    loader = DataLoader(chain(), batch_size=None, num_workers=3)
    for epoch in range(0, 6, 2):
        torch.manual_seed(0)
        assert run(loader) == epoch_of(chain(), epoch)
        torch.manual_seed(0)
        iter(loader)


def _as_rank(pipe, results):
    results.put([run(pipe.loader(2)), run(pipe)])


def test_forked_ranks_do_not_share_a_counter():
    pipe, context = chain(), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [context.Process(target=_as_rank, args=(pipe, results)) for _ in range(2)]
    for rank in ranks:
        rank.start()
    assert [results.get() for _ in ranks] == [[epoch_of(chain(), 0), epoch_of(chain(), 1)]] * 2
    for rank in ranks:
        rank.join()
    assert run(pipe) == epoch_of(chain(), 0)


def test_the_loader_may_do_the_batching():
    pipe = sp.from_iterable(range(23)).shuffle(9).split_by_worker()
    assert sorted(flat(DataLoader(pipe, batch_size=4, num_workers=3))) == list(range(23))


def test_mistakes_in_workers_name_the_fix():
    with pytest.raises(sp.PipeError, match="Add split_by_worker"):
        run(DataLoader(sp.from_iterable(range(9)), num_workers=2))
    with pytest.raises(sp.PipeError, match=r"loader\(device="):
        run(DataLoader(chain().to_device("cpu"), num_workers=1))
    lock = threading.Lock()
    with pytest.raises(sp.PipeError, match="cannot be sent to another process"):
        run(chain().map(lambda _: lock).loader(1, multiprocessing_context="spawn"))


def test_an_error_or_a_death_in_a_worker_is_raised(rows):
    loader = chain().map(lambda batch: 1 // (len(batch) - 3)).loader(2)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="the batch that starts with item"):
            run(loader)

    def die(batch):
        return os.kill(os.getpid(), signal.SIGKILL) if 77 in batch["n"] else batch

    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(DataLoader(rows().map(die), batch_size=None, num_workers=2))


@pytest.mark.parametrize("build", [chain, stream])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_the_stateful_loader_resumes_at_every_step(build, workers, persistent):
    def make():
        options = {"num_workers": workers, "persistent_workers": persistent}
        return StatefulDataLoader(build(), batch_size=None, **options)

    loader = make()
    run(loader)
    batches, whole = iter(loader), []
    states = [loader.state_dict()]
    for batch in batches:
        whole += run([batch])
        states.append(loader.state_dict())
    finished, following = loader.state_dict(), run(loader)

    for step, state in enumerate(states):
        first, second = make(), make()
        first.load_state_dict(state)
        second.load_state_dict(first.state_dict())  # saved again before a batch was taken
        assert run(second) == whole[step:]
        assert run(second) == following
    loader = make()
    loader.load_state_dict(finished)
    assert run(loader) == following


def test_a_pipe_is_a_source_for_torchdata_nodes():
    first, second = (nodes.Loader(nodes.IterableWrapper(chain())) for _ in range(2))
    assert run(first) == epoch_of(chain(), 0)
    assert run(islice(first, 2)) == epoch_of(chain(), 1)[:2]
    second.load_state_dict(first.state_dict())
    assert run(second) == epoch_of(chain(), 1)[2:]
    assert run(second) == epoch_of(chain(), 2)


def test_the_parent_does_not_guess_its_workers_progress():
    pipe = chain()
    run(pipe.loader(1))
    with pytest.raises(sp.PipeError, match=r"pipe\.checkpoint"):
        pipe.state_dict()
    pipe.load_state_dict(chain().state_dict())
    with pytest.raises(sp.PipeError, match="loaded into the pipe"):
        run(pipe.loader(2))


def test_train_and_validation_read_the_same_files_at_once(rows):
    def epochs(pipe):
        loader = DataLoader(pipe, batch_size=None, num_workers=2)
        return [flat(loader, "n") for _ in range(3)]

    expected = [flat(epoch_of(rows().map(lambda b: b["n"]), epoch)) for epoch in range(3)]
    train, validation = rows().loader(2), rows()
    for epoch in range(3):
        pairs = list(zip(train, validation, strict=True))
        assert [flat(side, "n") for side in zip(*pairs, strict=True)] == [expected[epoch]] * 2
    with ThreadPoolExecutor(2) as pool:
        in_process = pool.map(lambda pipe: [flat(pipe, "n") for _ in range(3)], [rows(), rows()])
        assert list(in_process) == [expected] * 2
    assert epochs(rows()) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_overwrites_a_batch_while_any_view_of_it_lives(rows, workers):
    views = [lambda x: x, lambda x: x[1:, 5], lambda x: x.numpy()[:, ::7], np.from_dlpack, None]
    kept, descriptors = [], psutil.Process().num_fds()
    for _ in range(3):
        for step, batch in enumerate(DataLoader(rows(), batch_size=None, num_workers=workers)):
            if view := views[step % len(views)]:
                kept.append((view(batch["x"]), view(batch["x"].clone())))
    gc.collect()
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert psutil.Process().num_fds() < descriptors + 10


@pytest.mark.parametrize("workers", [0, 2])
def test_memory_is_reused_once_it_is_free(rows, workers):
    places = []
    for batch in rows().repeat(20).loader(workers):
        assert (batch["x"] == batch["n"][:, None]).all()
        places.append(batch["x"].data_ptr())
    assert len(set(places)) < len(places) / 2


@pytest.mark.parametrize("workers", [0, 2])
def test_batch_memory_starts_on_a_page(rows, workers):
    assert {batch["x"].data_ptr() % 4096 for batch in rows().loader(workers)} == {0}


def test_memory_is_reused_however_many_batches_are_in_flight(rows):
    latest, places = collections.deque(maxlen=60), set()
    for batch in rows().repeat(20).loader(1):
        latest.append(batch)
        places.add(batch["x"].untyped_storage().data_ptr())
    assert len(places) < 500  # of 2,000


def test_a_forked_child_keeps_its_view_of_a_batch(rows):
    def look_later(batch):
        go.wait()
        sys.exit(0 if (batch["x"] == batch["n"][:, None]).all() else 1)

    fork = multiprocessing.get_context("fork")
    go, batches = fork.Event(), iter(rows().map(dict).repeat(3).loader(1))
    child = fork.Process(target=look_later, args=(next(batches),))
    child.start()
    assert sum(1 for _ in batches) == 299
    go.set()
    child.join()
    assert child.exitcode == 0


def test_any_tensor_crosses_from_a_worker_unchanged():
    big = torch.arange(120_000).reshape(30, 40, 100)
    tensors = [
        *(big, big.permute(2, 0, 1), big[::2, :, 3:], big[0, 0, ::3], big[0, :2].T, big[0, 0, 0]),
        *(big[:0], big.bfloat16(), big > 5, big[0, 0].expand(500, 100), (big * 1j).conj()),
    ]
    pipe = sp.from_iterable(range(len(tensors))).map(lambda n: tensors[n])
    for sent, received in zip(tensors, pipe.loader(1), strict=True):
        assert received.dtype == sent.dtype and torch.equal(received, sent)


def test_bfloat16_samples_pass_through_a_stock_loader(tmp_path):
    sp.write_paged([{"x": torch.full((2,), n, dtype=torch.bfloat16)} for n in range(3)], tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged()
    for batch_size in (None, 1):
        values = [sample["x"] for sample in DataLoader(pipe, batch_size=batch_size)]
        assert [(x.dtype, x.sum()) for x in values] == [(torch.bfloat16, 2 * n) for n in range(3)]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, True), (1, False)])
def test_memory_threads_and_descriptors_stay_flat_over_200_epochs(rows, workers, persistent):
    pipe = rows().map(dict, threads=2).prefetch(2).limit_epoch(6)
    loader = DataLoader(pipe, batch_size=None, num_workers=workers, persistent_workers=persistent)

    def usage_after(epochs):
        for epoch in range(epochs):
            assert len(list(islice(loader, 2 if epoch % 2 else 6))) in (2, 6)
        gc.collect()
        processes = [
            psutil.Process(),
            *(psutil.Process(w.pid) for w in multiprocessing.active_children()),
        ]
        return np.sum([[p.memory_info().rss, p.num_threads(), p.num_fds()] for p in processes], 0)

    early = usage_after(40)
    memory, threads, descriptors = usage_after(160) - early
    assert memory < 8 << 20 and threads <= 8 and descriptors <= 8
