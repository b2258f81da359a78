from itertools import pairwise

import numpy as np

import shardpipes as sp


def test_positions_that_lie_close_together_are_found_in_uneven_inputs():
    rng = np.random.default_rng(0)
    for _ in range(5):
        starts = np.cumsum([0, *rng.integers(0, 30, 300)]).tolist()
        numbers = sp.concat([sp.from_iterable(range(a, b)) for a, b in pairwise(starts)])
        for _ in range(3):
            positions = rng.integers(rng.integers(starts[-1]), starts[-1], 2000)
            assert numbers.select(positions).batch(2000).peek().tolist() == positions.tolist()
