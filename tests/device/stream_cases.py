"""What is asked of CUDA: which streams, which waits, on which thread. test_gds.py runs these in
a process of their own, with the real kvikio over stand-in libraries."""

import ctypes
import gc
import json
import os
import pickle
import threading
import time

import kvikio.cufile_driver
import kvikio.defaults
import numpy as np
import pytest
import torch
from support import stand_in_gpu
from support.cli import run
from support.npy import chunks, values
from support.stand_in_gpu import calls

import shardpipes as sp
from shardpipes.cli import doctor_gpu
from shardpipes.device import pinned, streams
from shardpipes.device.gds import GdsStatus, cufile, driver, reader, transfer
from shardpipes.diagnosis import gpu

stand_in_gpu.install()
gc.freeze()  # so that collecting is quick
MAIN = threading.get_native_id()
GPU = torch.device("cuda:1")
COMPAT_BYTES = reader._COMPAT_BYTES
ARRAY = values((24, 8192))
SETTINGS = {
    "direct": {"compat_mode": kvikio.CompatMode.OFF},
    "compat": {"compat_mode": kvikio.CompatMode.ON},
    "host": {"gds_threshold": 1 << 30},
}


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    driver._files.clear()
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "log"))
    (tmp_path / "log").touch()
    caches = driver._cufile_route, driver.has_expandable_segments, pinned._pool_for, cufile._context
    monkeypatch.setattr(reader, "_COMPAT_BYTES", 0)  # our rows are short
    for cache in caches:
        cache.cache_clear()
    driver.carried.clear()
    stand_in_gpu.current.__init__()
    with kvikio.defaults.set({"gds_threshold": 16384, **SETTINGS["direct"]}):
        yield
        gc.collect()
        for thread in threading.enumerate():  # a batch in flight would write into the next log
            if thread.name.startswith("shardpipes"):
                thread.join(10)


@pytest.fixture
def shards(tmp_path):
    chunks(tmp_path / "data", ARRAY, [24])
    return sp.list_shards(tmp_path / "data").split_by_worker()


def joined(batches):
    return torch.cat([batch["data"].cpu() for batch in batches]).numpy()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, calls()
        time.sleep(0.005)


def chain(shards, route):
    if route in SETTINGS:
        return shards.read_npy_gds(device=GPU).batch(4)
    pipe = shards.read_npy().batch(4)
    return {
        "to_device": pipe.to_device(GPU),
        "stream": pipe.filter(len).to_device(GPU),
        "loader": pipe.loader(device=GPU),
        "workers": pipe.loader(2, device=GPU),
    }[route]


@pytest.mark.parametrize("route", [*SETTINGS, "to_device", "stream", "loader", "workers"])
def test_every_route_loads_ahead_on_one_side_stream_from_pinned_memory(shards, route):
    last_step = "gather" if route in ("direct", "compat") else "copy"
    with kvikio.defaults.set(SETTINGS.get(route, {})):
        batches = chain(shards, route)
        epoch = iter(batches)
        first = next(epoch)
        wait_until(lambda: len(calls(last_step)) == 2)  # without another call from this thread
        np.testing.assert_array_equal(joined([first, *epoch]), ARRAY)
        for _ in range(2):
            np.testing.assert_array_equal(joined(batches), ARRAY)
    assert first["data"].device == GPU
    assert {path for path, _ in driver.carried} == {route} & SETTINGS.keys()
    (side,) = {call.a for call in calls("allocate", "copy", "gather", "synchronize")}
    assert side != 0
    assert calls(last_step)[1].thread != MAIN
    assert all(call.b for call in calls("copy")) and not calls("staged")
    assert {call.a for call in calls("context")} | {call.b for call in calls("pin")} == {1}
    assert [call.a for call in calls("record_stream")] == [0] * 18
    assert not calls("breaks_capture")
    # kvikio's own streams and copies would wait for the model.
    assert not calls("cuStreamCreate", "cuMemcpyAsync", "cuStreamSynchronize", "wait_stream")
    # A loop that finds no batch ready copies one itself, and waits only for the side stream.
    copying = (
        set()
        if route in SETTINGS
        else {"context", "pin", "cuMemHostRegister", "copy", "synchronize"}
    )
    assert {call.name for call in calls() if call.thread == MAIN} <= {"record_stream", *copying}
    for thread in {call.thread for call in calls("copy", "gather")}:
        own = [c.name for c in calls("copy", "gather", "synchronize") if c.thread == thread]
        assert own[-1] == "synchronize"


