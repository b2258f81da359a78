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


def snapshot() -> bytes:
    """Bytes that change with every draw from any of the three."""
    with _lock:
        states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy()
    return pickle.dumps(states)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
