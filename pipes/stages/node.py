"""The base of all stages: an immutable description, from which plans and streams are made."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar, dataclass_transform

from .._util.pickling import portable
from .._util.randomness import derive
from ..core.field import FieldSpec
from ..core.plan import Context, Plan, Step
from ..core.walk import walk

N = TypeVar("N", bound="Node")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def node(cls: type[N]) -> type[N]:
    """Declares a stage's arguments.

    `repr=False` hides one from `repr(pipe)`; `compare=False` lets it differ from a checkpoint's.
    """
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@dataclass(frozen=True)
class Traits:
    """What is known of a stage's output without reading any of it."""

    indexed: bool = True
    endless: bool = False
    batched: bool = False
    by_rank: bool = False
    by_worker: bool = False
    seed: int | None = None
    fields: Mapping[str, FieldSpec] = field(default_factory=dict)
    """The fields of which something is known."""
    closed: bool = False
    """Whether items have no other fields than these."""

    def lacks(self, name: str) -> bool:
        """Whether items are known not to have this field."""
        return self.closed and name not in self.fields

    def with_field(self, name: str, spec: FieldSpec) -> Traits:
        return replace(self, fields={**self.fields, name: spec})

    def changed(self) -> Traits:
        """After code that may change any field. `decode` still goes by the declared kinds."""
        kinds = {name: FieldSpec(kind=spec.kind) for name, spec in self.fields.items()}
        return replace(self, fields=kinds, closed=False)

    @property
    def kinds(self) -> dict[str, str]:
        # "id" and "index" are extensions for integers in a tar, but plain names elsewhere.
        return {n: s.kind for n, s in self.fields.items() if s.kind or n in ("id", "index")}


@node
class Node:
    name: ClassVar[str]
    """The method that makes this stage."""

    @property
    def one_to_one(self) -> bool:
        """Whether item `i` comes from item `i` of the input, for every `i`."""
        return False

    @property
    def replaces(self) -> bool:
        """Whether it may yield a repeat of one sample in place of another."""
        return False

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    @functools.cached_property
    def traits(self) -> Traits:
        return self._traits()

    def _traits(self) -> Traits:
        return Traits()

    def plan(self, ctx: Context) -> Plan:
        """The output of an indexed stage. Planning reads no samples."""
        raise NotImplementedError

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        """The output of a stage that is not indexed."""
        raise NotImplementedError

    def stream(self, ctx: Context, pass_index: int, state: Any = None) -> Iterator[Step]:
        """This worker's items of pass `pass_index`, from the start or from a step's `state`."""
        if not self.traits.indexed:
            return self._stream(ctx, pass_index, state)
        worker, workers = self.share(ctx)
        plan = self.plan(ctx)
        return walk(
            plan, ctx, pass_index, range(worker if state is None else state, plan.length, workers)
        )

    def share(self, ctx: Context) -> tuple[int, int]:
        """Which share of how many this worker produces at this place in the chain."""
        return (ctx.worker, ctx.workers) if self.traits.by_worker else (0, 1)

    def seeded(self, ctx: Context) -> Context:
        """The context in which to run the chain that ends here."""
        return ctx if self.traits.seed is None else replace(ctx, seed=self.traits.seed)

    def key(self, ctx: Context, seed: int | None) -> int:
        """The root of this stage's randomness, which no other stage shares."""
        twins = sum(other.name == self.name for other in self.nodes())
        return derive(ctx.seed if seed is None else seed, ctx.branch, self.name, twins)

    def nodes(self) -> Iterator[Node]:
        """Every stage up to this one, sources first."""
        for source in self.inputs:
            yield from source.nodes()
        yield self

    def find(self, kind: type[N]) -> N | None:
        return next((other for other in self.nodes() if isinstance(other, kind)), None)

    def identity(self) -> int | None:
        """A key for the data of a source."""
        return None

    def call(self, shown: Callable[[dataclasses.Field[Any]], bool] = lambda f: f.repr) -> str:
        """This stage as it is typed."""
        arguments = [
            ("" if f.default is dataclasses.MISSING else f"{f.name}=") + _show(value)
            for f in dataclasses.fields(self)
            if shown(f) and (value := getattr(self, f.name)) is not f.default and value != f.default
        ]
        return f"{self.name}({', '.join(arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: portable(getattr(self, f.name)) for f in dataclasses.fields(self)}


@node
class Stage(Node):
    """A node with one input. As it stands, it passes everything through."""

    upstream: Node = field(repr=False, compare=False)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.upstream,)

    def _traits(self) -> Traits:
        return self.upstream.traits

    def plan(self, ctx: Context) -> Plan:
        return self.upstream.plan(ctx)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        return self.upstream.stream(ctx, pass_index, state)


def linearize(end: Node) -> tuple[Node, list[Stage]]:
    """The source of a chain, and the stages that follow it up to `end`."""
    stages: list[Stage] = []
    while isinstance(end, Stage):
        stages.insert(0, end)
        end = end.upstream
    return end, stages


def rebase(source: Node, stages: list[Stage]) -> Node:
    """The same stages on another source."""
    for stage in stages:
        source = replace(stage, upstream=source)
    return source


def typed_call(method: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """A call of `method` as it is typed, without the arguments that kept their defaults."""
    defaults = {p.name: p.default for p in inspect.signature(method).parameters.values()}
    given = [n for n in defaults if n in arguments and arguments[n] is not defaults[n]]
    given += [n for n in arguments if n not in defaults]
    return f"{method.__name__}({', '.join(f'{n}={_show(arguments[n])}' for n in given)})"


def _show(value: Any) -> str:
    """A value as text that is the same in every process."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {_show(part)}" for name, part in value.items()) + "}"
    if isinstance(value, functools.partial):
        return _show(value.func)
    ours = type(value).__module__.partition(".")[0] == __name__.partition(".")[0]
    if ours or isinstance(value, str | int | float | tuple | list | None):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))
