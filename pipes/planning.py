"""The methods of a pipe that plan its items while the chain is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._util.randomness import derive
from ._util.validate import check_callable, check_choice, check_int, check_seed
from .core.collate import Collate
from .core.field import classes_in
from .errors import DataError, UsageError
from .readers import ReaderMethods
from .stages.bad_rows import without_bad_rows
from .stages.bucket import equal_buckets, similar_buckets
from .stages.calls import typed_call
from .stages.damaged import ReplaceDamaged, without_unreadable
from .stages.durations import seconds_of
from .stages.fixed_input import (
    as_array,
    fixed_part,
    labels_of,
    length_of,
    parts_of,
    read_headers,
)
from .stages.node import Node, Stage, rebase
from .stages.pack import Pack, lengths_from
from .stages.random_split import hashed_parts, split_parts
from .stages.reindex import Rebatch, Reindex
from .stages.sample import Sample
from .stages.selection import Select
from .stages.where import mask_of, refuse_undecoded

P = TypeVar("P", bound="PlanningMethods")
Values = str | int | ArrayLike
"""The name of a field, a place in tuples, or one value for each item."""


class PlanningMethods(ReaderMethods):
    """The part of `Pipe` that chooses, buckets and packs samples, and keeps the chain indexed."""

    @property
    def classes(self) -> list[str] | None:
        """The names of labels 0, 1, 2..., if the source knows them and no `map` may change labels.

        >>> import shardpipes as sp
        >>> class Pets(list):
        ...     classes = ["cat", "dog"]
        >>> sp.from_iterable(Pets([{"label": 1}])).batch(8).classes
        ['cat', 'dog']
        """
        return classes_in(self._traits.fields.values())

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each column that the reader has numbered, the values of its ids 0, 1, 2...

        Give this to the reader of other files, so that they get the same ids.

        >>> import pathlib, shardpipes as sp
        >>> _ = pathlib.Path("a.csv").write_text("city,price\\nRome,1\\nOslo,2")
        >>> sp.list_shards("a.csv").read_csv(categories=["city"]).categories
        {'city': ['Oslo', 'Rome']}
        """
        specs = (item for stage in self._chain.nodes() for item in stage.traits.fields.items())
        return {name: list(spec.categories) for name, spec in specs if spec.categories}

    def select(self: P, which: ArrayLike) -> P:
        """Some of the items, the same in every pass.

        Args:
            which: Their positions, in the order in which you want them; or a boolean mask.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(["a", "b", "c"]).select([2, 0]))
        ['c', 'a']
        """
        return self._planned("select", lambda fixed: Select.of(fixed, "select(...)", which))

    def where(
        self: P, fn: Callable[[dict[Any, NDArray[Any]]], ArrayLike], *, fields: Sequence[Any]
    ) -> P:
        """The items for which `fn` is true. Unlike `filter`, this keeps the length known.

        Args:
            fn: From a dict of columns, as numpy arrays, to a mask. It is called at once. Numbers
                with nulls come as floats with NaN.
            fields: The columns that it gets, which the reader need not deliver. No other is read.

        >>> import shardpipes as sp
        >>> samples = sp.from_iterable([{"x": 3}, {"x": 8}])
        >>> list(samples.where(lambda columns: columns["x"] > 5, fields=["x"]))
        [{'x': 8}]
        """
        names = [fields] if isinstance(fields, str | int) else list(fields)
        text = typed_call(
            PlanningMethods.where, {"fn": check_callable("where()", fn), "fields": names}
        )

        def make(fixed: Node) -> Stage:
            mask = mask_of(fixed, fn, names)
            if mask.dtype != bool:
                raise UsageError(
                    f"the function of {text} must return a boolean mask, as "
                    f"lambda c: c['label'] < 10 does; not {mask!r:.80}"
                )
            if mask.size and (mask.all() or not mask.any()):
                refuse_undecoded(fixed, text, fn, names)
            return Select.of(fixed, text, mask)

        return self._planned("where", make)

    def random_split(
        self: P,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        by: Values | None = None,
        stratify: Values | None = None,
        key: Values | None = None,
    ) -> list[P]:
        """Pipes that share no item and together hold all, the same in every epoch.

        Args:
            fractions: The share of each. They add up to 1.
            seed: Decides the split. `with_seed` does not change it.
            by: A field, or a value for each item. Items with one value stay together.
            stratify: Likewise. Each pipe gets its share of the items with each value.
            key: Likewise, of integers or text. A hash of the value alone decides an item's pipe,
                so it stays there when others are added or removed. The shares are approximate.

        >>> import shardpipes as sp
        >>> train, val = sp.from_iterable(range(10)).random_split([0.8, 0.2])
        >>> len(train), len(val), sorted([*train, *val]) == list(range(10))
        (8, 2, True)
        """
        shares = as_array(fractions)
        numbers = shares.ndim == 1 and shares.dtype.kind in "iuf"
        if not (numbers and (shares >= 0).all() and math.isclose(shares.sum(), 1, abs_tol=1e-6)):
            raise UsageError(f"fractions must add up to 1, as [0.9, 0.1] do; not {fractions!r:.80}")
        fixed, _ = self._fixed_part("random_split")
        seed = check_int("seed", seed, None)
        group, stratum = (None if v is None else labels_of(fixed, v) for v in (by, stratify))
        if key is None:
            parts = split_parts(
                fixed, shares.tolist(), derive(seed, "random_split"), group, stratum
            )
        elif by is None and stratify is None:
            parts = hashed_parts(
                shares.tolist(), derive(seed, "random_split"), parts_of(fixed, key)
            )
        else:
            raise UsageError("key= keeps equal values together by itself; remove by= and stratify=")
        given = {"fractions": shares.tolist(), "seed": seed, "by": _named(by), "key": _named(key)}
        text = typed_call(PlanningMethods.random_split, {**given, "stratify": _named(stratify)})

        def part(number: int) -> P:
            if not (mask := parts == number).any() and shares[number]:
                units = (
                    f"{length_of(fixed)} items"
                    if group is None
                    else f"{len(np.unique(group.joined()))} groups"
                )
                raise UsageError(f"{text} leaves part {number} of {units} empty; give it more")
            return self._planned("random_split", lambda f: Select.of(f, f"{text}[{number}]", mask))

        return [part(number) for number in range(len(shares))]

    def sample(self: P, weights: Values, n: int | None = None, *, seed: int | None = None) -> P:
        """Sample by weight, anew in each pass. An item that comes twice is augmented anew.

        Args:
            weights: A number for each item, or the field that holds it. They need not add up to 1.
            n: The items of a pass. By default, as many as there are.
            seed: By default, the chain's seed.

        >>> import shardpipes as sp
        >>> sorted(sp.from_iterable(["a", "b", "c", "d"]).sample([1, 0, 3, 0]))
        ['a', 'c', 'c', 'c']
        """
        n, seed = None if n is None else check_int("n", n), check_seed(seed)
        text = typed_call(
            PlanningMethods.sample, {"weights": _named(weights), "n": n, "seed": seed}
        )
        return self._planned(
            "sample", lambda f: Reindex(f, Sample.of(f, text, weights, n), seed, text=text)
        )

    def balance(self: P, field: Values, n: int | None = None, *, seed: int | None = None) -> P:
        """Like `sample`, with weights that make every value of a field as likely.

        Args:
            field: Such as "label"; or a value for each item.
            n: The items of a pass. By default, as many as there are.
            seed: By default, the chain's seed.

        >>> import shardpipes as sp
        >>> samples = sp.from_iterable([{"label": 0}] * 3 + [{"label": 1}])
        >>> sorted(sample["label"] for sample in samples.balance("label", 12))
        [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]
        """
        n, seed = None if n is None else check_int("n", n), check_seed(seed)
        text = typed_call(PlanningMethods.balance, {"field": _named(field), "n": n, "seed": seed})
        return self._planned(
            "balance", lambda f: Reindex(f, Sample.balanced(f, text, field, n), seed, text=text)
        )

    def durations(self, field: str) -> NDArray[np.float64]:
        """The duration of each sample's audio in seconds, for `bucket` and `select`. NaN if bad.

        They are read from the files' headers, once for each machine.

        Args:
            field: The field that holds WAV, FLAC, MP3, Ogg Vorbis or Opus files.

        >>> import io, numpy as np, soundfile, shardpipes as sp
        >>> soundfile.write(file := io.BytesIO(), np.zeros(4000), 8000, format="FLAC")
        >>> sp.from_iterable([{"sound": file.getvalue()}]).durations("sound")
        array([0.5])
        """
        fixed, _ = self._fixed_part("durations", replacing=True)
        return seconds_of(read_headers(fixed, field), field)

    def bucket(
        self: P,
        by: Values,
        *,
        size: int | None = None,
        max_tokens: float | None = None,
        collate: Collate | None = None,
        seed: int | None = None,
    ) -> P:
        """Batches of samples that are alike, made anew in each pass and in a random order.

        Args:
            by: A field, or a value for each sample.
            size: The most samples in a batch. Without `max_tokens`, they have equal values of `by`.
            max_tokens: Batch samples of similar length, so that count times longest is at most
                this. `by` holds sequences, audio that `Audio` decodes, or numbers such as
                durations.
            collate: Such as `Pad()`, whose `multiple` counts towards `max_tokens`.
            seed: By default, the chain's seed.

        >>> import shardpipes as sp
        >>> samples = sp.from_iterable([{"ids": [1] * n} for n in (2, 2, 8, 2, 8, 2, 2)])
        >>> batches = samples.bucket("ids", max_tokens=10, collate=sp.Pad())
        >>> sorted(tuple(batch["ids"].shape) for batch in batches)
        [(1, 8), (1, 8), (5, 2)]
        """
        if size is None and max_tokens is None:
            raise UsageError(
                "bucket() needs max_tokens= for similar lengths, or size= for equal values"
            )
        if max_tokens is not None and not (
            isinstance(max_tokens, Real) and 0 < max_tokens < math.inf
        ):
            raise UsageError(f"max_tokens must be a number above 0, not {max_tokens!r}")
        size, seed = None if size is None else check_int("size", size), check_seed(seed)
        collate = collate and check_callable("collate", collate)
        given = {"size": size, "max_tokens": max_tokens, "collate": collate, "seed": seed}
        text = typed_call(PlanningMethods.bucket, {"by": _named(by), **given})

        def make(fixed: Node) -> Stage:
            if max_tokens is None:
                buckets = equal_buckets(fixed, by, size or 0)
            else:
                buckets = similar_buckets(fixed, by, max_tokens, size, collate)
            return Rebatch(fixed, buckets, seed, collate, text=text)

        return self._planned("bucket", make, replacing=True)

    def pack(
        self: P,
        length: int,
        *,
        field: str = "input_ids",
        mode: Literal["best_fit", "concat"] = "best_fit",
        overflow: Literal["split", "truncate", "drop"] | None = None,
        pad_id: int = 0,
        keep: Sequence[str] = (),
        shift: bool = False,
        multiple: int = 1,
        lengths: Values | None = None,
    ) -> P:
        """Fill rows of `length` tokens with documents: `input_ids`, `position_ids` and `labels`.

        Positions restart with each document. Labels are the documents' own `labels`, or else their
        tokens, with -100 on padding, on each first token, and where a loss mask is 0. The rows are
        the same in every pass. Their batches keep the documents apart in `model(**batch)`.

        Args:
            length: The tokens in a row.
            field: The field that holds each document's tokens.
            mode: "best_fit" cuts only documents that are longer than a row. "concat" joins them in
                their order and cuts anywhere.
            overflow: Whether such long documents go on in other rows, lose their ends, or are
                left out. By default they are split, but truncated if they have questions without
                labels, so that no answer is learned without its question.
            pad_id: Fills what is left of a row.
            keep: More fields to carry along. One with a number for each token is packed as the
                tokens are. Of any other, a row has a list with a value for each document.
            shift: Make each label the token after its input, as torchtitan and Megatron need it.
            multiple: Pad each document to a multiple of this, as context parallelism needs it.
            lengths: A stored field with the count of each document's tokens, or those counts. A
                `map` before `pack` may then make the tokens.

        >>> import shardpipes as sp
        >>> documents = sp.from_iterable([{"input_ids": ids} for ids in ([1, 2, 3], [4, 5])])
        >>> for name, values in documents.pack(6).peek().items():
        ...     print(name, values.tolist())
        input_ids [1, 2, 3, 4, 5, 0]
        position_ids [0, 1, 2, 0, 1, 0]
        labels [-100, 2, 3, -100, 5, -100]
        """
        check_choice("mode", mode, "best_fit", "concat")
        check_choice("overflow", overflow, "split", "truncate", "drop", None)
        length, multiple = check_int("length", length), check_int("multiple", multiple)
        pad_id, keep = (
            check_int("pad_id", pad_id, 0),
            (keep,) if isinstance(keep, str) else (*keep,),
        )
        if length > 1 << 24:
            raise UsageError(f"length counts the tokens of one row, at most 2**24, not {length}")
        if length % multiple:
            raise UsageError(f"length must be a multiple of {multiple}, not {length}")
        options = (length, field, mode, overflow or "split", pad_id, keep, bool(shift), multiple)

        def make(documents: Node) -> Stage:
            try:
                return Pack(documents, *options).planned(lengths, not overflow)
            except DataError:
                if not any(isinstance(stage, ReplaceDamaged) for stage in self._chain.nodes()):
                    raise
            documents = without_unreadable(documents, lengths_from(documents, field, lengths))
            return Pack(documents, *options).planned(lengths, not overflow)

        return self._planned("pack", make)

    def _fixed_part(self, method: str, replacing: bool = False) -> tuple[Node, list[Stage]]:
        return fixed_part(without_bad_rows(self._chain, method, replacing), method, replacing)

    def _planned(self: P, method: str, make: Callable[[Node], Node], replacing: bool = False) -> P:
        """Add the planning stage that `make` builds, before the stages typed before the reader.

        The stage must keep its plan in a field, so that workers and copies do not plan again.
        """
        fixed, later = self._fixed_part(method, replacing)
        stage = make(fixed)
        chain = rebase(stage, later)
        for each in chain.nodes():
            _ = each.details  # before its functions run
        return type(self)(chain, (*self._calls, stage.call()))._following([self], False)


def _named(values: Values | None) -> Any:
    """Return the text for `values` in a stage's call. A list is hashed in `details` instead."""
    return values if isinstance(values, str | int | None) else "..."
