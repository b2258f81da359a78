"""The base of all stages: an immutable description, from which plans and streams are made."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar, dataclass_transform

from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.digest import details_of
from .._util.pickling import picklable
from .._util.randomness import derive
from .._util.seeding import Seeder
from ..core.dataset import Measure
from ..core.plan import Context, Element, Plan
from ..core.shuffling import shuffle_early
from ..core.walk import walk
from ..errors import UsageError
from .calls import call_text, is_ours
from .traits import Facts, Traits

N = TypeVar("N", bound="Node")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def node(cls: type[N]) -> type[N]:
    """Make a stage class a frozen dataclass, whose fields are its arguments.

    `repr=False` hides one from `repr(pipe)`; `compare=False` lets it differ from a checkpoint's.
    """
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@node
class Node:
    """One stage of a chain. It defines `plan` if it is indexed, and `_stream` if it is not."""

    name: ClassVar[str]
    """The name of the `Pipe` method that makes this stage."""

    @property
    def facts(self) -> Facts:
        return Facts(fixed=not self.inputs)

    def _traits(self) -> Traits:
        return Traits()

    def plan(self, ctx: Context) -> Plan:
        """Plan the output of an indexed stage, and read no samples."""
        raise NotImplementedError

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        """Yield the output of a stage that is not indexed."""
        raise NotImplementedError

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        """Measure one field of the items `ids`, without reading others. The chain must be fixed."""
        raise UsageError(
            f"field {name!r} is needed while the chain is built, but {self.call()} may change it. "
            f"Put {self.name}() later in the chain, give map() a field=, or store the results "
            "with cache() first."
        )

    def check(self, ctx: Context) -> None:
        """Raise if the stage would go wrong with these ranks and workers."""

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self

    @property
    def functions(self) -> list[Any]:
        """The user's callables that this stage runs on its items."""
        values = [getattr(self, f.name) for f in dataclasses.fields(self) if f.compare]
        values += [part for value in values if isinstance(value, dict) for part in value.values()]
        return [value for value in values if callable(value) and not is_ours(value)]

    def _details(self) -> dict[str, int]:
        """Return named hashes of whatever affects the output but is not shown by `call`."""
        return details_of(self.functions, chooses=not self.facts.one_to_one)

    def call(self, shown: Callable[[dataclasses.Field[Any]], bool] = lambda f: f.repr) -> str:
        """Format this stage as the user typed it."""
        return call_text(self.name, self, shown)

    # Subclasses do not override the members below.

    @functools.cached_property
    def traits(self) -> Traits:
        return self._traits()

    @functools.cached_property
    def details(self) -> dict[str, int]:
        """The result of `_details` at construction, before any function changed its own state."""
        return self._details()

    def stream(self, ctx: Context, pass_index: int, state: Any = None) -> Iterator[Element]:
        """Yield this worker's items of a pass, from the start or from an element's `state`."""
        if not self.traits.indexed:
            return self._stream(ctx, pass_index, state)
        (worker, workers), plan = self.share(ctx), shuffle_early(self.plan(ctx), ctx)
        first = worker if state is None else state
        return walk(plan, ctx, pass_index, range(first, plan.length, workers))

    def share(self, ctx: Context) -> tuple[int, int]:
        """Return (worker, workers) at this point of the chain: (0, 1) before the split."""
        return (ctx.worker, ctx.workers) if self.traits.by_worker else (0, 1)

    def seeded(self, ctx: Context) -> Context:
        """Apply the chain's `with_seed` to a context."""
        return ctx if self.traits.seed is None else replace(ctx, seed=self.traits.seed)

    def key(self, ctx: Context, seed: int | None) -> int:
        """Derive this stage's random key, which differs from every other stage's."""
        twins = sum(other.name == self.name for other in self.nodes())
        return derive(ctx.seed if seed is None else seed, ctx.branch, self.name, twins)

    def nodes(self) -> Iterator[Node]:
        """Yield every stage up to this one, sources first."""
        for source in self.inputs:
            yield from source.nodes()
        yield self

    def __getstate__(self) -> dict[str, Any]:
        state = {f.name: picklable(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return {**state, **{name: kept for name, kept in vars(self).items() if name == "details"}}


@node
class Stage(Node):
    """A node with one input. It defines `plan` for indexed input, `_stream` for any, or both.

    Without `plan` it makes the chain a stream. Without `_stream` it cannot follow one.
    """

    upstream: Node = field(repr=False, compare=False)
    from_shards: bool = field(default=False, repr=False, compare=False, kw_only=True)
    """Whether this stage was typed before the reader. If so, it runs after `where` or `pack`."""

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.upstream,)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, upstream=inputs[0])

    def _traits(self) -> Traits:
        return self.upstream.traits

    @functools.cached_property
    def traits(self) -> Traits:
        traits, facts = self._traits(), self.facts
        if type(self).plan is Node.plan:
            traits = replace(traits, indexed=False)
        if self.upstream.traits.lanes and not (traits.indexed and facts.keeps_lanes):
            raise UsageError(
                f"{self.call()} would make the steps of split_by_rank(lanes=) depend on the number "
                "of ranks. Only shuffle(), decode(), the maps, repeat() and batch() may follow "
                "it, and limit_epoch() or take() after batch(). Move this stage before the split, "
                "keep the chain indexed, or leave out lanes=."
            )
        if not traits.indexed and type(self)._stream is Node._stream:
            raise UsageError(
                f"{self.call()} works on positions, and the chain before it is a stream, which has "
                "none. Put it before filter(), flat_map() and the like, and index the files."
            )
        return traits


@node
class PassThrough(Stage):
    """A stage that yields its input unchanged."""

    facts = Facts.per_item()

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, ids, measure)

    def plan(self, ctx: Context) -> Plan:
        return self.upstream.plan(ctx)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return self.upstream.stream(ctx, pass_index, state)


def seeder_of(stage: Node, ctx: Context) -> Seeder:
    """Make the seeder for a stage's user functions."""
    return Seeder(stage.functions, stage.key(ctx, None), ctx.drawn)


def allows_changes(chain: Node) -> bool:
    return any(stage.facts.allows_changes for stage in chain.nodes())


def linearize(end: Node) -> tuple[Node, list[Stage]]:
    """Return the source of a chain, and the stages that follow it up to `end`."""
    stages: list[Stage] = []
    while isinstance(end, Stage):
        stages.insert(0, end)
        end = end.upstream
    return end, stages


def rewrite(chain: Node, change: Callable[[Node], Node]) -> Node:
    """Replace each stage of a chain with `change(stage)`, sources first."""
    return change(chain.with_inputs([rewrite(source, change) for source in chain.inputs]))


def rebase(source: Node, stages: list[Stage]) -> Node:
    """Rebuild `stages` on top of `source`."""
    for stage in stages:
        source = replace(stage, upstream=source)
    return source
