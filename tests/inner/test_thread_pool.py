"""The threads that all parallel work borrows, and their end."""

import subprocess
import sys
import threading

import pytest

from shardpipes._util import threads


def test_for_each_calls_every_index_once():
    called = []
    threads.for_each(called.append, 10_000, 8)
    assert sorted(called) == list(range(10_000))


def test_for_each_runs_side_by_side_also_when_nested():
    everyone = threading.Barrier(6, timeout=60)
    threads.for_each(lambda _: threads.for_each(lambda _: everyone.wait(), 3, 3), 2, 2)
    assert not everyone.broken


ENDS_IN_AN_EPOCH = """
import atexit, contextlib, threading, time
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
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread this late
        background.Thread(int)

began, late = threading.Event(), background.Thread(start_another_late)
late.wake(), began.wait()
"""


def test_the_interpreter_ends_quietly_and_with_no_thread_left(tmp_path):
    command = [sys.executable, "-c", ENDS_IN_AN_EPOCH]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


def test_for_each_raises_the_first_error_by_index_although_it_comes_last():
    failed = threading.Event()

    def fail(index):
        if index == 0:
            failed.wait(60)
        elif index in (3, 5):
            failed.set()
            raise ValueError(index)

    with pytest.raises(ValueError, match="3"):
        threads.for_each(fail, 10, 2)
