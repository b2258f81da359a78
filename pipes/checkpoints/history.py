"""Continuing a run whose data or mix has changed, without repeating or losing a sample.

A checkpoint holds a *record* of how its chain draws from its inputs. When it is restored into
another chain, that record and its position join the run's *history*. Every restore replays the
history without reading, to find what is used of each input. The pass that was open then finishes
with a chain over what is left, and a mix also continues its inputs in the passes after it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

from .._util.arrays import Ints, groups
from .._util.randomness import derive
from ..core.plan import Context, Plan
from ..core.readahead import ReadHints
from ..stages.limit import Repeat
from ..stages.mix import Mix
from ..stages.mix_order import MixOrder
from ..stages.node import Node, Stage, linearize, node, rebase
from ..stages.selection import Select
from ..stages.shuffle import Shuffle, ShuffleShards
from ..stages.split import SplitByRank
from ..stages.traits import Traits
from .corpus import Corpus, InputChain, keeps_passes
from .elastic import Planned, Progress, replay
from .fingerprint import data_of
from .inventory import Inventory
from .leftover import recording
from .marks import Marks

Record = dict[str, Any]

_SHUFFLES = (Shuffle, ShuffleShards)
_TRAITS = ("endless", "batched", "repeats", "scheduled", "shuffled")


class ChainShape:
    """A chain up to its last reordering stage, split into its inputs and the stages on `top`."""

    def __init__(self, ordered: Node) -> None:
        source, stages = linearize(ordered)
        self.ordered = ordered
        self.mix = source if isinstance(source, Mix) else None
        repeats = [n for n, stage in enumerate(stages) if isinstance(stage, Repeat)]
        self.top = stages if self.mix else stages[repeats[0] :] if repeats else []
        self.repeat = next((stage for stage in self.top if isinstance(stage, Repeat)), None)
        if self.mix:
            chains = dict(zip(map(str, self.mix.labels), self.mix.sources, strict=True))
        else:
            chains = {"": self.repeat.upstream if self.repeat else ordered}
        self.inputs = {label: InputChain(chain) for label, chain in chains.items()}
        self.data = {label: _data_key(chain) for label, chain in chains.items()}
        self.runs: dict[int, ReplayedRun] = {}

    @staticmethod
    def of(ordered: Node) -> ChainShape:
        """Get a chain's shape. It is cached on the chain, since it looks at every file."""
        if (shape := vars(ordered).get("shape")) is None:
            shape = vars(ordered)["shape"] = ChainShape(ordered)
        return shape

    def obstacle(self) -> Stage | None:
        """Find a stage that prevents tracking the used items, if there is one."""
        mix, repeat = self.mix, self.repeat
        if mix and repeat and (repeat.times or isinstance(mix.weights, dict)):
            return repeat
        splits = [s for s in (mix.nodes() if mix else ()) if isinstance(s, SplitByRank)]
        others = (stage for stage in self.top if stage is not repeat and not keeps_passes(stage))
        return next(others, None) or next((s for s in splits if s.remainder == "keep"), None)

    def outlasts(self, record: Record) -> bool:
        """Whether the pass of `record` depends on earlier history, which must then be kept."""
        return bool(record["is_rest"] or (self.mix and not self.repeat))

    def with_top(self, joint: Node, once: bool = False) -> Node:
        """Rebuild the `top` stages on `joint`. With `once`, a finite `repeat` makes one pass."""
        if not (once and self.repeat and self.repeat.times):
            return rebase(joint, self.top)
        return rebase(joint, [replace(self.repeat, times=1), *self.top[1:]])


def _data_key(chain: Node) -> str:
    chosen = [key for s in chain.nodes() if isinstance(s, Select) for key in s.details.values()]
    return f"{derive(data_of(chain), *chosen):016x}"


def calls_key(chain: Node) -> int:
    """A key for the stages of an input, except for those that select its samples."""
    stages = (s for s in chain.nodes() if s.facts.in_fingerprint and not isinstance(s, Select))
    return derive(*(stage.call(lambda f: f.compare) for stage in stages)) >> 32


