"""The base of all stages: an immutable description, from which plans and streams are made."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.digest import details_of
from .._util.pickling import portable
from .._util.randomness import derive
from .._util.seeding import Seeder
from ..core.dataset import Measure
from ..core.plan import Context, Element, Plan
from ..core.readahead import ReadHints
from ..core.shuffling import shuffle_early
from ..core.walk import walk
from ..errors import UsageError
from ..storage.cache import Cache
from ..storage.settings import settings_from
from .calls import is_ours, show
from .traits import Traits

if TYPE_CHECKING:
    from ..storage import Shard
    from .batch import Batch
    from .sources import ShardList
    from .split import SplitByRank

N = TypeVar("N", bound="Node")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def node(cls: type[N]) -> type[N]:
    """Declares a stage's arguments.

    `repr=False` hides one from `repr(pipe)`; `compare=False` lets it differ from a checkpoint's.
    """
    return dataclass(frozen=True, eq=False, repr=False)(cls)


class Reordering(NamedTuple):
    """Two stages put equal inputs into one order if they agree in all of this."""

    call: str
    unit: str
    """What it works on, such as samples or whole files."""
    is_random: bool = False
    seed: int | None = None


@node
class Node:
    """One stage of a chain. Other code asks it questions, and never looks at its class."""

    name: ClassVar[str]
    """The method that makes this stage."""
    in_fingerprint: ClassVar[bool] = True
    """Whether a checkpoint is refused by a chain that differs in this stage."""
    resizable: ClassVar[bool] = False
    """Whether its size may differ from a checkpoint's, where it stands at the end of a chain."""
    is_limit: ClassVar[bool] = False
    """Whether it ends an epoch after a given number of items."""
    splits_by: ClassVar[str | None] = None
    """Either "rank" or "worker", if it shares the items out."""

    @property
    def one_to_one(self) -> bool:
        """Whether item `i` comes from item `i` of the input, for every `i`."""
        return False

    @property
    def replaces(self) -> bool:
        """Whether it may yield a repeat of one sample in place of another."""
        return False

    @property
    def is_fixed(self) -> bool:
        """Whether it puts the same items at the same positions in every pass and on every rank."""
        return not self.inputs or (self.one_to_one and not self.replaces)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        """Measure one field of the items `ids` of a fixed chain, and read no other field."""
        raise UsageError(
            f"field {name!r} is needed while the chain is built, but {self.call()} may change it. "
            f"Put {self.name}() later in the chain, give map() a field=, or store the results "
            "once with write_paged()."
        )

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self

    @property
    def shards(self) -> Sequence[Shard]:
        """The files that this node reads itself."""
        return ()

    @property
    def shard_list(self) -> ShardList | None:
        """This stage, if it is a plain list of files."""
        return None

    @property
    def rank_split(self) -> SplitByRank | None:
        """The first stage of the chain that splits it by rank."""
        return next(filter(None, (source.rank_split for source in self.inputs)), None)

    @property
    def batcher(self) -> Batch | None:
        """The `batch` that made the items, if their sizes still follow from it."""
        return None

    @property
    def draws(self) -> bool:
        """Whether this stage changes each item at random."""
        return False

    @property
    def reads_patches(self) -> bool:
        """Whether a reader of the chain takes a random part of each sample."""
        return any(source.reads_patches for source in self.inputs)

    def count_ranks(self, ctx: Context) -> int:
        """Among how many ranks the chain is split."""
        return self.rank_split.place(ctx)[1] if self.rank_split else 1

    def read_hints(self) -> ReadHints | None:
        """The hints of the chain's readers together, if it has any."""
        found = [hints for source in self.inputs if (hints := source.read_hints())]
        return ReadHints.joined(found) if found else None

    def cache(self) -> Cache:
        """The machine's cache, as the first source of the chain was given it."""
        return self.inputs[0].cache() if self.inputs else settings_from(None).cache()

    def output_length(self, ctx: Context) -> int | None:
        """How many items all workers of this rank yield together, if that is known."""
        if self.traits.endless:
            return None
        return self.plan(ctx).length if self.traits.indexed else self._stream_length(ctx)

    def _stream_length(self, ctx: Context) -> int | None:
        return None

    def reordering(self, ctx: Context) -> Reordering | None:
        """How it shuffles or splits with these ranks and workers, if it does."""
        return None

    def unit(self, ctx: Context, in_turn: bool = False) -> str:
        """What the items are to a stage that reorders them. Taking turns needs no index."""
        if self.traits.indexed and self.traits.whole_files:
            return f"{next(self.nodes()).plan(ctx).length} whole files"
        kind = "batches" if self.traits.batched else "samples"
        return kind if in_turn else f"{'indexed' if self.traits.indexed else 'streamed'} {kind}"

    @property
    def functions(self) -> list[Any]:
        """The user's own code among the arguments."""
        values = [getattr(self, f.name) for f in dataclasses.fields(self) if f.compare]
        values += [part for value in values if isinstance(value, dict) for part in value.values()]
        return [value for value in values if callable(value) and not is_ours(value)]

    @property
    def runs_user_code(self) -> bool:
        return bool(self.functions)

    @property
    def may_run_early(self) -> bool:
        """Whether nobody can tell if it works on another thread, on items that are never used."""
        return not (self.runs_user_code or self.replaces)

    def seeder(self, ctx: Context) -> Seeder:
        """Seeds the generators that the stage's functions draw from."""
        return Seeder(self.functions, self.key(ctx, None), ctx.drawn)

    @functools.cached_property
    def details(self) -> dict[str, int]:
        """What the output depends on besides `call` and `identity`, by name.

        It is taken when the stage is made, before any function has changed what it holds.
        """
        return self._details()

    def _details(self) -> dict[str, int]:
        chooses = not (self.one_to_one or self.batcher)
        return {
            name + (f" (function {number + 1})" if number else ""): key
            for number, fn in enumerate(self.functions)
            for name, key in details_of(fn, chooses).items()
        }

    def advice(self, chain: Node) -> list[str]:
        """Ways to make this stage of `chain` quicker that are not yet used, and change no value."""
        return []

    def on_numbers(self, numbered: Callable[[Node], Node]) -> Node:
        """A stage that orders the numbers of samples as this orders samples, for `check`.

        Args:
            numbered: Gives the same for an input.
        """
        inputs = [numbered(source) for source in self.inputs]
        return inputs[0] if self.one_to_one else self.with_inputs(inputs)

    def as_saved(self, call: str) -> Node | None:
        """This stage with the arguments of a checkpoint's `call`, if they may change in a run."""
        return None

    def unchanged(self, saved: Any, count: int, ctx: Context) -> int:
        """How many first items are those of the stage `saved`, if `count` of the inputs' are."""
        return 0

    def check(self, ctx: Context) -> None:
        """Raise or warn of what would go wrong with these ranks and workers."""

    @functools.cached_property
    def traits(self) -> Traits:
        return self._traits()

    def _traits(self) -> Traits:
        return Traits()

    def plan(self, ctx: Context) -> Plan:
        """The output of an indexed stage. Planning reads no samples."""
        raise NotImplementedError

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        """The output of a stage that is not indexed."""
        raise NotImplementedError

    def stream(self, ctx: Context, pass_index: int, state: Any = None) -> Iterator[Element]:
        """This worker's items of pass `pass_index`, from the start or from an element's `state`."""
        if not self.traits.indexed:
            return self._stream(ctx, pass_index, state)
        worker, workers = self.share(ctx)
        plan = shuffle_early(self.plan(ctx), ctx)
        return walk(
            plan, ctx, pass_index, range(worker if state is None else state, plan.length, workers)
        )

    def share(self, ctx: Context) -> tuple[int, int]:
        """Which share of how many this worker produces at this place in the chain."""
        return (ctx.worker, ctx.workers) if self.traits.by_worker else (0, 1)

    def quota(self, ctx: Context, total: int) -> int:
        """How many of `total` items of a stream are this worker's."""
        worker, workers = self.share(ctx)
        return len(range(worker, total, workers))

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

    def identity(self) -> int | None:
        """A key for the data of a source."""
        return None

    def call(self, shown: Callable[[dataclasses.Field[Any]], bool] = lambda f: f.repr) -> str:
        """This stage as it is typed."""
        arguments = [
            ("" if f.default is dataclasses.MISSING else f"{f.name}=") + show(value)
            for f in dataclasses.fields(self)
            if shown(f) and (value := getattr(self, f.name)) is not f.default and value != f.default
        ]
        return f"{self.name}({', '.join(arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        state = {f.name: portable(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return {**state, **{name: kept for name, kept in vars(self).items() if name == "details"}}


