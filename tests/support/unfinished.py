"""Inputs of each kind, of which release 0.1 began to write the first of two parts."""

import numpy as np
import pyarrow as pa

import shardpipes as sp

OPTIONS = {"shard_bytes": 400}


class Squares:
    def __len__(self):
        return 60

    def __getitem__(self, n):
        return {"n": n, "square": n * n}


def rows():
    return [{"n": n, "text": str(n)} for n in range(60)]


def is_even(sample):
    return sample["n"] % 2 == 0


def _stored():
    np.save("n.npy", np.arange(60))
    return sp.list_shards("n.npy").split_by_rank().split_by_worker().read_npy("n").map(dict)


INPUTS = {
    "list": rows,
    "dataset": Squares,
    "generator": lambda: iter(rows()),
    "arrays": lambda: {"n": np.arange(60), "x": np.ones((60, 2), np.float32)},
    "arrays and lists": lambda: {"text": list(map(str, range(60))), "n": np.arange(60)},
    "table": lambda: pa.Table.from_pylist(rows()),
    "pipe": _stored,
    "stream": lambda: sp.from_iterable(rows() * 2).filter(is_even),
}
