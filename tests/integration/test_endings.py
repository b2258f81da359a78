"""Nothing outlives a trainer that is killed or interrupted, nor holds up its exit."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.servers import file_server

import shardpipes as sp

TRAINER = """
import sys, time, torch, shardpipes as sp
shards = sp.list_shards(sys.argv[1], cache_dir="cache")
pipe = shards.split_by_worker().read_npy().batch(8)
options = {"num_workers": 2, "multiprocessing_context": sys.argv[2], "prefetch_factor": 8}
batches = iter(torch.utils.data.DataLoader(pipe, batch_size=None, **options))
for _ in range(4):
    next(batches)
print("training", flush=True)
time.sleep(60)
"""


@pytest.fixture
def server(tmp_path):
    with file_server(tmp_path) as server:
        yield server


@contextlib.contextmanager
def started(code, folder, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def soon(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("method", "ending"),
    [
        ("fork", signal.SIGKILL),
        pytest.param("spawn", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("forkserver", signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_workers_share_one_fetcher_and_all_end_with_the_trainer(server, tmp_path, method, ending):
    np.save(tmp_path / "a.npy", np.ones((2000, 3000), "u1"))
    with started(TRAINER, tmp_path, f"{server.url}/a.npy", method) as trainer:
        assert trainer.stdout.readline() == "training\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        try:
            assert sum("fetcher.py" in " ".join(each.cmdline()) for each in family) == 1
            trainer.send_signal(ending)
            assert soon(lambda: not living(family))
        finally:
            for each in living(family):
                each.kill()


INTERRUPTED = """
import sys, shardpipes as sp
try:
    shards = sp.list_shards(sys.argv[1:], cache_dir="cache", cache_bytes=300_000)
    for batch in shards.shuffle_shards().read_parquet().shuffle(100).batch(50).loader():
        pass
except KeyboardInterrupt:
    print("saved")
"""


@pytest.mark.parametrize("answered", [0, 12], ids=["listing", "reading"])
def test_ctrl_c_ends_a_script_in_an_outage(server, tmp_path, answered):
    rng, stalled = np.random.default_rng(0), threading.Event()
    for name in "ab":
        table = pa.table({"text": [rng.bytes(600).hex() for _ in range(1200)]})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=50)

    def stall(method, path):
        if len(server.log) >= answered:
            stalled.set()
            server.closing.wait(60)

    server.fault = stall
    with started(INTERRUPTED, tmp_path, *(f"{server.url}/{n}.parquet" for n in "ab")) as script:
        assert stalled.wait(60)
        time.sleep(0.5)
        script.send_signal(signal.SIGINT)
        assert script.communicate(timeout=20)[0] == "saved\n" and script.returncode == 0


def test_ctrl_c_as_a_thread_starts_leaves_none(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones((64, 1 << 16), "u1"))
    start, begun = threading.Thread.start, []

    def interrupted(thread):
        start(thread)
        if threading.current_thread() is threading.main_thread():
            begun.append(thread)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            for _ in sp.list_shards(tmp_path).read_npy().batch(16).loader():
                time.sleep(0.002)
    gc.collect()
    assert soon(lambda: not any(thread.is_alive() for thread in begun))
