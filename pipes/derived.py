"""The methods of a pipe that keep what it computes, and that find its samples by key."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._util.validate import check_choice
from .caching import Cached
from .caching.inputs import hashes_of
from .errors import UsageError
from .formats.arrow.in_memory import rows_of_table
from .lookup import Lookup
from .map_style import MapDataset
from .planning import PlanningMethods
from .stages.calls import typed_call
from .stages.fixed_input import fixed_part, length_of, read_at, read_field
from .stages.join import Join, check_matches, has_match
from .stages.key_index import KeyIndex
from .stages.node import Node
from .stages.selection import Select
from .stages.sources import Items, Read
from .stages.unordered import without_order

P = TypeVar("P", bound="DerivedMethods")


class DerivedMethods(PlanningMethods):
    """The part of `Pipe` that caches, joins and looks up samples."""

    def cache(
        self: P,
        path: str | os.PathLike[str] | None = None,
        *,
        version: str | int | None = None,
        types: Mapping[str, str] | None = None,
    ) -> P:
        """Compute each sample once, and keep it for later epochs, workers, ranks and jobs.

        A few samples are computed now, and the others when they are first needed. The chain before
        it must be indexed, and must not draw random numbers. Shuffles and splits that are typed
        before the reader apply to the cached samples. If the data, the functions or the values
        that they hold change, the samples are computed anew.

        Args:
            path: A folder, which becomes a paged dataset. By default, one in the machine's cache.
            version: Change it to compute the samples anew, as when a file that your function opens
                has changed. With `path`, it takes the place of comparing the functions.
            types: Types for fields that a few samples do not reveal, as in `write_paged`.

        >>> import shardpipes as sp
        >>> words = sp.from_iterable([{"text": "a b"}, {"text": "c"}])
        >>> counts = words.map(lambda s: {"words": len(s["text"].split())}).cache("counts")
        >>> list(counts) == list(sp.open_dataset("counts")) == [{"words": 2}, {"words": 1}]
        True
        """
        if not isinstance(version, str | int | None):
            raise UsageError(f"version must be a text or an integer, not {version!r:.80}")
        given = {"path": path and os.fspath(path), "version": version, "types": types}
        text = typed_call(DerivedMethods.cache, given)
        readers = self._reader_calls()
        return self._planned("cache", lambda f: Cached.of(f, text, path, version, types, readers))

    def join(
        self: P,
        other: Any,
        on: str,
        *,
        other_on: str | None = None,
        missing: Literal["raise", "drop", "keep"] = "raise",
    ) -> P:
        """Add the fields of the sample of `other` that has the same key.

        The keys of `other` are read now, and its other fields only for the batches that need them.

        Args:
            other: An indexed pipe that does not shuffle, a dataset, a table or a list of dicts. No
                key may be in it twice.
            on: The field that holds the key, an integer or a text.
            other_on: That field's name in `other`, if it differs.
            missing: For a sample without a match: "raise" an error, "drop" it, or "keep" it
                without the other fields.

        >>> import shardpipes as sp
        >>> labels = [{"id": "b", "label": 1}, {"id": "a", "label": 0}]
        >>> list(sp.from_iterable([{"id": "a", "x": 5}]).join(labels, on="id"))
        [{'id': 'a', 'x': 5, 'label': 0}]
        """
        check_choice("missing", missing, "raise", "drop", "keep")
        if not (isinstance(on, str) and isinstance(other_on, str | None)):
            raise UsageError(f"on must be the name of one field, such as 'id', not {on!r:.80}")
        index = _as_pipe(self, other)._key_index(other_on or on, "the other input of join")

        def joined(chain: Node) -> Join:
            return Join(chain, on, missing, other=index.chain, index=index)

        def matched(fixed: Node) -> Node:
            _ = joined(fixed).traits  # raises for a wrong field
            mask = has_match(fixed, on, index)
            if missing == "raise" or not mask.any():
                check_matches(fixed, on, index, mask)
            return joined(fixed if mask.all() else Select.of(fixed, "join(...)", mask))

        if missing == "drop" or (missing == "raise" and self._can_read(on)):
            return self._planned("join", matched)
        stage = joined(self._chain)
        return type(self)(stage, (*self._calls, stage.call()))._following([self], True)

    def lookup(self, field: str) -> Lookup:
        """The samples as a mapping from the values of one field, for use in your own functions.

        Args:
            field: It holds an integer or a text, which no two samples share.

        >>> import shardpipes as sp
        >>> texts = sp.from_iterable([{"id": 7, "text": "a"}, {"id": 9, "text": "b"}]).lookup("id")
        >>> texts[9], [sample["text"] for sample in texts[[9, 7]]], 8 in texts
        ({'id': 9, 'text': 'b'}, ['b', 'a'], False)
        """
        return Lookup(self._key_index(field, "lookup"))

    def column(self, name: str | int) -> NDArray[Any]:
        """One field of all samples, in their stored order. No other field is read.

        Shuffles, splits, repeats and batches make no difference to it. The array holds objects,
        unless the values are numbers or arrays of one shape.

        Args:
            name: A field, or a place in tuples.

        >>> import numpy as np, shardpipes as sp
        >>> samples = sp.from_iterable([{"label": 1}, {"label": 0}, {"label": 1}])
        >>> np.bincount(samples.shuffle(10).batch(2).column("label"))
        array([1, 2])
        """
        return read_field(fixed_part(without_order(self._chain), "column", True)[0], name)

    def _key_index(self, field: str, method: str) -> KeyIndex:
        fixed, _ = self._fixed_part(method)
        return KeyIndex(
            fixed, field, lambda: (hashes_of(fixed, functions=True), *self._reader_calls())
        )

    def _can_read(self, field: str) -> bool:
        """Tell whether a field of all samples can be read while the chain is built."""
        if any(isinstance(stage, Items) and stage.functions for stage in self._chain.nodes()):
            return False  # a user's dataset would load all of its items
        try:
            fixed, _ = fixed_part(self._chain, "join")
            read_at(fixed, field, np.arange(min(1, length_of(fixed))))
        except UsageError:
            return False
        return True

    def _reader_calls(self) -> list[str]:
        """Find the readers with their options, which only the text of the chain has."""
        return re.findall(r"\.(read(?:_\w+)?\(.*?\))(?=[.\],]|$)", repr(self))


def _as_pipe(like: DerivedMethods, other: Any) -> DerivedMethods:
    if isinstance(other, DerivedMethods):
        return other
    if (
        rows := other._dataset if isinstance(other, MapDataset) else rows_of_table(other)
    ) is not None:
        return type(like)(Read(rows), ())
    if isinstance(other, str | Mapping) or not hasattr(other, "__getitem__"):
        raise UsageError(
            f"join() takes a pipe, a dataset, a table or a list of dicts, not {other!r:.80}. For "
            "files, give it a pipe such as list_shards(path).read_csv()."
        )
    return type(like)(Items(other), ())
