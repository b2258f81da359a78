"""What paged columns tell without reading their values."""

import numpy as np
import pytest
from support.internals import set_limits
from support.paged import opened, take

import shardpipes as sp


@pytest.mark.parametrize("large", [False, True])
def test_lengths_count_the_first_axis(tmp_path, monkeypatch, large):
    set_limits(monkeypatch, paged_small_field=0 if large else 1 << 30)
    items = [
        {
            "ids": np.ones(n % 9, np.uint16),
            "boxes": np.ones((n % 5, 4), np.float32) if n % 5 else np.ones(0, np.float32),
            "mask": np.ones((n % 3, n % 7), bool),
            "text": "é" * (n % 4),
            "blob": bytes(n % 6),
            "fixed": np.ones((3, 2)),
            **({"some": np.ones(n % 11)} if n % 2 else {}),
        }
        for n in range(600)
    ]
    sp.write_paged(items, tmp_path, types={"some": "ragged?"}, shard_bytes=40_000)
    found, ids = opened(tmp_path).columns, np.random.default_rng(0).integers(0, 600, 900)
    for name, column in found.items():
        assert column.lengths(ids).tolist() == [len(items[n].get(name, ())) for n in ids]
    assert (found["ids"].spec.dtype, found["ids"].spec.ragged) == (np.uint16, True)


def test_a_large_field_gives_lengths_from_its_index_and_checks_them(tmp_path, monkeypatch):
    set_limits(monkeypatch, paged_small_field=0, paged_examples=8)
    items = [{"x": np.ones((2, 3) if n == 501 else n % 9)} for n in range(1000)]
    sp.write_paged(items, tmp_path)
    dataset = opened(tmp_path)
    assert dataset.columns["x"].lengths(np.arange(500, 502)).tolist() == [5, 7]
    with pytest.raises(sp.DataError, match=r"its shape is \(2, 3\)"):
        list(take(dataset, [501]))