@pytest.mark.parametrize("route", ["direct", "compat"])
def test_kvikios_own_reads_to_a_gpu_would_wait_for_the_model(tmp_path, shards, route):
    cufile.bind(GPU)
    with kvikio.defaults.set(SETTINGS[route]), kvikio.CuFile(tmp_path / "data/0.npy") as file:
        file.read(torch.empty(1 << 16, dtype=torch.uint8, device=GPU))
    (wait,) = calls("cuStreamSynchronize")
    if route == "direct":
        assert wait.a == 0  # the default stream
    else:
        assert [call.a for call in calls("cuStreamCreate")] == [0]  # not CU_STREAM_NON_BLOCKING


def test_the_loop_runs_while_storage_stalls_on_the_next_batch(shards):
    paused = ctypes.c_int.in_dll(ctypes.CDLL("libcufile.so.0"), "paused")
    epoch = iter(chain(shards, "direct"))
    next(epoch)
    wait_until(lambda: len(calls("gather")) == 2)
    paused.value = 1
    next(epoch)
    time.sleep(0.05)  # the reader's thread now waits for cuFile, which must not hold the GIL
    done, paused.value = len(calls("cuFileRead")), 0
    assert done == 2
    np.testing.assert_array_equal(joined(epoch), ARRAY[8:])


def test_a_direct_read_starts_only_once_its_memory_is_idle(shards):
    next(iter(chain(shards, "direct")))
    wait_until(lambda: len(calls("gather")) == 2)
    allocating, idle = set(), 0  # the threads that have yet to wait, and the buffers that are ready
    for call in calls("allocate", "synchronize", "cuFileRead"):
        if call.name == "allocate":
            allocating.add(call.thread)
        elif call.name == "cuFileRead":
            assert idle
            idle -= 1
        elif call.thread in allocating:
            allocating.remove(call.thread)
            idle += 1
    assert len(calls("cuFileRead")) == 2


@pytest.mark.parametrize(("code", "cause"), [(-1, "Input/output error"), (-5030, "error 5030")])
def test_a_failed_direct_read_names_the_file_and_the_cause(shards, monkeypatch, code, cause):
    monkeypatch.setenv("STAND_IN_READ_ERROR", str(code))
    with pytest.raises(sp.DataError, match=rf"0\.npy: could not read.*{cause}"):
        chain(shards, "direct").peek()


def test_a_file_is_registered_once_and_deregistered_before_it_closes(shards):
    list(chain(shards, "direct"))
    (registered,) = calls("cuFileHandleRegister")
    driver._files.clear()
    wait_until(lambda: (registered.a, True) in [c[2:] for c in calls("cuFileHandleDeregister")])
    wait_until(lambda: not os.path.exists(f"/proc/self/fd/{registered.a}"))


def test_a_threads_capture_mode_is_put_back():
    with streams.side_stream(GPU):
        pinned.empty(8, GPU)
    assert not calls("breaks_capture")
    torch.empty(8, device=GPU)
    assert calls("breaks_capture")


def test_the_side_stream_is_the_same_for_all_pipes(shards):
    for route in ("direct", "to_device", "loader"):
        list(chain(shards, route))
    assert len({call.a for call in calls("synchronize")}) == 1


