"""The global generators of Python, numpy and torch, which other libraries' transforms draw from."""

import os
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_lock = threading.RLock()


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed all three from a 64-bit key, and put their states back afterwards."""
    with _lock:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(key)
        np.random.seed(divmod(key, 1 << 32))
        torch.default_generator.manual_seed(key)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


def snapshot(seeds: int = 0) -> bytes:
    """Bytes that change with every draw from any of the three.

    Args:
        seeds: Give them as they will be once this many DataLoaders have each drawn their seed.
    """
    with _lock:
        states = random.getstate(), np.random.get_state(legacy=False)
        generator = torch.Generator().set_state(torch.get_rng_state())
    for _ in range(seeds):
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return pickle.dumps((*states, generator.get_state().numpy()))


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
