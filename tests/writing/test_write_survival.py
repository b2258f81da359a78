"""Workers, parts, kills, full disks, overwriting, appending and rival writers."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.paged import (
    MANIFEST,
    UNFINISHED,
    contents,
    flip,
    plain,
    read,
    sample,
    samples,
    shard_paths,
)

import shardpipes as sp
from shardpipes import DataError, PipeError, UsageError
from shardpipes.writing import info, verify, write_paged

FORK = multiprocessing.get_context("fork")
ITEMS = samples(200)
OLD = samples(70, first=1000)
write = partial(write_paged, shard_bytes=42_000)


class Faulty:
    """ITEMS, but reading sample `at` calls `fault`. Most tests choose one that the probe skips."""

    def __init__(self, at=None, fault=None):
        self.at, self.fault, self.seen = at, fault, set()

    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        self.seen.add(index)
        if index == self.at:
            self.fault()
        return ITEMS[index]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt(folder, **options):
    with pytest.raises(DataError, match="sample 152: ZeroDivisionError"):
        write(Faulty(152, lambda: 1 / 0), folder, **options)


def exit_code(fn, *args, **options):
    process = FORK.Process(target=fn, args=args, kwargs=options)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert write(ITEMS, folder).shards == 4
    return contents(folder)


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_give_the_same_bytes(tmp_path, unbroken, workers):
    write(ITEMS, tmp_path / "list", workers=workers)
    assert contents(tmp_path / "list") == unbroken
    write(iter(ITEMS), tmp_path / "alone")
    write(iter(ITEMS), tmp_path / "together", workers=workers)
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


def test_workers_share_a_single_shard(tmp_path):
    written = write_paged(ITEMS, tmp_path, encode={"label": lambda _: os.getpid()}, workers=2)
    pids = {item["label"] for item in read(tmp_path)}
    assert written.shards == 1 and len(pids) == 2 and os.getpid() not in pids


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_take_lambdas(tmp_path, monkeypatch, method):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)
    for workers in (0, 2):
        write(ITEMS, tmp_path / str(workers), encode={"label": lambda n: -n}, workers=workers)
    assert contents(tmp_path / "0") == contents(tmp_path / "2")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_write_goes_on_from_its_shards(tmp_path, unbroken, workers):
    interrupt(tmp_path, workers=workers)
    assert not info(tmp_path)["finished"] and info(tmp_path)["shards"] >= 2
    for source in (tmp_path, tmp_path / "*.pages"):
        with pytest.raises(DataError, match=r"unfinished.*again"):
            read(source)
    again = Faulty()
    write(again, tmp_path)
    assert contents(tmp_path) == unbroken
    assert len(again.seen & set(range(100))) < 40  # only the probe, and the ends of shards


def test_a_stream_goes_on_too(tmp_path):
    with pytest.raises(DataError, match="sample 152: ZeroDivisionError"):
        write(iter(Faulty(152, lambda: 1 / 0)), tmp_path / "a", workers=2)
    kept = {path: path.stat().st_ino for path in shard_paths(tmp_path / "a")}
    for other in (ITEMS[:70], ITEMS[:64] + OLD * 2):
        with pytest.raises(UsageError, match="unfinished write with"):
            write(iter(other), tmp_path / "a")
    write(iter(ITEMS), tmp_path / "a")
    write(iter(ITEMS), tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert kept and all(path.stat().st_ino == inode for path, inode in kept.items())


def test_a_damaged_shard_is_written_again(tmp_path, unbroken):
    interrupt(tmp_path)
    os.truncate(shard_paths(tmp_path)[0], 5000)
    write(ITEMS, tmp_path)
    assert contents(tmp_path) == unbroken


def test_a_dead_worker_names_its_sample(tmp_path, unbroken):
    with pytest.raises(PipeError, match=r"died at sample 152 \(Killed"):
        write(Faulty(152, die), tmp_path, workers=2)
    write(ITEMS, tmp_path, workers=1)
    assert contents(tmp_path) == unbroken and not multiprocessing.active_children()


@pytest.mark.parametrize("at", [0, 123])
def test_a_death_among_the_first_samples_examined_spares_the_caller(tmp_path, at):
    with pytest.raises(PipeError, match=rf"died at sample {at} \(exit code 3"):
        write(Faulty(at, lambda: os._exit(3)), tmp_path, workers=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_fails_just_after_the_probe_is_not_cut_short(tmp_path, workers):
    large = ({"x": np.zeros(17 << 20, np.uint8), "y": 1 // (4 - n)} for n in range(9))
    with pytest.raises(DataError, match="sample 4: ZeroDivisionError"):
        write_paged(large, tmp_path, workers=workers)


def write_until(step, folder, **options):
    """Write, but die just before the `step`-th change to the folder."""
    steps = itertools.count()
    changes = ("os.link", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "open")

    def hook(event, args):
        reading = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
        if event in changes and not reading and next(steps) == step:
            die()

    sys.addaudithook(hook)
    write_paged(ITEMS, folder, shard_bytes=100_000, **options)


@pytest.mark.parametrize("mode", ["new", "overwrite", "append"])
def test_a_kill_at_any_step_loses_nothing(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a killed process needs none
    options = {} if mode == "new" else {mode: True}
    states = [OLD, OLD + ITEMS] if mode == "append" else [OLD, ITEMS]

    def prepare(name):
        if mode != "new":
            write(OLD, tmp_path / name)
        return tmp_path / name

    write_paged(ITEMS, prepare("whole"), shard_bytes=100_000, **options)
    for step in itertools.count():
        folder = prepare(str(step))
        if exit_code(write_until, step, folder, **options) == 0:
            break
        if mode != "new" or (folder / MANIFEST).exists():
            assert plain(read(folder)) in map(plain, states)
        write_paged(ITEMS, folder, shard_bytes=100_000, **options)
        assert contents(folder) == contents(tmp_path / "whole"), step
    assert step > 15


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_writer(tmp_path, unbroken, number):
    def writer():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        pid = os.getpid()
        write(Faulty(152, lambda: os.kill(pid, number)), tmp_path, workers=2)

    held, holder = os.pipe()
    assert exit_code(writer) != 0
    os.close(holder)
    assert os.read(held, 1) == b""  # returns once no descendant is left
    os.close(held)
    write(ITEMS, tmp_path, workers=3)
    assert contents(tmp_path) == unbroken


def test_a_full_disk(tmp_path, unbroken):
    def cramped():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        with pytest.raises(OSError, match="repeat the call") as caught:
            write(ITEMS, tmp_path)
        assert caught.value.errno == errno.EFBIG

    assert exit_code(cramped) == 0 and not list(tmp_path.rglob("*.tmp"))
    write(ITEMS, tmp_path)
    assert contents(tmp_path) == unbroken


def test_other_input_or_options_are_refused(tmp_path):
    interrupt(tmp_path)
    before = contents(tmp_path)
    last_of_shard = len(open_paged_alone(shard_paths(tmp_path)[0], tmp_path)) - 1
    edited = [item | {"label": -1} if n == last_of_shard else item for n, item in enumerate(ITEMS)]
    for source, options in [
        (ITEMS[:-1], {}),
        (ITEMS[::-1], {}),
        (edited, {}),
        (ITEMS, {"shard_bytes": 50_000}),
        (ITEMS, {"encode": {"name": str.upper}}),
    ]:
        with pytest.raises(UsageError, match=r"unfinished write with.*overwrite=True"):
            write(source, tmp_path, **options)
    assert contents(tmp_path) == before
    write(OLD, tmp_path, overwrite=True)
    assert plain(read(tmp_path)) == plain(OLD) and len(contents(tmp_path)) == 3


def open_paged_alone(path, folder):
    copy = folder.parent / f"{folder.name}-alone.pages"
    copy.write_bytes(path.read_bytes())
    return sp.list_shards(copy).read_paged()


def test_one_changed_array_element_is_noticed(tmp_path):
    x = np.arange(50_000)
    write({"x": x}, tmp_path, part=(0, 2))
    x[777] = 0
    with pytest.raises(UsageError, match="other input"):
        write({"x": x}, tmp_path, part=(1, 2))


def test_overwrite(tmp_path):
    write(OLD, tmp_path)
    theirs = {"notes.txt": b"mine", "backup.pages": b"mine", ".hidden.tmp": b"mine"}
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    before = contents(tmp_path)
    for source in (OLD, ITEMS):
        with pytest.raises(UsageError, match="overwrite=True"):
            write(source, tmp_path)
    interrupt(tmp_path, overwrite=True)
    assert before.items() <= contents(tmp_path).items() and plain(read(tmp_path)) == plain(OLD)
    assert info(tmp_path)["finished"] and info(tmp_path)["writing"]
    write(ITEMS, tmp_path, overwrite=True)
    assert plain(read(tmp_path)) == plain(ITEMS)
    assert theirs.items() <= contents(tmp_path).items() and len(contents(tmp_path)) == 8


def test_overwrite_never_keeps_old_shards(tmp_path):
    write(ITEMS, tmp_path)
    edited = [item | {"label": -1} if n == 102 else item for n, item in enumerate(ITEMS)]
    write(edited, tmp_path, overwrite=True)
    assert read(tmp_path)[102]["label"] == -1


def test_a_lost_or_damaged_manifest_still_protects(tmp_path):
    write(OLD, tmp_path)
    flip(tmp_path / MANIFEST, 100)
    with pytest.raises(UsageError, match="already holds"):
        write(ITEMS, tmp_path)
    write(OLD, tmp_path, overwrite=True)
    (tmp_path / MANIFEST).unlink()
    for options in ({}, {"append": True}):
        with pytest.raises(UsageError, match="shardpipes repair"):
            write(ITEMS, tmp_path, **options)


def test_append(tmp_path):
    write(OLD, tmp_path, append=True)
    with pytest.raises(DataError, match="sample 0: field 'label'"):
        write([sample(0) | {"label": "cat"}], tmp_path, append=True)
    interrupt(tmp_path, append=True)
    (tmp_path / UNFINISHED).unlink()
    assert write(OLD, tmp_path, append=True).samples == 140
    write(ITEMS, tmp_path, append=True, workers=2)
    assert plain(read(tmp_path)) == plain(read(tmp_path / "*.pages")) == plain(OLD + OLD + ITEMS)


@pytest.mark.parametrize("make", [list, iter])
def test_parts_in_any_order(tmp_path, make):
    write(make(ITEMS), tmp_path / "whole")
    ends = [write(make(ITEMS), tmp_path / "parts", part=(n, 6)) for n in (2, 0, 0, 3, 1, 5, 2)]
    assert [end.finished for end in ends] == [False] * 4 + [True, False, True]
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


@pytest.mark.parametrize("step", ["mkdir", "glob"])
def test_a_twin_that_is_still_tidying_has_finished(tmp_path, unbroken, monkeypatch, step):
    original = getattr(type(tmp_path), step)

    def overtaken(folder, *arguments, **options):
        if folder.name != ".paged-scratch":
            return original(folder, *arguments, **options)
        monkeypatch.undo()
        plan = (tmp_path / UNFINISHED).read_bytes()
        write(ITEMS, tmp_path)
        (tmp_path / UNFINISHED).write_bytes(plan)  # it is deleted after the scratch folder
        raise FileNotFoundError(folder)

    monkeypatch.setattr(type(tmp_path), step, overtaken)
    assert write(ITEMS, tmp_path).finished
    (tmp_path / UNFINISHED).unlink()
    assert contents(tmp_path) == unbroken


@pytest.mark.parametrize("parts", [[(0, 1)] * 3, [(0, 3), (1, 3), (2, 3)]])
def test_writers_at_the_same_time(tmp_path, unbroken, parts):
    for round_ in range(4):
        folder, barrier = tmp_path / str(round_), FORK.Barrier(3)

        def writer(part, folder=folder, barrier=barrier):
            barrier.wait()
            write(ITEMS, folder, part=part)

        writers = [FORK.Process(target=writer, args=(part,)) for part in parts]
        for process in writers:
            process.start()
        for process in writers:
            process.join()
        assert [process.exitcode for process in writers] == [0] * 3
        assert contents(folder) == unbroken


def test_a_writer_that_is_displaced_stops(tmp_path):
    rival = Faulty(152, lambda: write(OLD, tmp_path, overwrite=True))
    with pytest.raises(PipeError, match="another writer has taken over"):
        write(rival, tmp_path)
    assert plain(read(tmp_path)) == plain(OLD) and verify(tmp_path)["ok"]
    assert len(contents(tmp_path)) == 3


@pytest.mark.parametrize(
    "make", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=FORK)]
)
def test_executors(tmp_path, unbroken, make):
    with make(2) as executor:
        write(ITEMS, tmp_path / "a", executor=executor)
        interrupt(tmp_path / "b", executor=executor)
        with pytest.raises(UsageError, match="part="):
            write(iter(ITEMS), tmp_path / "c", executor=executor)
    write(ITEMS, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == unbroken


def test_a_dead_executor_names_its_samples(tmp_path):
    with (
        ProcessPoolExecutor(1, FORK) as executor,
        pytest.raises(PipeError, match=r"samples \d+ to"),
    ):
        write(Faulty(152, die), tmp_path, executor=executor)


@pytest.mark.slow
def test_a_dask_cluster(tmp_path, unbroken):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        write(ITEMS, tmp_path, executor=client.get_executor())
    assert contents(tmp_path) == unbroken


@pytest.mark.slow
def test_torchrun(tmp_path, unbroken):
    script = tmp_path / "convert.py"
    script.write_text(
        f"import sys; sys.path[:0] = {sys.path!r}\n"
        "from support.paged import samples\n"
        "from shardpipes.writing import write_paged\n"
        "write_paged(samples(200), sys.argv[1], shard_bytes=42_000, part='rank')\n"
    )
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1"]
    subprocess.run([*command, script, tmp_path / "out"], check=True)
    assert contents(tmp_path / "out") == unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_memory_does_not_grow_with_the_data(tmp_path, workers):
    class Large:
        def __len__(self):
            return 2000

        def __getitem__(self, index):
            time.sleep(0.3 * (index == 102))  # the other worker must not run far ahead
            return {"a": np.zeros(25_000, np.uint8), "b": bytes(25_000)}

    tracemalloc.start()
    try:
        written = write_paged(Large(), tmp_path, workers=workers)
        assert tracemalloc.get_traced_memory()[1] < 25e6 < 100e6 < written.size
    finally:
        tracemalloc.stop()