def test_large_rows_leave_no_tail_and_only_what_cufile_read_counts_as_direct(tmp_path):
    for name, array in {"a": values((2, 1 << 20)), "b": values((4, 1024))}.items():
        chunks(tmp_path / name, array, [2] if name == "a" else [3, 1])
    rows = sp.list_shards(tmp_path / "a").read_npy_gds(device=GPU).batch(1)
    np.testing.assert_array_equal(joined(rows), values((2, 1 << 20)))
    assert min(call.a for call in calls("cuFileRead")) >= 2 << 20
    with kvikio.defaults.set("gds_threshold", 8000):  # the second file is shorter
        short = sp.list_shards(tmp_path / "b").read_npy_gds(device=GPU).batch(4)
        np.testing.assert_array_equal(joined(short), values((4, 1024)))
    list(short)  # under the usual threshold
    carried = {path: size for (path, _), size in sp.gds_status().carried.items()}
    direct = sum(call.a for call in calls("cuFileRead"))
    assert carried == {"direct": direct, "host": 4 * 4096}
    assert not calls("cuStreamCreate", "cuMemcpyAsync")


@pytest.mark.parametrize(
    ("refuses", "row", "path"), [(1, 8192, "host"), (1, 1 << 17, "compat"), (0, 8192, "direct")]
)
def test_short_rows_that_cannot_go_directly_take_the_host(
    tmp_path, monkeypatch, refuses, row, path
):
    monkeypatch.setattr(reader, "_COMPAT_BYTES", COMPAT_BYTES)
    monkeypatch.setenv("STAND_IN_REFUSES_FILES", str(refuses))
    chunks(tmp_path / "a", array := values((3, row)), [3])
    pipe = sp.list_shards(tmp_path / "a").read_npy_gds(device=GPU).batch(1)
    np.testing.assert_array_equal(joined(pipe), array)
    ((found, reason),) = sp.gds_status().carried
    assert found == path and ("refused the file" in reason) == refuses


def test_no_fallback_reads_even_labels_directly_and_leaves_kvikios_threshold(tmp_path):
    chunks(tmp_path / "a", labels := np.arange(8), [8])
    pipe = sp.list_shards(tmp_path / "a").read_npy_gds(device=GPU, fallback=False).batch(8)
    np.testing.assert_array_equal(joined(pipe), labels)
    assert len(calls("cuFileRead")) == 1 and kvikio.defaults.get("gds_threshold") == 16384


