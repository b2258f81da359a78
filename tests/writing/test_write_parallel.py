"""The maps of a stream run on the writer's workers, and give the same bytes."""

import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch
from support.paged import contents, read

import shardpipes as sp


def lines(count):
    sample = {"n": np.zeros(1, np.int64)}
    for sample["n"][0] in range(count):  # one buffer, refilled
        yield sample


def noisy(sample, rng):
    x = torch.full((3,), rng.random() + float(sample.get("x", [0])[0]))
    return {**sample, "n": sample["n"].copy(), "x": x}


NUMBERS = sp.from_iterable([{"n": np.array([n])} for n in range(300)])
CHAINS = {
    "last": lambda fn: (
        sp.from_iterable([300]).flat_map(lines).random_map(noisy).map(fn).random_map(noisy)
    ),
    "apart": lambda fn: (
        sp.from_iterable([300])
        .flat_map(lines)
        .random_map(noisy)
        .filter(lambda s: s["n"][0] % 3)
        .random_map(noisy)
        .map(fn)
        .shuffle(40)
        .with_seed(5)
    ),
    "indexed": lambda fn: NUMBERS.map(fn).random_map(noisy).shuffle(50).filter(len).repeat(2),
    "batches": lambda fn: NUMBERS.filter(len).batch(7).map(fn).unbatch().take(250),
    "mix": lambda fn: sp.concat([NUMBERS.map(fn), NUMBERS.filter(len).map(fn)]),
}


@pytest.mark.filterwarnings("error:map")
@pytest.mark.parametrize("name", CHAINS)
def test_maps_run_on_all_workers_with_the_same_bytes(tmp_path, name):
    def mark(sample):
        (tmp_path / f"pid{os.getpid()}").touch()
        return {**sample, "double": sample["n"] * 2}

    sp.write_paged(CHAINS[name](mark), tmp_path / "2", workers=2, shard_bytes=2000)
    pids = {path.name for path in tmp_path.glob("pid*")}
    assert len(pids) >= 2 and f"pid{os.getpid()}" not in pids
    assert not multiprocessing.active_children()
    sp.write_paged(CHAINS[name](mark), tmp_path / "0", shard_bytes=2000)
    assert contents(tmp_path / "0") == contents(tmp_path / "2")


@pytest.mark.filterwarnings("error:map")
def test_spawned_workers_need_no_picklable_source(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    lock = threading.Lock()
    pipe = (
        sp.from_iterable([20])
        .flat_map(lambda n: lock and lines(n))
        .map(lambda sample: {"pid": os.getpid()})
    )
    sp.write_paged(pipe, tmp_path, workers=1)
    pids = {sample["pid"] for sample in read(tmp_path)}
    assert len(pids) == 1 and os.getpid() not in pids


@pytest.mark.filterwarnings("error:map")
def test_tensors_reach_workers_as_they_are(tmp_path):
    def facts(tensor):
        return {
            "values": str(tensor.tolist()),
            "dtype": str(tensor.dtype),
            "shape": str(tensor.shape),
        }

    def describe(sample):
        held, stride = sample["x"].untyped_storage().nbytes(), str(sample["x"].stride())
        return {**facts(sample["x"]), "held": held, "stride": stride, "pid": os.getpid()}

    image = torch.arange(24.0).reshape(2, 4, 3).permute(2, 0, 1)
    tensors = [image, image.bfloat16(), image[0, 0, 0], torch.ones(1 << 20, 2)[5], image[:0]]
    pipe = sp.from_iterable([{"x": tensor} for tensor in tensors]).filter(len).map(describe)
    sp.write_paged(pipe, tmp_path, workers=1)
    for tensor, seen in zip(tensors, read(tmp_path), strict=True):
        assert facts(tensor).items() < seen.items()
        assert seen["held"] < 1000 and seen["pid"] != os.getpid()
    assert read(tmp_path)[0]["stride"] == str(image.stride())


@pytest.mark.filterwarnings("error:map")
@pytest.mark.parametrize("first", [0, 100])
def test_functions_that_draw_are_seeded_on_workers(tmp_path, first):
    def draw(sample):
        n = int(sample["n"][0])
        return {"x": np.random.random() + torch.rand(()).item() if n >= first else -1.0 - n}

    sp.write_paged(NUMBERS.filter(len).map(draw, seed_globals=True), tmp_path / "0")
    sp.write_paged(NUMBERS.filter(len).map(draw), tmp_path / "2", workers=2)
    assert read(tmp_path / "2") == read(tmp_path / "0")
    assert len({sample["x"] for sample in read(tmp_path / "2")}) == 300


def locking():
    return lambda sample: {
        "n": int(sample["n"][0]),
        "lock": sample["n"][0] > 100 and threading.Lock(),
    }


def test_what_workers_cannot_do_is_done_here(tmp_path):
    def write(workers):
        pipe = (
            sp.from_iterable([300])
            .flat_map(lines)
            .map(locking())
            .filter(len)
            .map(lambda s: {"n": s["n"]})
        )
        sp.write_paged(pipe, tmp_path / str(workers), workers=workers)
        return read(tmp_path / str(workers))

    with pytest.warns(UserWarning, match="runs without the writer's workers"):
        assert write(2) == write(0)


def test_errors_come_as_they_do_without_workers(tmp_path):
    def broken(count):
        yield from lines(count // 2)
        raise OSError("gone")

    failing = (
        sp.from_iterable([300]).flat_map(lines).map(lambda s: {"x": 1 // (150 - int(s["n"][0]))})
    )
    for cause, pipe in {
        "ZeroDiv": failing,
        "OSError": sp.from_iterable([300]).flat_map(broken).map(dict),
    }.items():
        with pytest.raises(sp.DataError, match=f"sample 150: {cause}"):
            sp.write_paged(pipe, tmp_path / cause, workers=2)
        assert not multiprocessing.active_children()
    dying = (
        sp.from_iterable([300])
        .flat_map(lines)
        .map(lambda s: os._exit(3) if s["n"][0] == 150 else s)
    )
    with pytest.raises(sp.PipeError, match="a worker died"):
        sp.write_paged(dying, tmp_path / "died", workers=2)
    late = (
        sp.from_iterable([300])
        .flat_map(lines)
        .map(lambda s: {"x": 1 if s["n"][0] < 99 else "text"})
    )
    with pytest.raises(sp.DataError, match="sample 99") as caught:
        sp.write_paged(late, tmp_path / "late", workers=2, shard_bytes=80)
    assert caught.value and not multiprocessing.active_children()
