"""Reading the documents that `pack` puts into rows: their tokens, labels and kept fields."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.field import FieldSpec
from ..core.lazy import MISSING, Record
from ..core.plan import Rows
from ..core.tokens import IGNORED, MASKS
from ..errors import DataError, UsageError

_RECENT_TOKENS = 1 << 24


@dataclass(slots=True)
class Document:
    tokens: NDArray[Any]
    labels: NDArray[Any]
    masks: list[NDArray[Any]]
    kept: dict[str, Any]

    def labels_of(self, start: int, stop: int) -> NDArray[Any]:
        """Return the labels of tokens `start` to `stop`, with -100 wherever a mask is 0."""
        labels = self.labels[start:stop]
        for mask in self.masks:
            labels = np.where(mask[start:stop], labels, np.int64(IGNORED))
        return labels

    @property
    def has_prompt(self) -> bool:
        """Whether labelled tokens follow unlabelled ones, as an answer follows its prompt."""
        learned = self.labels_of(1, len(self.tokens)) != IGNORED
        return bool((learned[1:] > learned[:-1]).any())


@dataclass(frozen=True)
class DocumentReader:
    """Extracts and checks the fields that packing needs from each sample."""

    name: str
    """The field that holds the tokens."""
    keep: tuple[str, ...]
    per_token: Mapping[str, FieldSpec] = field(default_factory=dict)
    """The spec of one token's value, for each kept field that has a value per token."""

    def labelling(self, names: Iterable[Any]) -> list[str]:
        """List the labels and the loss masks among these fields. Raise for unknown masks."""
        return [name for name, _ in self._layout(tuple(names)).labelling]

    def read(self, samples: Rows) -> Iterator[Document]:
        items, number = self.narrowed(samples).items, 0
        if isinstance(items, Record):
            listed = set(self.keep) - set(self.per_token)  # these outlive the read buffer
            columns = [iter(v) if n in listed else v.borrow() for n, v in items.fields.items()]
            layout = self._layout(tuple(items.fields))
            rows: Iterator[Any] = zip(repeat(layout), zip(*columns, strict=True))
        else:
            rows = ((self._layout(tuple(item)), tuple(item.values())) for item in items)
        try:
            for layout, values in rows:
                yield self._document(layout, values)
                number += 1
        except _DocumentError as error:
            raise DataError(f"{samples.origin(number)}: pack() needs {error}") from None

    def narrowed(self, samples: Rows) -> Rows:
        """Drop the fields that need not be read."""
        if not isinstance(items := samples.items, Record):
            return samples
        used = (self.name, *self.labelling(items.fields), *self.keep)
        fields = {name: values for name, values in items.fields.items() if name in used}
        return samples.with_items(Record(fields, len(items)))

    def _layout(self, names: tuple[Any, ...]) -> _FieldPositions:
        return _layout(names, self.name, self.keep)

    def _document(self, layout: _FieldPositions, values: tuple[Any, ...]) -> Document:
        tokens = labels = np.asarray(values[layout.tokens] if layout.tokens >= 0 else None)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise _DocumentError(
                f"a flat array of integers in {self.name!r}, but found {_kind(tokens)}"
            )
        masks, kept = [], {}
        for name, at in layout.labelling:
            if (value := values[at]) is None or value is MISSING:
                continue
            if name == "labels":
                labels = _aligned(value, name, tokens.shape, "iu")
            else:
                masks.append(_aligned(value, name, tokens.shape, "biuf"))
        for name, at in layout.kept:
            value = None if at < 0 or values[at] is MISSING else values[at]
            if spec := self.per_token.get(name):
                kinds = "biuf" if np.dtype(spec.dtype).kind == "f" else "biu"
                value = _aligned(value, name, tokens.shape + (spec.shape or ()), kinds)
            kept[name] = value
        return Document(tokens, labels, masks, kept)


class _FieldPositions(NamedTuple):
    """The indexes of the fields among a sample's values. A missing field has -1."""

    tokens: int
    labelling: list[tuple[str, int]]
    kept: list[tuple[str, int]]


@functools.lru_cache(64)
def _layout(names: tuple[Any, ...], tokens: str, keep: tuple[str, ...]) -> _FieldPositions:
    for name in names:
        if "mask" in str(name) and name not in (*MASKS, *keep, "special_tokens_mask"):
            raise UsageError(
                f"pack() cannot tell what the field {name!r} masks. If it is 1 on the tokens to "
                f"learn, name it 'loss_mask'. Else pass keep=[{name!r}], or do not read it."
            )
    places = {name: at for at, name in enumerate(names)}
    labelling = [(name, places[name]) for name in ("labels", *MASKS) if name in places]
    return _FieldPositions(
        places.get(tokens, -1), labelling, [(n, places.get(n, -1)) for n in keep]
    )


class _DocumentError(Exception):
    """A document has a wrong value. The message says what was expected."""


def _aligned(value: Any, name: str, shape: tuple[int, ...], kinds: str) -> NDArray[Any]:
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind not in kinds:
        raise _DocumentError(
            f"{'numbers' if 'f' in kinds else 'integers'} of shape {shape} in {name!r}, one for "
            f"each token, but found {_kind(array)}. Store this field in one type, and with the "
            "length of the tokens."
        )
    return array


def _kind(array: NDArray[Any]) -> str:
    return f"{array.dtype} of shape {array.shape}"


def per_token_fields(documents: list[Document], keep: Iterable[str]) -> dict[str, FieldSpec]:
    """Find the kept fields that have a value for each token, in all of these documents."""
    specs = {}
    for name in keep if documents else ():
        arrays = [_numbers(document.kept[name]) for document in documents]
        if all(a.shape[:1] == d.tokens.shape for a, d in zip(arrays, documents, strict=True)):
            specs[name] = FieldSpec(np.result_type(*arrays), arrays[0].shape[1:])
    return specs


def _numbers(value: Any) -> NDArray[Any]:
    """Convert an array or a list of numbers to an array. Anything else gives a 0-D array."""
    is_list = isinstance(value, list) and all(isinstance(part, int | float) for part in value)
    array = np.asarray(value if is_list or hasattr(value, "ndim") else None)
    if array.dtype.kind not in "biuf":
        return np.array(None)
    return array.astype(np.float32) if is_list and array.dtype.kind == "f" else array


class RecentDocuments:
    """Caches recently parsed long documents, so that each is not parsed again for every piece."""

    def __init__(self, reader: DocumentReader) -> None:
        self._reader = reader
        self._held: dict[int, Document] = {}
        self._tokens, self._lock = 0, threading.Lock()

    def get(self, position: int, samples: Rows, number: int) -> Document:
        """Return the document at `position`, from the cache or row `number` of `samples`."""
        with self._lock:
            if position not in self._held:
                (document,) = self._reader.read(samples.slice(number, number + 1))
                self._tokens += len(document.tokens)
                while self._tokens > _RECENT_TOKENS and self._held:
                    self._tokens -= len(self._held.pop(next(iter(self._held))).tokens)
                self._held[position] = document
            return self._held[position]