def test_no_read_crosses_a_mapping_of_an_expandable_segment(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    chunks(tmp_path / "a", array := values((2, 1 << 20)), [2])
    pipe = sp.list_shards(tmp_path / "a").read_npy_gds(device=GPU, fallback=False).batch(2)
    np.testing.assert_array_equal(joined(pipe), array)
    assert {(c.b + c.a - 1 >> 21) - (c.b >> 21) for c in calls("cuFileRead")} == {0}


@pytest.mark.parametrize(
    ("machine", "path", "reason"),
    [
        ("", "direct", "compatibility mode is off"),
        ("ALLOW_COMPAT=1 NVIDIA_FS=2", "direct", "may still fall back"),
        ("ALLOW_COMPAT=1 STATUS=2048", "direct", "may still fall back"),
        ("ALLOW_COMPAT=1 NVME_FLAGS=1", "direct", "may still fall back"),
        ("ALLOW_COMPAT=1", "compat", "nvidia-fs"),
        ("ALLOW_COMPAT=1 CLOSES_STDIN=1", "compat", "nvidia-fs"),
        ("REFUSES_FILES=1", "compat", "refused the file"),
    ],
)
def test_the_route_follows_the_machine(shards, monkeypatch, machine, path, reason):
    kvikio.cufile_driver.get("allow_compat_mode")  # kvikio keeps this answer for ever
    for setting in machine.split():
        monkeypatch.setenv(*f"STAND_IN_{setting}".split("="))
    stdin = os.fstat(0)
    np.testing.assert_array_equal(joined(chain(shards, "direct")), ARRAY)
    assert os.path.samestat(os.fstat(0), stdin)
    assert sp.gds_status().path == path and reason in sp.gds_status().reason
    assert bool(calls("cuFileRead")) == (path == "direct") and not calls("cuStreamCreate")
    if machine:
        with pytest.raises(sp.PipeError, match="fallback=False"):
            shards.read_npy_gds(fallback=False).peek()


@pytest.mark.skipif(os.path.isdir("/run/udev"), reason="kvikio would use cuFile")
def test_a_container_without_udev_gets_the_compat_route(shards):
    with kvikio.defaults.set("compat_mode", kvikio.CompatMode.AUTO):
        np.testing.assert_array_equal(joined(chain(shards, "direct")), ARRAY)
    assert sp.gds_status().path == "compat" and "/run/udev" in sp.gds_status().reason


def test_workers_memory_is_registered_once_and_released_with_the_loader(shards):
    loader = chain(shards, "workers")
    for _ in range(5):
        np.testing.assert_array_equal(joined(loader), ARRAY)
    addresses = [call.a for call in calls("cuMemHostRegister")]
    assert 0 < len(addresses) == len(set(addresses)) < 15 and not calls("cuMemHostUnregister")
    del loader
    gc.collect()
    assert sorted(call.a for call in calls("cuMemHostUnregister")) == sorted(addresses)
    assert not pinned.registered


def test_memory_that_a_worker_gave_up_is_unregistered():
    counts = [40, *[4] * 70]  # long enough for the spare slots to be retired
    many = sp.from_iterable([*counts, 0]).map(
        lambda n: [torch.ones(9000) for _ in range(n)] or [torch.ones(1 << 18)]
    )
    loader = many.loader(1, device=GPU, prefetch_factor=1)
    assert [len(item) for item in loader] == [*counts, 1]
    # Slots in use stay: the last batch's own, and those of the small batches before it.
    assert 0 < len(calls("cuMemHostUnregister")) <= len(calls("cuMemHostRegister")) - 5


@pytest.mark.parametrize("route", ["workers", "to_device"])
@pytest.mark.parametrize("obstacle", ["refusal", "limit"])
def test_without_pinned_batches_each_is_copied_once(shards, monkeypatch, route, obstacle):
    if obstacle == "limit":
        monkeypatch.setattr(pinned, "_MOST_BYTES", 0)
    else:
        monkeypatch.setenv("STAND_IN_REGISTER_ERROR", "1")
        monkeypatch.setattr(pinned, "empty", lambda size, device: torch.empty(-1))
    np.testing.assert_array_equal(joined(chain(shards, route)), ARRAY)
    assert len(calls("staged")) == 6 and all(call.b for call in calls("copy"))
    assert len(calls("refused")) == ((route, obstacle) == ("workers", "refusal"))


def test_any_tensor_survives_the_copy():
    base = torch.arange(48.0).view(2, 3, 2, 4)
    tensors = [
        base[0, 0, :1].expand(5, 4),
        base.contiguous(memory_format=torch.channels_last),
        base.bfloat16()[..., ::2],
        (base * 1j).cdouble().conj(),
        base.clone().requires_grad_(),
        base > 7,
        torch.tensor(3),
        torch.empty(0, 2),
    ]
    (moved,) = sp.from_iterable([tensors]).to_device(GPU)
    for ours, theirs in zip(moved, tensors, strict=True):
        assert ours.device == GPU and ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs)
    assert moved[1].stride() == tensors[1].stride()


def test_a_kept_host_batch_is_not_overwritten(shards):
    kept = []
    pipe = shards.read_npy().batch(4).map(lambda batch: kept.append(dict(batch)) or batch)
    for _ in range(2):
        list(pipe.to_device(GPU))
    np.testing.assert_array_equal(joined(kept), np.concatenate([ARRAY, ARRAY]))
    assert all(batch["data"].is_pinned() for batch in kept)
    assert not shards.read_npy().batch(4).peek()["data"].is_pinned()