class ReplayedRun:
    """A chain with its history replayed. Without a history, it is the chain itself."""

    def __init__(self, shape: ChainShape, ctx: Context, history: list[Record], texts: Any) -> None:
        self.shape, self._texts = shape, texts
        self._corpora: dict[str, Corpus] = {}
        self.pass_index = -1
        """The pass during which the latest change happened."""
        self._has_rest = False
        self.done = 0
        """How many items of pass `pass_index` the mix had yielded."""
        self.rest: Node | None = None
        """A chain whose pass 0 is the rest of pass `pass_index`, if that was partly used."""
        self.after = shape.ordered
        """The chain for all other passes."""
        for number, record in enumerate(history):
            self._replay(record, replace(ctx, rank=None), is_first=not number)
        if history:
            self._finish()

    @staticmethod
    def of(shape: ChainShape, ctx: Context, history: list[Record], texts: Any) -> ReplayedRun:
        if not history:
            return ReplayedRun(shape, ctx, history, texts)
        key = derive(json.dumps(history, sort_keys=True), ctx.seed)
        if key not in shape.runs:
            shape.runs = {key: ReplayedRun(shape, Context(seed=ctx.seed), history, texts)}
        return shape.runs[key]

    # Saving.

    def record(self, ctx: Context, progress: Progress, world: int) -> tuple[Record, dict[str, str]]:
        """Record how the pass of `progress` uses the inputs. Also return the inventory texts."""
        inputs, texts = {}, dict[str, str]()
        for label, each in self.shape.inputs.items():
            inventory = each.inventory
            texts |= {inventory.key: inventory.text} if inventory else {}
            inputs[label] = {
                "calls": calls_key(each.whole),
                "data": self.shape.data[label],
                "inventory": inventory and inventory.key,
                "left": self._corpora[label].counts() if self._corpora else {},
            }
        world = progress.used[0][0] if progress.used else world
        is_rest = self._has_rest and progress.pass_index == self.pass_index
        record = {"progress": progress, "world": world, "is_rest": is_rest, "inputs": inputs}
        if self.shape.mix:
            mix = linearize(self.rest if is_rest and self.rest else self.after)[0]
            assert isinstance(mix, Mix)
            record["mix"] = self._mix_record(mix, replace(ctx, rank=(0, world)))
        return record, texts

    def _mix_record(self, mix: Mix, ctx: Context) -> Record:
        contexts: list[Context] = []

        def plan(ctx: Context) -> Plan:
            contexts.append(ctx)
            return mix.plan(ctx)

        self.shape.with_top(Planned(mix, plan)).plan(ctx)
        plans = mix.input_plans(contexts[0])
        hints = ReadHints.joined([each.hints for each in plans])
        return {
            "labels": list(map(str, mix.labels)),
            "draws": asdict(mix.draws(plans, contexts[0])),
            "hints": {name: getattr(hints, name) for name in ("block", "stored_bytes", "window")},
            "traits": [name for name in _TRAITS if getattr(mix.traits, name)],
            "shuffles": [sum(isinstance(s, kind) for s in mix.nodes()) for kind in _SHUFFLES],
            "has_names": bool(mix.names),
        }

    # Replaying.

    def _change(self, label: str, data: str, inventory: Inventory | None, counts: Any) -> None:
        each, is_mixed = self.shape.inputs[label], self.shape.mix is not None
        if corpus := self._corpora.get(label):
            corpus.change(data, inventory, counts, anew=each.chain.traits.by_rank or not is_mixed)
        else:
            self._corpora[label] = Corpus(each, data, inventory, 1 if is_mixed else None)

    def _replay(self, record: Record, ctx: Context, is_first: bool) -> None:
        for label, saved in record["inputs"].items():
            if label in self.shape.inputs:
                inventory = saved["inventory"] and Inventory.parse(self._texts[saved["inventory"]])
                self._change(label, saved["data"], inventory, saved["left"])
        progress, is_rest = Progress(*record["progress"]), record["is_rest"]
        self.pass_index, self._has_rest = progress.pass_index, is_rest or bool(progress.used)
        progress = Progress(0 if is_rest else progress.pass_index, progress.used)
        ctx = replace(ctx, rank=(0, record["world"]))
        if self.shape.mix:
            self._replay_mix(self.shape.mix, record, progress, ctx, is_first)
        else:
            self._replay_alone(progress, ctx, is_rest)

    def _first_position(self, joint: Planned, pass_index: int, ctx: Context) -> int:
        """Find the position in `joint` at which a pass of the chain starts."""
        found: list[Ints] = []
        probe = replace(joint, make=lambda ctx: recording(joint.make(ctx), found.append))
        if not (pass_index and (repeat := self.shape.repeat)):
            return pass_index * probe.plan(ctx).length
        plan = rebase(probe, self.shape.top[: self.shape.top.index(repeat) + 1]).plan(ctx)
        plan.select(np.array([pass_index * plan.length]))
        length = probe.plan(ctx).length
        return int(found[0].min()) // length * length

    def _replay_alone(self, progress: Progress, ctx: Context, is_rest: bool) -> None:
        corpus = self._corpora[""]
        corpus.is_early = is_rest
        joint = self._alone(corpus) if is_rest else Planned(corpus.input.whole, corpus.plan)
        first = self._first_position(joint, progress.pass_index, ctx)
        first //= max(1, joint.plan(ctx).length)
        if not is_rest:
            corpus.goal = first + ((self.shape.repeat and self.shape.repeat.times) or 1)

        prefix = progress.used[0][1] if progress.used and not self.shape.top else 0

        def plan(ctx: Context) -> Plan:
            plan = joint.plan(ctx)
            corpus.use_below(ctx, first * plan.length + min(prefix, plan.length))
            return recording(plan, partial(corpus.use, ctx))

        replay(self.shape.with_top(replace(joint, make=plan), is_rest), progress, ctx, prefix)

    def _alone(self, corpus: Corpus) -> Planned:
        is_endless = self.shape.repeat and not self.shape.repeat.times
        return Planned(corpus.input.whole, corpus.plan if is_endless else corpus.rest_of_epoch)

    def _replay_mix(
        self, mix: Mix, record: Record, progress: Progress, ctx: Context, is_first: bool
    ) -> None:
        saved = record["mix"]
        draws = MixOrder(**saved["draws"])
        blank = Plan(draws.length, NotImplemented, hints=ReadHints(**saved["hints"]))
        used: dict[Any, tuple[Context, Marks]] = {}

        def of_rank(ctx: Context) -> Plan:
            return replace(blank, rank=ctx.rank[0] if ctx.rank and mix.traits.by_rank else 0)

        def plan(ctx: Context) -> Plan:
            marks = used.setdefault(ctx.rank if mix.traits.by_rank else None, (ctx, Marks(first)))
            return recording(of_rank(ctx), marks[1].add)

        joint = _PastMix(mix, of_rank, saved)
        first = self._first_position(joint, progress.pass_index, ctx)
        replay(self.shape.with_top(replace(joint, make=plan)), progress, ctx)
        numbers = {label: number for number, label in enumerate(self.shape.inputs)}
        for at, marks in used.values():
            inputs = {
                n: (self._corpora[label], mix.context_of(at, numbers[label]))
                for n, label in enumerate(saved["labels"])
                if label in numbers
            }
            start, firsts = draws.round_start(marks.start)
            for n, (corpus, own) in inputs.items():
                begin = int(draws.round_start(first)[1][n])
                if is_first:
                    corpus.shares = at.shares
                    corpus.is_early = bool(corpus.input.repeat) or not draws.exact_end
                    corpus.start_at(own, begin)
                if not record["is_rest"]:
                    corpus.begin_epoch(own, begin)
                corpus.join_epoch(own)
                corpus.use_below(own, int(firsts[n]))
            for positions in marks.chunks(start):
                which, indexes = draws.locate(positions)
                for n, where in groups(which):
                    if n in inputs:
                        inputs[n][0].use(inputs[n][1], indexes[where])
        marks = next(iter(used.values()))[1]
        count = marks.start - first + sum(map(len, marks.chunks(marks.start)))
        self.done = count + self.done * record["is_rest"]
        for label, corpus in self._corpora.items():
            if label not in saved["labels"] and not record["is_rest"]:
                corpus.goal = None

    # Continuing.

    def _finish(self) -> None:
        shape = self.shape
        if not (shape.mix or self._has_rest):  # a new pass may have any data
            return
        for label, each in shape.inputs.items():
            self._change(label, shape.data[label], each.inventory, None)
            self._corpora[label].finish()
        if not shape.mix:
            self.rest = shape.with_top(self._alone(self._corpora[""]), once=True)
            return
        corpora = [self._corpora[label] for label in shape.inputs]
        arguments = {f.name: getattr(shape.mix, f.name) for f in fields(shape.mix)}
        arguments["sources"] = tuple(Planned(each.input.whole, each.plan) for each in corpora)
        later = partial(_LaterMix, corpora=corpora, **arguments)
        if shape.repeat:  # the repeated mix has one endless pass
            self.rest = shape.with_top(later(is_repeated=True)) if self._has_rest else None
        elif self._has_rest:
            rest = _RestOfMix(corpora=corpora, done=self.done, **arguments)
            self.rest = shape.with_top(rest)
            self.after = shape.with_top(later(first_pass=self.pass_index + 1, before=rest))
        else:
            self.after = shape.with_top(later(first_pass=self.pass_index))


