import numpy as np

from shardpipes._util.arrays import place, starts_of


def test_positions_that_lie_close_together_are_placed_in_uneven_runs():
    rng = np.random.default_rng(0)
    for _ in range(50):
        starts = starts_of(rng.integers(0, 30, 300))
        positions = rng.integers(rng.integers(starts[-1]), starts[-1], 2000)
        run, offset = place(starts, positions)
        assert (starts[run] + offset == positions).all()
        assert (offset >= 0).all() and (positions < starts[run + 1]).all()
