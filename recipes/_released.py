"""Keeps the checkpoints and the random draws of the segmentation recipe's first release.

That cropped in `random_map`, after a whole decode. A checkpoint holds the text of those stages,
and their names seed the draws. A copy of the recipe needs none of this.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from shardpipes import Pipe, ScaleJitter
from shardpipes._util.randomness import derive
from shardpipes.codecs.image.geometry import Box, Geometry
from shardpipes.core.plan import Context
from shardpipes.stages.decode import Decode
from shardpipes.stages.decode.samples import SampleDecoder
from shardpipes.stages.functions import Map
from shardpipes.stages.node import PassThrough, linearize, node


def keeping_checkpoints(pipe: Pipe) -> Pipe:
    """`pipe`, which ends with decode, batch and map, under the text that checkpoints know."""
    *_, decode, batch, rename = linearize(pipe._chain)[1]
    assert isinstance(decode, Decode) and decode.fields and isinstance(rename, Map)
    paired = _FormerMap(_Decode(decode.upstream, decode.fields), "map(_paired)")
    cropped = _FormerMap(paired, "map(_fit)")
    if isinstance(next(iter(decode.fields.values())), ScaleJitter):
        cropped = _FormerRandomMap(paired, "random_map(_random_crop)")
    return Pipe(_Rename(replace(batch, upstream=cropped), rename.fn), pipe._calls)


@dataclass(frozen=True, repr=False)
class _Jitter(ScaleJitter):
    root: int = field(default=0, kw_only=True)

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        rng = np.random.default_rng([self.root, key])
        factor = rng.uniform(*self.scale)
        h, w = self._box_size(height, width, factor)
        top, left = rng.integers([height - h + 1, width - w + 1]).tolist()
        return self._scaled(Box(top, left, h, w), factor, rng.random() < 0.5)


@node
class _Decode(Decode):
    def call(self, shown: Any = None) -> str:
        return f"decode(fields={{{list(self.fields or ())[1]!r}: _classes}})"

    def _details(self) -> dict[str, int]:
        return {"its decoders": derive(repr(self.fields))}

    def _decoder(self, ctx: Context) -> SampleDecoder:
        chosen, traits = dict(self.fields or {}), self.upstream.traits
        image, crop = next(iter(chosen.items()))
        if isinstance(crop, ScaleJitter):
            arguments = {f.name: getattr(crop, f.name) for f in fields(crop)}
            chosen[image] = _Jitter(**arguments, root=derive(ctx.seed, ctx.branch, "random_map", 1))
        return SampleDecoder(chosen, traits.fields, traits.kinds, False, seed=0)


@node
class _FormerMap(PassThrough):
    name = "map"
    text: str

    def call(self, shown: Any = None) -> str:
        return self.text


@node
class _FormerRandomMap(_FormerMap):
    name = "random_map"


@node
class _Rename(Map):
    in_fingerprint = False
