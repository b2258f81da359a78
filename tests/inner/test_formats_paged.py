"""How often pages are hashed, which only the time taken would show from outside."""

import multiprocessing

import numpy as np
import pytest
import xxhash
from support.paged import opened, samples, take

from shardpipes import write_paged
from shardpipes.formats.paged import pages


@pytest.fixture
def hashed(monkeypatch):
    """Counts the pages hashed, by forked processes too."""
    count = multiprocessing.RawValue("q")

    def counting(data):
        count.value += 1
        return xxhash.xxh3_64_intdigest(data)

    monkeypatch.setattr(pages, "xxh3_64_intdigest", counting)
    return count


def test_a_page_is_hashed_once_by_all_workers(tmp_path, hashed):
    assert write_paged(samples(600), tmp_path, shard_bytes=160_000).shards == 3
    hashed.value = 0
    dataset = opened(tmp_path)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: list(take(dataset.only(["blob", "name"]), range(600)))
    )
    worker.start()
    worker.join()
    by_worker = hashed.value
    list(take(dataset.only(["blob", "name"]), range(600)))
    assert hashed.value == by_worker > 0
    list(take(dataset, range(600)))
    assert hashed.value <= dataset.nbytes // 32768 + 3


def test_long_runs_are_found_without_reading_the_values(tmp_path, hashed):
    write_paged({"episode": np.arange(1_000_000) // 1000}, tmp_path)
    changes = opened(tmp_path).columns["episode"].changes(1_000_000)
    assert changes.tolist() == list(range(1000, 1_000_000, 1000)) and hashed.value <= 2
