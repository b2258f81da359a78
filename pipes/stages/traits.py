"""`Facts` about a stage and `Traits` of its output, both known while the chain is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..core.field import FieldSpec


@dataclass(frozen=True)
class Facts:
    """Properties of one stage that do not depend on its input."""

    one_to_one: bool = False
    """Whether item `i` comes from item `i` of the input, for every `i`."""
    fixed: bool = False
    """Whether the stage puts the same items at the same positions in all passes and ranks."""
    keeps_lanes: bool = False
    """Whether the stage gives the same global steps on any number of ranks, if its input does."""
    replaces: bool = False
    """Whether the stage may yield a repeat of one sample in place of another."""
    draws: bool = False
    """Whether the stage changes each item at random, or reads a random part of each."""
    side_effects: bool = False
    """Whether the stage has side effects. If not, it may run ahead on items that are never used."""
    before_reader: bool = False
    """Whether the stage may stand between `list_shards` and a reader, to apply to samples."""
    in_fingerprint: bool = True
    """Whether restoring a checkpoint requires this stage to be unchanged."""
    allows_changes: bool = False
    """Whether a checkpoint may be restored after the files or samples have changed."""

    @staticmethod
    def per_item(**others: bool) -> Facts:
        """Make the facts of a stage that maps each item, and keeps its position."""
        return Facts(one_to_one=True, fixed=True, keeps_lanes=True, **others)


@dataclass(frozen=True)
class Traits:
    """What is known of a stage's output without reading any of it."""

    indexed: bool = True
    endless: bool = False
    batched: bool = False
    by_rank: bool = False
    by_worker: bool = False
    own_splits: frozenset[str] = frozenset()
    """The splits ("rank", "worker") that the source does itself, so no stage repeats them."""
    repeats: bool = False
    """Whether one pass holds several passes of the source."""
    replays: bool = False
    """Whether resuming within a pass must reread it from its start."""
    by_epoch: bool = False
    """Whether the items depend on the epoch's number, and not only on their pass."""
    scheduled: bool = False
    """True after `mix(length=)`: the order in time matters, so ranks take items in turn."""
    lanes: int | None = None
    """The `lanes` of `split_by_rank`, which every later stage must preserve."""
    shuffled: bool = False
    permuted: bool = False
    """Whether each pass has its own order, in which any item may come anywhere."""
    chosen: bool = False
    """Whether the items are a subset or a random sample of the source."""
    bucketed: bool = False
    """Whether batches were grouped by `bucket`, and so are not meant to be well mixed."""
    packed: bool = False
    """Whether rows hold several documents, which `position_ids` tell apart."""
    whole_files: bool = False
    """Whether the chain shuffles and splits files, which it then streams."""
    on_device: bool = False
    """Whether a reader or a later stage puts the items on a device."""
    moved: bool = False
    """Whether `to_device` moves the items, which it cannot do in a worker."""
    seed: int | None = None
    fields: Mapping[str, FieldSpec] = field(default_factory=dict)
    """The specs of the known fields."""
    closed: bool = False
    """Whether `fields` lists every field of the items."""

    def lacks(self, name: str) -> bool:
        """Whether items are known not to have this field."""
        return self.closed and name not in self.fields

    def with_field(self, name: str, spec: FieldSpec) -> Traits:
        return replace(self, fields={**self.fields, name: spec})

    def changed(self) -> Traits:
        """Return the traits after user code that may change any field. Only kinds are kept."""
        kinds = {
            name: FieldSpec(kind=spec.kind, whole_dicts=spec.ragged or spec.whole_dicts)
            for name, spec in self.fields.items()
        }
        return replace(self, fields=kinds, closed=False)

    @property
    def kinds(self) -> dict[str, str]:
        # "id" and "index" are extensions for integers in a tar, but plain names elsewhere.
        return {n: s.kind for n, s in self.fields.items() if s.kind or n in ("id", "index")}
