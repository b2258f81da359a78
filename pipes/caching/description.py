"""Describes a store's contents, inferred from a few samples when it is created."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._util.arrays import Ints
from .._util.seeding import collected_seeders
from .._util.threads import serial_torch
from ..errors import DataError, UsageError
from ..formats.paged.builder import Block
from ..formats.paged.schema import Schema
from ..stages.node import Node
from ..writing.encoding import BlockEncoder, Preparer
from ..writing.inference import Examples, infer
from ..writing.inputs import ChainSource, Piece, spread
from .inputs import Hashes, hashes_of

ONLY_FIELD = "data"
"""Holds items that are neither dicts nor tuples."""
_EXAMPLES = 32


@dataclass(frozen=True)
class Description:
    inputs: dict[str, list[str | None]]
    """For each input, its hashes before and after the functions have first run."""
    schema: Schema
    item: str
    """What the items are: "dict", "tuple" or "value"."""
    restored: dict[str, str]
    """The fields that were a "tensor" or a PIL "image". Paged files do not record this."""
    stored: list[float]
    """The mean bytes of each field."""

    def to_bytes(self) -> bytes:
        return json.dumps({**vars(self), "schema": self.schema.to_json()}).encode()

    @staticmethod
    def from_bytes(data: bytes) -> Description:
        content = json.loads(data)
        return Description(**{**content, "schema": Schema.from_json(content["schema"])})

    def fits(self, hashes: Hashes) -> bool:
        return all(hashes.get(path) in known for path, known in self.inputs.items())

    @property
    def encoder(self) -> BlockEncoder:
        optional = frozenset(field.name for field in self.schema.fields if field.type != "fixed")
        return BlockEncoder(self.schema, Preparer(None, {}), optional)

    def encode(self, ids: Ints, items: list[Any]) -> Block:
        """Turn computed items into their stored bytes."""
        samples = [_as_dict(item, self.item) for item in items]
        try:
            return self.encoder(Piece.of(samples, 0))
        except DataError:  # its message has an index in this list, not the sample's number
            pass
        try:
            for number, sample in zip(ids.tolist(), samples, strict=True):
                self.encoder(Piece.of([sample], number))
        except DataError as error:
            error.add_note("cache() stores samples as write_paged does, and takes the same types=.")
            raise
        raise AssertionError("samples that fit one by one fit together")


def examine(
    chain: Node, before: Hashes, functions: bool, types: dict[str, tuple[str, bool]]
) -> tuple[Description, Ints, Block]:
    """Compute a few samples. Return the inferred description, their ids and their bytes."""
    items, states = [], []
    with collected_seeders() as seeders, serial_torch():  # workers are forked next
        source = ChainSource(chain)
        ids = np.array(sorted(spread(source.count, _EXAMPLES)))
        for half in np.array_split(ids, 2):
            items += source.samples_at(half) if len(half) else []
            states.append(hashes_of(chain, functions=functions))
    if any(seeder.draws for seeder in seeders):
        raise is_random("one of its functions draws random numbers")
    # A value that changes with every call, such as a counter, does not count as an input.
    once, twice = states
    inputs = {path: [before.get(path), key] for path, key in once.items() if twice.get(path) == key}
    first = items[0]
    item = "dict" if isinstance(first, Mapping) else "tuple" if type(first) is tuple else "value"
    samples = {n: _as_dict(each, item) for n, each in zip(ids.tolist(), items, strict=True)}
    inferred = infer(Examples(samples, 0), source, Preparer(None, {}), types, None)
    for text in sorted(inferred.warnings):
        if "without the" in text:  # skip the warning about lossless PIL images: a cache needs that
            warnings.warn(text, stacklevel=2)
    schema, restored = inferred.encoder.schema, _restored(samples.values())
    description = Description(inputs, schema, item, restored, inferred.stored)
    return description, ids, description.encode(ids, items)


def is_random(cause: str) -> UsageError:
    return UsageError(
        f"cache() needs a chain that gives the same samples in every epoch, but {cause}. Put "
        "random stages after cache(), and models into eval() mode. To keep one draw on purpose, "
        "store it with write_paged()."
    )


def _as_dict(item: Any, kind: str) -> Any:
    if kind == "tuple" and isinstance(item, tuple):
        return {str(number): part for number, part in enumerate(item)}
    return item if kind == "dict" and isinstance(item, Mapping) else {ONLY_FIELD: item}


def _restored(samples: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    values = [(name, value) for sample in samples for name, value in sample.items()]
    tensors = {name: "tensor" for name, v in values if isinstance(v, torch.Tensor) and v.ndim}
    return tensors | {name: "image" for name, v in values if isinstance(v, Image.Image)}
