"""A stock DataLoader converts our batches as torch does, but more quickly."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_convert

import shardpipes as sp

ARRAY = np.arange(2)
BATCHES = [
    {"text": ["a", None], "x": torch.ones(2), "y": ARRAY, "empty": []},
    {"chat": [[{"role": "user", "calls": [1, {"a": None}]}], None, {"b": [2]}]},
    {"deep": [[{"x": 1}], [{"x": [ARRAY]}]], "mixed": ["a", [1], {"x": np.float32(1)}]},
    [(1, 2), (3, ARRAY)],
    (ARRAY, ["a"]),
]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_results_are_those_of_torch(workers):
    pipe = sp.from_iterable(BATCHES).batch(1, collate=lambda one: one[0])
    found = list(DataLoader(pipe, batch_size=None, num_workers=workers))
    assert repr(found) == repr(default_convert(BATCHES))


def test_a_list_of_texts_is_not_walked_and_copied():
    texts = ["a", "b"]
    pipe = sp.from_iterable(range(2)).batch(2).map(lambda _: {"text": texts})
    assert next(iter(DataLoader(pipe, batch_size=None)))["text"] is texts


def test_a_collate_function_of_the_loader_still_runs():
    pipe = sp.from_iterable(range(4)).batch(2)
    assert list(DataLoader(pipe, batch_size=None, collate_fn=len)) == [2, 2]
