"""Seeds every random number generator that users' code uses, once for each item.

Seeding takes time, and most functions use no random numbers. So a function's first calls run with
every generator seeded, to see which ones it uses; later calls seed only those. If a function first
uses one later, the iteration notices, and restarts from that item with the generator in `drawn`.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from . import global_rng
from .global_rng import Rng
from .lookahead import consumer_waits
from .randomness import combine
from .threads import ordered_map

T = TypeVar("T")

ALL = frozenset(rng.name for rng in global_rng.global_generators())
_WATCHED_CALLS = 8
_collected: ContextVar[list[Seeder]] = ContextVar("seeders")


@contextlib.contextmanager
def collected_seeders() -> Iterator[list[Seeder]]:
    """Collect the seeders made in this block, to find out whether a chain is random."""
    seeders: list[Seeder] = []
    token = _collected.set(seeders)
    try:
        yield seeders
    finally:
        _collected.reset(token)


class _Session(NamedTuple):
    saved: dict[int, Any]
    """The states to restore, by the generator's index."""
    marks: list[object]
    """The global generators' marks right after seeding, if this call is watched."""


class Seeder:
    """Seeds the calls of one stage's functions in one iteration.

    Args:
        functions: The user's code, which is searched for generators of its own.
        root: The stage's key.
        drawn: The global generators that are known to be in use.
    """

    def __init__(self, functions: Sequence[Any], root: int, drawn: Set[str] = frozenset()) -> None:
        self._functions, self._root, self._drawn = functions, root, drawn
        self._watched = _WATCHED_CALLS
        _collected.get([]).append(self)
        self.active = bool(functions)
        """Whether calls still need seeding. If not, the caller may bypass this object."""

    @functools.cached_property
    def _generators(self) -> list[Rng]:
        return global_rng.global_generators() + global_rng.owned_generators(self._functions)

    @functools.cached_property
    def _used(self) -> list[int]:
        """The indexes of the generators in use. Those that the functions own always count."""
        return [n for n, rng in enumerate(self._generators) if rng.name in {"", *self._drawn}]

    @functools.cached_property
    def _in_use(self) -> list[Rng]:
        """The generators in use. Valid once no more calls are watched."""
        return [self._generators[number] for number in self._used]

    @property
    def draws(self) -> bool:
        """Whether the functions are known to use a generator."""
        return self.active and bool(self._used)

    def call(self, key: int, fn: Callable[..., T], *arguments: Any) -> T:
        """Call `fn(*arguments)`, with the generators seeded for the item `key`."""
        if not self.active:
            return fn(*arguments)
        if self._watched <= 0:
            results: list[T] = []
            self.call_each(lambda *_: fn(*arguments), [None], [key], results)
            return results[0]
        session = self._enter(key, {})
        try:
            return fn(*arguments)
        finally:
            self._exit(session)

    def call_each(
        self, fn: Callable[[Any, int], T], values: list[Any], keys: list[int], results: list[T]
    ) -> None:
        """Append `fn(value, key)` to `results` for each item, and save the generators only once."""
        pairs = zip(values, keys, strict=True)
        if not self.active:
            results.extend(fn(value, key) for value, key in pairs)
        elif self._watched > 0:
            results.extend(self.call(key, fn, value, key) for value, key in pairs)
        else:
            consumer_waits(block=True)
            states = global_rng.borrow(rngs := self._in_use)
            try:
                for value, key in pairs:
                    seed = combine(self._root, key)
                    for rng in rngs:
                        rng.seed(seed)
                    results.append(fn(value, key))
            finally:
                global_rng.give_back(rngs, states)

    def each(
        self, key: int, fn: Callable[[Iterator[Any]], Iterable[T]], source: Iterable[Any] = ()
    ) -> Iterator[T]:
        """Yield the items of `fn(source)`, with generators that are seeded once for all of them."""
        if not self.active:
            yield from fn(iter(source))
            return
        states: dict[int, Any] = {}
        session: _Session | None = None

        def pause() -> None:
            nonlocal session
            if session:
                states.update((n, self._generators[n].get()) for n in session.saved)
                self._exit(session)
            session = None

        def resume() -> None:
            nonlocal session
            # The first few calls may have shown that the function draws nothing.
            session = self._enter(key, states) if self.active else None

        def inputs() -> Iterator[Any]:
            pause()
            for item in source:
                resume()
                yield item
                pause()
            resume()

        resume()
        try:
            for item in fn(inputs()):
                pause()
                yield item
                resume()
        finally:
            pause()

    def map(self, fn: Callable[[T], Any], items: Iterable[T], threads: int) -> Iterator[Any]:
        """Map `fn` in order on `threads`, or on this thread if a shared generator is used."""
        source = iter(items)
        if threads and self.active:
            self._watched = min(self._watched, 1)
            yield from ordered_map(fn, islice(source, 1), 0)
            if self.draws:
                warnings.warn(
                    "a function draws from a generator that all threads would share, so it runs "
                    "without threads=. Use DataLoader workers, or draw from random_map()'s rng.",
                    stacklevel=1,
                )
        yield from ordered_map(fn, source, 0 if self.active else threads)

    def _enter(self, key: int, states: dict[int, Any]) -> _Session:
        """Lock the generators and seed them, or restore those that have a state in `states`."""
        consumer_waits(block=self.draws)
        generators, key = self._generators, combine(self._root, key)
        global_rng.acquire()
        watching = self._watched > 0 and consumer_waits(block=False)
        session = _Session({}, [])
        try:
            for number in range(len(generators)) if watching else self._used:
                rng = generators[number]
                session.saved[number] = rng.get()
                if number in states:
                    rng.set(states[number])
                else:
                    rng.seed(key)
            if watching:
                session.marks.extend(rng.mark() for rng in generators if rng.name)
        except BaseException:
            self._exit(session)
            raise
        return session

    def _exit(self, session: _Session) -> None:
        for number, mark in enumerate(session.marks):
            if number not in self._used and self._generators[number].mark() != mark:
                self._used.append(number)
        for number, state in session.saved.items():
            self._generators[number].set(state)
        self._watched -= 1
        self.active = self._watched > 0 or bool(self._used)
        global_rng.release()
