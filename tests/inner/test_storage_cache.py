"""Races in the cache, and locks that are missing or reach no other machine."""

import contextlib
import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardpipes.storage.cache import Cache

MIB = 1 << 20


def test_others_write_while_eviction_scans(tmp_path, monkeypatch):
    cache, scanning, go_on = Cache(str(tmp_path), 8 * MIB), threading.Event(), threading.Event()

    def add(key, size):
        return len(cache.get(key, lambda out: out.write(bytes(size - 4096))).data)

    def slow_entries(self, entries=Cache._entries):
        scanning.set()
        go_on.wait(60)
        return entries(self)

    cache.admit(1, lambda: None)  # the first call counts what is there
    for key in range(7):
        add(key, MIB)
    monkeypatch.setattr(Cache, "_entries", slow_entries)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        pool.submit(add, 7, MIB - 65_536).result(30)
        assert scanning.wait(30)
        pool.submit(add, 8, 4096).result(30)
    add(9, MIB)  # there is no room for this one until eviction has ended
    kept = {key for key in range(10) if os.path.exists(cache.path(key, "made"))}
    assert 0 not in kept and {6, 7, 8, 9} < kept


@pytest.mark.parametrize("error", [None, errno.ENOLCK, errno.ENOSYS])
def test_two_makers_that_no_lock_keeps_apart(tmp_path, monkeypatch, error):
    def flock(descriptor, operation):
        if error:
            raise OSError(error, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    cache, seen = Cache(str(tmp_path), MIB), []

    def interrupted(out):
        out.write(b"first half, ")
        out.flush()
        seen.append(cache.get(1, lambda out: out.write(b"first half, second half")))
        out.write(b"second half")

    seen += [cache.get(1, interrupted), cache.get(1, None)]
    assert [bytes(entry.data) for entry in seen] == [b"first half, second half"] * 3
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".made"]