@pytest.mark.parametrize("route", ["direct", "to_device", "stream", "loader", "prefetch"])
def test_a_batch_is_recorded_on_the_stream_that_is_current_when_it_is_yielded(shards, route):
    prefetch = route == "prefetch"
    epoch = iter(chain(shards, "direct").prefetch(2) if prefetch else chain(shards, route))
    next(epoch)
    with torch.cuda.stream(own := torch.cuda.Stream(GPU)):
        data = next(epoch)["data"]
    assert (MAIN, "record_stream", own.number, data.data_ptr()) in calls()
    list(epoch)


def test_a_pickled_reader_names_the_gpu_that_was_chosen_since(monkeypatch):
    made = reader.Reader(torch.device("cuda"), "torch", fallback=True, verify=False)
    torch.cuda.set_device(1)
    assert pickle.loads(pickle.dumps(made))._target == GPU


def test_cupy_in_a_worker_warns(shards, monkeypatch):
    monkeypatch.setattr(reader, "get_worker_info", object)
    with pytest.warns(UserWarning, match="through host memory"):
        shards.read_npy_gds(output="cupy").batch(4).peek()


@pytest.fixture
def small_doctor(monkeypatch):
    monkeypatch.setattr(doctor_gpu, "_SIZES", {"count": 20, "side": 24, "batch": 4})
    monkeypatch.setattr(doctor_gpu, "_ROUNDS", 1)
    for name, value in {"_MATRIX": 256, "_BUSY": 1, "_CHECKED": 3, "_CAPTURE": 0}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr("shardpipes.cli.doctor._TRIAL_SECONDS", 0.01)
    # Its trial is a new process, which has no stand-in for torch.
    monkeypatch.setattr(doctor_gpu, "gds_status", lambda *_, **__: GdsStatus("direct", "why"))


def test_the_doctor_checks_and_times_every_route(tmp_path, small_doctor):
    told = run(f"doctor --gpu {tmp_path}").out
    assert told.count("  same") == 8 and told.count("GB/s") >= 10 and "FAILED" not in told
    assert all(words in told for words in ("direct: ", "compat: ", "host: ", "registered memory"))
    assert told.count(" captured\n") == 5 and "% of it" in told
    assert os.listdir(tmp_path) == ["log"] and {call.a for call in calls("context")} == {1}


def test_the_doctor_stays_off_a_route_whose_trial_hung(tmp_path, small_doctor, monkeypatch):
    status = GdsStatus("unavailable", "a trial read did not finish")
    monkeypatch.setattr(doctor_gpu, "gds_status", lambda *_, **__: status)
    told = run(f"doctor --gpu {tmp_path}", 1).out
    assert "read_npy_gds FAILED:\na trial read did not finish" in told
    assert told.count("  same") == 6 and not calls("cuFileHandleRegister")


def test_the_doctor_finds_a_broken_capture(tmp_path, small_doctor, monkeypatch):
    monkeypatch.setattr(streams, "_RELAXED", 0)
    facts = json.loads(run(f"doctor --gpu --json {tmp_path}", 1).out)["gpu"]
    assert list(facts["failures"]) == ["to_device, during a capture"] and facts["timing"]


def test_the_doctor_finds_wrong_bytes(tmp_path, small_doctor, monkeypatch):
    result = transfer.Transfer.result
    monkeypatch.setattr(transfer.Transfer, "result", lambda self: result(self).flip(0))
    facts = json.loads(run(f"doctor --gpu --json {tmp_path / 'log'}", 1).out)["gpu"]
    assert len(facts["failures"]) == 4 and "timing" not in facts
    assert all("differs from the host's" in failure for failure in facts["failures"].values())
    assert facts["checks"]["read_npy_gds, host, as cupy"].startswith("host: ")
    assert "read_npy_gds, as torch FAILED" in run(f"doctor --gpu {tmp_path}", 1).out
