"""Finds, locks and seeds the random generators of users' code: global ones and its own."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from .randomness import combine, seed_sequence

_MT19937_BYTES = 625 * 4
_MOST_OBJECTS = 1000  # most objects searched for generators
_MOST_MEMBERS = 64  # a larger container is assumed to be data, and is not searched
_ENTRIES = ("__call__", "__getitem__", "__iter__", "forward")

_lock = threading.RLock()
_holder: list[int] = []  # the id of the thread that holds `_lock`, once per acquisition


def acquire() -> None:
    """Lock the generators against our other threads, until `release`."""
    _lock.acquire()
    _holder.append(threading.get_ident())


def release() -> None:
    _holder.pop()
    _lock.release()


def is_held() -> bool:
    """Tell whether this thread holds the lock. If so, it must not wait for other threads."""
    return threading.get_ident() in _holder


class Rng(NamedTuple):
    """A random number generator of any library, behind one interface."""

    name: str
    seed: Callable[[int], object]
    get: Callable[[], Any]
    set: Callable[[Any], object]
    mark: Callable[[], object]
    """Returns a value that changes whenever the generator is used."""


def global_generators() -> list[Rng]:
    """List the global generators of Python, numpy and torch."""
    return [_of_python(random, "python"), _of_numpy(), _of_torch(torch.default_generator, "torch")]


def _of_python(rng: Any, name: str = "") -> Rng:
    return Rng(name, rng.seed, rng.getstate, rng.setstate, rng.getstate)


def _of_torch(rng: torch.Generator, name: str = "") -> Rng:
    def mark() -> bytes:
        return rng.get_state().numpy().tobytes()

    return Rng(name, rng.manual_seed, rng.get_state, rng.set_state, mark)


def _of_numpy() -> Rng:
    """Wrap numpy's global generator. Copying its state takes 100 µs, so swap in our own instead."""
    module: Any = np.random
    own = functools.cache(lambda: np.random.MT19937(0))

    def seed(key: int) -> None:
        module.set_bit_generator(own())
        np.random.seed(key >> 32)

    def mark() -> object:
        if type(bits := module.get_bit_generator()) is not np.random.MT19937:
            return repr(bits.state)
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)

    return Rng("numpy", seed, module.get_bit_generator, module.set_bit_generator, mark)


def _of_bits(bits: Any) -> Rng:
    def set_state(state: Any) -> None:
        bits.state = state

    def seed(key: int) -> None:
        set_state(type(bits)(seed_sequence(0, key)).state)

    return Rng("", seed, lambda: bits.state, set_state, lambda: repr(bits.state))


def _of_method(seed: Callable[[int], object]) -> Rng:
    """Wrap a transform that has a seeding method. Its state is hidden, so it counts as used."""
    return Rng("", lambda key: seed(key >> 33), lambda: None, lambda state: None, object)


def owned_generators(roots: Iterable[Any]) -> list[Rng]:
    """Find the generators that functions or objects hold, or use as global variables."""
    shared = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
    found = (value for value in reachable(roots) if all(value is not rng for rng in shared))
    return [_salted(rng, n) for n, rng in enumerate(filter(None, map(_as_generator, found)))]


def _salted(rng: Rng, number: int) -> Rng:
    """Mix `number` into the seed, so that two generators of one kind give different numbers."""
    return rng._replace(seed=lambda key: rng.seed(combine(number, key)))


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield the objects reachable from `roots`, breadth first. Do not look inside generators."""
    seen: dict[int, Any] = {}  # keeps them alive, so that their ids stay unique
    queue = deque(roots)
    while queue and len(seen) < _MOST_OBJECTS:
        if id(value := queue.popleft()) not in seen:
            seen[id(value)] = value
            yield value
            if not _as_generator(value):
                queue += (part for part in _parts(value) if not isinstance(part, str | int | float))


def _as_generator(value: Any) -> Rng | None:
    if isinstance(value, np.random.Generator):
        return _of_bits(value.bit_generator)
    if isinstance(value, np.random.RandomState):
        state = functools.partial(value.get_state, legacy=False)
        return Rng("", lambda k: value.seed(k >> 32), state, value.set_state, lambda: repr(state()))
    if isinstance(value, torch.Generator):
        return _of_torch(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _of_python(value)
    if hasattr(type(value), "set_random_seed"):  # albumentations
        return _of_method(value.set_random_seed)
    if hasattr(type(value), "set_random_state"):  # MONAI
        return _of_method(lambda seed: value.set_random_state(seed=seed))
    return None


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        return members if len(value) <= _MOST_MEMBERS else ()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isbuiltin(value):
        return (value.__self__,)
    if inspect.isfunction(value):
        names = value.__globals__
        parts = [names[name] for name in value.__code__.co_names if name in names]
        if "-packages" in value.__code__.co_filename:  # do not search a library's globals
            parts = []
        return [*parts, value.__defaults__, value.__kwdefaults__, *_captured(value)]
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, Mapping):
        return ()
    return [*attributes.values(), *(getattr(type(value), name, None) for name in _ENTRIES)]


def _captured(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is not assigned yet
            continue


_GLOBALS = global_generators()


def borrow(rngs: list[Rng]) -> list[Any]:
    """`acquire` the generators, and return the states that `give_back` must restore."""
    acquire()
    try:
        return [rng.get() for rng in rngs]
    except BaseException:
        release()
        raise


def give_back(rngs: list[Rng], states: list[Any]) -> None:
    try:
        for rng, state in zip(rngs, states, strict=True):
            rng.set(state)
    finally:
        release()


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the global generators from a 64-bit key, and put their states back afterwards."""
    states = borrow(_GLOBALS)
    try:
        for rng in _GLOBALS:
            rng.seed(key)
        yield
    finally:
        give_back(_GLOBALS, states)


def snapshot() -> dict[str, object]:
    """Get a value for each global generator that changes whenever it is used."""
    with _lock:
        return {rng.name: rng.mark() for rng in _GLOBALS}


def _after_fork() -> None:
    global _lock, _holder
    _lock, _holder = threading.RLock(), []


os.register_at_fork(after_in_child=_after_fork)
