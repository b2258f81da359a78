"""Runs the `map` stages of a streamed chain on the writer's workers.

The stream is still read, filtered and ordered in the main process, so its items stay the same.
"""

from __future__ import annotations

import itertools
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._util import global_rng
from .._util.seeding import ALL
from ..core.lazy import Numbers
from ..core.plan import Context, Element, Origin, Plan
from ..core.walk import walk
from ..errors import UsageError
from ..stages.functions import Map
from ..stages.node import Node, PassThrough, Stage, node, rebase
from .encoding import SampleNumber
from .inputs import Piece
from .workers import dumps, worker_map

ItemFunction = Callable[[Any, int, Origin], Any]
Work = Callable[[Iterable[Element]], Iterator[Element]]
"""A function that yields one output element for each input element, in order."""

_TASK_SECONDS = 0.05
_TASK_BYTES = 2 << 20
_TASK_ITEMS = 1024


def with_parallel_maps(chain: Node, workers: int, pools: ExitStack) -> Node:
    """Rebuild a chain so that its maps run on `workers` processes. Closing `pools` stops those."""
    if not any(isinstance(stage, Map) for stage in chain.nodes()):
        return chain
    if chain.traits.indexed:
        return _Parallel(chain, workers, pools, 0)
    maps: list[Stage] = []
    while isinstance(chain, Map):
        maps.insert(0, chain)
        chain = chain.upstream
    chain = chain.with_inputs([with_parallel_maps(each, workers, pools) for each in chain.inputs])
    return _Parallel(rebase(chain, maps), workers, pools, len(maps)) if maps else chain


@node
class _Parallel(PassThrough):
    """Runs the last `maps` upstream stages on workers, or all stages of an indexed upstream."""

    name = "parallel"
    workers: int
    pools: ExitStack
    maps: int

    def stream(self, ctx: Context, pass_index: int, state: Any = None) -> Iterator[Element]:
        # Seeding is slow, so a worker seeds every call only after random numbers have been used.
        contexts = [replace(ctx, read_ahead=None, drawn=drawn) for drawn in (ctx.drawn, ALL)]
        source = self.upstream
        works: list[Work]
        if source.traits.indexed:
            plan = source.plan(ctx)
            plan = replace(plan, select=partial(_positions, plan))
            elements = walk(plan, ctx, pass_index, range(state or 0, plan.length))
            works = [_ItemReader(source, each) for each in contexts]
        else:
            maps: list[Map] = []
            for _ in range(self.maps):
                assert isinstance(source, Map)
                maps.insert(0, source)
                source = source.upstream
            elements = source.stream(ctx, pass_index, state)
            works = [partial(_mapped, [m.item_function(each) for m in maps]) for each in contexts]
        return _on_workers(works, elements, self.workers, self.pools)


def _mapped(functions: list[ItemFunction], elements: Iterable[Element]) -> Iterator[Element]:
    for item, key, origin, state in elements:
        for function in functions:
            item = function(item, key, origin)
        yield Element(item, key, origin, state)


def _positions(plan: Plan, positions: Any) -> Any:
    return plan.select(positions).with_items(Numbers(positions))


@dataclass(frozen=True)
class _ItemReader:
    """Reads the items of an indexed chain, for elements that hold their positions."""

    chain: Node
    ctx: Context

    @cached_property
    def _plan(self) -> Plan:
        return self.chain.plan(self.ctx)

    def __call__(self, elements: Iterable[Element]) -> Iterator[Element]:
        elements = iter(elements)
        while some := list(itertools.islice(elements, _TASK_ITEMS)):
            items = self._plan.select(np.array([element.item for element in some])).items
            items.prefetch()
            yield from (each._replace(item=item) for each, item in zip(some, items, strict=True))


class _Result(NamedTuple):
    items: list[bytes]
    seconds: float


class _TaskCutter:
    """Cuts a stream into tasks. Each item is pickled at once, since its buffer may be refilled."""

    def __init__(self, elements: Iterator[Element]) -> None:
        self.size = 1
        self.sent: deque[list[Element]] = deque()
        self.problem = ""
        """Why the workers cannot be used, if they cannot."""
        self._rest = elements
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Piece]:
        start = 0
        while not (self.problem or self._error) and (task := self._next()):
            self.sent.append(task)
            yield Piece.of([(element.item, element.key) for element in task], start)
            start += len(task)

    def _next(self) -> list[Element]:
        task, total = [], 0
        try:
            for element in itertools.islice(self._rest, self.size):
                try:
                    task.append(element._replace(item=dumps(element.item)))
                except Exception as error:
                    self.problem = f"an item cannot be pickled ({error})"
                    self._rest = itertools.chain([element], self._rest)
                if self.problem or (total := total + len(task[-1].item)) > _TASK_BYTES:
                    break
        except Exception as error:  # raised later, after the items before it
            self._error = error
        return task

    def unfinished(self) -> Iterator[Element]:
        """Yield the elements whose results were not received, and then the rest of the stream."""
        for task in self.sent:
            yield from (element._replace(item=pickle.loads(element.item)) for element in task)
        if self._error:
            raise self._error
        yield from self._rest


def _on_workers(
    works: list[Work], elements: Iterator[Element], workers: int, pools: ExitStack
) -> Iterator[Element]:
    """Run `works[0]` on workers, or the seeded `works[1]` if it uses unseeded random numbers.

    From the first task that workers cannot do, this process does the rest, so an error in a
    function is raised just as it is without workers.
    """
    tasks = _TaskCutter(elements)
    try:
        with pools.enter_context(ExitStack()) as pool:
            results_of = pool.enter_context(worker_map(partial(_run, works), None, workers))
            for result in results_of(tasks):
                if isinstance(result, str):
                    tasks.problem = result
                    break
                task = tasks.sent.popleft()
                load = max(
                    result.seconds / _TASK_SECONDS, sum(map(len, result.items)) / _TASK_BYTES
                )
                tasks.size = max(1, min(int(len(task) / load), 4 * len(task), _TASK_ITEMS))
                for element, item in zip(task, result.items, strict=True):
                    yield element._replace(item=pickle.loads(item))
    except UsageError as error:  # a function cannot be pickled
        tasks.problem = str(error.__cause__)
    failed = len(tasks.sent[0]) if tasks.sent else 1
    for count, element in enumerate(works[0](tasks.unfinished()), 1):
        if count == failed:  # it works here, so the workers were at fault and not the data
            warnings.warn(f"map() runs without the writer's workers: {tasks.problem}", stacklevel=1)
        yield element


def _run(works: list[Work], piece: Piece, current: SampleNumber) -> _Result | str:
    """Return the pickled items of one task, or why the main process must compute them."""
    _, given = piece.source.read(piece.start, piece.stop)
    origin, generators = Origin("item {}".format, piece.start), global_rng.snapshot()
    try:
        start = time.perf_counter()
        elements = (Element(pickle.loads(item), key, origin, None) for item, key in given or ())
        items = [dumps(element.item) for element in works[0](elements)]
        seconds = time.perf_counter() - start
    except Exception as error:
        return f"a worker got {type(error).__name__}: {error}"
    if len(works) > 1 and generators != global_rng.snapshot():
        del works[0]
        return _run(works, piece, current)
    return _Result(items, seconds)