@node
class _PastMix(Planned):
    """Stands in for an earlier mix, with the traits that later stages depend on."""

    saved: Record = field(compare=False)

    def _traits(self) -> Traits:
        saved: dict[str, Any] = {name: name in self.saved["traits"] for name in _TRAITS}
        return replace(self.upstream.traits, **saved)

    def nodes(self) -> Iterator[Node]:
        """Yield the current stages with the earlier number of shuffles, which affects keys."""
        yield from (stage for stage in self.upstream.nodes() if not isinstance(stage, _SHUFFLES))
        for kind, count in zip(_SHUFFLES, self.saved["shuffles"], strict=True):
            yield from [kind(self.upstream, 1)] * count


@node
class _ContinuedMix(Mix):
    corpora: Sequence[Corpus] = field(default=(), repr=False, compare=False)

    def input_plans(self, ctx: Context) -> list[Plan]:
        return self._plans(ctx)  # the inputs have already shuffled their own blocks


@node
class _RestOfMix(_ContinuedMix):
    """The rest of a pass: up to the mix's `length`, or else to the ends of the inputs' passes."""

    done: int = 0

    def draws(self, plans: Sequence[Plan], ctx: Context) -> MixOrder:
        if self.length:
            phases = {max(0, start - self.done): w for start, w in self._phases(plans).items()}
            return self._draws(phases, max(0, self.length - self.done), plans, ctx)
        rests = [each.rest_of_epoch(self.context_of(ctx, n)) for n, each in enumerate(self.corpora)]
        phases = self._phases(rests)
        length = self._length_until(phases[0], np.array([rest.length for rest in rests]))
        return self._draws(phases, length, plans, ctx)

    @property
    def _restarts_inputs(self) -> bool:
        return False


@node
class _LaterMix(_ContinuedMix):
    """Whole passes from `first_pass` on, whose inputs continue where `before` left them."""

    first_pass: int = 0
    before: _RestOfMix | None = field(default=None, repr=False, compare=False)
    is_repeated: bool = False

    @property
    def _restarts_inputs(self) -> bool:
        return super()._restarts_inputs and not self.is_repeated

    def draws(self, plans: Sequence[Plan], ctx: Context) -> MixOrder:
        draws = super().draws(plans, ctx)
        firsts = self.before.draws(plans, ctx).strides.tolist() if self.before else [0] * len(plans)
        if self._restarts_inputs:
            pairs = enumerate(zip(self.corpora, firsts, strict=True))
            firsts = [corpus.next_pass(self.context_of(ctx, n), at) for n, (corpus, at) in pairs]
        bases = firsts - self.first_pass * draws.strides
        return replace(draws, bases=bases.tolist())