@node
class Stage(Node):
    """A node with one input. It defines `plan` for indexed input, `_stream` for any, or both.

    Without `plan` it makes the chain a stream. Without `_stream` it cannot follow one.
    """

    upstream: Node = field(repr=False, compare=False)
    from_shards: bool = field(default=False, repr=False, compare=False, kw_only=True)
    """Whether it was typed before the reader, and so follows the stages that plan the items."""

    before_reader: ClassVar[bool] = False
    """Whether it may be typed between `list_shards` and a reader, to work on the samples."""

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.upstream,)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, upstream=inputs[0])

    @functools.cached_property
    def traits(self) -> Traits:
        traits = self._traits()
        if type(self).plan is Node.plan:
            traits = replace(traits, indexed=False)
        if self.upstream.traits.lanes and not (traits.indexed and self.keeps_lanes):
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

    def _traits(self) -> Traits:
        return self.upstream.traits

    @property
    def batcher(self) -> Batch | None:
        batcher = self.upstream.batcher
        return batcher if batcher and (self.one_to_one or batcher.drop_last) else None

    @property
    def keeps_lanes(self) -> bool:
        """Whether it gives the same global steps on any number of ranks, if its input does."""
        return self.one_to_one

    def _warn_in_lanes(self, problem: str) -> None:
        if self.traits.lanes:
            warnings.warn(
                f"despite lanes=, {self.call()} depends on the number of ranks: {problem}",
                stacklevel=1,
            )

    @property
    def epoch_limit(self) -> int | None:
        """The items of an epoch, if this stage lets each epoch go on where the last stopped."""
        return None

    def _shuffling(self, unit: str, seed: int | None) -> Reordering:
        return Reordering(self.call(lambda f: f.compare and f.name != "seed"), unit, True, seed)

    def on_whole_files(self) -> Stage:
        """This stage as it works on files that are then streamed."""
        return self

    def keeping_remainder(self) -> Stage:
        """This stage as it neither pads nor drops items to keep ranks in step."""
        return self

    def items_per_output(self, ctx: Context) -> int:
        """How many items of its input each item uses up, in order; or 0 if it reorders them."""
        return int(self.one_to_one)

    def inputs_used(self, count: int, ctx: Context) -> int:
        """How many items of its input the first `count` items of a pass use up."""
        return count * self.items_per_output(ctx)

    def unchanged(self, saved: Any, count: int, ctx: Context) -> int:
        size: int = saved.items_per_output(ctx)
        return size and count // size

    def _stream_length(self, ctx: Context) -> int | None:
        count = self.upstream.output_length(ctx)
        return None if count is None else self._length_from(count, ctx)

    def keeps_count(self, ctx: Context) -> bool:
        """Whether the length of its input decides its own."""
        return self._length_from(1, ctx) is not None

    def _length_from(self, count: int, ctx: Context) -> int | None:
        """The length of a stream whose input has `count` items."""
        return count if self.one_to_one else None


@node
class PassThrough(Stage):
    """A stage that hands its items on unchanged."""

    one_to_one = True

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, ids, measure)

    def on_numbers(self, numbered: Callable[[Node], Node]) -> Node:
        return self.with_inputs([numbered(self.upstream)])

    def plan(self, ctx: Context) -> Plan:
        return self.upstream.plan(ctx)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return self.upstream.stream(ctx, pass_index, state)


def linearize(end: Node) -> tuple[Node, list[Stage]]:
    """The source of a chain, and the stages that follow it up to `end`."""
    stages: list[Stage] = []
    while isinstance(end, Stage):
        stages.insert(0, end)
        end = end.upstream
    return end, stages


def rewrite(chain: Node, change: Callable[[Node], Node]) -> Node:
    """The chain with `change(stage)` in the place of each stage, sources first."""
    return change(chain.with_inputs([rewrite(source, change) for source in chain.inputs]))


def rebase(source: Node, stages: list[Stage]) -> Node:
    """The same stages on another source."""
    for stage in stages:
        source = replace(stage, upstream=source)
    return source
