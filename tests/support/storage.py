"""Manifests that name any files, and what can be seen of maps and the cache from outside."""

import json
import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import pytest

import shardpipes as sp
from shardpipes.extend import Source


def write_mds_index(folder, sizes):
    """An index.json, which gives the size of each file. Listing it opens none of them."""
    entry = {"format": "mds", "version": 2, "samples": 0, "compression": None}
    entry |= {"column_names": ["x"], "column_encodings": ["bytes"], "column_sizes": [None]}
    shards = [
        {**entry, "raw_data": {"basename": name, "bytes": size, "hashes": {}}}
        for name, size in sizes.items()
    ]
    Path(folder, "index.json").write_text(json.dumps({"version": 2, "shards": shards}))


def write_saved_state(folder, *names):
    """The state.json of `save_to_disk`, which gives no sizes."""
    files = [{"filename": name} for name in names]
    Path(folder, "state.json").write_text(json.dumps({"_data_files": files}))


def is_mapped(shard):
    """Whether opening the file adds a map of it to this process."""
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("needs /proc")

    def mapped():
        return {line for line in maps.read_text().splitlines() if line.endswith(path)}

    path = os.path.realpath(shard)
    before = mapped()
    with Source(shard):
        return bool(mapped() - before)


def count_cache_entries(monkeypatch, pause=0):
    """Count the entries that are moved into the cache from now on, by forked processes too."""
    count, replace = multiprocessing.get_context("fork").Value("q"), os.replace

    def counting(source, target):
        if os.fspath(target).endswith(".made"):
            with count.get_lock():
                count.value += 1
            time.sleep(pause)
        replace(source, target)

    monkeypatch.setattr(os, "replace", counting)
    return count


def assert_harm_is_an_error(array, access, harm):
    """Cut, rewrite, replace or delete an open file, and expect its next read to raise."""
    rows = np.tile(array, (10, 1))
    np.save("x.npy", rows)
    dataset = sp.open_dataset("x.npy", access=access)
    assert np.array_equal(dataset[0]["data"], array[0])
    if harm == "cut":
        os.truncate("x.npy", 4096)
    elif harm == "delete":
        os.remove("x.npy")
    else:
        np.save("x.npy" if harm == "rewrite" else "y.npy", rows[::-1])
        os.replace("x.npy" if harm == "rewrite" else "y.npy", "x.npy")
        os.utime("x.npy", (1e9, 1e9))
    with pytest.raises(sp.DataError, match=r"x\.npy (has changed|cannot be read)"):
        dataset[3999]
