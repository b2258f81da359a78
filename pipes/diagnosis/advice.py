"""Suggests how to speed up the slowest stage of a chain."""

from __future__ import annotations

from collections.abc import Iterator

from .. import augment, codecs
from .._util.global_rng import reachable
from ..stages.batch import Batch, BatchByLength
from ..stages.decode import Decode
from ..stages.files import ReadStreamed
from ..stages.functions import Filter, Map
from ..stages.node import Node
from ..stages.sources import Items, Read

_PEERS = ("albumentations", "timm", "torchvision")
_FAST_FORMS = {
    **{name: f"sp.augment.{name}" for name in augment.__all__},
    **{name: f"sp.{name}" for name in codecs.__all__ if "Crop" in name or name == "Resize"},
    "RandomHorizontalFlip": "flip=True",
    "RandomResizedCropAndInterpolation": "sp.RandomResizedCrop",
}


def advice_on(slowest: Node, chain: Node) -> str:
    """Suggest changes that would give the same kind of items faster."""
    advice = [*_for_transforms(slowest), *_for_stage(slowest)]
    if chain.traits.indexed and not (chain.traits.by_worker or chain.traits.on_device):
        advice.append('Use workers, as pipe.loader("auto") does: the items stay the same.')
    return " ".join(advice) or "Nothing in the chain would speed it up and keep its items the same."


def _for_transforms(stage: Node) -> Iterator[str]:
    kinds = dict.fromkeys(map(type, reachable(stage.functions)))
    names = [kind.__name__ for kind in kinds if kind.__module__.startswith(_PEERS)]
    if pairs := [f"{_FAST_FORMS[name]} for {name}" for name in names if name in _FAST_FORMS]:
        yield f"Use {', '.join(pairs)}. A crop in decode() unpacks only its part of a JPEG."


def _for_stage(stage: Node) -> Iterator[str]:
    match stage:
        case Map() if not (stage.threads or stage.seed_globals):
            if not stage.upstream.traits.batched:
                yield "If it can take whole columns, use map_batches()."
            yield "If it frees the GIL, keeps no state and draws nothing, give it threads=."
        case Filter() if stage.upstream.traits.indexed:
            yield "If it judges stored fields, use where(), which reads no other sample."
        case BatchByLength() if stage.upstream.traits.indexed:
            yield "If the lengths are stored, use bucket(), which plans from them."
        case Batch() if stage.functions:
            yield "If your collate function pads or joins sequences, use sp.Pad() or sp.Jagged()."
        case Decode() if stage.threads in (0, 1):
            yield "Leave out threads=, so that it uses every core."
        case Read() if not stage.dataset.shards:
            yield "Convert the loose files once with write_paged()."
        case Read() if len(stage.dataset.columns) > 1:
            yield f"If you do not need all of {list(stage.dataset.columns)}, pass fields=."
        case ReadStreamed():
            yield "Convert the files once with write_paged(), so that they need no unpacking."
        case Items():
            yield "If its items are the same in every epoch, store them once with write_paged()."
